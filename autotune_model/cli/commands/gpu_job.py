"""What the commands that run kernels share: their flags, and a GPU in a worker process."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from contextlib import closing
from dataclasses import replace
from functools import partial

from autotune_model.cli.commands.arguments import (
    OUTPUT_DTYPES,
    add_expert_form_argument,
    add_model_arguments,
    requested_forms,
    token_count,
)
from autotune_model.measure.gpu import Gpu
from autotune_model.measure.worker import WorkerGpu
from autotune_model.shapes import load_shapes
from autotune_model.tactics.device import Device
from autotune_model.tactics.known_devices import known_device, unknown_device_message
from autotune_model.tuning.warmup import Layer, layers_of


def add_backends_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--backends",
        metavar="NAMES",
        help="the op's allowed_backends, with commas between them (default: all)",
    )


def add_device_argument(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--device",
        type=_card,
        metavar="GPU",
        help="predict for this card, such as b200, with no GPU",
    )


def _card(name: str) -> Device:
    if (device := known_device(name.strip())) is None:
        raise ArgumentTypeError(unknown_device_message(name))
    return device


def add_layer_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--max-tokens",
        type=token_count,
        default=4096,
        metavar="N",
        help="the most tokens in one batch (default: 4096)",
    )
    parser.add_argument(
        "--output-dtype", choices=OUTPUT_DTYPES, default="bfloat16", help="(default: bfloat16)"
    )
    parser.add_argument("--bias", action="store_true", help="dense layers with a bias too")
    add_expert_form_argument(parser)
    add_backends_argument(parser)


def requested_layers(args: Namespace) -> list[Layer]:
    shapes = load_shapes(args.model, args.tp, args.ep)
    layers = layers_of(shapes, args.max_tokens, args.output_dtype, requested_forms(args))
    return layers + [
        replace(each, name=f"{each.name} + bias", problem=replace(each.problem, form=("bias",)))
        for each in layers
        if args.bias and each.problem.op == "gemm"
    ]


def requested_gpu(args: Namespace) -> closing[Gpu]:
    if args.device is None:
        return worker_gpu(0, args.backends)
    from autotune_model.measure.absent import AbsentGpu

    return closing(AbsentGpu(args.device, args.backends))


def worker_gpu(local_rank: int, allowed_backends: str | None) -> closing[Gpu]:
    return closing(WorkerGpu(partial(_live_gpu, local_rank, allowed_backends)))


def _live_gpu(local_rank: int, allowed_backends: str | None) -> Gpu:
    # Only the worker imports torch.
    from autotune_model.measure.live import numbered_gpu

    return numbered_gpu(local_rank, allowed_backends)
