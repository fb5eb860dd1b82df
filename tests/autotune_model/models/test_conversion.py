import copy
import gc
import logging
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from autotune_model import models
from autotune_model.linear import NVFP4Linear, convert_linears
from autotune_model.tactics.errors import InputError
from tests.autotune_model.models.tiny_models import (
    SIZES,
    logits,
    relative_error,
    rounded,
    tiny_model,
    with_rounded_weights,
)

X = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))


def stack(count=2):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count)))


@pytest.mark.parametrize("name", SIZES)
def test_a_model_computes_what_transformers_does_with_rounded_weights(name):
    original = tiny_model(name)
    model = copy.deepcopy(original)
    report = models.convert(model)
    assert report.bytes_after < report.bytes_before / 2
    expected = logits(with_rounded_weights(original, model))
    assert relative_error(logits(model), expected) < 0.01


@pytest.mark.parametrize("name", ["qwen3_moe", "t5"])
def test_a_model_compiles_as_one_graph(name):
    model = tiny_model(name, torch.bfloat16, num_hidden_layers=1)
    models.convert(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(compiled), logits(model))


def test_the_report_accounts_for_every_byte():
    model = tiny_model("deepseek_v3", torch.bfloat16)
    before = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    report = models.convert(model, skip="*.o_proj")
    assert report.bytes_before == before
    assert report.bytes_after == sum(
        each.nbytes for each in (*model.parameters(), *model.buffers())
    )
    assert report.converted["model.layers.1.mlp.experts"].bytes_before == 4 * 3 * 64 * 32 * 2
    assert report.left["lm_head"] == (128 * 64 * 2, "the output head")
    assert "in model.layers.0.self_attn.o_proj and 1 more: named in skip" in str(report)


def test_convert_linears_says_that_it_left_the_experts(caplog):
    with caplog.at_level(logging.WARNING):
        convert_linears(tiny_model("mixtral"))
    assert "experts, which autotune_model.models.convert takes" in caplog.text


def test_hooks_and_what_they_use_are_kept_and_can_still_be_removed():
    model = stack(1)
    alone = NVFP4Linear.from_linear(model[0])
    model[0].adapter, model[0].gain = nn.Linear(32, 32), 3.0
    model[0].register_forward_pre_hook(lambda _, a, k: ((2 * a[0],), k), with_kwargs=True)
    handle = model[0].register_forward_hook(lambda m, a, out: m.gain * out + m.adapter(a[0]))
    expected = model(X)
    assert convert_linears(model) == ["0", "0.adapter"]
    assert isinstance(model[0].adapter, NVFP4Linear)
    assert relative_error(model(X), expected) < 0.15
    handle.remove()
    assert torch.equal(model(X), alone(2 * X))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Linear(32, 32)),
    ],
)
def test_the_live_weight_is_quantised_not_a_stale_one(wrap):
    trained, loaded = (nn.Sequential(wrap(nn.Linear(32, 32))) for _ in range(2))
    loaded.load_state_dict(trained.state_dict())
    trained.eval()(X)
    expected = X @ rounded(trained[0].weight.detach()).T + trained[0].bias
    assert convert_linears(loaded) == ["0"]
    torch.testing.assert_close(loaded(X), expected)
    assert not list(loaded.parameters())


def test_a_layer_that_computes_something_unknown_is_left():
    model = stack(3)
    model[0].forward = torch.relu
    del model[1].weight
    model[1].weight = torch.eye(32)
    assert convert_linears(model) == ["2"]


def test_a_layer_under_two_names_is_replaced_under_both():
    layer = nn.Linear(32, 32)
    model = nn.Sequential(layer, nn.Sequential(layer))
    convert_linears(model)
    assert isinstance(model[0], NVFP4Linear)
    assert model[1][0] is model[0]


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(32, 32), *stack(3))
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    assert convert_linears(model) == ["2", "3"]
    assert model[1].weight is model[0].weight
    assert model[3].weight_packed is model[2].weight_packed
    assert not torch.equal(model[3].bias, model[2].bias)


def test_skip_adds_to_the_default_and_covers_a_parents_children():
    def model():
        return nn.ModuleDict({"a": stack(), "b": stack(), "lm_head": nn.Linear(32, 32)})

    assert convert_linears(model(), skip=["a", "*.1"]) == ["b.0"]
    assert convert_linears(model(), skip="?", convert_head=True) == ["lm_head"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["0", "q_proj"]}, "'q_proj' matches no module"),
        ({"activations": "fp4"}, "activations must be one of"),
        ({}, "2: The weight holds NaN"),
    ],
)
def test_a_failed_conversion_changes_nothing(options, message):
    model = stack(3)
    model[2].weight.data[0, 0] = torch.nan
    layers = list(model)
    with pytest.raises(InputError, match=message):
        models.convert(model, **options)
    assert list(model) == layers


def test_a_model_without_weights_is_refused():
    with pytest.raises(InputError, match="0 has no weights"):
        models.convert(stack().to("meta"))


def test_weights_are_freed_without_waiting_for_the_collector():
    model = tiny_model("mixtral")
    weights = [weakref.ref(each) for name, each in model.named_parameters() if "_proj" in name]
    gc.disable()
    try:
        models.convert(model)
        assert not any(weight() is not None for weight in weights)
        packed = weakref.ref(model.model.layers[0].self_attn.q_proj.weight_packed)
        del model
        assert packed() is None
    finally:
        gc.enable()
