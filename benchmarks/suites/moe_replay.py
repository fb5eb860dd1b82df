"""Each recorded expert layer, replayed alone with no tables, as `evaluate` does. No GPU."""

from benchmarks.harness.moe_replay import recorded_layers, replayed


def add_arguments(parser):
    """It takes none."""


def run(args):
    rows = [
        {"layer": layer, "dtype": dtype, "max_tokens": tokens, **replayed(recording)}
        for (layer, dtype, tokens), recording in recorded_layers().items()
    ]
    return rows, {"layers": rows}
