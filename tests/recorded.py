"""Held-out models of the recorded sweeps, and a toy problem, for the tests of the search."""

from functools import cache

from autotune_model.cost_models.tables import SHIPPED_FOLDER, read_table
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.known_devices import known_device
from benchmarks.harness import held_out

H100 = known_device("h100")
BF16, TRITON, OURS = "bfloat16 gemm", "w4a16_nvfp4 gemm", "nvfp4 gemm"


@cache
def sweep(family, gpu="h100"):
    folder = SHIPPED_FOLDER if family == OURS else held_out.DATA
    return held_out.families(read_table(folder / f"{gpu}.parquet"))[family]


@cache
def models(family, gpu="h100", tables="h100"):
    return list(held_out.models(sweep(family, gpu), sweep(family, tables) if tables else None))


def tiled(tile_m, tile_n, split_k=1, **geometry):
    name = (tile_m, tile_n, split_k, *geometry.values())
    geometry = Geometry(tile_m, tile_n, 128, split_k=split_k, **geometry)
    return Candidate("toy", name, geometry, "toy", "1", compile_key=str(name))


TOYS = [tiled(m, n, split) for m in (16, 64, 128) for n in (64, 128, 256) for split in (1, 2, 4)]


class ToyBench:
    """``latency_us`` maps a candidate to its time, or to None if it fails."""

    def __init__(self, latency_us, wrong=(), compiled=()):
        self.latency_us, self.wrong = latency_us, wrong
        self.compiled = set(compiled)
        self.timed, self.hinted, self.checked = [], [], []

    def is_compiled(self, candidate):
        return candidate in self.compiled

    def compile_ahead(self, candidates):
        self.hinted += candidates

    def measure(self, candidate, best_us):
        self.timed.append(candidate)
        self.compiled.add(candidate)
        if (latency_us := self.latency_us(candidate)) is None:
            raise TacticFailedError("it does not launch")
        return [latency_us]

    def check(self, candidate):
        self.checked.append(candidate)
        return candidate not in self.wrong
