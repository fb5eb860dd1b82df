import copy

import pytest
import torch
from torch import nn

from autotune_model import models
from tests.autotune_model.models.tiny_models import relative_error, tiny_model, with_rounded_weights

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def experts_and_reference(name, device="cpu", **sizes):
    original = nn.Sequential(tiny_model(name, **sizes).model.layers[1].mlp.experts)
    original[0].config._experts_implementation = "eager"
    layer = copy.deepcopy(original)
    models.convert(layer)
    return layer.to(device)[0], with_rounded_weights(original, layer)[0]


def routed(tokens, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = 8 * torch.randn(tokens, 64, generator=generator)  # Large enough to meet gpt-oss's cap.
    weights, chosen = torch.rand(tokens, 4, generator=generator).topk(2)
    return x.to(device, torch.bfloat16), chosen.to(device), weights.to(device)


def error_from(reference, out, inputs):
    x, chosen, weights = (each.cpu() for each in inputs)
    return relative_error(out, reference(x.float(), chosen, weights))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "sizes", "activation"),
    [
        ("mixtral", {}, "swiglu"),
        ("mixtral", {"intermediate_size": 48}, None),
        ("mixtral", {"hidden_act": "gelu"}, None),
        ("gpt_oss", {}, "geglu"),
        ("gpt_oss", {"intermediate_size": 80}, None),
    ],
)
def test_equals_transformers_experts_on_rounded_weights(device, name, sizes, activation):
    layer, reference = experts_and_reference(name, device, **sizes)
    assert layer.layout.activation == activation
    inputs = routed(37, device)
    assert error_from(reference, layer(*inputs), inputs) < 0.01
    assert layer(*routed(0, device)).shape == (0, 64)


def test_a_cap_that_the_kernels_do_not_have_is_obeyed():
    model = tiny_model("gpt_oss")
    model.model.layers[1].mlp.experts.limit = 2.0
    models.convert(model)
    assert [each.mlp.experts.layout.activation for each in model.model.layers] == ["geglu", None]


@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_token_spoils_no_other(device):
    layer, _ = experts_and_reference("mixtral", device)
    x, chosen, weights = routed(9, device)
    expected = layer(x, chosen, weights)
    x[8], weights[7] = torch.inf, torch.nan
    assert torch.equal(layer(x, chosen, weights)[:7], expected[:7])


@pytest.mark.gpu
def test_a_graph_follows_the_routing_and_nothing_synchronises():
    layer, reference = experts_and_reference("gpt_oss", "cuda")
    inputs, graph = routed(37, "cuda"), torch.cuda.CUDAGraph()
    layer(*inputs)
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    for tensor, other in zip(inputs, routed(37, "cuda", seed=1), strict=True):
        tensor.copy_(other)
    graph.replay()
    assert error_from(reference, out, inputs) < 0.01
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), out)
