"""FlashInfer's own fused MoE under its own tuner, with and without the plugin (Hopper GPU).

Each run is a new process with empty stores. Picks are judged by the host's full sweep, and again
by timing them beside its picks, in a process that has no plugin and reads the cache files.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from autotune_model.measure.replay import regret_percent

SERVER = Path(__file__).parents[1] / "harness" / "moe_server.py"
# Of one rank: experts, top-k, hidden size, expert width, and expert-parallel ranks.
LAYERS = {
    "qwen3-30b": (128, 8, 2048, 768, 1),
    # No recorded sweep holds these, and they had no say in any constant.
    "gpt-oss-120b-tp4": (128, 4, 3072, 768, 1),
    "deepseek-tp8": (256, 8, 7168, 256, 1),
    "granite-4-small": (72, 10, 4096, 768, 1),
    "minimax-ep4": (64, 8, 3072, 1536, 4),
}
DEFAULT_CASES = ["qwen3-30b:mxfp4", *(f"{name}:bf16" for name in LAYERS)]
MAX_OUTPUT_ERROR = 0.01  # Relative. One rounding to bf16 is 0.002.


def add_arguments(parser):
    parser.add_argument(
        "cases",
        nargs="*",
        default=DEFAULT_CASES,
        metavar="LAYER:WEIGHTS",
        help=f"one of {', '.join(LAYERS)}, with bf16 or mxfp4 (default: each, and one in mxfp4)",
    )
    parser.add_argument("--runs", type=int, default=3, help="with the plugin (default: 3)")
    parser.add_argument("--max-tokens", type=int, default=8192)
    parser.add_argument(
        "--library", help="a prebuilt fused MoE library, to skip FlashInfer's build"
    )


def run(args):
    rows, summary = [], {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        # All import at once. Then they use the GPU one at a time.
        servers = {
            case: [
                stack.enter_context(Server(Path(scratch, f"{case}-{number}"), switch))
                for number, switch in enumerate(["0"] + ["1"] * args.runs)
            ]
            for case in args.cases
        }
        for case, processes in servers.items():
            name, _, weights = case.partition(":")
            layer = dict(
                zip(("experts", "top_k", "hidden", "width", "ep"), LAYERS[name], strict=True)
            )
            for each in processes:
                each.send(
                    "load",
                    weights=weights,
                    max_tokens=args.max_tokens,
                    library=args.library,
                    **layer,
                )
        for processes in servers.values():
            for each in processes:
                each.receive()
        for case, (alone, *with_plugin) in servers.items():
            case_rows, summary[case] = _compare(alone, with_plugin)
            rows += [{"case": case, **row} for row in case_rows]
            print(case, json.dumps(summary[case]), flush=True)
    return rows, summary


def _compare(alone, with_plugin):
    ours = []
    for each in with_plugin:
        ours.append(each.call("tune", cache=each.cache))
        each.stdin.close()
    sweep = alone.call("tune", cache=alone.cache)
    swept_us = {}
    for gemm, tokens, tactic, latency_us in sweep["host_timings"]:
        swept_us.setdefault((gemm, tokens), {})[tactic] = latency_us
    served = [alone.call("serve", cache=each.cache) for each in (alone, *with_plugin)]
    assert max(each["output_error"] for each in served) < MAX_OUTPUT_ERROR, "the outputs differ"
    hosts, *picks = ({(g, m): tactic for g, m, tactic in each["picks"]} for each in served)
    rivals = {key: sorted({hosts[key], *(each[key] for each in picks)}) for key in swept_us}
    disputed = [(*key, tactics) for key, tactics in rivals.items() if len(tactics) > 1]
    retimed_us = {
        (gemm, tokens): dict(zip(tactics, latencies, strict=True))
        for (gemm, tokens, tactics), latencies in zip(
            disputed, alone.call("retime", problems=disputed), strict=True
        )
    }
    rows = [
        {"run": number, "gemm": key[0], "tokens": key[1], "tactic": each[key]}
        | {"regret": latencies[each[key]] / min(latencies.values()) - 1}
        | {"retimed_loss": again[each[key]] / again[hosts[key]] - 1 if again else 0.0}
        for number, each in enumerate(picks)
        for key, latencies in swept_us.items()
        for again in [retimed_us.get(key)]
    ]
    seconds = [each["seconds"] for each in ours]
    return rows, {
        "host_s": sweep["seconds"],
        "host_timings": len(sweep["host_timings"]),
        "plugin_s": seconds,
        "sooner": sweep["seconds"] / statistics.median(seconds),
        "regret_percent": regret_percent([row["regret"] for row in rows]),
        "retimed_loss_percent": regret_percent([row["retimed_loss"] for row in rows]),
        "output_error": max(each["output_error"] for each in served),
        **{
            f"{name}_over_hosts": max(each[name] for each in ours) / sweep[name]
            for name in ("peak_allocated_bytes", "peak_reserved_bytes")
        },
    }


class Server(subprocess.Popen):
    def __init__(self, folder, switch):
        folder.mkdir()
        self.cache = str(folder / "configs.json")
        variables = {"TLLM_AUTOTUNE_MODEL": switch, "AUTOTUNE_MODEL_CACHE_DIR": str(folder)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([sys.executable, SERVER], env=os.environ | variables, **pipes)

    def send(self, method, **arguments):
        print(json.dumps([method, arguments]), file=self.stdin, flush=True)

    def receive(self):
        return json.loads(self.stdout.readline() or sys.exit("A server stopped: see its error"))

    def call(self, method, **arguments):
        self.send(method, **arguments)
        return self.receive()
