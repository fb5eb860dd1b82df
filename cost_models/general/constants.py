"""The general model's constants. Latencies are logarithms, so 0.01 is about 1%."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Constants:
    # Likeness.
    decay: float = 0.52  # Two typical tactics are exp(-decay) alike.
    own_share: float = 0.033  # Of a tactic's variance, which it shares with no other.
    step_exponent: float = 0.3  # A trait with n steps gives each a weight of n ** -this.
    # How far tactics drift apart from one bucket to the next.
    first_sd: float = 0.5  # Before a layer's first timing.
    sd_per_growth: float = 0.57  # Of the last winner's latency.
    sd_per_e_fold: float = 0.023  # Of tokens.
    scale_sd: float = 0.61  # How far that is off, until the bucket's timings tell.
    # A winner that slows down has outgrown its tile. Unlike tactics, and losers, slow down less.
    unlike_relief: float = 0.2
    loser_relief: float = 0.13
    floor_sds: float = 1.2  # More tokens take no less time than the last bucket's, less this.
    # The nearest other layer's gains and losses recur here, times this, give or take.
    hint_weight: float = 0.6
    hint_sd: float = 0.4
    # What a timing must be expected to gain, as a share of the latency.
    price: float = 0.0019  # If it takes REFERENCE_US.
    price_exponent: float = 0.53  # Slow problems are allowed longer, by this power.
    live_price: float = 0.00065
    spread_exponent: float = 3.6
    leap_gain: float = 0.0075
    leap_size: float = 0.3
    live_exponent: float = 0.06
    floor_slip: float = 0.005
    launch_factor: float = 0.33
    tail: float = 0.69  # On the variance, for Student's t.
