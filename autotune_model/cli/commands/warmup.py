"""``autotune-model warmup``"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import positive_float
from autotune_model.cli.commands.gpu_job import (
    add_device_argument,
    add_layer_arguments,
    requested_gpu,
    requested_layers,
    worker_gpu,
)
from autotune_model.cli.commands.warmup_report import warmup_report
from autotune_model.search import EFFORTS
from autotune_model.store.gpu_store import Store
from autotune_model.tactics.errors import InputError
from autotune_model.tuning.ranks import Ranks, joined_ranks
from autotune_model.tuning.tuner import Options
from autotune_model.tuning.warmup import Layer, warm_up


def add_arguments(parser: ArgumentParser) -> None:
    add_layer_arguments(parser)
    add_device_argument(parser)
    parser.add_argument(
        "--effort", choices=EFFORTS, default="default", help="how much to time (default: default)"
    )
    parser.add_argument(
        "--budget",
        type=positive_float,
        metavar="SECONDS",
        help="time nothing after this long; a rerun tunes the rest",
    )
    parser.add_argument("--retune", action="store_true", help="ignore saved winners")


def run(args: Namespace) -> Report:
    # On such a card only cuBLASLt takes 16-bit activations, and it lists nothing without the card.
    if args.device and args.device.fp4_flops and not args.caller:
        args.caller = "ops"
    layers = requested_layers(args, args.device)
    options = Options(args.effort, args.budget, args.retune, is_plan=args.device is not None)
    if args.device is None:
        return warm_up_gpu(layers, options, args.backends)
    if args.effort != "predict":
        raise InputError("--device times nothing, so it goes with --effort predict")
    with requested_gpu(args) as gpu:
        warmup = warm_up(gpu, Store(gpu.setup, on_disk=False), layers, options, Ranks())
    return warmup_report(args.device.name, warmup)


def warm_up_gpu(layers: Sequence[Layer], options: Options, backends: str | None) -> Report:
    with joined_ranks() as ranks, worker_gpu(ranks.local_rank, backends) as gpu:
        store = Store(gpu.setup)
        warmup = warm_up(gpu, store, layers, options, ranks)
        for dtype_name in {layer.problem.output_dtype for layer in layers}:
            gpu.prepare_quantizer(dtype_name)
    return warmup_report(store.setup.device.name, warmup) if ranks.rank == 0 else Report(None, "")
