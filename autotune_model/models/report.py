"""What a conversion did, in bytes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn
from tqdm import tqdm

OTHER = "no linear layer or experts that we know"


class Converted(NamedTuple):
    bytes_before: int
    bytes_after: int


class Left(NamedTuple):
    bytes: int
    reason: str


@dataclass(frozen=True, slots=True)
class Report:
    """By module name. A tensor that modules share counts for the first of them."""

    converted: dict[str, Converted]
    left: dict[str, Left]
    shared_inputs: list[tuple[str, ...]]  # The layers of each are one GEMM.

    @property
    def bytes_before(self) -> int:
        return self.bytes_left + sum(each.bytes_before for each in self.converted.values())

    @property
    def bytes_after(self) -> int:
        return self.bytes_left + sum(each.bytes_after for each in self.converted.values())

    @property
    def bytes_left(self) -> int:
        return sum(each.bytes for each in self.left.values())

    def __str__(self) -> str:
        before, after = self.bytes_before - self.bytes_left, self.bytes_after - self.bytes_left
        lines = [
            f"Converted {len(self.converted)} modules, {before / (self.bytes_before or 1):.0%} of "
            f"the model: {_size(before)} became {_size(after)}. "
            f"{sum(map(len, self.shared_inputs))} of them run as {len(self.shared_inputs)} GEMMs."
        ]
        by_reason = defaultdict(dict[str, int])  # type: ignore[var-annotated]
        for name, (size, reason) in self.left.items():
            by_reason[reason][name] = size
        for reason, sizes in sorted(by_reason.items(), key=lambda item: -sum(item[1].values())):
            largest = max(sizes, key=sizes.__getitem__) or "the model itself"
            others = f" and {len(sizes) - 1} more" if len(sizes) > 1 else ""
            lines.append(f"Left {_size(sum(sizes.values()))} in {largest}{others}: {reason}")
        return "\n".join(lines)


class ByteCounter:
    """Counts each tensor once."""

    def __init__(self) -> None:
        self._seen: dict[int, Tensor] = {}

    def of(self, module: nn.Module, recurse: bool = True) -> int:
        return self._new([*module.parameters(recurse), *module.buffers(recurse)])

    def _new(self, tensors: Iterable[Tensor]) -> int:
        new = {id(each): each for each in tensors if id(each) not in self._seen}
        self._seen |= new
        return sum(each.nbytes for each in new.values() if not nn.parameter.is_lazy(each))


def _size(count: int) -> str:
    return str(tqdm.format_sizeof(count, "B"))
