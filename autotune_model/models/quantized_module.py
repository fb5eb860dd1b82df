"""What the dense layer and the experts share: buffers that survive casts, moves and loads."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from autotune_model.tactics.errors import InputError

Activations = Literal["auto", "16bit", "fp8", "nvfp4"]
SIXTEEN_BITS = (torch.bfloat16, torch.float16)

_Module = TypeVar("_Module", bound="QuantizedModule")


def check_activations(activations: str) -> None:
    if activations not in (choices := get_args(Activations)):
        raise InputError(f"activations must be one of {', '.join(choices)}, not {activations!r}")


def autocast_input(x: Tensor) -> Tensor:
    """``x`` as autocast would hand it to a matmul."""
    device_type = "cuda" if x.is_cuda else x.device.type  # The first is five times as quick.
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return x.to(torch.get_autocast_dtype(device_type))
    return x


class QuantizedModule(nn.Module):
    float32_buffers: ClassVar[tuple[str, ...]]

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype  # That of the weight that it stands for.

    def refresh(self) -> None:
        """Work out again whatever follows from the saved buffers."""
        raise NotImplementedError

    def set_derived(self, name: str, value: Tensor) -> None:
        """In place where it can be, since a captured CUDA graph holds the address."""
        old = self._buffers.get(name)
        if old is not None and (old.shape, old.device) == (value.shape, value.device):
            with torch.inference_mode():  # The only mode that may change any tensor.
                old.copy_(value)
        else:
            self.register_buffer(name, value, persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_buffers", ()):
            super().__setattr__(name, value.data if isinstance(value, nn.Parameter) else value)
            self.refresh()
        else:
            super().__setattr__(name, value)

    def _apply(self: _Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Module:
        """``model.half()`` must not round the global scales, nor overflow them."""
        before, old_dtype = dict(self._buffers), self.dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name in self.float32_buffers:
            exact, after = before[name], self._buffers[name]
            if exact is not None and after is not None and after.dtype != torch.float32:
                self._buffers[name] = exact.to(after.device)
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        is_replaced = any(self._buffers[name] is not buffer for name, buffer in before.items())
        if is_replaced or self.dtype != old_dtype:
            self.refresh()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.refresh()
