"""What the commands that run kernels share: their flags, and a GPU in a worker process."""

import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions

from autotune_model.cli.commands.arguments import (
    OUTPUT_DTYPES,
    add_expert_form_argument,
    add_model_arguments,
    requested_forms,
    token_count,
)
from autotune_model.measure.gpu import Gpu
from autotune_model.measure.worker import WorkerGpu
from autotune_model.shapes import is_model, load_shapes
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.known_devices import known_device, unknown_device_message
from autotune_model.tuning.warmup import Layer, distinct_layers, layers_of

logger = logging.getLogger(__name__)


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
        "--output-dtype",
        choices=OUTPUT_DTYPES,
        help="(default: for models the config's, and otherwise bfloat16)",
    )
    parser.add_argument(
        "--for",
        dest="caller",
        choices=("models", "ops"),
        help="what autotune_model.models calls, or the GEMMs as a server fuses and shards them "
        "(default: models; ops for a CSV, with --tp, --ep or --expert-form, or for a model "
        "that cannot be loaded)",
    )
    parser.add_argument(
        "--activations",
        choices=("auto", "16bit", "fp8", "nvfp4"),
        default="auto",
        help="as the model is loaded with; for ops, auto is nvfp4 (default: auto)",
    )
    parser.add_argument("--bias", action="store_true", help="dense layers with a bias too")
    add_expert_form_argument(parser)
    add_backends_argument(parser)


def requested_layers(
    args: Namespace, card: Device | None = None, host: str | None = None
) -> list[Layer]:
    """For ``card``, or else this machine's GPU. A server's are padded as ``host`` pads them."""
    layers = _model_layers(args, card) if _is_for_models(args) else _op_layers(args, host)
    with_bias = [
        replace(each, name=f"{each.name} + bias", problem=replace(each.problem, form=("bias",)))
        for each in layers
        if args.bias and each.problem.op == "gemm"
    ]
    return distinct_layers(layers + with_bias)


def requested_gpu(args: Namespace) -> closing[Gpu]:
    if args.device is None:
        return worker_gpu(0, args.backends)
    from autotune_model.measure.absent import AbsentGpu

    return closing(AbsentGpu(args.device, args.backends))


def worker_gpu(local_rank: int, allowed_backends: str | None) -> closing[Gpu]:
    return closing(WorkerGpu(partial(_live_gpu, local_rank, allowed_backends)))


def _is_for_models(args: Namespace) -> bool:
    is_whole_model = is_model(args.model) and args.tp == args.ep == 1 and not args.expert_form
    if args.caller == "models" and not is_whole_model:
        raise InputError("--for models takes a model, and none of --tp, --ep and --expert-form")
    if args.caller or not is_whole_model:
        return bool(args.caller == "models")
    # A host's container may hold a transformers that is too old for our models.
    return any(int(each.version.split(".")[0]) >= 5 for each in distributions(name="transformers"))


def _model_layers(args: Namespace, card: Device | None) -> list[Layer]:
    from autotune_model.models.warmup_layers import model_layers

    try:
        return model_layers(args.model, args.max_tokens, args.output_dtype, args.activations, card)
    except InputError as error:
        if args.caller:
            raise
        layers = _op_layers(args)  # Only a server can run such a model.
        logger.warning("%s. Taking its layers as --for ops does.", str(error).rstrip("."))
        return layers


def _op_layers(args: Namespace, host: str | None = None) -> list[Layer]:
    shapes, forms = load_shapes(args.model, args.tp, args.ep, host), requested_forms(args)
    dtype = "nvfp4" if args.activations in ("auto", "nvfp4") else "w4a16_nvfp4"
    return layers_of(shapes, args.max_tokens, args.output_dtype or "bfloat16", forms, dtype)


def _live_gpu(local_rank: int, allowed_backends: str | None) -> Gpu:
    # Only the worker imports torch.
    from autotune_model.measure.live import numbered_gpu

    return numbered_gpu(local_rank, allowed_backends)
