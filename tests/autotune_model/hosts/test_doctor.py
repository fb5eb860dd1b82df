import json

import pytest

from autotune_model.hosts import plugin
from tests.command_line import run, text_of


@pytest.fixture(autouse=True)
def _only_the_stand_in(monkeypatch):
    monkeypatch.setattr(plugin, "ADAPTERS", {"tensorrt_llm._torch.autotuner": "trtllm"})


def checks():
    code, out, _ = run("doctor", "--json")
    return code, {check["name"]: check for check in json.loads(out)["checks"]}


def test_it_tells_the_hosts_line_and_how_to_turn_on_cutedsl(trtllm):
    code, found = checks()
    line = "2026 development line" if trtllm.autotuner.IS_2026_LINE else "1.2 line"
    assert code == 0
    assert found["TensorRT-LLM"]["detail"].endswith(f"({line}): every hook fits")
    assert "allowed_backends: [cutlass, cublaslt, cutedsl, cuda_core]" in text_of("doctor")


def test_a_hook_that_does_not_fit_is_named(trtllm):
    del trtllm.autotuner.AutoTuner._profile_runners
    code, found = checks()
    assert (code, found["TensorRT-LLM"]["status"]) == (1, "broken")
    assert "_profile_runners is missing" in found["TensorRT-LLM"]["detail"]


def test_a_mistyped_variable_is_named(trtllm, monkeypatch):
    monkeypatch.setenv("TLLM_AUTOTUNE_MODEL", "fastest")
    code, found = checks()
    assert code == 1
    assert "not 'fastest'" in found["plugin"]["detail"]
