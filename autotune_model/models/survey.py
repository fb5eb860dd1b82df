"""Which modules of a model can be converted, and which of them share an input."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, type_before_parametrizations

from autotune_model.models.experts import is_experts, why_unsupported
from autotune_model.models.originals import has_explained_weight, has_own_forward
from autotune_model.models.shared_input import FEATURE_MULTIPLE
from autotune_model.models.sibling_calls import siblings_sharing_an_input
from autotune_model.runners import nvfp4
from autotune_model.runners.operands import DTYPE_NAMES
from autotune_model.tactics.errors import InputError

HEAD_PATTERN = "*lm_head"
SKIPPED, HEAD = "named in skip", "the output head"


@dataclass(frozen=True, slots=True)
class Survey:
    names: dict[nn.Module, list[str]]  # Of every module. One that is shared has several.
    chosen: list[nn.Module]
    left: dict[nn.Module, str]  # Why, for those skipped and for other linear layers and experts.


def survey(model: nn.Module, skip: Iterable[str], convert_head: bool) -> Survey:
    names = names_by_module(model)
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise InputError(f"{name} has no values yet: run the model once first")
    skipped = _skipped(names, [skip] if isinstance(skip, str) else list(skip))
    heads = set() if convert_head else _heads(model, names)
    read_directly = {*_routers(model), *_never_called(model)}
    candidates = [each for each in names if isinstance(each, nn.Linear) or is_experts(each)]
    left = dict.fromkeys(skipped, SKIPPED)
    for module in set(candidates) - skipped:
        if module in heads:
            left[module] = HEAD
        elif module in read_directly or module is model:
            left[module] = "a router, or a layer that is never called as a child"
        elif reason := _why_left(module):
            left[module] = reason
    chosen = [module for module in candidates if module not in left]
    # Converting one holder of a tied weight would add its copy and save nothing.
    kept = {id(weight) for each in names.keys() - _with_children(chosen) for weight in _own(each)}
    for module in chosen:
        if any(id(weight) in kept for weight in module.parameters() if weight.dim() > 1):
            left[module] = "tied to a weight that is left"
    return Survey(names, [module for module in chosen if module not in left], left)


def names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return dict(names)


def shared_inputs(
    names: Mapping[nn.Module, list[str]], chosen: Collection[nn.Module]
) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each parent, with the names of children among ``chosen`` that one GEMM can serve."""
    holders = defaultdict(set)
    for module in names:
        for child in module.children():
            holders[child].add(module)
    eligible = {
        module
        for module in chosen
        if isinstance(module, nn.Linear)
        and module.out_features % FEATURE_MULTIPLE == 0
        and len(holders[module]) == 1
    }
    for parent in names:
        children: dict[str, Any] = {
            name: child for name, child in parent.named_children() if child in eligible
        }
        if len(children) > 1:
            for group in siblings_sharing_an_input(parent, children):
                if len({children[name].in_features for name in group}) == 1:
                    yield parent, group


def _why_left(module: nn.Module) -> str | None:
    weights: list[Tensor] = [weight for weight in module.parameters() if weight.dim() > 1]
    if has_own_forward(module):
        return "its forward was replaced"
    if any(
        type(weight) is not nn.Parameter or weight.dtype not in DTYPE_NAMES for weight in weights
    ):
        return "its weight is no plain bf16, fp16 or fp32 tensor"
    if not isinstance(module, nn.Linear):
        return why_unsupported(module)
    if type_before_parametrizations(module) is not nn.Linear:
        return "a subclass of nn.Linear, which may compute something else"
    if not has_explained_weight(module):
        return "its weight is set from outside"
    if module.in_features % nvfp4.BLOCK or not module.in_features * module.out_features:
        return "in_features is no multiple of 16"
    return None


def _skipped(names: Mapping[nn.Module, list[str]], patterns: Collection[str]) -> set[nn.Module]:
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputError(f"skip holds names or wildcards, not a {type(pattern).__name__}")
        matches = _matching(names, pattern)
        if not matches:
            raise InputError(
                f"skip={pattern!r} matches no module. A pattern must match a whole name, "
                f"such as {list(names.values())[-1][0]!r}, and may hold * and ?"
            )
        skipped |= _with_children(matches)
    return skipped


def _heads(model: Any, names: Mapping[nn.Module, list[str]]) -> set[nn.Module]:
    declared = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return {*_matching(names, HEAD_PATTERN), *(each for each in names if each is declared)}


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """They are tiny, and an error in one sends tokens to other experts."""
    for parent in model.modules():
        for experts in parent.children():
            if is_experts(experts):
                count = len(experts.down_proj)  # type: ignore[arg-type]
                yield from (
                    child
                    for child in parent.children()
                    if isinstance(child, nn.Linear) and child.out_features == count
                )


def _never_called(model: nn.Module) -> Iterator[nn.Module]:
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoderLayer | nn.MultiheadAttention):
            yield from parent.children()  # At inference their weights go to one kernel.
        elif isinstance(parent, ParametrizationList):
            yield from parent.modules()


def _matching(names: Mapping[nn.Module, list[str]], pattern: str) -> list[nn.Module]:
    return [
        module
        for module, spellings in names.items()
        if any(name == pattern or fnmatchcase(name, pattern) for name in spellings if name)
    ]


def _with_children(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {inner for module in modules for inner in module.modules()}


def _own(module: nn.Module) -> Iterator[Tensor]:
    return module.parameters(recurse=False)
