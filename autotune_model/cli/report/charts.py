"""Each chart of the report, as SVG text."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from autotune_model.cli.report.result import OURS, Audit, RegretPoint, Tuned

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777")
WIDTH_INCHES = 9.0
MAX_VECTOR_POINTS = 1000  # More are drawn as one image, which keeps the page small.
MAX_LAYERS_DRAWN = 100
MAX_LABEL_DRAWN = 64

_ON_A_SQUARE = {"size": 6, "color": "w", "ha": "center", "va": "center", "in_layout": False}
_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,g}")


def regret_against_timings(curves: Mapping[str, Sequence[RegretPoint]]) -> str:
    with _drawing(height_inches=4.0) as figure:
        mean_axes, worst_axes = figure.subplots(1, 2)
        for (name, points), color in zip(curves.items(), cycle(COLORS)):
            is_ours = name.startswith(OURS)
            style = {"color": color, "linewidth": 2.5 if is_ours else 1.2, "zorder": 2 + is_ours}
            style |= {"marker": "o", "markersize": 7 if is_ours else 4, "clip_on": False}
            timings = [point.timings for point in points]
            mean_axes.plot(
                timings, [point.mean_pct for point in points], label=_shortened(name), **style
            )
            worst_axes.plot(timings, [point.worst_pct for point in points], **style)
        for axes, title, smallest_pct in ((mean_axes, "Mean", 0.1), (worst_axes, "Worst", 1)):
            axes.set_title(f"{title} regret (lower is better)")
            axes.set_xlabel("Timings a problem")
            # Both axes are logarithmic except near zero, for no timings and for an exact pick.
            axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
            axes.set_xlim(0, 1.2 * max(axes.dataLim.xmax, 1))
            axes.xaxis.set_major_formatter(_PLAIN_NUMBERS)
            axes.set_yscale("symlog", linthresh=smallest_pct, linscale=0.4)
            axes.set_ylim(0, 2 * max(axes.dataLim.ymax, smallest_pct))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}%"))
        figure.legend(loc="outside lower center", ncols=3)
        return _svg(figure)


def audited_ops(host: str, audits: Sequence[tuple[str, Audit]]) -> str:
    panels = {
        "Seconds to tune": {OURS: "search_s", f"{_shortened(host)}'s sweep": "sweep_s"},
        "Regret (%)": {
            "mean": "mean_regret_pct",
            "worst": "worst_regret_pct",
            "the timer's noise": "mean_noise_pct",
        },
    }
    colors = iter(COLORS)
    with _drawing(height_inches=1.2 + 0.6 * len(audits)) as figure:
        both = figure.subplots(1, 2, sharey=True)
        for axes, (title, series) in zip(both, panels.items(), strict=True):
            height = 0.8 / len(series)
            for at, (label, field) in enumerate(series.items()):
                rows = [row - 0.4 + (at + 0.5) * height for row in range(len(audits))]
                values = [getattr(audit, field) for _, audit in audits]
                bars = axes.barh(rows, values, height, color=next(colors), label=label)
                axes.bar_label(bars, fmt="%.2f", padding=3, size=9)
            axes.set_title(title)
            axes.set_xlim(0, 1.2 * max(axes.dataLim.xmax, 1))
            axes.grid(visible=False)
        _label_rows(both[0], [name for name, _ in audits])
        figure.legend(loc="outside lower center", ncols=5)
        return _svg(figure)


def predicted_against_measured(problems: Sequence[Tuned]) -> str:
    timings = [timing for problem in problems for timing in problem.timings]
    with _drawing(height_inches=4.6) as figure:
        axes = figure.subplots()
        for backend, color in _backend_colors(problems).items():
            if own := [timing for timing in timings if timing.backend == backend]:
                axes.scatter(
                    [timing.measured_us for timing in own],
                    [timing.predicted_us for timing in own],
                    s=12,
                    color=color,
                    alpha=0.6,
                    linewidths=0,
                    label=_shortened(backend),
                    rasterized=len(timings) > MAX_VECTOR_POINTS,
                )
        ends = [pick(timing.measured_us for timing in timings) for pick in (min, max)]
        axes.plot(ends, ends, color="#444444", linewidth=0.8, label="exact")
        axes.set(xscale="log", yscale="log", xlabel="Measured (µs)", ylabel="Predicted (µs)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(_PLAIN_NUMBERS)
        axes.legend(loc="upper left", markerscale=2)
        return _svg(figure)


def winners_over_tokens(problems: Sequence[Tuned]) -> str:
    """Coloured by backend, or by tactic where one backend wins everything."""
    layers = list(dict.fromkeys(problem.layer for problem in problems))[:MAX_LAYERS_DRAWN]
    row_of = {layer: row for row, layer in enumerate(layers)}
    drawn = [problem for problem in problems if problem.layer in row_of]
    column_of = {m: column for column, m in enumerate(sorted({each.m for each in drawn}))}
    is_one_backend = len({each.backend for each in drawn}) == 1
    tactic_colors = dict(zip(dict.fromkeys(each.sub_tactic for each in drawn), cycle(COLORS)))
    with _drawing(height_inches=1.1 + 0.24 * len(layers)) as figure:
        axes = figure.subplots()
        for backend, color in _backend_colors(problems).items():
            if won := [problem for problem in drawn if problem.backend == backend]:
                axes.scatter(
                    [column_of[each.m] for each in won],
                    [row_of[each.layer] for each in won],
                    c=[tactic_colors[it.sub_tactic] for it in won] if is_one_backend else color,
                    s=170 if len(column_of) <= 24 else 80,
                    marker="s",
                    ec="w",
                    label=_shortened(backend),
                    rasterized=len(drawn) > MAX_VECTOR_POINTS,
                )
        numbered = [each for each in drawn if re.fullmatch(r"-?\d{1,3}", each.sub_tactic)]
        if len(numbered) <= MAX_VECTOR_POINTS and len(column_of) <= 24:
            for each in numbered:
                axes.text(column_of[each.m], row_of[each.layer], each.sub_tactic, _ON_A_SQUARE)
        named = [m for m in column_of if m.bit_count() == 1] or list(column_of)[:24]
        if len(column_of) > 16:  # Neighbours of three digits would touch.
            named = [m for m in named if m not in (128, 512)]
        labels = [f"{m >> 10}k" if m and m % 1024 == 0 else str(m) for m in named]
        axes.set_xticks([column_of[m] for m in named], labels, size=9)
        axes.set_xlabel("Tokens (M)")
        _label_rows(axes, layers)
        if is_one_backend:
            axes.set_title(_shortened(drawn[0].backend))
        else:
            figure.legend(loc="outside upper center", ncols=6)
        return _svg(figure)


def time_spent(seconds: Mapping[str, float]) -> str:
    with _drawing(height_inches=0.7 + 0.32 * len(seconds)) as figure:
        axes = figure.subplots()
        bars = axes.barh(range(len(seconds)), list(seconds.values()), color=COLORS[0], height=0.6)
        axes.bar_label(bars, fmt="%.2f s", padding=4)
        axes.margins(x=0.1)
        axes.set_xlabel("Seconds")
        _label_rows(axes, list(seconds))
        return _svg(figure)


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    size = 8 if max(map(len, labels)) > MAX_LABEL_DRAWN // 2 else 10  # Leaves the chart its room.
    axes.set_yticks(range(len(labels)), list(map(_shortened, labels)), size=size)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(visible=False)


def _shortened(label: str) -> str:
    half = MAX_LABEL_DRAWN // 2
    return label if len(label) <= MAX_LABEL_DRAWN else f"{label[:half]}…{label[-half:]}"


def _backend_colors(problems: Sequence[Tuned]) -> dict[str, str]:
    backends = {problem.backend for problem in problems}
    backends |= {timing.backend for problem in problems for timing in problem.timings}
    return dict(zip(sorted(backends), cycle(COLORS)))


@contextmanager
def _drawing(height_inches: float) -> Iterator[Figure]:
    with matplotlib.rc_context(
        {
            "axes.axisbelow": True,
            "axes.grid": True,
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titlesize": 11,
            "grid.color": "#e6e6e6",
            "legend.frameon": False,
            "svg.fonttype": "none",
            "svg.hashsalt": OURS,  # The same result gives the same file.
            "text.parse_math": False,  # A "$" in a layer's name is a dollar sign.
        }
    ):
        yield Figure(figsize=(WIDTH_INCHES, height_inches), layout="constrained")


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", dpi=160, metadata=no_metadata)
    document = text.getvalue()
    return document[document.index("<svg") :]
