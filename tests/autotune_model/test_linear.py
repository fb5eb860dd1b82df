import pytest
import torch
from torch import nn

from autotune_model.linear import NVFP4Linear, convert_linears
from autotune_model.runners import nvfp4
from autotune_model.tactics.errors import InputError
from benchmarks.suites.model_logits import FakeQuantizedLinear, all_logits

INPUT_AMAX = 5.0


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Linear(208, 40).requires_grad_(False)


@pytest.fixture
def x():
    return torch.randn(2, 5, 208, generator=torch.Generator().manual_seed(1))


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def checkpoint(linear, convention):
    factor = nvfp4.global_scale_of(linear.weight)
    packed, scales = nvfp4.quantize(linear.weight, factor)
    scales = nvfp4.unswizzle_scales(scales, *linear.weight.shape).view(torch.float8_e4m3fn)
    if convention == "modelopt":
        tensors = {
            "weight": packed,
            "weight_scale_2": linear.weight.abs().max() / 2688,
            "input_scale": torch.tensor(INPUT_AMAX / 2688),
        }
    else:
        tensors = {
            "weight_packed": packed,
            "weight_global_scale": factor,
            "input_global_scale": torch.tensor([2688 / INPUT_AMAX]),
        }
    return {**tensors, "weight_scale": scales, "bias": linear.bias}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_equals_fake_quantisation_and_is_near_the_original(linear, x, dtype):
    linear, x = linear.to(dtype), x.to(dtype)
    out = NVFP4Linear.from_linear(linear)(x)
    torch.testing.assert_close(out, FakeQuantizedLinear(linear)(x))
    assert relative_error(out, linear(x)) < 0.2


@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
def test_both_conventions_of_the_global_scale_give_the_same_layer(linear, x, convention):
    tensors = {f"mlp.up.{name}": value for name, value in checkpoint(linear, convention).items()}
    loaded = NVFP4Linear.from_checkpoint(tensors, "mlp.up")
    torch.testing.assert_close(loaded(x), NVFP4Linear.from_linear(linear, INPUT_AMAX)(x))


def test_loads_a_layer_that_compressed_tensors_wrote(linear, x):
    from tests.runners.third_party_nvfp4 import compress

    tensors, their_weight = compress(linear.weight)
    layer = NVFP4Linear.from_checkpoint(tensors, dynamic_input_scale=True)
    factor = nvfp4.global_scale_of(x)
    expected = nvfp4.dequantize(*nvfp4.quantize(x, factor)) / factor @ their_weight.T
    torch.testing.assert_close(layer(x), expected)


def test_a_checkpoint_that_was_loaded_in_bf16_is_converted(linear, x):
    tensors = checkpoint(linear, "modelopt")
    widened = {k: v.bfloat16() if v.is_floating_point() else v for k, v in tensors.items()}
    outs = [NVFP4Linear.from_checkpoint(each)(x) for each in (widened, tensors)]
    assert relative_error(*outs) < 0.05


def test_modelopts_smoothing_is_applied_to_the_input(linear, x):
    tensors, smoothing = checkpoint(linear, "modelopt"), torch.linspace(0.1, 1, 208)
    smoothed = NVFP4Linear.from_checkpoint({**tensors, "pre_quant_scale": smoothing})
    assert torch.equal(smoothed(x), NVFP4Linear.from_checkpoint(tensors)(x * smoothing))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale_2": None}, "not NVFP4"),
        ({"weight_scale": None}, "has no weight_scale"),
        ({"input_scale": None}, "16-bit activations"),
        ({"weight_scale_2": torch.tensor([1.0, 2.0, 2.0])}, "one NVFP4Linear each"),
        ({"input_scale": torch.tensor(0.0)}, "input_scale must be positive"),
        ({"weight": torch.zeros(40, 208)}, "weight must be uint8"),
        ({"weight_scale": torch.ones(40, 7)}, r"shape \(40, 13\)"),
        ({"weight_scale": torch.full((40, 13), 0.3)}, "E4M3"),
        ({"weight_scale": torch.full((40, 13), 0x7F, dtype=torch.uint8)}, "E4M3"),
        ({"weight_scale": torch.ones(40, 13).to(torch.float8_e5m2)}, "E4M3"),
        ({"bias": torch.ones(41)}, "bias must have shape"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(linear, change, message):
    tensors = {**checkpoint(linear, "modelopt"), **change}
    with pytest.raises(InputError, match=message):
        NVFP4Linear.from_checkpoint({k: v for k, v in tensors.items() if v is not None})


def test_casting_the_model_keeps_the_global_scales_exact(linear, x):
    layer = NVFP4Linear.from_linear(linear, INPUT_AMAX)
    expected, alpha = layer(x.half()), layer.alpha.clone()
    nn.Sequential(layer).half()
    assert torch.equal(layer.alpha, alpha)
    assert torch.equal(layer(x.half()), expected)


def test_state_dict_round_trip(linear, x):
    saved, other = (
        NVFP4Linear.from_linear(linear, 5),
        NVFP4Linear.from_linear(nn.Linear(208, 40), 1),
    )
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other(x), saved(x))


def test_no_tokens_and_zero_inputs(linear):
    layer = NVFP4Linear.from_linear(linear)
    assert layer(torch.empty(3, 0, 208)).shape == (3, 0, 40)
    assert torch.equal(layer(torch.zeros(208)), linear.bias)


def test_conversion_leaves_what_it_cannot_or_should_not_take():
    layers = {"up": nn.Linear(32, 20), "odd": nn.Linear(20, 32), "lm_head": nn.Linear(32, 8)}
    model = nn.ModuleDict({**layers, "attention": nn.MultiheadAttention(32, 2)})
    assert convert_linears(model) == ["up"]
    assert isinstance(model["up"], NVFP4Linear)


def test_torchs_fused_encoder_layer_still_runs_after_conversion():
    encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(encoder, nn.Linear(32, 16)).eval()
    assert convert_linears(model) == ["1"]
    with torch.no_grad():
        assert model(torch.randn(2, 3, 32)).isfinite().all()


@pytest.mark.parametrize(
    ("device", "compiler"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_a_compiled_llama_gives_the_logits_of_fake_quantisation(device, compiler):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 464, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=100))
    # Inductor rounds 16-bit values at other points than eager does, and NVFP4 amplifies that.
    with torch._inductor.config.patch(emulate_precision_casts=True):
        tokens = torch.randint(100, (2, 9), device=device)
        logits = all_logits(model.to(device, torch.bfloat16), tokens, compiler)
    errors = {name: relative_error(each, logits["fake-quantised"]) for name, each in logits.items()}
    assert errors["NVFP4Linear, eager"] < errors["original"] / 10, errors
    assert errors["NVFP4Linear, compiled"] < errors["original"] / 3, errors
