"""Rounds of FlashInfer's compile pool for a cold fp4_gemm on Llama 70B. Modelled; no GPU.

The tuner, its ranking of CuTe DSL tactics and its cache hints are FlashInfer's own. The pool is a
model of four workers, and the B200's latencies are invented.
"""

import torch

import autotune_model
from autotune_model.hosts.flashinfer.adapter import COMPILE_WORKERS
from autotune_model.measure.replay import regret_percent
from benchmarks.harness.llama_tuning import empty_caches
from benchmarks.stand_in.flashinfer_on_cpu import bucketed, flashinfer_on_cpu
from benchmarks.stand_in.simulated_gpu import CUTEDSL_TACTICS, SimulatedGpu

SHAPES = ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672))
BUCKETS = tuple(1 << power for power in range(14))
TACTICS = [(*each[:3], fetch, "sm100", None) for each in CUTEDSL_TACTICS for fetch in (False, True)]


def add_arguments(parser):
    """It takes none."""


def run(args):
    rows = [_tune(has_plugin) for has_plugin in (False, True)]
    return rows, {"runs": rows, "fewer_rounds": rows[0]["rounds"] / rows[1]["rounds"]}


def _tune(has_plugin):
    with SimulatedGpu().in_place_of_cuda() as gpu, flashinfer_on_cpu() as host, empty_caches():
        from flashinfer.gemm import gemm_base
        from flashinfer.gemm.gemm_mm_fp4_cute_dsl import mm_fp4_l2_policy

        def sizes(inputs):
            return len(inputs[0]), inputs[1].shape[1], 2 * inputs[0].shape[1]

        def kernel(m, tactic):
            return tactic, mm_fp4_l2_policy(m, tactic[0], tactic[2], tactic[4])

        def latency_us(inputs, tactic):
            return gpu.latency_us(*sizes(inputs), ("cutedsl", tactic[:4]))

        class CuteDSLFp4GemmRunner(host.TunableRunner):
            def get_valid_tactics(self, inputs, profile):
                most = gemm_base._MM_FP4_CUTE_DSL_MAX_TUNING_CONFIGS
                rank = gemm_base._rank_mm_fp4_autotune_tactics
                return rank(TACTICS, *sizes(inputs), gpu.device.sm_count, most)

            def forward(self, inputs, tactic=-1, do_preparation=False):
                wanted = self.get_valid_tactics(inputs, None) if do_preparation else [tactic]
                gpu.compile([kernel(len(inputs[0]), each) for each in wanted], COMPILE_WORKERS)
                if not do_preparation:
                    gpu.launch(sizes(inputs), tactic, latency_us(inputs, tactic))

        def choose(m, n, k):
            act, weight = (
                torch.empty(m, k // 2, dtype=torch.uint8),
                torch.empty(1).expand(k // 2, n),
            )
            inputs = [act, weight, None, None, None, torch.bfloat16, None, 16, True, None]
            return inputs, host.AutoTuner.get().choose_one("fp4_gemm", [runner], config, inputs)[1]

        runner, config = CuteDSLFp4GemmRunner(), bucketed(host, BUCKETS, use_cuda_graph=True)
        if has_plugin:
            autotune_model.install()
        with host.autotune():
            for shape in SHAPES:
                choose(1, *shape)
        autotune_model.uninstall()
        regrets = [
            latency_us(inputs, chosen)
            / min(latency_us(inputs, each) for each in runner.get_valid_tactics(inputs, None))
            - 1
            for inputs, chosen in (choose(m, *shape) for shape in SHAPES for m in BUCKETS)
        ]
    counts = {"rounds": gpu.compile_rounds, "compiles": len(gpu.compiled)}
    return {"plugin": has_plugin, **counts, **regret_percent(regrets)}
