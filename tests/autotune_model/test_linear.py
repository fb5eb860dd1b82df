import pytest
import torch
from torch import nn

from autotune_model.linear import NVFP4Linear, convert_linears
from autotune_model.models.linear_layer import MIN_FP8_TOKENS
from autotune_model.runners import nvfp4
from autotune_model.tactics.errors import InputError
from tests.autotune_model.models.tiny_models import relative_error, rounded

INPUT_AMAX = 5.0


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Linear(208, 40).requires_grad_(False)


@pytest.fixture
def x():
    return torch.randn(2, 5, 208, generator=torch.Generator().manual_seed(1))


def fake_quantised(linear, x, rounds_input=False):
    """In float64, with one rounding at the end."""
    act = rounded(x.double()) if rounds_input else x.double()
    return (act @ rounded(linear.weight.double()).T + linear.bias).to(x.dtype)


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
@pytest.mark.parametrize("activations", ["auto", "16bit", "nvfp4"])
def test_equals_fake_quantisation_and_is_near_the_original(linear, x, dtype, activations):
    linear, x = linear.to(dtype), x.to(dtype)
    out = NVFP4Linear.from_linear(linear, activations=activations)(x)
    torch.testing.assert_close(out, fake_quantised(linear, x, activations == "nvfp4"))
    assert relative_error(out, linear(x)) < 0.2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_tokens_result_depends_on_no_other_token(linear, x, device, dtype):
    layer, x = NVFP4Linear.from_linear(linear.to(device, dtype)), x.to(device, dtype)
    expected = layer(x)
    assert relative_error(expected, linear(x)) < 0.12
    for padding in (torch.inf, -torch.inf, torch.nan, 1e30):
        x[1, :, 0] = padding
        assert torch.equal(layer(x)[0], expected[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp8_is_used_for_many_tokens_only(device):
    linear = nn.Linear(64, 48).to(device, torch.half)
    x = torch.randn(2, MIN_FP8_TOKENS // 2, 64).to(device, torch.half)
    fp8, exact = (NVFP4Linear.from_linear(linear, activations=each) for each in ("fp8", "16bit"))
    assert torch.equal(fp8(x[0]), exact(x[0]))
    assert fp8(x).dtype == torch.half
    assert 0.01 < relative_error(fp8(x), exact(x)) < 0.05


@pytest.mark.parametrize("activations", ["auto", "nvfp4"])
def test_autocast_decides_the_dtype(linear, x, activations):
    layer = NVFP4Linear.from_linear(linear, activations=activations)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, layer(x.bfloat16()))


def test_the_weight_reads_as_the_matrix_that_the_layer_multiplies_by(linear, x):
    layer = NVFP4Linear.from_linear(linear)
    torch.testing.assert_close(nn.functional.linear(x, layer.weight, layer.bias), layer(x))
    assert (layer.half().weight.data.dtype, layer.weight.shape) == (torch.half, (40, 208))
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.data.zero_()
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.data = torch.zeros(40, 208)


def test_scaling_the_weight_in_place_scales_the_product(linear, x):
    layer = NVFP4Linear.from_linear(linear)
    expected = (layer(x) - layer.bias) / 4 + layer.bias
    layer.weight.div_(4)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
def test_both_conventions_of_the_global_scale_give_the_same_layer(linear, x, convention):
    tensors = {f"mlp.up.{name}": value for name, value in checkpoint(linear, convention).items()}
    torch.testing.assert_close(
        NVFP4Linear.from_checkpoint(tensors, "mlp.up")(x), fake_quantised(linear, x)
    )
    loaded = NVFP4Linear.from_checkpoint(tensors, "mlp.up", activations="nvfp4")
    calibrated = NVFP4Linear.from_linear(linear, INPUT_AMAX, activations="nvfp4")
    torch.testing.assert_close(loaded(x), calibrated(x))


def test_loads_a_layer_that_compressed_tensors_wrote(linear, x):
    from tests.runners.third_party_nvfp4 import compress

    tensors, their_weight = compress(linear.weight)
    torch.testing.assert_close(NVFP4Linear.from_checkpoint(tensors)(x), x @ their_weight.T)
    layer = NVFP4Linear.from_checkpoint(tensors, dynamic_input_scale=True)
    torch.testing.assert_close(layer(x), rounded(x) @ their_weight.T)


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
        ({"v_input.weight": torch.eye(16)}, "v_input.weight, which cannot be applied"),
        ({"svdquant_lora_a": torch.ones(4, 208)}, "svdquant_lora_a, which cannot be applied"),
        ({"weight_g_idx": torch.arange(208)}, "weight_g_idx, which cannot be applied"),
        ({"weight_zero_point": torch.ones(40, 13)}, "not zero"),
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
    layer = NVFP4Linear.from_linear(linear, INPUT_AMAX, activations="nvfp4")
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


@pytest.mark.parametrize("input_amax", [None, INPUT_AMAX])
def test_a_state_dict_of_the_first_release_loads(linear, x, input_amax):
    factor = nvfp4.global_scale_of(linear.weight)
    packed, scales = nvfp4.quantize(linear.weight, factor)
    saved = {"weight": packed, "weight_scale": scales, "weight_global_scale": factor}
    if input_amax:
        input_factor = torch.tensor([2688 / input_amax])
        saved |= {"input_global_scale": input_factor, "alpha": 1 / factor / input_factor}
    model = nn.Sequential(NVFP4Linear.from_linear(nn.Linear(208, 40), input_amax))
    model.load_state_dict({f"0.{k}": v for k, v in (saved | {"bias": linear.bias}).items()})
    torch.testing.assert_close(model(x), fake_quantised(linear, x))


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


def test_from_linear_copies_hooks(linear, x):
    plain = NVFP4Linear.from_linear(linear)
    linear.register_forward_hook(lambda module, inputs, out: -out)
    layer = NVFP4Linear.from_linear(linear)
    linear.register_forward_hook(lambda module, inputs, out: 2 * out)
    assert torch.equal(layer(x), -plain(x))


def test_from_linear_refuses_a_layer_that_computes_something_else():
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    with pytest.raises(InputError, match="Negated has a forward of its own"):
        NVFP4Linear.from_linear(Negated(16, 16))


def test_a_lazy_layer_is_refused_by_name():
    with pytest.raises(InputError, match=r"0\.weight has no values yet"):
        convert_linears(nn.Sequential(nn.LazyLinear(16)))
