import copy

import pytest
import torch

import autotune_model
from autotune_model import models
from autotune_model.models import conversion
from autotune_model.models.warmup_layers import model_layers
from autotune_model.ops import runtime
from autotune_model.tactics.problem import layer_of
from tests.autotune_model.models.tiny_models import TOKENS, logits, relative_error, tiny_model

pytestmark = pytest.mark.gpu

# Every expert takes every token, so that no rounding can change the routing.
ALL_EXPERTS = {"num_experts_per_tok": 4, "num_hidden_layers": 1}


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_loaded_model_equals_the_cpus_and_tunes_the_layers_of_warmup(tmp_path, cache_dir, name):
    model = tiny_model(name, torch.bfloat16, **ALL_EXPERTS)
    models.convert(model)
    models.save_pretrained(model, tmp_path / "model")
    loaded = models.load_pretrained(tmp_path / "model", "cuda")
    runtime._dispatchers.clear()
    with autotune_model.autotune() as session:
        assert relative_error(logits(loaded), logits(model)) < 0.03
    layers = model_layers(str(tmp_path / "model"), TOKENS.numel())
    assert {layer_of(each.outcome.problem) for each in session.results} == {
        layer.problem for layer in layers
    }
    logits(loaded, TOKENS[:, :3])
    assert autotune_model.misses() == []


def test_a_full_gpu_converts_by_way_of_the_cpu(monkeypatch):
    model = tiny_model("mixtral", torch.bfloat16, **ALL_EXPERTS).cuda()
    roomy = copy.deepcopy(model)
    models.convert(roomy)
    monkeypatch.setattr(conversion, "_SPARE_BYTES", 1 << 50)
    models.convert(model)
    assert torch.equal(logits(model), logits(roomy))


def test_inductor_compiles_a_model_as_one_graph():
    model = tiny_model("qwen3_moe", torch.bfloat16, **ALL_EXPERTS).cuda()
    models.convert(model)
    expected = logits(model)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # It warms up, records and replays.
        assert relative_error(logits(compiled), expected) < 0.03
