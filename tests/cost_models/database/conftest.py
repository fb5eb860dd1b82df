from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from autotune_model.cost_models.database import PerfDatabase


class Systems:
    """A folder in aiconfigurator's layout, with made-up cards."""

    def __init__(self, root):
        self.root = root

    def card(self, name="card", **facts):
        gpu = {"mem_bw": 4e12, "sm_version": 100, "bfloat16_tc_flops": 1e15}
        gpu |= {"fp8_tc_flops": 2e15, "fp4_tc_flops": 4e15} | facts
        system = {"data_dir": f"data/{name}", "gpu": gpu}
        (self.root / f"{name}.yaml").write_text(yaml.safe_dump(system))

    def table(self, rows, op="gemm", card="card", version="1.0", backend="trtllm"):
        if not (self.root / f"{card}.yaml").exists():
            self.card(card)
        path = self.root / "data" / card / op / backend / version / f"{op}_perf.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        identity = {"device": card, "framework": backend.upper(), "version": version}
        pq.write_table(pa.Table.from_pylist([identity | row for row in rows]), path)
        return path

    def database(self):
        return PerfDatabase([self.root])

    def estimator(self, *dtype, **options):
        return self.database().estimator("card", *dtype, **options)

    @staticmethod
    def gemm(m, n, k, latency=None, dtype="nvfp4", kernel_source="torch_flow"):
        latency = 0.005 + 2 * m * n * k / 2e12 + n * k / 3e9 if latency is None else latency
        labels = {"gemm_dtype": dtype, "kernel_source": kernel_source}
        return {"m": m, "n": n, "k": k, "latency": latency, **labels}

    @classmethod
    def gemm_grid(cls, dtype="nvfp4"):
        sizes = product((1, 16, 256, 4096), (512, 1024, 4096), (512, 2048, 8192))
        return [cls.gemm(*shape, dtype=dtype) for shape in sizes]

    @staticmethod
    def moe(tokens, hidden=2048, latency=0.1, dtype="nvfp4", kernel_source="cutlass"):
        sizes = {"num_tokens": tokens, "hidden_size": hidden, "inter_size": 512, "topk": 8}
        sizes |= {"num_experts": 64, "moe_tp_size": 1, "moe_ep_size": 1}
        labels = {"moe_dtype": dtype, "kernel_source": kernel_source, "distribution": "balanced"}
        return {**sizes, **labels, "latency": float(latency)}


@pytest.fixture
def systems(tmp_path):
    return Systems(tmp_path)
