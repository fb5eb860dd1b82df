"""Loads the stand-in for TensorRT-LLM, and keeps it out of everyone else's way."""

import importlib
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

FOLDER = Path(__file__).parent
LINES = ("1.2", "2026")


@contextmanager
def trtllm_stand_in(line):
    """A fresh import, whose ``autotuner`` and ``ops`` are the two modules that matter."""
    hidden = _take_host_modules()
    sys.path.insert(0, str(FOLDER))
    try:
        with mock.patch.dict(os.environ, STAND_IN_LINE=line):
            ops = importlib.import_module("tensorrt_llm._torch.custom_ops.torch_custom_ops")
        yield SimpleNamespace(autotuner=sys.modules["tensorrt_llm._torch.autotuner"], ops=ops)
    finally:
        sys.path.remove(str(FOLDER))
        _take_host_modules()
        sys.modules.update(hidden)


def _take_host_modules():
    names = [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]
    return {name: sys.modules.pop(name) for name in names}
