"""What the commands that run kernels share: their flags, and a GPU in a worker process."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from functools import partial

from autotune_model.commands.arguments import add_model_arguments, positive_int
from autotune_model.shapes import load_shapes
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.grouped_form import parse_form
from autotune_model.tuning.isolated_rig import IsolatedRig
from autotune_model.tuning.rig import Rig
from autotune_model.tuning.warmup import Layer, layers_of

MAX_TOKENS = 1 << 20


def add_backends_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--backends",
        metavar="NAMES",
        help="the op's allowed_backends, with commas between them (default: all)",
    )


def add_layer_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--max-tokens",
        type=positive_int,
        default=4096,
        metavar="N",
        help="the most tokens in one batch (default: 4096)",
    )
    parser.add_argument(
        "--output-dtype",
        choices=("bfloat16", "float16", "float32"),
        default="bfloat16",
        help="(default: bfloat16)",
    )
    parser.add_argument(
        "--expert-form",
        action="append",
        metavar="WORDS",
        help="a form of the grouped GEMM, such as swiglu,quantized or prob; may be repeated "
        "(default: plain)",
    )
    add_backends_argument(parser)


def requested_layers(args: Namespace) -> list[Layer]:
    if args.max_tokens > MAX_TOKENS:
        raise InputError(f"--max-tokens is above the limit of {MAX_TOKENS:,}")
    shapes = load_shapes(args.model, args.tp, args.ep)
    forms = [parse_form(text) for text in args.expert_form or ["plain"]]
    return layers_of(shapes, args.max_tokens, args.output_dtype, forms)


def gpu_rig(local_rank: int, allowed_backends: str | None) -> closing[Rig]:
    return closing(IsolatedRig(partial(_live_rig, local_rank, allowed_backends)))


def _live_rig(local_rank: int, allowed_backends: str | None) -> Rig:
    # Only the worker imports torch.
    from autotune_model.tuning.live_rig import numbered_gpu_rig

    return numbered_gpu_rig(local_rank, allowed_backends)
