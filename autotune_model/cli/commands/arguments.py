"""Flags and value types that several subcommands take."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from autotune_model.tactics.grouped_form import GroupedForm, parse_form

MAX_TOKENS = 1 << 20
OUTPUT_DTYPES = ("bfloat16", "float16", "float32")


def positive_int(text: str) -> int:
    return whole_number(text, minimum=1)


def non_negative_int(text: str) -> int:
    return whole_number(text, minimum=0)


def token_count(text: str) -> int:
    return whole_number(text, minimum=1, limit=MAX_TOKENS)


def whole_number(text: str, minimum: int, limit: float = math.inf) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise ArgumentTypeError(f"expected a whole number of {minimum} or more, got {text!r}")
    if int(text) > limit:
        raise ArgumentTypeError(f"{text} is above the limit of {limit:,}")
    return int(text)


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
        help="expert-parallel ranks (default: 1)",
    )


def add_expert_form_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--expert-form",
        action="append",
        metavar="WORDS",
        help="a form of the grouped GEMM, such as swiglu,quantized or prob; may be repeated "
        "(default: plain)",
    )


def requested_forms(args: Namespace) -> list[GroupedForm]:
    return [parse_form(text) for text in args.expert_form or ["plain"]]
