import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune_model.shapes.quantized_modules import NVFP4, QuantizedModules

LINEARS = [
    *(
        f"model.layers.{index}.{name}"
        for index in (1, 10)
        for name in ("self_attn.q_proj", "mlp.gate", "mlp.gate_proj", "mlp.experts.0.down_proj")
    ),
    "lm_head",
]
WEIGHTS = {
    NVFP4: {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"},
    "MXFP4": {"num_bits": 4, "type": "float", "group_size": 32},
    "INT4": {"num_bits": 4, "group_size": 16},
    "FP8": {"num_bits": 8, "type": "float"},
}


@st.composite
def pieces_of_names(draw):
    parts = draw(st.sampled_from(LINEARS)).split(".")
    start = draw(st.integers(0, len(parts) - 1))
    piece = ".".join(parts[start : draw(st.integers(start + 1, len(parts)))])
    forms = ["{}", "{}*", "*{}", "re:{}", "re:.*{}", "re:.*{}$", "re:(?!.*{})"]
    return draw(st.sampled_from(forms)).format(piece)


ENTRIES = pieces_of_names() | st.sampled_from(LINEARS) | st.sampled_from(["Linear", "Embedding"])
GROUPS = st.tuples(st.sampled_from(list(WEIGHTS)), st.lists(ENTRIES, min_size=1, max_size=3))


def model_with(names):
    import torch

    model = torch.nn.Module()
    for name in names:
        *parents, last = name.split(".")
        module = model
        for part in parents:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.add_module(last, torch.nn.Linear(32, 2))
    return model


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(GROUPS, min_size=1, max_size=3), st.lists(ENTRIES, max_size=3))
def test_each_module_gets_the_group_that_compressed_tensors_gives_it(groups, ignore):
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    config = {
        "quant_method": "compressed-tensors",
        "ignore": ignore,
        "config_groups": {
            f"group_{index}": {"weights": WEIGHTS[name], "targets": targets}
            for index, (name, targets) in enumerate(groups)
        },
    }
    model, parsed = model_with(LINEARS), QuantizationConfig.model_validate(copy.deepcopy(config))
    apply_quantization_config(model, parsed, show_progress=False)
    formats = [name for name, _ in groups]
    schemes = list(parsed.config_groups.values())
    quantized = QuantizedModules(config)
    for name in LINEARS:
        theirs = getattr(model.get_submodule(name), "quantization_scheme", None)
        ours = quantized.scheme(name)
        assert (ours and ours.weights) == (theirs and formats[schemes.index(theirs)]), name


def test_presets_are_nvfp4_where_compressed_tensors_says_so():
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES, preset_name_to_scheme

    for preset in PRESET_SCHEMES:
        group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
        by_name = QuantizedModules({"config_groups": {preset: ["Linear"]}}).scheme("a")
        written_out = QuantizedModules({"config_groups": {"group_0": group}}).scheme("a")
        assert (by_name.weights == NVFP4) == (written_out.weights == NVFP4), preset
        if by_name.weights == NVFP4:
            assert by_name.quantizes_activations == written_out.quantizes_activations


@pytest.mark.parametrize(
    ("entry", "excluded"),
    [
        ("model.layers.1.mlp.gate", ["1.mlp.gate"]),
        ("mlp.gate", ["1.mlp.gate", "10.mlp.gate"]),
        ("model.layers.1.self_attn", ["1.self_attn.q_proj"]),
        ("model.layers.1*.self_attn*", ["1.self_attn.q_proj", "10.self_attn.q_proj"]),
        ("*.1.mlp.experts", ["1.mlp.experts.0.down_proj"]),
        ("re:.*10.self_attn", ["10.self_attn.q_proj"]),
        ("re:model.layers.1.self", []),
        ("Linear", []),
    ],
)
def test_modelopts_entries_cover_whole_modules_and_their_children(entry, excluded):
    summary = {"group_0": {"weights": WEIGHTS[NVFP4], "targets": ["Linear"]}}
    config = {"quant_algo": "NVFP4", "config_groups": summary, "ignore": [entry]}
    quantized = QuantizedModules(config)
    found = [name for name in LINEARS if quantized.scheme(name) is None]
    assert found == [f"model.layers.{name}" for name in excluded]


def test_modelopt_gives_a_module_the_entry_nearest_to_it():
    layers = {
        "a.experts": {"quant_algo": "W4A16_NVFP4"},
        "a.experts.1.w1": {"quant_algo": "FP8"},
        "b": {"quant_algo": "W4A8_NVFP4_FP8", "group_size": 32},
    }
    quantized = QuantizedModules({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    scheme = quantized.scheme("a.experts.0.w1")
    assert (scheme.weights, scheme.quantizes_activations) == (NVFP4, False)
    assert quantized.scheme("a.experts.1.w1").weights == "FP8"
    assert quantized.scheme("b").weights != NVFP4
    assert quantized.scheme("a.gate") is None
