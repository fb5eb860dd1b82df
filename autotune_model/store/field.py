"""Which tactics a winner was compared with, in a form small enough for each line of the cache."""

import zlib
from base64 import b64encode
from collections.abc import Iterable
from functools import lru_cache

from autotune_model.tactics.candidate import Candidate

# The sorted marks of its tactics, joined. Empty where it is not known.
Field = str
MARK_LENGTH = 4  # 24 bits: among 200 tactics, a new one passes for an old one once in 80,000.


def mark_of(candidate: Candidate) -> str:
    """A tactic whose kernels have changed is a new rival."""
    digest = zlib.crc32(repr((candidate.tactic, candidate.version)).encode())
    return b64encode(digest.to_bytes(4, "big")[:3]).decode()


@lru_cache(maxsize=256)
def marks_in(field: Field) -> frozenset[str]:
    return frozenset(field[at : at + MARK_LENGTH] for at in range(0, len(field), MARK_LENGTH))


def field_of(candidates: Iterable[Candidate], earlier: Field = "") -> Field:
    return "".join(sorted(marks_in(earlier).union(map(mark_of, candidates))))


def is_wider(field: Field, other: Field) -> bool:
    return len(field) > len(other) > 0 and marks_in(field) > marks_in(other)
