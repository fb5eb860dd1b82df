"""``autotune-model cache``: list, compare, merge, export and prune saved winners."""

import logging
import time
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune_model.cli.caches import CACHE_HELP, gpu_words, open_cache, own_file, timings_dir_of
from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import positive_float
from autotune_model.cli.labels import kind_of, tactic_label
from autotune_model.cli.text_table import format_table, printable
from autotune_model.store import upkeep
from autotune_model.store.winner_file import (
    Contents,
    Entry,
    ShippedTimings,
    as_record,
    best_entries,
    collector_paused,
    write_contents,
)
from autotune_model.tactics import settings
from autotune_model.tactics.errors import InputError

logger = logging.getLogger(__name__)

DAY_S = 86_400
PROBLEM_COLUMNS = ("device", "timing", "problem", "n", "k", "m")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Your own cache is the folder in AUTOTUNE_MODEL_CACHE_DIR, if that is set."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, action: Callable[[Namespace], Report], summary: str) -> ArgumentParser:
        subparser = actions.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser

    own_or_named = f"{CACHE_HELP} (default: your own cache)"
    listing = add("list", _list, "show the saved winners")
    listing.add_argument("cache", nargs="?", type=Path, metavar="CACHE", help=own_or_named)
    _add_filters(listing)
    diff = add("diff", _diff, "show where two caches disagree")
    diff.add_argument("first", type=Path, metavar="FIRST", help=CACHE_HELP)
    diff.add_argument("second", nargs="?", type=Path, metavar="SECOND", help=own_or_named)
    diff.add_argument("--exit-code", action="store_true", help="exit with 1 if they differ")
    merge = add("merge", _merge, "add other caches' winners and timings to your own")
    merge.add_argument(
        "sources", nargs="+", type=Path, metavar="CACHE", help="a cache folder or an exported file"
    )
    export = add("export", _export, "write your winners and timings to one file")
    export.add_argument("file", type=Path, metavar="FILE", help="the JSON Lines file to write")
    export.add_argument("--no-timings", action="store_true", help="write only the winners")
    _add_filters(export)
    prune = add("prune", _prune, "drop damaged and overruled lines, and what the filters match")
    _add_filters(prune)
    prune.add_argument("--dry-run", action="store_true", help="count, and change nothing")


@collector_paused()
def run(args: Namespace) -> Report:
    report: Report = args.action(args)
    return report


class _Once(Action):
    """If the last of two values won, a prune could drop more than both filters match."""

    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"{flag} may be given only once")
        setattr(args, self.dest, value)


def _add_filters(parser: ArgumentParser) -> None:
    filters = parser.add_argument_group("filters", "An entry must match all that are given.")
    filters.add_argument(
        "--device",
        action=_Once,
        type=gpu_words,
        metavar="WORDS",
        help="its GPU's name has these whole words",
    )
    filters.add_argument(
        "--backend", action=_Once, type=_name, metavar="NAME", help="this backend won"
    )
    filters.add_argument(
        "--older-than",
        action=_Once,
        type=positive_float,
        metavar="DAYS",
        help="it was saved before then",
    )
    filters.add_argument(
        "--superseded", action="store_true", help="it was tuned again later, with other versions"
    )


def _name(text: str) -> str:
    """An unset shell variable must not pass for no filter."""
    if not text.strip():
        raise ArgumentTypeError("expected a name, got nothing")
    return text.strip()


def _matching(entries: Sequence[Entry], args: Namespace) -> list[Entry]:
    best = best_entries(entries) if args.superseded else {}
    now_s = time.time()
    return [
        entry
        for entry in entries
        if (not args.device or args.device.search(entry.device_name))
        and (not args.backend or args.backend == entry.winner.tactic[0])
        and (not args.older_than or entry.saved_at_s < now_s - args.older_than * DAY_S)
        and (not args.superseded or best[entry.lookup_key] is not entry)
    ]


def _list(args: Namespace) -> Report:
    cache = open_cache(args.cache)
    entries = sorted(_matching(cache.entries, args), key=_place)
    total = printable(f"{len(entries):,} winners in {cache.path}")
    # For a large cache each form takes a noticeable time, so only the one asked for is made.
    if args.json or not entries:
        if args.cache is None and not cache.entries and settings.timings_dir().is_dir():
            total += ". A host keeps its picks in its own cache file, which this can also list."
        records = [as_record(entry) for entry in entries]
        return Report({"path": str(cache.path), "entries": records}, total)
    now_s = time.time()
    table = format_table(
        (*PROBLEM_COLUMNS, "tactic", "latency_us", "version", "days_old"),
        (
            (
                *_problem_cells(entry),
                *_winner_cells(entry),
                entry.version,
                int((now_s - entry.saved_at_s) / DAY_S),
            )
            for entry in entries
        ),
    )
    return Report({}, f"{table}\n{total}")


def _diff(args: Namespace) -> Report:
    first, second = open_cache(args.first), open_cache(args.second)
    kinds = [each.host.host if each.host else "autotune-model" for each in (first, second)]
    if kinds[0] != kinds[1]:
        raise InputError(
            f"{first.path} is {kinds[0]}'s and {second.path} is {kinds[1]}'s: name two of a kind"
        )
    found = upkeep.compare(first.entries, second.entries)
    data = {
        "changed": [{"first": as_record(a), "second": as_record(b)} for a, b in found.changed],
        "other_version": [
            {"first": as_record(a), "second": as_record(b)} for a, b in found.other_version
        ],
        "only_first": [as_record(entry) for entry in found.only_first],
        "only_second": [as_record(entry) for entry in found.only_second],
        "same": found.same,
    }
    rows = [
        *(
            (*_problem_cells(a), *_winner_cells(a, b), *_winner_cells(b, a))
            for a, b in (*found.changed, *found.other_version)
        ),
        *((*_problem_cells(a), *_winner_cells(a), None, None) for a in found.only_first),
        *((*_problem_cells(b), None, None, *_winner_cells(b)) for b in found.only_second),
    ]
    header = (*PROBLEM_COLUMNS, "first", "latency_us", "second", "latency_us")
    total = (
        f"{found.same:,} the same, {len(found.changed):,} changed, {len(found.other_version):,} of "
        f"another version, {len(found.only_first):,} only in the first, "
        f"{len(found.only_second):,} only in the second"
    )
    text = f"{format_table(header, rows)}\n{total}" if rows else total
    return Report(data, text, exit_code=1 if rows and args.exit_code else 0)


def _merge(args: Namespace) -> Report:
    incoming: list[Entry] = []
    timings: list[tuple[Path, ShippedTimings]] = []
    for source in args.sources:
        cache = open_cache(source)
        if cache.host is not None:
            raise InputError(f"{source} is {cache.host.host}'s own cache: give it to that host")
        incoming += cache.entries
        shipped = _stored_timings(source) if source.is_dir() else cache.timings
        timings += [(source, each) for each in shipped]
    new_timings = _add_timings(timings) if timings else 0
    merged = upkeep.merge(own_file(), incoming)
    data = {"path": str(own_file()), "read": len(incoming), **asdict(merged)}
    text = (
        f"Of {len(incoming):,} winners, added {merged.added:,} to {own_file()}, and replaced "
        f"{merged.replaced:,} there. Added {new_timings:,} timings."
    )
    return Report(data | {"timings": new_timings}, printable(text))


def _add_timings(timings: Sequence[tuple[Path, ShippedTimings]]) -> int:
    # Only a cache with timings waits for pyarrow.
    from autotune_model.cost_models.tables import read_table
    from autotune_model.cost_models.timing_store import add_new_rows

    tables = []
    for source, each in timings:
        try:
            taken_at_ns = int(1e9 * min(each.saved_at_s, time.time()))
            tables.append((read_table(source, each.parquet), taken_at_ns))
        except InputError as error:
            logger.warning("Skipped some timings of %s", printable(str(error)))
    return add_new_rows(settings.timings_dir(), tables)


def _stored_timings(
    cache: Path | None, of_gpu: Callable[[str], object] = bool
) -> Iterator[ShippedTimings]:
    for path in sorted(timings_dir_of(cache).glob("*/*.parquet")):
        if of_gpu(path.parent.name):
            with suppress(FileNotFoundError):  # Another process has just merged it.
                yield ShippedTimings(path.read_bytes(), path.stat().st_mtime)


def _export(args: Namespace) -> Report:
    if args.file.exists() and own_file().exists() and args.file.samefile(own_file()):
        raise InputError(f"{args.file} is the cache itself; name another file")
    everything = open_cache(None).entries
    entries = _matching(everything, args)
    of_gpu = args.device.search if args.device else bool
    timings = [] if args.no_timings else list(_stored_timings(None, of_gpu))
    picks_winners = args.backend or args.older_than or args.superseded
    if not entries and (picks_winners or not timings):
        raise InputError(f"{own_file()} has no winners to export, or none match the filters")
    write_contents(args.file, Contents(entries, timings))
    data = {"path": str(args.file), "exported": len(entries), "timing_files": len(timings)}
    text = f"Wrote {len(entries):,} winners and {len(timings):,} files of timings to {args.file}"
    return Report(data, printable(text))


def _prune(args: Namespace) -> Report:
    def keep(entries: Sequence[Entry]) -> list[Entry]:
        has_filter = args.device or args.backend or args.older_than or args.superseded
        unwanted = set(map(id, _matching(entries, args) if has_filter else ()))
        return [entry for entry in entries if id(entry) not in unwanted]

    pruned = upkeep.prune(own_file(), keep, args.dry_run)
    text = (
        f"{'Would remove' if args.dry_run else 'Removed'} {pruned.removed:,} winners, "
        f"{pruned.replaced:,} overruled lines and {pruned.damaged:,} damaged ones, "
        f"leaving {pruned.kept:,} winners"
    )
    return Report({**asdict(pruned), "dry_run": args.dry_run}, text)


def _place(entry: Entry) -> tuple[Any, ...]:
    """Layer by layer, each in ascending M."""
    it = entry.winner.problem
    kind = it.op, it.groups, it.dtype, it.output_dtype, it.form, it.sizes
    return entry.device_name, entry.timing_mode, *kind, it.n, it.k, it.m


def _problem_cells(entry: Entry) -> tuple[str, str, str, int | None, int | None, int]:
    problem = entry.winner.problem
    sizes = (problem.n or None, problem.k or None, problem.m)
    return entry.device_name, entry.timing_mode, kind_of(problem), *sizes


def _winner_cells(entry: Entry, other: Entry | None = None) -> tuple[str, float | None]:
    """With the version, if the other entry has the same backend's in another."""
    label = tactic_label(entry.winner.tactic)
    if other:
        # A host has one version for all its runners.
        there = (
            other.version if other.host_key else dict(other.versions).get(entry.winner.tactic[0])
        )
        label += f" (version {entry.version})" * (there != entry.version)
    return label, entry.winner.latency_us
