"""The processes of a ``torchrun`` job. Any other job has one, and needs no torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")

# A rank with little to do waits out the others' whole sweep. A dead rank ends the wait at once.
WAIT_LIMIT = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class Ranks:
    """Every rank must make the same calls to ``gather``, whatever its cache holds."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.count == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def peers(self, kind: object) -> list[int]:
        """The ranks of the same kind as this one, itself included."""
        return [rank for rank, theirs in enumerate(self.gather(kind)) if theirs == kind]

    def share(self, work: Sequence[T], peers: Sequence[int]) -> Sequence[T]:
        """This rank's part of a list that is the same on all its peers."""
        return work[peers.index(self.rank) :: len(peers)]


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks()
        return
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=WAIT_LIMIT)  # Only small Python objects travel.
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"]))
    finally:
        dist.destroy_process_group()
