"""``autotune-model demo``"""

import importlib.util
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.warmup import warm_up_gpu
from autotune_model.cli.commands.warmup_report import warmup_report
from autotune_model.cost_models.tables import Table, shipped_tables
from autotune_model.measure.replay import Recording
from autotune_model.shapes import LayerShape
from autotune_model.store.gpu_store import Store
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import layer_of
from autotune_model.tuning.ranks import Ranks
from autotune_model.tuning.tuner import Options
from autotune_model.tuning.warmup import layers_of, warm_up

RECORDED_GPU = "NVIDIA H100 80GB HBM3"
LLAMA_8B = layers_of(
    [
        LayerShape("qkv_proj", 6144, 4096),
        LayerShape("o_proj", 4096, 4096),
        LayerShape("gate_up_proj", 28672, 4096),
        LayerShape("down_proj", 4096, 14336),
    ],
    max_tokens=4096,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--replay", action="store_true", help="replay even if there is a GPU")


def run(args: Namespace) -> Report:
    if args.replay or not _has_gpu():
        report = _replay()
        title = (
            "REPLAY: Llama 3.1 8B, tuned on timings recorded on an H100. No kernel runs, nothing "
            "is saved, and the model's shapes are left out of the perf tables."
        )
    else:
        report = warm_up_gpu(LLAMA_8B, Options(), backends=None)
        title = "LIVE: Llama 3.1 8B, tuned on this GPU."
    return replace(report, text=f"{title}\n\n{report.text}")


def tables_without_llama(device_name: str) -> list[Table]:
    shapes = {(layer.problem.n, layer.problem.k) for layer in LLAMA_8B}
    return [
        table.select([(each.problem.n, each.problem.k) not in shapes for each in table.conditions])
        for table in shipped_tables(device_name)
    ]


def _replay() -> Report:
    recording = _recording()
    store = Store(recording.setup, on_disk=False)
    tables = tables_without_llama(RECORDED_GPU)
    warmup = warm_up(recording, store, LLAMA_8B, Options(tables=tables), Ranks())
    return warmup_report(store.setup.device.name, warmup, recording)


def _recording() -> Recording:
    layers = {layer.problem for layer in LLAMA_8B}
    for table in shipped_tables(RECORDED_GPU):
        wanted = [
            each.device_name == RECORDED_GPU and layer_of(each.problem) in layers
            for each in table.conditions
        ]
        if any(wanted):
            return Recording(table.select(wanted))
    raise InputError("this installation lacks the H100 perf table that the demo replays")


def _has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()
