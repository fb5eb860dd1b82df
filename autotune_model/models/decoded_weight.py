"""``layer.weight`` of a quantised layer, for parents that read it instead of calling the layer."""

import logging
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autotune_model.runners.torch_private import no_torch_function, tree_leaves, tree_map_only

if TYPE_CHECKING:
    from autotune_model.models.linear_layer import NVFP4Linear

logger = logging.getLogger(__name__)

_READ_ONLY = "The weight of an NVFP4Linear cannot be changed in place"
_aten = torch.ops.aten
_SCALING_EXPONENTS = {_aten.mul_.Tensor: 1, _aten.div_.Tensor: -1}  # RWKV does this for inference.


class DecodedWeight(Tensor):
    """Has the float weight's shape, dtype and device for free, and decodes it for each use."""

    layer: "NVFP4Linear"

    __torch_function__ = no_torch_function

    @classmethod
    def of(cls, layer: "NVFP4Linear") -> "DecodedWeight":
        shape, device = (layer.out_features, layer.in_features), layer.weight_packed.device
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.dtype, device=device)
        weight.layer = layer
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is _aten.detach.default:  # As in ``weight.data.dtype``.
            return cls.of(args[0].layer)
        if op in _SCALING_EXPONENTS and isinstance(args[1], int | float) and args[1] > 0:
            args[0].layer.scale_weight(args[1] ** _SCALING_EXPONENTS[op])
            return args[0]
        for position, argument in enumerate(op._schema.arguments):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return op(*args, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(_READ_ONLY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.layer.decode()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.layer.decode())

    def _values(self) -> Tensor:
        _warn_once(tuple(self.shape))
        return self.layer.decode()


@cache
def _warn_once(shape: tuple[int, ...]) -> None:
    logger.warning(
        "The weight of an NVFP4Linear, %s, is being read, and is decoded at each use. If the model "
        "does that itself, it runs faster with the layer named in skip.",
        " x ".join(map(str, shape)),
    )
