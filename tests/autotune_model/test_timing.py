"""The rotation of weights, which needs no GPU."""

import pytest
import torch

from autotune_model import timing

EVICTING_BYTES = 4096
WEIGHTS = [torch.arange(225.0), torch.arange(25.0)]  # 1,000 bytes.


@pytest.fixture(autouse=True)
def _small_l2(monkeypatch):
    monkeypatch.setattr(timing, "_evicting_bytes", lambda: EVICTING_BYTES)


@pytest.mark.parametrize("share_read", [1.0, 0.5, 0.01])
def test_a_copy_is_read_again_only_after_enough_others_to_evict_it(share_read):
    rotation = timing.cold_rotation(WEIGHTS, 16, share_read)
    assert len(rotation) == 16
    last_read = {}
    for launch, copy in enumerate(rotation):
        assert all(map(torch.equal, copy, WEIGHTS))
        if (earlier := last_read.get(copy[0].data_ptr())) is not None:
            assert (launch - earlier) * 1000 * share_read > EVICTING_BYTES
        last_read[copy[0].data_ptr()] = launch


def test_with_no_room_for_copies_there_is_one_launch_and_it_is_cold(monkeypatch):
    def refuse(tensor):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "clone", refuse)
    (only,) = timing.cold_rotation(WEIGHTS, 16)
    assert only is WEIGHTS
