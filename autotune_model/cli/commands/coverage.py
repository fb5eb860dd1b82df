"""``autotune-model coverage``: whether a cache has a pick for each layer and bucket of a model."""

import re
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from autotune_model.cli.caches import CACHE_HELP, Cache, gpu_words, open_cache
from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import OUTPUT_DTYPES
from autotune_model.cli.commands.gpu_job import add_layer_arguments, requested_layers, worker_gpu
from autotune_model.cli.text_table import format_table, printable
from autotune_model.hosts.cache_entries import HostCache, HostPick
from autotune_model.store.winner_file import Entry
from autotune_model.store.winners import WinnerCache
from autotune_model.tactics import settings
from autotune_model.tactics.buckets import token_buckets
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem, layer_of
from autotune_model.tuning.warmup import Layer

PACKINGS = (1, 2, 8, 16)  # Of a host's expert weights: values in an element of 1, 4 or 8 bytes.
# FlashInfer's file does not say which server called it.
PADDED_AS = {"TensorRT-LLM": ("trtllm",), "FlashInfer": (None, "vllm")}

_OUTPUT_DTYPE = re.compile(rf"torch\.({'|'.join(OUTPUT_DTYPES)})\b")


@dataclass(frozen=True, slots=True)
class Covered:
    layer: str
    n: int
    k: int
    missing: list[int]  # Buckets.


def add_arguments(parser: ArgumentParser) -> None:
    add_layer_arguments(parser)
    parser.add_argument("--cache", type=Path, help=f"{CACHE_HELP} (default: your own cache)")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--device", type=gpu_words, metavar="WORDS", help="of the GPU's name, if it holds several"
    )
    which.add_argument(
        "--here",
        action="store_true",
        help="count only what this machine's GPU and kernel versions would serve",
    )


def run(args: Namespace) -> Report:
    cache = open_cache(args.cache)
    if cache.host is None:
        setting, rows = _of_ours(cache, args)
    elif args.here:
        raise InputError(f"--here is for our own winners, and {cache.path} is {cache.host.host}'s")
    elif args.device and not args.device.search(cache.host.device_name):
        raise InputError(f"{cache.path} was written on {cache.host.device_name}")
    else:
        setting = f"{cache.host.host} {cache.host.version} on {cache.host.device_name}"
        args.caller = args.caller or "ops"
        padded = (requested_layers(args, host=each) for each in PADDED_AS[cache.host.host])
        rows = min((list(_of_host(cache.host, each, args)) for each in padded), key=_gaps)
    lacking = sum(bool(row.missing) for row in rows)
    cells = [(row.layer, row.n, row.k, " ".join(map(str, row.missing)) or "none") for row in rows]
    verdict = f"Not covered: {lacking} of {len(rows)} layers lack picks" if lacking else "Covered"
    split = f"TP {args.tp}, EP {args.ep}, up to {args.max_tokens:,} tokens"
    if cache.host is not None:
        split += f", {args.output_dtype or 'bfloat16'}"
    table = format_table(("layer", "N", "K", "missing M"), cells)
    data = {"covered": not lacking, "setting": setting, "layers": list(map(asdict, rows))}
    text = f"{table}\n\n{verdict} ({split}).\n{printable(f'{cache.path}: {setting}')}."
    return Report(data, text, exit_code=1 if lacking else 0)


def _of_ours(cache: Cache, args: Namespace) -> tuple[str, list[Covered]]:
    """A server has one set of backends and versions. Of those in the cache, the best counts."""
    entries = cache.entries if args.here else _asked_for(cache, args)
    installs = {(it.device_name, it.winner.allowed_backends, it.versions) for it in entries}
    if args.here:
        with worker_gpu(0, args.backends) as gpu:
            here = gpu.setup
        installs = {(here.device.name, here.allowed_backends, tuple(here.versions.items()))}
    if len(devices := sorted({name for name, _, _ in installs})) > 1:
        raise InputError(f"give --device: {cache.path} holds {', '.join(devices)}")
    layers = requested_layers(args, known_device(devices[0]) if devices else None)
    found = []
    for name, allowed, versions in sorted(installs):
        served = WinnerCache(cache.path.parent, name, settings.timing_mode(), dict(versions))
        tuned_at = defaultdict(set)
        for entry in entries:
            if entry.winner.allowed_backends == allowed and not served.miss(entry):
                tuned_at[layer_of(entry.winner.problem)].add(entry.winner.problem.m)
        setting = f"{name}, among {', '.join(allowed)}, with {', '.join(map(' '.join, versions))}"
        found.append((setting, [_covered(it, tuned_at[it.problem], it.max_rows) for it in layers]))
    nothing = "no winner applies", [_covered(each, (), each.max_rows) for each in layers]
    return min(found, key=lambda each: _gaps(each[1]), default=nothing)


def _gaps(rows: Sequence[Covered]) -> int:
    return sum(len(row.missing) for row in rows)


def _asked_for(cache: Cache, args: Namespace) -> list[Entry]:
    backends = args.backends and tuple(sorted(set(_names(args.backends))))
    return [
        each
        for each in cache.entries
        if (not args.device or args.device.search(each.device_name))
        and (not backends or each.winner.allowed_backends == backends)
    ]


def _of_host(cache: HostCache, layers: Sequence[Layer], args: Namespace) -> Iterator[Covered]:
    """A host serves M from the power of two at or below it, and each rank reads its own section."""
    top_bucket = 1 << args.max_tokens.bit_length() - 1
    for layer in layers:
        by_section = defaultdict(set)
        for pick in cache.picks:
            if _is_of(pick, layer.problem) and _has_settings(pick, layer.problem, args.backends):
                by_section[pick.section].add(pick.m)
        of_ranks = (by_section[f"rank_{rank}"] for rank in range(max(args.tp, args.ep)))
        held = by_section[""] | by_section["shared"] | set.intersection(*of_ranks)
        yield _covered(layer, held, top_bucket)


def _is_of(pick: HostPick, layer: Problem) -> bool:
    """An op for experts is known by an input with the shape of their weights."""
    if layer.groups == 1:
        gemm = pick.gemm
        return gemm is not None and (gemm.n, gemm.k, gemm.groups) == (layer.n, layer.k, 1)
    return any((layer.groups, layer.n, layer.k // each) in pick.shapes for each in PACKINGS)


def _has_settings(pick: HostPick, layer: Problem, backends: str | None) -> bool:
    """Whichever of the output's dtype and the allowed backends, in order, the host's key names."""
    dtypes = _OUTPUT_DTYPE.findall(pick.settings)
    if dtypes and layer.output_dtype not in dtypes:
        return False
    listed = re.findall(r"'(\w+)'", pick.settings) if pick.gemm else []
    return not backends or pick.tactic[0] not in listed or listed == _names(backends)


def _names(backends: str) -> list[str]:
    return backends.replace(",", " ").split()


def _covered(layer: Layer, held: Collection[int], max_rows: int) -> Covered:
    """The last bucket may be no power of two, and then any larger one does for it."""
    missing = [
        m
        for m in token_buckets(max_rows)
        if m not in held and (m.bit_count() == 1 or m > max(held, default=0))
    ]
    return Covered(layer.name, layer.problem.n, layer.problem.k, missing)
