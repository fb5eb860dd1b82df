"""What the plugin saved and cost in one process, as a log and as JSON."""

import statistics
from dataclasses import dataclass, field
from typing import Any


@dataclass
class OpSummary:
    left_alone: str | None = None  # Why the host swept some or all of its buckets itself.
    is_follower: bool = False  # Of rank 0, which has the figures.
    problems: int = 0
    seconds: float = 0.0  # Of the whole op, the host's own part included.
    search_s: float = 0.0
    estimated_sweep_s: float = 0.0  # What the host's timer would have taken in its place.
    tactics: int = 0
    tried: int = 0
    timings: int = 0
    compiles: int = 0
    expected_regrets: list[float] = field(default_factory=list)
    # Under audit, for each problem.
    audits: list[dict[str, Any]] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"seconds": self.seconds, "left_alone": self.left_alone}
        if self.problems:
            counts = ("problems", "tactics", "tried", "timings", "compiles")
            data |= {name: getattr(self, name) for name in counts}
            data["estimated_saved_s"] = self.estimated_sweep_s - self.search_s
            data["expected_regret_pct"] = 100 * statistics.fmean(self.expected_regrets)
        if self.audits:
            regrets = [100 * each["regret"] for each in self.audits]
            data["audit"] = {
                "search_s": self.search_s,
                "sweep_s": sum(each["sweep_s"] for each in self.audits),
                "mean_regret_pct": statistics.fmean(regrets),
                "worst_regret_pct": max(regrets),
                "mean_noise_pct": statistics.fmean(100 * each["noise"] for each in self.audits),
            }
        return data


def as_text(host: str, ops: dict[str, OpSummary]) -> str:
    lines = [f"autotune-model, in {host}:"]
    for op, summary in ops.items():
        data = summary.as_json()
        parts = [f"{summary.seconds:.2f} s"]
        if audit := data.get("audit"):
            parts.append(
                f"our search took {audit['search_s']:.2f} s and the host's sweep "
                f"{audit['sweep_s']:.1f} s; regret {audit['mean_regret_pct']:.2f}% on average and "
                f"{audit['worst_regret_pct']:.1f}% at worst, beside timer noise of "
                f"{audit['mean_noise_pct']:.2f}%"
            )
        elif summary.problems:
            compiles = f", with {summary.compiles} compiles" * bool(summary.compiles)
            parts.append(
                f"saved about {data['estimated_saved_s']:.1f} s; tried {summary.tried} of "
                f"{summary.tactics} tactics in {summary.problems} problem"
                f"{'s' * (summary.problems > 1)}{compiles}; "
                f"expected regret {data['expected_regret_pct']:.2f}%"
            )
        elif summary.is_follower:
            parts.append("timed what rank 0 chose")
        if summary.left_alone:
            parts.append(f"left to the host, as {summary.left_alone}")
        lines.append(f"  {op}: {'; '.join(parts)}")
    return "\n".join(lines)


def as_json(host: str, rank: int, device_name: str, ops: list[tuple[str, OpSummary]]) -> object:
    """``autotune-model report`` draws it."""
    audits = [each for _, summary in ops for each in summary.audits]
    return {
        "host": host,
        "rank": rank,
        "device": device_name,
        "ops": [{"op": op, **summary.as_json()} for op, summary in ops],
        **({"problems": audits} if audits else {}),
    }
