"""Seeded files of the usual size, and of ten times that, for the start-up suite."""

import json
import random
import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autotune_model.store.winner_file import FILE_NAME, Entry, Winner, append_entries
from autotune_model.tactics.problem import Problem

DATA = Path(__file__).parents[1] / "data"
BACKENDS = ("cublaslt", "cuda_core", "cutedsl", "cutlass")
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
}
NO_ATTENTION = {
    "quantization_config": {"ignore": [f"model.layers.{i}.self_attn*" for i in range(61)]}
}


def write_inputs(folder: Path) -> None:
    (folder / "llama.json").write_text(json.dumps(LLAMA_70B))
    (folder / "deepseek.json").write_text(json.dumps(DEEPSEEK_V3 | NO_ATTENTION))
    for count in (500, 5000):
        lines = "".join(f"{problem.n},{problem.k}\n" for problem in _problems(count))
        (folder / f"shapes-{count}.csv").write_text(f"n,k\n{lines}")
    for count in (1, 10_000):
        lines = "".join(f"b200_sxm,{each.m},{each.n},{each.k}\n" for each in _problems(count))
        (folder / f"queries-{count}.csv").write_text(f"system,m,n,k\n{lines}")
    for count in (100, 10_000, 100_000):
        (folder / f"winners-{count}").mkdir()
        append_entries(folder / f"winners-{count}" / FILE_NAME, _entries(count))
    shutil.copy(DATA / "h100-repeat.parquet", folder / "small.parquet")
    shutil.copy(DATA / "h100.parquet", folder / "large.parquet")
    for count in (100_000, 1_000_000):
        pq.write_table(_table(count), folder / f"rows-{count}.parquet")
    for count in (4, 100):
        (folder / f"server-{count}.log").write_text("".join(_log_lines(count)))


def _problems(count: int) -> Iterator[Problem]:
    draw = random.Random(count).randint
    return (Problem(draw(1, 4096), 64 * draw(8, 512), 64 * draw(8, 256)) for _ in range(count))


def _entries(count: int) -> Iterator[Entry]:
    versions = tuple((backend, "1") for backend in BACKENDS)
    for number, problem in enumerate(_problems(count)):
        tactic = "cutedsl", ((128, 8 * (1 + number % 32), 128), 1 + number % 7, True)
        yield Entry(Winner(problem, BACKENDS, tactic, 12.5), "H100", "graph_cold", versions, 1.7e9)


def _log_lines(layers: int) -> Iterator[str]:
    """TensorRT-LLM's, for 14 buckets of 136 tactics. The times are made up."""
    tiles, clusters = product((128, 256), (64, 128, 192, 256)), product((2, 4), (1, 2, 4))
    tactics = [
        *(("cutlass", index) for index in range(32)),
        *(("cublaslt", index) for index in range(8)),
        *(("cutedsl", (*each, False)) for each in product(tiles, clusters, (True, False))),
    ]
    draw = random.Random(layers).uniform
    for layer, power, tactic in product(_problems(layers), range(14), tactics):
        sizes = [[1 << power, layer.k // 2], [layer.n, layer.k // 2], [32768], [1835008], [1]]
        yield (
            "[TRT-LLM] [I] [Autotuner] Profiled runner=<NVFP4GemmUnifiedRunner object at 0x7f01>, "
            f"tactic={tactic}, shapes=[{', '.join(f'torch.Size({each})' for each in sizes)}]: "
            f"{draw(0.01, 1):.6f}ms.\n"
        )


def _table(rows: int) -> pa.Table:
    """The recorded sweep over and over, each time with other values of N."""
    sweep = pq.read_table(DATA / "h100.parquet")
    copies = [
        sweep.set_column(sweep.column_names.index("n"), "n", pc.add(sweep["n"], 8 * copy))
        for copy in range(rows // len(sweep) + 1)
    ]
    return pa.concat_tables(copies).slice(0, rows)
