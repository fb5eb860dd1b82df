"""Tactics that are FC1 x FC2, beside FlashInfer's FactorizedSearch. Composed times; no GPU.

trtllm-gen's MoE needs Blackwell. So this is FlashInfer's real tuner and tactic space on a simulated
GPU, where a tactic takes the sum of two kernels recorded on an H100 that have the same token tile.
"""

import re
import statistics
from collections import defaultdict

import torch

import autotune_model
from autotune_model.measure.replay import read_recording, regret_percent
from benchmarks.harness.held_out import DATA
from benchmarks.harness.llama_tuning import empty_caches
from benchmarks.stand_in.flashinfer_on_cpu import bucketed, flashinfer_on_cpu
from benchmarks.stand_in.simulated_gpu import SimulatedGpu

BUCKETS = tuple(1 << power for power in range(12))
_TOKEN_TILE = re.compile(r"MMA_64x(\d+)x")


def add_arguments(parser):
    """It takes none."""


def run(args):
    rows = []
    with SimulatedGpu().in_place_of_cuda() as gpu, flashinfer_on_cpu() as host:
        for number, layer in enumerate(recorded_layers()):
            rows += [{"layer": number, **row} for row in compare(host, gpu, *layer)]
    summary = {"tactics": statistics.fmean(row["tactics"] for row in rows)}
    summary["a_plus_b"] = statistics.fmean(row["a_plus_b"] for row in rows)
    for name in ("autotune-model", "FactorizedSearch"):
        own = [row for row in rows if row["search"] == name]
        summary[name] = {
            "tactics_timed_a_bucket": statistics.fmean(row["timed"] for row in own),
            "regret_percent": regret_percent([row["regret"] for row in own]),
        }
    return rows, summary


def recorded_layers():
    """For each MXFP4 layer, its two GEMMs' latencies, by token tile, kernel and tokens."""
    recording = read_recording(DATA / "h100-fused-moe.parquet")
    gemms = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for problem in recording.problems():
        for each in recording.candidates(problem) if problem.dtype == "w4a16_mxfp4" else ():
            if tile := _TOKEN_TILE.search(" ".join(kernel.name for kernel in each.kernels)):
                kernels = gemms[problem.groups, each.family][int(tile[1])]
                kernels[each.sub_tactic][problem.m] = recording.latency_us(problem, each)
    found = [gemms[key] for key in sorted(gemms)]
    return list(zip(found[::2], found[1::2], strict=True))


def compare(host, gpu, fc1, fc2):
    from flashinfer.fused_moe import da_tuner

    tactics = [
        da_tuner.FactorizedTactic((tile, number), tile, *pair)
        for tile in fc1.keys() & fc2.keys()
        for number, pair in enumerate((a, b) for a in fc1[tile] for b in fc2[tile])
    ]
    anchors = {each.tile_n: each.tactic for each in tactics if each.tactic[1] == 0}
    space = da_tuner.FactorizedTacticSpace(tactics, anchors)
    by_identity = {each.tactic: each for each in tactics}

    def latency_us(tokens, each):
        return fc1[each.tile_n][each.fc1][tokens] + fc2[each.tile_n][each.fc2][tokens]

    class Runner(host.TunableRunner):
        def get_valid_tactics(self, inputs, profile):
            return list(map(list, by_identity))

        def get_factorized_tactic_space(self, inputs):
            return space

        def forward(self, inputs, tactic=-1):
            tokens, identity = len(inputs[0]), tuple(tactic)
            gpu.launch(tokens, identity, latency_us(tokens, by_identity[identity]))

    tuner, runners, config = host.AutoTuner.get(), [Runner()], bucketed(host, BUCKETS)
    tuner.clear_cache()
    gpu.launched.clear()
    with empty_caches():
        autotune_model.install()
        with host.autotune():
            tuner.choose_one("trtllm_moe", runners, config, [torch.empty(BUCKETS[-1], 8)])
        autotune_model.uninstall()
    parts = sum(len(fc1[tile]) + len(fc2[tile]) for tile in anchors)
    for tokens in BUCKETS:
        _, ours = tuner.choose_one("trtllm_moe", runners, config, [torch.empty(tokens, 8)])
        timed = set()

        def measure(each, is_decisive, tokens=tokens, timed=timed):
            timed.add(each)
            return latency_us(tokens, each)

        theirs = da_tuner.FactorizedSearch().search(space, measure)
        best_us = min(latency_us(tokens, each) for each in tactics)
        for name, chosen, count in (
            ("autotune-model", by_identity[tuple(ours)], len(gpu.launched[tokens])),
            ("FactorizedSearch", theirs, len(timed)),
        ):
            yield {
                **{"search": name, "tokens": tokens, "tactics": len(tactics), "a_plus_b": parts},
                **{"timed": count, "regret": latency_us(tokens, chosen) / best_us - 1},
            }
