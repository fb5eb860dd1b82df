"""The ops' fast path: all that was validated, chosen and bound for a call seen before."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune_model.runners.base import AnyLaunch
from autotune_model.runners.operands import ALIGNMENT_BYTES
from autotune_model.runners.torch_private import empty_strided, guard_for

MAX_KEYS = 1 << 16
MAX_PLANS_PER_KEY = 4  # Layers of one shape may differ in, say, a Parameter for a Tensor.


@dataclass(frozen=True, slots=True)
class Plan:
    accepts: Callable[..., bool]  # Whether tensors are like those that were validated.
    allocate: Callable[[], Tensor]
    launch: AnyLaunch


# The ops read this with no lock. Their keys hold the current GPU, and whatever else differs
# between calls that ``accepts`` cannot see.
PLANS: dict[Hashable, tuple[Plan, ...]] = {}


def find_plan(key: Hashable, tensors: Sequence[Tensor], starts: int) -> Plan | None:
    """``starts``: the addresses that must be aligned, or-ed together. A guard does not see them."""
    if not starts % ALIGNMENT_BYTES:
        for plan in PLANS.get(key, ()):
            if plan.accepts(*tensors):
                return plan
    return None


def make_plan(tensors: Sequence[Tensor], out_like: Tensor, launch: AnyLaunch) -> Plan:
    """A plan for calls with tensors like these, made while the same GPU is current."""
    if any(tensor.requires_grad for tensor in tensors):
        launch = torch.no_grad()(launch)  # Some backends add the bias with torch's own ops.
    layout = (tuple(out_like.shape), out_like.stride(), out_like.dtype)
    plan = Plan(guard_for(tensors), partial(empty_strided, *layout), launch)
    index = tensors[0].get_device()
    if index == torch.cuda.current_device():
        return plan
    on_their_gpu = partial(_with_gpu_current, index)
    return Plan(plan.accepts, partial(on_their_gpu, plan.allocate), partial(on_their_gpu, launch))


def remember(key: Hashable, plan: Plan) -> None:
    if len(PLANS) >= MAX_KEYS:
        PLANS.clear()
    PLANS[key] = (plan, *PLANS.get(key, ()))[:MAX_PLANS_PER_KEY]


def _with_gpu_current(index: int, function: Callable[..., Any], *arguments: object) -> Any:
    with torch.cuda.device(index):
        return function(*arguments)
