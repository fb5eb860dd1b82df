"""Flags and value types that several subcommands take."""

import math
from argparse import ArgumentParser, ArgumentTypeError


def positive_int(text: str) -> int:
    return _whole_number(text, minimum=1)


def non_negative_int(text: str) -> int:
    return _whole_number(text, minimum=0)


def positive_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return value


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add what ``load_shapes(args.model, args.tp, args.ep)`` needs."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a config.json, a model folder, a Hugging Face name, or a CSV with columns n and k",
    )
    parser.add_argument(
        "--tp", type=positive_int, default=1, metavar="N", help="tensor-parallel ranks (default: 1)"
    )
    parser.add_argument(
        "--ep",
        type=positive_int,
        default=1,
        metavar="N",
        help="ways that those ranks share out the experts (default: 1)",
    )


def _whole_number(text: str, minimum: int) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise ArgumentTypeError(f"expected a whole number of {minimum} or more, got {text!r}")
    return int(text)
