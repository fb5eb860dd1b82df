"""The routed experts of a transformers model, as two grouped GEMMs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autotune_model.models.layer_tensors import LayerTensors, quantize_layer
from autotune_model.models.originals import without_weights
from autotune_model.models.quantized_module import SIXTEEN_BITS, QuantizedModule, autocast_input
from autotune_model.ops import w4a16_grouped_gemm
from autotune_model.ops.routing import combine_rows, sort_by_expert
from autotune_model.runners import nvfp4
from autotune_model.runners.grouped.glu import GLUS, gate_and_up_order
from autotune_model.runners.kernels.grouped_layout import GLU_RUN, MAX_EXPERTS


class Expert(NamedTuple):
    gate_proj: LayerTensors | None
    up_proj: LayerTensors
    down_proj: LayerTensors


def is_experts(module: nn.Module) -> bool:
    """Whether it follows the interface of transformers' ``use_experts_implementation``."""
    return all(hasattr(module, name) for name in ("_apply_gate", "is_transposed", "down_proj"))


def why_unsupported(module: Any) -> str | None:
    layout = Layout.of(module)
    weights = {layout.first_name, "down_proj"}
    known = weights | {f"{name}_bias" for name in weights if layout.has_bias}
    if module.state_dict().keys() - known or vars(module).get("has_post_expert_norm"):
        return "experts with more than two projections and their biases"
    if layout.hidden % nvfp4.BLOCK or layout.width % nvfp4.BLOCK:
        return "in_features is no multiple of 16"
    return f"more than {MAX_EXPERTS:,} experts" if layout.experts > MAX_EXPERTS else None


@dataclass(frozen=True, slots=True)
class Layout:
    experts: int
    hidden: int
    width: int
    has_gate: bool
    has_bias: bool
    is_alternating: bool  # The module takes even features for gates, and odd ones for ups.
    activation: str | None = None  # The GEMM's own that equals the module's, if one does.

    @classmethod
    def of(cls, module: Any) -> "Layout":
        down = module.down_proj.mT if module.is_transposed else module.down_proj
        experts, hidden, width = down.shape
        layout = cls(
            experts, hidden, width, module.has_gate, module.has_bias, not module.is_concatenated
        )
        can_fuse = layout.has_gate and width % GLU_RUN == 0 and not _has_state(module)
        return replace(layout, activation=_matching_glu(module, layout) if can_fuse else None)

    @property
    def first_name(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    @property
    def first_features(self) -> int:
        return self.width * (1 + self.has_gate)

    def separate(self, first: LayerTensors) -> tuple[LayerTensors | None, LayerTensors]:
        """Gate and up, from rows in the module's order."""
        if not self.has_gate:
            return None, first
        if self.is_alternating:
            return first.rows(slice(0, None, 2)), first.rows(slice(1, None, 2))
        return first.rows(slice(self.width)), first.rows(slice(self.width, None))

    def row_order(self) -> Tensor:
        """Which row of gate, then up, each row of the first GEMM is."""
        rows = torch.arange(self.first_features, device="cpu")
        if self.activation:
            return gate_and_up_order(len(rows))
        return rows.view(2, -1).T.flatten() if self.has_gate and self.is_alternating else rows


def quantize_experts(module: Any) -> list[Expert]:
    """Each expert has its own global scales. Its gate and up share one, as servers expect."""
    layout = Layout.of(module)

    def quantized(name: str, index: int) -> LayerTensors:
        weight = getattr(module, name)[index]
        bias = getattr(module, f"{name}_bias")[index].detach() if layout.has_bias else None
        return quantize_layer(weight.T if module.is_transposed else weight, bias)

    return [
        Expert(*layout.separate(quantized(layout.first_name, index)), quantized("down_proj", index))
        for index in range(layout.experts)
    ]


class NVFP4Experts(QuantizedModule):
    """Stands in for ``original``. It takes 16-bit activations, and never waits for the GPU."""

    float32_buffers = ("global_scales", "input_global_scales", "first_alpha", "down_alpha")

    first_packed: Tensor
    first_scale: Tensor
    first_bias: Tensor | None
    first_alpha: Tensor
    down_packed: Tensor
    down_scale: Tensor
    down_bias: Tensor | None
    down_alpha: Tensor
    global_scales: Tensor  # [E, projections]: gate if there is one, up, down.
    input_global_scales: Tensor | None  # The same. Kept only to be saved again.

    def __init__(
        self, original: Any, experts: Sequence[Expert], device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(dtype)
        self.layout = Layout.of(original)
        self.num_experts = self.layout.experts
        # For its activation alone. In a tuple, so that it is no submodule.
        self._original: tuple[Any] = (without_weights(original),)
        projections = [[part for part in expert if part is not None] for expert in experts]
        order = self.layout.row_order()
        self._register_stack("first", [parts[:-1] for parts in projections], order, device)
        self._register_stack("down", [parts[-1:] for parts in projections], slice(None), device)
        for name in "global_scale", "input_global_scale":
            scales = [getattr(part, name) for parts in projections for part in parts]
            is_whole = all(scale is not None for scale in scales)
            stacked = torch.cat(scales).view(len(experts), -1).to(device) if is_whole else None
            self.register_buffer(f"{name}s", stacked)
        self.refresh()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, hidden] by experts [T, k]. An index that names no expert here adds nothing."""
        x = autocast_input(hidden_states)
        if x.dtype not in SIXTEEN_BITS:
            x = x.bfloat16()
        activation = self.layout.activation
        offsets, tokens, rows = sort_by_expert(top_k_index, self.num_experts)
        inner = self._gemm(x, _FIRST, offsets, tokens, activation)
        if activation is None:
            original = self._original[0]
            inner = original._apply_gate(inner) if self.layout.has_gate else original.act_fn(inner)
            inner = inner.to(x.dtype)
        out: Tensor = combine_rows(self._gemm(inner, _DOWN, offsets), rows, top_k_weights)
        return out.to(hidden_states.dtype)

    def to_experts(self) -> list[Expert]:
        layout = self.layout
        first = self._unstack("first", layout.row_order().argsort())
        down = self._unstack("down", slice(None))
        experts = []
        for index in range(layout.experts):
            gate, up = replace(layout, is_alternating=False).separate(first[index])
            parts = [part for part in (gate, up, down[index]) if part is not None]
            scaled = [self._with_scales(part, index, column) for column, part in enumerate(parts)]
            experts.append(Expert(scaled[0] if layout.has_gate else None, *scaled[-2:]))
        return experts

    def refresh(self) -> None:
        alphas = 1 / self.global_scales
        first = alphas[:, :-1]
        if first.is_meta or torch.equal(first[:, 0], first[:, -1]):
            self.set_derived("first_alpha", first[:, 0].contiguous())
        else:
            by_feature = first.repeat_interleave(self.layout.width, dim=1)
            self.set_derived("first_alpha", by_feature[:, self.layout.row_order()])
        self.set_derived("down_alpha", alphas[:, -1].contiguous())

    def extra_repr(self) -> str:
        layout = self.layout
        return f"experts={layout.experts}, hidden={layout.hidden}, width={layout.width}"

    def _gemm(
        self,
        x: Tensor,
        names: Sequence[str],
        offsets: Tensor,
        tokens: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        packed, scale, alpha, bias = (self._buffers[name] for name in names)
        bias = None if bias is None else bias.to(x.dtype)
        out: Tensor = w4a16_grouped_gemm(
            x, packed, scale, alpha, offsets, None, bias, tokens, activation
        )
        return out

    def _register_stack(
        self,
        name: str,
        experts: Sequence[Sequence[LayerTensors]],
        order: Tensor | slice,
        device: torch.device,
    ) -> None:
        def stacked(field: str) -> Tensor:
            rows: list[Tensor] = [
                getattr(part, field).to(device) for parts in experts for part in parts
            ]
            return torch.cat(rows).view(len(experts), -1, *rows[0].shape[1:])[:, order].contiguous()

        self.register_buffer(f"{name}_packed", stacked("packed"))
        self.register_buffer(f"{name}_scale", nvfp4.swizzle_scales(stacked("scales")))
        bias = stacked("bias").to(self.dtype) if self.layout.has_bias else None
        self.register_buffer(f"{name}_bias", bias)

    def _unstack(self, name: str, order: Tensor | slice) -> list[LayerTensors]:
        packed, swizzled, bias = (getattr(self, f"{name}_{each}") for each in _STACKED)
        experts, n, half_k = packed.shape
        scales = nvfp4.unswizzle_scales(swizzled, n, 2 * half_k, (experts,))
        return [
            LayerTensors(
                packed[index, order],
                scales[index, order],
                self.global_scales[index],
                bias=None if bias is None else bias[index, order],
            )
            for index in range(experts)
        ]

    def _with_scales(self, part: LayerTensors, expert: int, column: int) -> LayerTensors:
        weights, inputs = self.global_scales, self.input_global_scales
        return replace(
            part,
            global_scale=weights[expert, column, None],
            input_global_scale=None if inputs is None else inputs[expert, column, None],
        )


_STACKED = ("packed", "scale", "bias")
_FIRST = ("first_packed", "first_scale", "first_alpha", "first_bias")
_DOWN = ("down_packed", "down_scale", "down_alpha", "down_bias")


def _has_state(module: nn.Module) -> bool:
    return any(child.state_dict() for child in module.children())


@torch.no_grad()
def _matching_glu(module: Any, layout: Layout) -> str | None:
    """By trying it on values from 0.1 to 10,000, since a module may cap them or shift them."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(32, 2 * layout.width, generator=generator, device="cpu").float()
    values *= torch.logspace(-1, 4, len(values), device="cpu", dtype=torch.float32)[:, None]
    theirs = module._apply_gate(values[:, layout.row_order()])
    in_runs = values[:, gate_and_up_order(2 * layout.width)]
    for name, glu in GLUS.items():
        if torch.allclose(glu.forward(in_runs), theirs, rtol=1e-4, atol=1e-5):
            return name
    return None
