"""Runs layers that their parent calls on one tensor, such as q, k and v, as one GEMM."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from autotune_model.models.layer_tensors import LayerTensors
from autotune_model.models.linear_layer import NVFP4Linear
from autotune_model.models.originals import shallow_copy
from autotune_model.ops.runtime import tuning_max_tokens
from autotune_model.runners import nvfp4
from autotune_model.runners.torch_private import no_torch_function, version_of

# Above this, eager kernels lose more on strided inputs than the one GEMM gains. On an H200, a
# Llama 8B layer is 13% quicker joined at one token, level at 1,024, and 5% slower at 2,048.
MAX_EAGER_TOKENS = 1024
# Past one token the outputs are strided, which other code may hand to a kernel as contiguous.
TAKES_STRIDED_OUTPUTS = "transformers."
FEATURE_MULTIPLE = 8  # Keeps each layer's weight and output on a 16-byte boundary.


class Columns(Tensor):
    """One layer's part of the output. A parent may ``view`` it as if it were contiguous."""

    __torch_function__ = no_torch_function

    def view(self, *shape: Any, **named: Any) -> Tensor:
        if named or isinstance(shape[0], torch.dtype):
            return Tensor.view(self, *shape, **named)
        return self.reshape(*shape)

    def reshape(self, *shape: Any, **named: Any) -> Tensor:
        return _as_columns(Tensor.reshape(self, *shape, **named))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class SharedInput:
    """The layers keep their names, hooks and state, as views of one wide layer.

    While their parent runs, the first to be called computes for all. Any other call, or one on
    another tensor, is that layer's own GEMM.
    """

    def __init__(self, parent: nn.Module, layers: Sequence[NVFP4Linear]) -> None:
        self.layers = [_stand_in(layer) for layer in layers]
        self.widths = [layer.out_features for layer in layers]
        is_known = type(parent).forward.__module__.startswith(TAKES_STRIDED_OUTPUTS)
        self.max_eager_tokens = MAX_EAGER_TOKENS if is_known else 1
        self.wide: NVFP4Linear | None = None
        self.is_open = False
        # The input, its thread and version, and the outputs. Threads cannot mix up one tuple.
        self.computed: tuple[Tensor, tuple[int, int], list[Tensor | None]] | None = None
        for index, layer in enumerate(layers):
            layer.shared_input = self, index
        parent.register_forward_pre_hook(self.open)
        parent.register_forward_hook(self.close, always_call=True)
        self._join()

    def open(self, *_: object) -> None:
        self.is_open, self.computed = True, None

    def close(self, *_: object) -> None:
        self.is_open, self.computed = False, None

    def output_of(self, layer: NVFP4Linear, index: int, x: Tensor) -> Tensor | None:
        """None if the layer must compute its own."""
        if not self.is_open:
            return None
        stamp = 0, 0
        if not is_compiling():
            if layer._buffers is not self.layers[index]._buffers:  # A replica on another GPU.
                return None
            stamp = get_ident(), version_of(x)
        if index == 0:
            self.computed = x, stamp, self._compute(x)
        computed = self.computed
        if computed is None or computed[0] is not x or computed[1] != stamp:
            return None
        out, computed[2][index] = computed[2][index], None  # Its taker may change it.
        return out

    def follow(self, layer: NVFP4Linear, index: int) -> None:
        """After the layer was moved, cast or loaded."""
        if layer._buffers is self.layers[index]._buffers:
            self.layers[index] = _stand_in(layer)
            self._join()

    def _join(self) -> None:
        if not self._can_join():
            self.wide = None
            return
        wide = _concatenated(self.layers)
        if self.wide is not None and _signature(self.wide) == _signature(wide):
            with torch.inference_mode():  # In place: a captured CUDA graph holds the addresses.
                for old, new in zip(self.wide.buffers(), wide.buffers(), strict=True):
                    old.copy_(new)
        else:
            self.wide = wide
        _point_into(self.wide, self.layers)

    def _compute(self, x: Tensor) -> list[Tensor | None]:
        """None for each layer, where they run apart."""
        wide, widths = self.wide, self.widths
        # A hook may change the input in place.
        if wide is None or any(it._forward_hooks or it._forward_pre_hooks for it in self.layers):
            return [None] * len(widths)
        if is_compiling():  # The compiler reads strided inputs at full speed, and drops the copies.
            return [part.contiguous() for part in wide.multiply(x).split(widths, -1)]
        tokens, tuned_tokens = x.numel() // wide.in_features, tuning_max_tokens()
        if tuned_tokens is not None and max(tokens, tuned_tokens) > self.max_eager_tokens:
            for layer in (wide, *self.layers):  # So that other token counts find theirs tuned.
                layer.multiply(x)
        if tokens > self.max_eager_tokens or self._lost_a_bias(wide):
            return [None] * len(widths)
        # Autograd would forbid changing the parts of a tracked split in place.
        parts = wide.multiply(x).unsafe_split_with_sizes(widths, -1)
        return list(parts if tokens == 1 else map(_as_columns, parts))

    def _lost_a_bias(self, wide: NVFP4Linear) -> bool:
        """Assigning to ``bias.data`` tells no one."""
        if (joined := wide._buffers["bias"]) is None:
            return False
        address = joined.data_ptr()
        for layer, width in zip(self.layers, self.widths, strict=True):
            if (bias := layer._buffers["bias"]) is not None and bias.data_ptr() != address:
                return True
            address += width * joined.itemsize
        return False

    def _can_join(self) -> bool:
        first = self.layers[0]
        buffers = [each for layer in self.layers for each in layer.buffers(recurse=False)]
        kinds = {(layer.dtype, layer.takes_fp4) for layer in self.layers}
        if len(kinds) > 1 or len({each.device for each in buffers}) > 1:
            return False  # Half way through a move or a cast.
        # Only the 16-bit GEMM takes an alpha for each feature.
        common = ["pre_quant_scale"] + first.takes_fp4 * ["weight_global_scale", "alpha"]
        return not first.weight_packed.is_meta and all(
            _are_equal(getattr(layer, name), getattr(first, name))
            for layer in self.layers
            for name in common
        )


def _stand_in(layer: NVFP4Linear) -> NVFP4Linear:
    """It shares the buffers. With the layer itself, a cycle would keep a deleted model's memory."""
    stand_in = shallow_copy(layer)
    stand_in.shared_input = None
    return stand_in


def _as_columns(part: Tensor) -> Tensor:
    part.__class__ = Columns  # as_subclass would build a second tensor.
    return part


def _concatenated(layers: Sequence[NVFP4Linear]) -> NVFP4Linear:
    first, parts = layers[0], [layer.to_tensors() for layer in layers]
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat([_bias_or_zeros(part, first.dtype) for part in parts])
    wide = NVFP4Linear(
        torch.cat([part.packed for part in parts]),
        nvfp4.swizzle_scales(torch.cat([part.scales for part in parts])),
        first.weight_global_scale,
        first.input_global_scale,
        bias,
        first.pre_quant_scale,
        activations="nvfp4" if first.takes_fp4 else first.activations,
        dtype=first.dtype,
    )
    if not all(torch.equal(layer.weight_alpha, first.weight_alpha) for layer in layers):
        alphas = [layer.weight_alpha.expand(layer.out_features) for layer in layers]
        wide.set_derived("weight_alpha", torch.cat(alphas))
    return wide


def _bias_or_zeros(part: LayerTensors, dtype: torch.dtype) -> Tensor:
    return part.packed.new_zeros(len(part.packed), dtype=dtype) if part.bias is None else part.bias


def _point_into(wide: NVFP4Linear, layers: Sequence[NVFP4Linear]) -> None:
    start, k = 0, wide.in_features
    for layer in layers:
        end, buffers = start + layer.out_features, layer._buffers  # Assigning would join again.
        buffers["weight_packed"] = wide.weight_packed[start:end]
        if layer.bias is not None and wide.bias is not None:
            buffers["bias"] = wide.bias[start:end]
        if start % nvfp4.TILE_ROWS == 0:  # Any other layer's scales are tiled differently.
            buffers["weight_scale"] = wide.weight_scale[
                nvfp4.scale_bytes(start, k) : nvfp4.scale_bytes(end, k)
            ]
        start = end


def _signature(layer: NVFP4Linear) -> tuple[object, ...]:
    buffers = [(name, each.shape, each.dtype, each.device) for name, each in layer.named_buffers()]
    return layer.dtype, layer.takes_fp4, buffers


def _are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
