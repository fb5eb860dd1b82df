"""FlashInfer's real autotuner, for a simulated GPU."""

import importlib
import os
import tempfile
import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from autotune_model.timing import CLOCKS_PER_US


@contextmanager
def flashinfer_on_cpu():
    """A fresh tuner. Only what would launch a kernel of FlashInfer's own is replaced."""
    module = _imported()
    replacements = {
        "delay_kernel": lambda us: torch.cuda._sleep(us * CLOCKS_PER_US),
        "get_trtllm_utils_module": lambda: None,
        "profile_graph_pool": lambda: None,
    }
    with (
        mock.patch.multiple(module.autotuner, create=True, **replacements),
        mock.patch.dict(os.environ, FLASHINFER_AUTOTUNE_TIMER="cuda_event"),
        mock.patch.object(module.AutoTuner, "_instance", None),
    ):
        yield module


def bucketed(host, buckets, **options):
    """A tuning config whose first input's rows are the tokens."""
    spec = host.DynamicTensorSpec((0,), (0,), buckets, lambda m: 1 << m.bit_length() - 1)
    return host.TuningConfig(dynamic_tensor_specs=(spec,), **options)


@cache
def _imported():
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, FLASHINFER_WORKSPACE_BASE=home),
        warnings.catch_warnings(record=True),
    ):
        return importlib.import_module("flashinfer.autotuner")
