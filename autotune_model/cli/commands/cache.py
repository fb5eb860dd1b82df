"""``autotune-model cache``: list, compare, merge, export and prune saved winners."""

import logging
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import positive_float
from autotune_model.cli.text_table import format_table, printable
from autotune_model.store import upkeep as cache_upkeep
from autotune_model.store.winner_file import FILE_NAME, Entry, as_line, as_record, read_entries
from autotune_model.tactics import settings
from autotune_model.tactics.errors import InputError

logger = logging.getLogger(__name__)

DAY_S = 86_400
CACHE_HELP = "a cache folder or an exported file"
CONTEST_COLUMNS = ("device", "timing", "problem", "n", "k", "m")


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
    merge = add("merge", _merge, "add other caches' winners to your own")
    merge.add_argument("sources", nargs="+", type=Path, metavar="CACHE", help=CACHE_HELP)
    export = add("export", _export, "write your winners to one file")
    export.add_argument("file", type=Path, metavar="FILE", help="the JSON Lines file to write")
    _add_filters(export)
    prune = add("prune", _prune, "drop damaged and overruled lines, and what the filters match")
    _add_filters(prune)
    prune.add_argument("--dry-run", action="store_true", help="count, and change nothing")


def run(args: Namespace) -> Report:
    report: Report = args.action(args)
    return report


def _add_filters(parser: ArgumentParser) -> None:
    filters = parser.add_argument_group("filters", "An entry must match all that are given.")
    filters.add_argument("--device", metavar="TEXT", help="its GPU's name holds TEXT, in any case")
    filters.add_argument("--backend", metavar="NAME", help="this backend won")
    filters.add_argument(
        "--older-than", type=positive_float, metavar="DAYS", help="it was saved before then"
    )
    filters.add_argument(
        "--superseded", action="store_true", help="it was tuned again later, with other versions"
    )


def _matching(entries: Sequence[Entry], args: Namespace) -> list[Entry]:
    newest = cache_upkeep.newest(entries) if args.superseded else {}
    now_s = time.time()
    return [
        entry
        for entry in entries
        if (not args.device or args.device.lower() in entry.device_name.lower())
        and (not args.backend or args.backend == entry.winner.tactic[0])
        and (not args.older_than or entry.saved_at_s < now_s - args.older_than * DAY_S)
        and (not args.superseded or newest[entry.contest] is not entry)
    ]


def _list(args: Namespace) -> Report:
    entries = sorted(_matching(_read(args.cache), args), key=_contest_cells)
    path = str(_file(args.cache))
    total = printable(f"{len(entries):,} winners in {path}")
    # For a large cache each form takes a noticeable time, so only the one asked for is made.
    if args.json or not entries:
        return Report({"path": path, "entries": [as_record(entry) for entry in entries]}, total)
    now_s = time.time()
    table = format_table(
        (*CONTEST_COLUMNS, "tactic", "latency_us", "version", "days_old"),
        (
            (
                *_contest_cells(entry),
                *_winner_cells(entry),
                dict(entry.versions).get(entry.winner.tactic[0]),
                int((now_s - entry.saved_at_s) / DAY_S),
            )
            for entry in entries
        ),
    )
    return Report({}, f"{table}\n{total}")


def _diff(args: Namespace) -> Report:
    found = cache_upkeep.compare(_read(args.first), _read(args.second))
    data = {
        "changed": [{"first": as_record(a), "second": as_record(b)} for a, b in found.changed],
        "only_first": [as_record(entry) for entry in found.only_first],
        "only_second": [as_record(entry) for entry in found.only_second],
        "same": found.same,
    }
    rows = [
        *((*_contest_cells(a), *_winner_cells(a), *_winner_cells(b)) for a, b in found.changed),
        *((*_contest_cells(a), *_winner_cells(a), None, None) for a in found.only_first),
        *((*_contest_cells(b), None, None, *_winner_cells(b)) for b in found.only_second),
    ]
    header = (*CONTEST_COLUMNS, "first", "latency_us", "second", "latency_us")
    total = (
        f"{found.same:,} the same, {len(found.changed):,} changed, {len(found.only_first):,} only "
        f"in the first, {len(found.only_second):,} only in the second"
    )
    return Report(data, f"{format_table(header, rows)}\n{total}" if rows else total)


def _merge(args: Namespace) -> Report:
    incoming = [entry for source in args.sources for entry in _read(source)]
    path = _file(None)
    added = cache_upkeep.merge(path, incoming)
    data = {"path": str(path), "read": len(incoming), "added": added}
    return Report(data, f"Added {added:,} of {len(incoming):,} winners to {path}")


def _export(args: Namespace) -> Report:
    if args.file.resolve() == _file(None).resolve():
        raise InputError(f"{args.file} is the cache itself; name another file")
    entries = _matching(_read(None), args)
    if not entries:
        raise InputError(f"{_file(None)} has no winners to export, or none match the filters")
    args.file.write_bytes(b"".join(as_line(entry) for entry in entries))
    data = {"path": str(args.file), "exported": len(entries)}
    return Report(data, f"Wrote {len(entries):,} winners to {args.file}")


def _prune(args: Namespace) -> Report:
    def keep(entries: Sequence[Entry]) -> list[Entry]:
        has_filter = args.device or args.backend or args.older_than or args.superseded
        unwanted = set(_matching(entries, args) if has_filter else ())
        return [entry for entry in entries if entry not in unwanted]

    pruned = cache_upkeep.prune(_file(None), keep, args.dry_run)
    text = (
        f"{'Would remove' if args.dry_run else 'Removed'} {pruned.removed:,} winners, "
        f"{pruned.replaced:,} overruled lines and {pruned.damaged:,} damaged ones, "
        f"leaving {pruned.kept:,} winners"
    )
    return Report({**asdict(pruned), "dry_run": args.dry_run}, text)


def _file(cache: Path | None) -> Path:
    """None is the user's own cache. A folder may be a cache folder, or the winners one in it."""
    if cache is None:
        return settings.winners_dir() / FILE_NAME
    if (cache / FILE_NAME).exists():
        return cache / FILE_NAME
    return cache / settings.winners_dir().name / FILE_NAME if cache.is_dir() else cache


def _read(cache: Path | None) -> list[Entry]:
    path = _file(cache)
    if cache is None and not path.exists():
        return []
    contents = read_entries(path)
    faults = contents.damaged + [f"{path}: another format version"] * len(contents.other_formats)
    if faults and cache is not None and not contents.entries:
        raise InputError(f"no winners can be read from {faults[0]}")
    if faults:
        logger.warning("Skipped %d lines, such as %s", len(faults), printable(faults[0]))
    return contents.entries


def _contest_cells(entry: Entry) -> tuple[str, str, str, int, int, int]:
    problem = entry.winner.problem
    groups = [f"x{problem.groups}"] if problem.groups > 1 else []
    kind = " ".join([problem.op, *groups, f"{problem.dtype}>{problem.output_dtype}", *problem.form])
    return entry.device_name, entry.timing_mode, kind, problem.n, problem.k, problem.m


def _winner_cells(entry: Entry) -> tuple[str, float | None]:
    backend, sub_tactic = entry.winner.tactic
    return f"{backend} {sub_tactic!r}", entry.winner.latency_us
