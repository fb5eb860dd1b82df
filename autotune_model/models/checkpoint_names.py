"""transformers renames some modules as it loads them. This goes between the two spellings."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")  # Mixtral's names for the same.


class CheckpointNames:
    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._prefix = f"{model.base_model_prefix}."
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._reversed = _reversed(self._renamings)
        self._reversed_converters = _reversed(self._converters)

    def owner(self, key: str) -> tuple[str, str]:
        """The innermost module that a checkpoint's tensor lies in, and its name within that."""
        renamed = rename_source_key(key, self._renamings, [])[0]
        spellings = (renamed, key, self._prefix + renamed, renamed.removeprefix(self._prefix))
        return min(map(self._split, spellings), key=lambda split: split[1].count("."))

    def stored(self, module: str) -> str:
        """A module's name in the checkpoints that transformers writes."""
        key: str = rename_source_key(f"{module}.weight", self._reversed, [])[0]
        return key.removesuffix(".weight")

    def is_rearranged(self, key: str) -> bool:
        """Whether transformers would split, join or permute this stored tensor as it loads it."""
        return rename_source_key(key, self._renamings, self._converters)[1] is not None

    def is_rearranged_on_saving(self, module: str) -> bool:
        return rename_source_key(f"{module}.weight", [], self._reversed_converters)[1] is not None

    def projections(self, experts: str) -> tuple[str, str, str]:
        """What checkpoints call the gate, up and down layers of one of these experts."""
        is_numbered = self.is_rearranged(f"{self.stored(experts)}.0.w2.weight")
        return NUMBERED_PROJECTIONS if is_numbered else PROJECTIONS

    def _split(self, key: str) -> tuple[str, str]:
        module = key
        while module not in self._modules:
            module = module.rpartition(".")[0]
        return module, key[len(module) :].removeprefix(".")


def _reversed(transforms: list[Any]) -> list[Any]:
    return [each.reverse_transform() for each in reversed(transforms)]
