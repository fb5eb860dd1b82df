"""Our short timers and captures, beside slow and plain ways of doing the same."""

import math
from functools import partial

import pytest
import torch

from autotune_model.hosts.capture import signature_of
from autotune_model.hosts.short_timer import ShortTimer
from autotune_model.hosts.sweep import HostTimer

pytestmark = pytest.mark.gpu

SPINS_US = (20, 60, 120)  # Eight of each fit one time slice, should the GPU be shared.


def spin(us):
    torch.cuda._sleep(1500 * us)


def short_timer(is_graph, is_cold):
    return ShortTimer(HostTimer(None, is_graph, is_cold, warm_ups=3, repeats=10, delay_us=100))


@pytest.mark.parametrize("is_cold", [False, True])
@pytest.mark.parametrize("is_graph", [False, True])
def test_each_tactic_of_a_batch_gets_its_own_time(is_graph, is_cold):
    spin(1000)
    launches = [[partial(spin, us)] * count for us in SPINS_US for count in (1, 8)]
    timer = short_timer(is_graph, is_cold)
    # Another process on the GPU can only lengthen a timing.
    tries = [timer.time_us(launches, [0.0] * len(launches), is_graph) for _ in range(9)]
    found = [min(filter(math.isfinite, each)) for each in zip(*tries, strict=True)]
    once, often = found[::2], found[1::2]
    assert once == pytest.approx(often, rel=0.1, abs=2)
    # The clock's rate and the fixed cost cancel.
    assert (often[2] - often[0]) / (often[1] - often[0]) == pytest.approx(2.5, rel=0.1)


def test_a_call_that_synchronises_is_left_to_the_hosts_timer():
    launches = [[torch.cuda.synchronize], [partial(spin, 60)]]
    synchronising, plain = short_timer(False, False).time_us(launches, [0.0, 0.0], False)
    assert math.isnan(synchronising)
    assert plain > 0


def test_a_signature_names_each_kernel_and_runs_none():
    x = torch.zeros(1 << 16, device="cuda")
    x.add_(1).mul_(2)
    add, multiply = signature_of(lambda: x.add_(1).mul_(2))
    assert ("add" in add.name, "Mul" in multiply.name) == (True, True)
    assert min(*add.block, add.registers) > 0
    assert x[0].item() == 2


def test_a_call_that_cannot_be_captured_has_no_signature_and_harms_nothing():
    x = torch.ones(4, device="cuda")
    assert signature_of(lambda: x.sum().item()) == ()
    assert x.sum().item() == 4
