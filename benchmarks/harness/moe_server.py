"""Tunes one expert layer with FlashInfer's ``cutlass_fused_moe``, as a server's warm-up does.

It knows nothing of autotune-model: only TLLM_AUTOTUNE_MODEL can turn the plugin on. Each line of
standard input is a call, as JSON, and each reply is a line of standard output.
"""

import ctypes
import json
import os
import statistics
import sys
import time
from types import SimpleNamespace
from unittest import mock

import flashinfer.autotuner.autotuner as host
import flashinfer.fused_moe.core as fused_moe
import torch

CLOCKS_PER_US = 1700  # At or below an H100's, so that a delay is never too long.
CHECKED_TOKENS = (1, 24, 700, 5000)
RETIMING_LAUNCHES = 32  # Twice round the 16 routings that the host's runner cycles through.


class Server:
    def load(self, weights, experts, top_k, hidden, width, ep, max_tokens, library):
        torch.manual_seed(0)
        torch.zeros(1, device="cuda")
        if library:
            _use_prebuilt(library)
        self.shape = (experts * ep, top_k, hidden)
        sizes = ((experts, 2 * width, hidden), (experts, hidden, width))
        self.options = {"ep_size": ep, "tune_max_num_tokens": max_tokens, "quant_scales": None}
        if weights == "bf16":
            self.weights = [
                torch.empty(each, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)
                for each in sizes
            ]
        else:
            self.weights = [_bytes(0, 256, (e, n, k // 2)) for e, n, k in sizes]
            scales = [_bytes(119, 121, (e, n, k // 32)).view(torch.int32) for e, n, k in sizes]
            self.options |= {"quant_scales": scales, "use_w4_group_scaling": True}
        self.warm_up_batch = self._batch(8)
        torch.cuda.empty_cache()

    def tune(self, cache):
        """From entering the host's tuning to leaving it."""
        timings, original = [], host.AutoTuner._profile_single_kernel

        def recorded(tuner, runner, inputs, tactic, *args, **kwargs):
            time_ms = original(tuner, runner, inputs, tactic, *args, **kwargs)
            timings.append((kwargs["gemm_idx"], len(inputs[0]), tactic, 1e3 * time_ms))
            return time_ms

        recorded.__wrapped__ = original
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        with mock.patch.object(host.AutoTuner, "_profile_single_kernel", recorded):
            began_s = time.perf_counter()
            with host.autotune():
                self._forward(self.warm_up_batch)
            torch.cuda.synchronize()
            seconds = time.perf_counter() - began_s
        host.AutoTuner.get().save_configs(cache)
        return {
            "seconds": seconds,
            "host_timings": timings,
            "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        }

    def serve(self, cache):
        """From that file alone: its picks, and how far its outputs are from the first file's."""
        tuner, picks = host.AutoTuner.get(), []
        tuner.clear_cache()
        tuner.load_configs(cache)
        choose_one = tuner.choose_one

        def recorded(op, runners, config, inputs, **kwargs):
            runner, tactic = choose_one(op, runners, config, inputs, **kwargs)
            picks.append((kwargs["gemm_idx"], len(inputs[0]), tactic))
            self.runner = runner
            return runner, tactic

        outputs = [self._forward(self._batch(tokens)).float() for tokens in CHECKED_TOKENS]
        self.expected = getattr(self, "expected", outputs)
        with mock.patch.object(tuner, "choose_one", recorded):
            for tokens in fused_moe.get_hybrid_num_tokens_buckets(
                self.options["tune_max_num_tokens"]
            ):
                self._forward(self._batch(tokens))
        pairs = zip(outputs, self.expected, strict=True)
        errors = [float((ours - first).norm() / first.norm().clamp(1e-9)) for ours, first in pairs]
        return {"picks": picks, "output_error": max(errors)}

    def retime(self, problems):
        """Microseconds for each (GEMM, tokens, tactics), which take turns over equal routings."""
        found = []
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for gemm, tokens, tactics in problems:
            inputs = [self._batch(tokens)[0], self.weights[0], None, self.weights[1], None]
            self.runner(inputs, tactic=tactics[0], do_preparation=True, gemm_idx=gemm)
            samples = {tactic: [] for tactic in tactics}
            for tactic in (*tactics, *reversed(tactics)):
                torch.cuda._sleep(2000 * CLOCKS_PER_US)
                start.record()
                for _ in range(RETIMING_LAUNCHES // 2):
                    self.runner(inputs, tactic=tactic, gemm_idx=gemm)
                stop.record()
                stop.synchronize()
                samples[tactic].append(2e3 * start.elapsed_time(stop) / RETIMING_LAUNCHES)
            found.append([statistics.fmean(samples[tactic]) for tactic in tactics])
        return found

    def _batch(self, tokens):
        experts, top_k, hidden = self.shape
        random = {"device": "cuda", "generator": torch.Generator("cuda").manual_seed(tokens)}
        scores, chosen = torch.rand(tokens, experts, **random).topk(top_k)
        return torch.randn(tokens, hidden, **random).bfloat16(), chosen.int(), scores

    def _forward(self, batch):
        return fused_moe.cutlass_fused_moe(*batch, *self.weights, torch.bfloat16, **self.options)[0]


def _bytes(low, high, shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")


def _use_prebuilt(library):
    """In place of a quarter of an hour's build. The host's delay kernel would need one too."""
    import tvm_ffi

    for needed in ("libcuda.so.1", f"libnvrtc.so.{torch.version.cuda.partition('.')[0]}"):
        ctypes.CDLL(needed, ctypes.RTLD_GLOBAL)
    module = tvm_ffi.load_module(library)
    built = SimpleNamespace(build_and_load=lambda: module)
    fused_moe.gen_cutlass_fused_moe_sm90_module = lambda *_: built
    host.delay_kernel = lambda us: torch.cuda._sleep(us * CLOCKS_PER_US)
    host.get_trtllm_utils_module = lambda: None


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The host logs to standard output.
    server = Server()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(**arguments)), file=replies)


if __name__ == "__main__":
    main()
