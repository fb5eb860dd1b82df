"""The report's HTML: headline figures, the charts, and a table of every pick."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from autotune_model.cli.report import charts
from autotune_model.cli.report.result import LIBRARY_ORDER, Op, Result, Tuned
from autotune_model.cli.text_table import format_cell

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2530; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem } h2 { font-size: 1.15rem; margin: 2.2rem 0 0 }
p, dt { color: #55606c; margin: .2rem 0 .6rem }
svg { width: 100%; min-width: 36rem; height: auto } .wide { overflow-x: auto }
dl { display: flex; flex-wrap: wrap; gap: .8rem }
dl div { flex: 1 1 9rem; background: #f2f5f8; border-radius: 6px; padding: .6rem .9rem }
dt { font-size: .85rem; margin: 0 } dd { font-size: 1.4rem; font-weight: 600; margin: 0 }
summary { cursor: pointer; margin: 2rem 0 .5rem; font-weight: 600 }
table { border-collapse: collapse; width: 100%; font-size: .85rem; white-space: nowrap }
th, td { padding: .15rem .6rem; border-bottom: 1px solid #e6e6e6; text-align: left }
details tr > :is(:nth-child(2), :nth-child(n+5)) { text-align: right }
td { font-variant-numeric: tabular-nums }
"""
FLATTERED = " The perf tables hold {:,} of these very problems, which flatters autotune-model."
ONE_LIBRARY = " The library's order reaches only the tactics that cuBLASLt or cuDNN ranks."
COLUMNS = ("Layer", "M", "Backend", "Tactic", "Latency (µs)", "Timings", "Tactics", "Regret (%)")


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    caption: str
    svg: str


def draw_charts(result: Result) -> Iterator[Chart]:
    """Those that the result has data for, the most telling first."""
    if audits := [(op.name, op.audit) for op in result.ops if op.audit]:
        yield Chart(
            "Our search beside the full sweep",
            "Both were measured. Regret is how much slower our pick is than the sweep's best, and "
            "the noise is how far a second timing of that best was from the first.",
            charts.audited_ops(result.host, audits[: charts.MAX_LAYERS_DRAWN]),
        )
    if result.curves:
        yield Chart(
            "Regret against timings spent",
            "Regret is how much slower the chosen tactic is than the best one of a full sweep."
            + (ONE_LIBRARY if LIBRARY_ORDER in result.curves else "")
            + (FLATTERED.format(result.problems_in_tables) if result.problems_in_tables else ""),
            charts.regret_against_timings(result.curves),
        )
    if result.problems:
        hidden = len({problem.layer for problem in result.problems}) - charts.MAX_LAYERS_DRAWN
        yield Chart(
            "The winning backend",
            "A square for each layer and M. Where one backend wins them all, a change of colour "
            "is a change of tactic."
            + (f" {hidden:,} more layers are in the table only." if hidden > 0 else ""),
            charts.winners_over_tokens(result.problems),
        )
    if timings := [timing for problem in result.problems for timing in problem.timings]:
        error = statistics.median(abs(each.predicted_us / each.measured_us - 1) for each in timings)
        yield Chart(
            "Predicted against measured",
            f"Each timing, and the prediction made before it. The median error is {error:.1%}.",
            charts.predicted_against_measured(result.problems),
        )
    if any(result.seconds.values()):
        caption = "A replay compiles and runs no kernel, so this is the tuner's own time."
        yield Chart(
            "Where the time went",
            caption if result.regret else "",
            charts.time_spent(result.seconds),
        )


def render_page(result: Result, drawn: Sequence[Chart]) -> str:
    kind = "Replay of a recorded sweep" if result.regret or result.curves else "Warm-up"
    kind = f"Picks saved by {result.cache_of}" if result.cache_of else kind
    if result.host:
        kind = f"{'Audit' if result.problems else 'Summary'} of the plugin in {result.host}"
    title = escape(f"{kind}: {result.device}" if result.device else kind)
    figures = "".join(
        f"<div><dt>{name}</dt><dd>{text}</dd></div>" for name, text in _figures(result)
    )
    sections = "".join(
        f'<h2>{chart.title}</h2><p>{chart.caption}</p><div class="wide">{chart.svg}</div>\n'
        for chart in drawn
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<title>{title}</title><style>{STYLE}</style></head>
<body><h1>{title}</h1>
<dl>{figures}</dl>
{_errors(result.errors)}{_ops(result.ops)}{sections}{_picks(result.problems)}
</body></html>
"""


def _figures(result: Result) -> Iterator[tuple[str, str]]:
    if not result.problems:
        return
    yield "Problems", f"{len(result.problems):,}"
    if result.cache_of:
        yield "Layers", f"{len({problem.layer for problem in result.problems}):,}"
        tactics = {(problem.backend, problem.sub_tactic) for problem in result.problems}
        yield "Tactics picked", f"{len(tactics):,}"
        return
    if audits := [op.audit for op in result.ops if op.audit]:
        yield "Our search", f"{sum(each.search_s for each in audits):,.1f} s"
        yield "The full sweep", f"{sum(each.sweep_s for each in audits):,.1f} s"
    else:
        yield from _counts(result.problems)
    if result.regret:
        yield "Mean regret", f"{result.regret.mean_pct:.2f}%"
        yield "Worst regret", f"{result.regret.worst_pct:.1f}%"
    else:
        yield "Time", f"{sum(result.seconds.values()):,.1f} s"


def _counts(problems: Sequence[Tuned]) -> Iterator[tuple[str, str]]:
    yield "Timings", f"{sum(problem.timed or 0 for problem in problems):,}"
    if full_sweep := sum(problem.candidates or 0 for problem in problems):
        yield "In a full sweep", f"{full_sweep:,}"


def _errors(errors: Mapping[str, str]) -> str:
    items = "".join(f"<li>{escape(name)}: {escape(error)}</li>" for name, error in errors.items())
    return f"<h2>Not tuned</h2><ul>{items}</ul>" if items else ""


def _ops(ops: Sequence[Op]) -> str:
    """With the columns that any op has a value for."""
    columns: dict[str, list[object]] = {
        "Op": [op.name for op in ops],
        "Seconds": [op.seconds for op in ops],
        "Tactics tried": [
            f"{op.tried:,} of {op.tactics:,}" if op.tried and op.tactics else None for op in ops
        ],
        "Seconds saved, estimated": [op.estimated_saved_s for op in ops],
        "Expected regret (%)": [op.expected_regret_pct for op in ops],
        "Left to the host, as": [op.left_alone or None for op in ops],
    }
    known = {name: cells for name, cells in columns.items() if set(cells) - {None}}
    return f"<h2>Ops</h2>{_table(known, zip(*known.values(), strict=True))}" if ops else ""


def _picks(problems: Sequence[Tuned]) -> str:
    rows = [
        (
            *(it.layer, it.m, it.backend, it.sub_tactic),
            *(it.latency_us, it.timed, it.candidates, it.regret_pct),
        )
        for it in problems
    ]
    return (
        f"<details><summary>Every pick</summary>{_table(COLUMNS, rows)}</details>" if rows else ""
    )


def _table(columns: Iterable[str], rows: Iterable[Sequence[object]]) -> str:
    header = "".join(f"<th>{column}</th>" for column in columns)
    body = "\n".join(
        "<tr>" + "".join(f"<td>{escape(format_cell(value))}</td>" for value in row) + "</tr>"
        for row in rows
    )
    return f'<div class="wide"><table><tr>{header}</tr>\n{body}</table></div>'
