"""Takes a launcher's steps on every rank of a tuning group. Only rank 0 decides."""

import logging
from typing import Any

logger = logging.getLogger(__package__)


class Ranks:
    """Ranks differ in tables, stored timings and compiled kernels, so their searches would too.

    With no ``group`` there is one rank.
    """

    def __init__(self, launcher: object, group: Any = None) -> None:
        self._launcher = launcher
        self._group = group

    @property
    def is_leader(self) -> bool:
        return self._group is None or bool(self._group.rank() == 0)

    def run(self, step: str, *arguments: object) -> list[Any]:
        """The result of each rank, this one's first. Empty if the step raised on any."""
        self._broadcast((step, arguments))
        return self._take(step, arguments)

    def conclude(self, result: object) -> None:
        self._broadcast((None, result))

    def follow(self) -> Any:
        """Until rank 0 concludes."""
        while (order := self._broadcast(None))[0] is not None:
            self._take(*order)
        return order[1]

    def _take(self, step: str, arguments: tuple[object, ...]) -> list[Any]:
        try:
            result = (getattr(self._launcher, step)(*arguments),)
        except Exception:  # Every rank must reach the collective.
            logger.debug("%s failed", step, exc_info=True)
            result = None
        results = all_gathered(result, self._group)
        return [] if None in results else [each for (each,) in results]

    def _broadcast(self, order: Any) -> Any:
        if self._group is None:
            return order
        import torch.distributed as dist

        orders = [order]
        dist.broadcast_object_list(orders, dist.get_global_rank(self._group, 0), self._group)
        return orders[0]


def all_gathered(value: object, group: Any) -> list[Any]:
    if group is None:
        return [value]
    import torch.distributed as dist

    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values
