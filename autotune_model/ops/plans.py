"""The ops' fast path: all that was validated, chosen and bound for a call seen before."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

# torch.compile's own guard. In Python, comparing five tensors' sizes, strides, dtypes and devices
# takes three times as long.
from torch._C._dynamo.guards import TensorGuards

from autotune_model.runners.base import AnyLaunch
from autotune_model.runners.live_device import empty_strided

MAX_KEYS = 1 << 16
MAX_PLANS_PER_KEY = 4  # Layers of one shape may differ in, say, a Parameter for a Tensor.

# torch.cuda.current_device() without its check that CUDA has started. CPU builds lack it.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


@dataclass(frozen=True, slots=True)
class Plan:
    accepts: Callable[..., bool]  # Whether tensors are like those that were validated.
    allocate: Callable[[], Tensor]
    launch: AnyLaunch


# The ops read this with no lock. Their keys hold the current GPU, and whatever else differs
# between calls that ``accepts`` cannot see.
PLANS: dict[Hashable, tuple[Plan, ...]] = {}


def make_plan(tensors: Sequence[Tensor], out_like: Tensor, launch: AnyLaunch) -> Plan:
    """A plan for calls with tensors like these, made while the same GPU is current."""
    sizes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(tensor.stride()) for tensor in tensors]
    guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    if any(tensor.requires_grad for tensor in tensors):
        launch = torch.no_grad()(launch)  # Some backends add the bias with torch's own ops.
    layout = (tuple(out_like.shape), out_like.stride(), out_like.dtype)
    plan = Plan(guards.check, partial(empty_strided, *layout), launch)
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
