import ast
import json
import time
from pathlib import Path

import tensorrt_llm
import torch
from filelock import FileLock


class AutoTunerProfilingCache:
    def __init__(self):
        self.cache = {}
        self.shared_ops = set()
        self.device_name = torch.cuda.get_device_name()
        self.device_capability = torch.cuda.get_device_capability()

    def get_cache_key(self, op, runner, shapes, config, apply_map_to_tuning_buckets=True):
        shapes = [list(shape) for shape in shapes]
        for spec in config.dynamic_tensor_specs if apply_map_to_tuning_buckets else ():
            shape = shapes[spec.input_idx]
            shape[spec.dim_idx] = spec.map_to_tuning_buckets(shape[spec.dim_idx])
        for spec in config.constraint_specs:
            shapes[spec.input_idx][spec.dim_idx] = -1
        return op, type(runner).__name__, str(runner.unique_id()), tuple(map(tuple, shapes))

    def search_cache(self, op, runners, shapes, config, apply_map_to_tuning_buckets=True):
        for index, runner in enumerate(runners):
            key = self.get_cache_key(op, runner, shapes, config, apply_map_to_tuning_buckets)
            if key in self.cache:
                return True, index, *self.cache[key][1:]
        return False, 0, -1, float("inf")

    def get_specific_custom_op(self, op):
        return {key: entry for key, entry in self.cache.items() if key[0] == op}

    def merge_cache_data(self, entries):
        self.cache.update(entries)

    def save_cache(self, file_path, rank):
        path = Path(file_path)
        with FileLock(f"{path}.lock"):
            saved = json.loads(path.read_text()) if path.exists() else {}
            saved["metadata"] = {
                "lib_version": tensorrt_llm.__version__,
                "creation_timestamp": time.time(),
                "device_name": self.device_name,
                "device_capability": self.device_capability,
            }
            own = f"rank_{rank}"
            saved[own] = saved.get(own, {}) if tensorrt_llm.IS_2026_LINE else {}
            for key, (runner_id, tactic, min_time) in self.cache.items():
                is_shared = tensorrt_llm.IS_2026_LINE and key[0] in self.shared_ops
                entry = {"runner_id": runner_id, "tactic": repr(tactic), "min_time": min_time}
                saved.setdefault("shared" if is_shared else own, {})[str(key)] = entry
            path.write_text(json.dumps(saved))

    def load_cache(self, file_path, rank):
        with FileLock(f"{file_path}.lock"):
            saved = json.loads(Path(file_path).read_text())
        assert tensorrt_llm.IS_2026_LINE or f"rank_{rank}" in saved
        self.shared_ops |= {ast.literal_eval(key)[0] for key in saved.get("shared", {})}
        self.cache = {
            ast.literal_eval(key): (e["runner_id"], ast.literal_eval(e["tactic"]), e["min_time"])
            for key, e in (saved.get("shared", {}) | saved.get(f"rank_{rank}", {})).items()
        }
