"""The general model's constants. Latencies are logarithms, so 0.01 is about 1%.

``python -m benchmarks.fitting.likeness KIND`` writes their values.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

CONSTANTS_FILE = Path(__file__).parents[1] / "data" / "likeness_constants.json"


@dataclass(frozen=True, slots=True)
class Constants:
    # Likeness.
    decay: float  # Two typical tactics are exp(-decay) alike.
    own_share: float  # Of a tactic's variance, which it shares with no other.
    step_exponent: float  # A trait with n steps gives each a weight of n ** -this.
    # How far tactics drift apart from one bucket to the next.
    first_sd: float  # Before a layer's first timing.
    sd_per_growth: float  # Of the last winner's latency.
    sd_per_e_fold: float  # Of tokens.
    scale_sd: float  # How far that is off, until the bucket's timings tell.
    # A winner that slows down has outgrown its tile. Unlike tactics, and losers, slow down less.
    unlike_relief: float
    loser_relief: float
    floor_sds: float  # More tokens take no less time than the last bucket's, less this.
    floor_slip: float  # And less this, for each bucket that it was not timed at.
    # The nearest other layer's gains and losses recur here, times this, give or take.
    hint_weight: float
    hint_sd: float
    # What a timing must be expected to gain, as a share of the latency, under a host's timer.
    price: float  # If it takes REFERENCE_US.
    price_exponent: float  # Slow problems are allowed longer, by this power.
    spread_exponent: float  # And so are those whose typical tactic is far behind.
    # The same in batches.
    live_price: float
    live_exponent: float
    launch_factor: float  # On the launches that would bring the noise down to the gap's own.
    # Any tactic may leap ahead. The gain for each e-fold of tokens, and the gap that cuts it by e.
    leap_gain: float
    leap_size: float
    tail: float  # On the variance, for Student's t.


@cache
def shipped_constants() -> Mapping[str, Constants]:
    """For tactics known by their "parameters", and for the rest, most of which have a "signature".

    Prebuilt kernels are a library's picks, and close to each other. Configs differ far more.
    """
    saved = json.loads(CONSTANTS_FILE.read_bytes())
    return {kind: Constants(**values) for kind, values in saved.items()}
