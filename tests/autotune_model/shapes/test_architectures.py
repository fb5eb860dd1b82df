"""The table of architectures against transformers' models on the meta device, and each other."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import astuple
from importlib.resources import files

import pytest

from autotune_model.shapes import listing, load_shapes
from autotune_model.shapes.architectures import ARCHITECTURES
from autotune_model.shapes.checkpoint import Checkpoint, read_checkpoint
from autotune_model.shapes.meta_model import MetaModel
from autotune_model.shapes.model_config import ModelConfig
from autotune_model.shapes.padding import Padding
from autotune_model.tactics.errors import InputError

# Other names for DeepSeek V3 and MiniMax-M3, and two whose text models have names of their own.
NO_MODEL = {"kimi_k2", "minimax_m3", "qwen2_vl", "qwen2_5_vl"}
# Sizes that differ from each other, so that reading the wrong key cannot pass.
ODD_SIZES = {
    "num_hidden_layers": 6,
    "hidden_size": 1536,
    "num_attention_heads": 24,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 896,
    "moe_shared_expert_intermediate_size": 736,
    "n_shared_experts": 3,
}
GEMMA_4_MOE = {"num_experts": 8, "top_k_experts": 2, "enable_moe_block": True}
SPARSE_LAYERS = {"layer_types": ["full_attention", "minimax_m3_sparse"] * 3}


def config_of(model_type, **changes):
    from transformers import AutoConfig

    defaults = AutoConfig.for_model(model_type).to_dict()
    sizes = {key: value for key, value in ODD_SIZES.items() if key in defaults}
    sizes["num_key_value_heads"] = 24 if "kv_lora_rank" in defaults else 4
    sizes |= {"ministral": {"head_dim": 128}, "deepseek_v4": {"n_shared_experts": 1}}.get(
        model_type, {}
    )
    return json.loads(AutoConfig.for_model(model_type, **sizes | changes).to_json_string(False))


def modules_of(linears, names=lambda name: [name]):
    """By the last of a module's names, which is the one that it has in a loaded model."""
    found = {}
    for linear in linears:
        for part, n in linear.parts.items():
            name = names(f"{linear.parent}.{part}".lstrip("."))[-1]
            n += found.get(name, [0])[0]
            found[name] = (n, linear.k, linear.has_bias, linear.groups, linear.rows_per_token)
    return found


def assert_modules_agree(values):
    model_type, config = values["model_type"], ModelConfig(values, 1, 1, Padding())
    known = ARCHITECTURES[model_type]
    ours = modules_of(
        known.linears(ModelConfig(known.defaults | values, 1, 1, Padding())), known.names
    )
    theirs = modules_of(MetaModel(Checkpoint("", values, values, {}), config).linears())
    if model_type == "deepseek_v4":
        theirs = {
            name: size for name, size in theirs.items() if name in ours or "compressor" not in name
        }
    for name, (n, k, has_bias, groups, _) in ours.items():
        if name.endswith("o_a_proj"):  # transformers keeps the groups in one matrix.
            ours[name] = (n * groups, k, has_bias, None, 1)
        elif name.endswith("attn.k_proj") and name.replace("k_proj", "v_proj") not in ours:
            ours[name] = (n // 2, k, has_bias, None, 1)  # Hosts hold it as keys and as values.
    assert ours == theirs


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *((name, {}) for name in ARCHITECTURES if name not in NO_MODEL),
        ("llama", {"head_dim": 96, "attention_bias": True, "mlp_bias": True}),
        ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 1, "mlp_bias": True}),
        ("deepseek_v3", {"attention_bias": True}),
        ("glm4_moe", {"attention_bias": True}),
        ("glm_moe_dsa", {"index_topk_freq": 3}),
        ("qwen2_moe", {"mlp_only_layers": [2]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "head_dim": 128}),
        ("llama4_text", {"interleave_moe_layer_step": 2}),
        ("nemotron_h", {"moe_latent_size": 512, "mlp_bias": True, "use_bias": True}),
        ("gemma4_text", {**GEMMA_4_MOE, "attention_k_eq_v": True, "num_global_key_value_heads": 2}),
        (
            "gemma4_text",
            {"num_hidden_layers": 12, "num_kv_shared_layers": 4, "use_double_wide_mlp": True},
        ),
        ("minimax_m3_vl_text", {**SPARSE_LAYERS, "mlp_layer_types": ["dense"] + ["sparse"] * 5}),
    ],
    ids=str,
)
def test_each_module_has_the_name_and_size_that_transformers_gives_it(model_type, changes):
    assert_modules_agree(config_of(model_type, **changes))


def published_nvfp4_configs():
    pytest.importorskip("aiconfigurator_core")
    return sorted((files("aiconfigurator_core") / "model_configs").glob("*-NVFP4_config.json"))


def both_ways(path, monkeypatch, **split):
    from_table = load_shapes(path, **split)
    with monkeypatch.context() as patch:
        patch.setattr(listing, "known_architecture", lambda names: None)
        from_model = load_shapes(path, **split)
    # A layer's label depends on the names that its modules have.
    return [Counter(astuple(shape)[1:] for shape in found) for found in (from_table, from_model)]


def test_nvidias_nvfp4_configs_give_the_same_shapes_both_ways(monkeypatch):
    paths = published_nvfp4_configs()
    assert len(paths) >= 25
    for path in {read_checkpoint(str(p)).architectures[0]: p for p in paths}.values():
        from_table, from_model = both_ways(path, monkeypatch)
        assert from_table == from_model, path.name


def test_nvidias_nvfp4_configs_need_neither_torch_nor_transformers():
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None)\n"
        "from autotune_model.shapes import load_shapes\n"
        "for path in sys.argv[1:]: assert load_shapes(path, tp=8)"
    )
    subprocess.run([sys.executable, "-c", script, *published_nvfp4_configs()], check=True)


@pytest.mark.parametrize(
    "model_type", ["llama", "phi3", "gpt_oss", "qwen2_moe", "qwen3_5_text", "deepseek_v32"]
)
@pytest.mark.parametrize("split", [{"tp": 2}, {"tp": 8, "host": "vllm"}], ids=str)
def test_a_model_is_split_the_same_both_ways(tmp_path, monkeypatch, model_type, split):
    (tmp_path / "config.json").write_text(json.dumps(config_of(model_type)))
    from_table, from_model = both_ways(tmp_path, monkeypatch, **split)
    assert from_table == from_model


@pytest.mark.parametrize(
    "model_type", ["gemma3", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
)
def test_a_multimodal_model_gives_its_language_models_shapes(tmp_path, monkeypatch, model_type):
    from transformers import AutoConfig

    config = AutoConfig.for_model(model_type, text_config={"num_hidden_layers": 2})
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    from_table, from_model = both_ways(tmp_path, monkeypatch)
    assert from_table == from_model


@pytest.mark.parametrize(
    "model_type", [name for name, known in ARCHITECTURES.items() if known.nested_defaults]
)
def test_what_a_nested_config_leaves_out_is_what_transformers_fills_in(shapes_of, model_type):
    from transformers import AutoConfig

    given = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 2}
    sparse = {"text_config": {"model_type": model_type, **given}}
    assert shapes_of(sparse) == shapes_of(AutoConfig.for_model(model_type, **given).to_dict())


def test_an_architecture_outside_the_table_is_read_from_transformers(shapes_of):
    sizes = {"hidden_size": 512, "intermediate_size": 256, "vocab_size": 1000}
    config = config_of("phimoe", **sizes, num_attention_heads=8, num_key_value_heads=2)
    config["quantization_config"] = {"quant_algo": "NVFP4", "ignore": ["*block_sparse_moe*w2"]}
    assert shapes_of(config, tp=4, ep=2) == {
        "qkv_proj": ((2 + 1 + 1) * 64, 512),
        "o_proj": (512, 128),
        "experts.gate_up_proj": (256, 512, 8),
        "lm_head": (250, 512),
    }


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}, "'new', also to transformers"),
        ({"model_type": "mamba2"}, r"how hosts split backbone\.layers\.0\.mixer\.in_proj"),
        ({"model_type": "jetmoe"}, "is not a linear layer's weight"),
        ({"model_type": "olmo2", "hidden_size": "wide"}, "transformers cannot build this 'olmo2'"),
        ({"model_type": "olmo2", "num_hidden_layers": 10**9}, "above the limit"),
    ],
)
def test_what_transformers_cannot_tell_is_refused(shapes_of, config, reason):
    with pytest.raises(InputError, match=reason):
        shapes_of(config, tp=2)


def test_without_transformers_an_unknown_architecture_says_what_to_install(shapes_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="install torch and transformers"):
        shapes_of({"model_type": "olmo2"})
