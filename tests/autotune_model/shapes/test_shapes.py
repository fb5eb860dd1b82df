import json
from collections import Counter

import pytest

from autotune_model.shapes import LayerShape, load_shapes
from autotune_model.shapes.architectures import ARCHITECTURES
from autotune_model.tactics.errors import InputError
from benchmarks.harness.startup_inputs import DEEPSEEK_V3
from tests.command_line import error_of, json_of

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
}
MIXTRAL = {**LLAMA_8B, "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
ATTENTION, MLP = {"qkv_proj", "o_proj"}, {"gate_up_proj", "down_proj"}


@pytest.fixture
def shapes_of(tmp_path):
    def shapes_of(config, **split):
        (tmp_path / "config.json").write_text(json.dumps(config))
        shapes = load_shapes(tmp_path, **split)
        return {s.layer: (s.n, s.k, s.experts) if s.experts else (s.n, s.k) for s in shapes}

    return shapes_of


# What hosts stack into one GEMM, and the routers and gates that stay in 16 bits.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
NEVER_QUANTISED = {"gate", "router", "shared_expert_gate", "weights_proj"}


def gemms_of(model):
    """The (n, k) or (n, k, experts) of each kind of layer, read off the modules' weights."""
    import torch

    found = set()
    for path, module in model.named_modules():
        sizes = {
            name: tuple(child.weight.shape)
            for name, child in module.named_children()
            if isinstance(child, torch.nn.Linear) and name not in NEVER_QUANTISED
        }
        for name, parts in FUSED.items():
            if all(part in sizes for part in parts):
                stacked = [sizes.pop(part) for part in parts]
                sizes[name] = (sum(n for n, _ in stacked), stacked[0][1])
        if path.endswith(".experts"):
            is_transposed = model.config.model_type in ("llama4_text", "gpt_oss")
            for name in ("gate_up_proj", "down_proj"):
                experts, n, k = getattr(module, name).shape
                sizes[name] = (k, n, experts) if is_transposed else (n, k, experts)
        found |= {("shared" in path, name, size) for name, size in sizes.items()}
    return Counter(size for _, _, size in found)


# Kimi K2 is DeepSeek V3 under another name, and Ministral needs a head_dim.
NO_DEFAULT_MODEL = {"kimi_k2", "ministral"}
# Sizes that differ from each other, so that reading the wrong key cannot pass.
ODD_SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 1536,
    "num_attention_heads": 24,
    "moe_intermediate_size": 352,
    "shared_expert_intermediate_size": 880,
    "n_shared_experts": 3,
}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *(
            (name, {})
            for name in ARCHITECTURES
            if "_vl" not in name and name not in NO_DEFAULT_MODEL
        ),
        ("ministral", {"head_dim": 128}),
        ("llama", {"head_dim": 96, "num_key_value_heads": 2}),
        ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 1}),
        ("qwen2_moe", {"mlp_only_layers": [2]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "head_dim": 128}),
        ("llama4_text", {"interleave_moe_layer_step": 2}),
    ],
    ids=str,
)
def test_shapes_are_those_of_the_transformers_model(shapes_of, model_type, changes):
    import torch
    import transformers

    defaults = transformers.AutoConfig.for_model(model_type)
    sizes = {key: value for key, value in ODD_SIZES.items() if hasattr(defaults, key)}
    is_latent = hasattr(defaults, "kv_lora_rank")
    sizes["num_key_value_heads"] = 24 if is_latent else 4
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    family = type(config).__name__.removesuffix("Config").removesuffix("Text")
    with torch.device("meta"):
        model = getattr(transformers, f"{family}ForCausalLM")(config)
    assert Counter(shapes_of(config.to_dict()).values()) == gemms_of(model)


@pytest.mark.parametrize(
    "model_type", ["gemma3", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
)
def test_a_multimodal_model_gives_its_language_models_shapes(shapes_of, model_type):
    import torch
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(model_type)
    config.text_config.num_hidden_layers = 2
    with torch.device("meta"):
        model = AutoModel.from_config(config.text_config)
    shapes = shapes_of(config.to_dict())
    assert shapes.pop("lm_head") == (config.text_config.vocab_size, config.text_config.hidden_size)
    assert Counter(shapes.values()) == gemms_of(model)


@pytest.mark.parametrize(
    "model_type", [name for name, known in ARCHITECTURES.items() if known.nested_defaults]
)
def test_what_a_nested_config_leaves_out_is_what_transformers_fills_in(shapes_of, model_type):
    from transformers import AutoConfig

    given = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 2}
    sparse = {"text_config": {"model_type": model_type, **given}}
    assert shapes_of(sparse) == shapes_of(AutoConfig.for_model(model_type, **given).to_dict())


def test_llama_8b_on_one_rank(shapes_of):
    assert shapes_of(LLAMA_8B) == {
        "qkv_proj": (6144, 4096),
        "o_proj": (4096, 4096),
        "gate_up_proj": (28672, 4096),
        "down_proj": (4096, 14336),
        "lm_head": (128256, 4096),
    }


def test_kv_heads_are_copied_when_there_are_fewer_than_ranks(shapes_of):
    assert shapes_of({**LLAMA_8B, "vocab_size": 32001}, tp=16) == {
        "qkv_proj": ((2 + 1 + 1) * 128, 4096),
        "o_proj": (4096, 256),
        "gate_up_proj": (1792, 4096),
        "down_proj": (4096, 896),
        "lm_head": (2001, 4096),
    }


def test_deepseek_shards_heads_and_experts_but_not_its_latents(shapes_of):
    assert shapes_of(DEEPSEEK_V3, tp=8, ep=4) == {
        "fused_qkv_a_proj": (2112, 7168),
        "q_b_proj": (3072, 1536),
        "kv_b_proj": (4096, 512),
        "o_proj": (7168, 2048),
        "gate_up_proj": (4608, 7168),
        "down_proj": (7168, 2304),
        "experts.gate_up_proj": (2048, 7168, 64),
        "experts.down_proj": (7168, 1024, 64),
        "shared_experts.gate_up_proj": (512, 7168),
        "shared_experts.down_proj": (7168, 256),
        "lm_head": (16160, 7168),
    }


@pytest.mark.parametrize("tp", [1, 2])
def test_data_parallel_attention_leaves_each_rank_whole_experts(shapes_of, tp):
    assert shapes_of(DEEPSEEK_V3, tp=tp, ep=8) == shapes_of(DEEPSEEK_V3, tp=tp) | {
        "experts.gate_up_proj": (4096, 7168, 32),
        "experts.down_proj": (7168, 2048, 32),
    }


def test_the_class_name_stands_in_for_a_missing_model_type(shapes_of):
    config = {**MIXTRAL, "model_type": None, "architectures": ["MixtralForCausalLM"]}
    assert shapes_of(config) == shapes_of(MIXTRAL)


NVFP4_GROUP = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}
FP8_GROUP = {"weights": {"num_bits": 8, "type": "float"}}


@pytest.mark.parametrize(
    ("quantization", "layers"),
    [
        ({"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}, ATTENTION | MLP),
        ({"exclude_modules": ["lm_head", "model.layers.*.self_attn*"]}, MLP),
        ({"exclude_modules": ["lm_head", "model.layers.0.self_attn*"]}, ATTENTION | MLP),
        ({"ignore": [f"model.layers.{i}.mlp" for i in range(32)]}, ATTENTION | {"lm_head"}),
        ({"ignore": ["re:.*lm_head", "re:.*mlp.gate$", "re:.*self_attn"]}, MLP),
        ({"ignore": ["lm_head", "mlp.gate", "*block_sparse_moe.gate*"]}, ATTENTION | MLP),
        ({"ignore": ["language_model.lm_head", "model.language_model.*.mlp.*"]}, ATTENTION),
        ({"modules_to_not_convert": ["lm_head", "mlp", "k_proj"]}, {"q_proj", "v_proj", "o_proj"}),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.layers.7.mlp.down_proj": {"quant_algo": "NVFP4"},
                    "model.layers.7.self_attn.o_proj": {"quant_algo": "FP8"},
                },
            },
            {"down_proj"},
        ),
        (
            {
                "config_groups": {
                    "a": {**FP8_GROUP, "targets": ["re:.*self_attn.*"]},
                    "b": {**NVFP4_GROUP, "targets": ["re:.*mlp.*"]},
                }
            },
            MLP,
        ),
        (
            {"config_groups": {"a": {**NVFP4_GROUP, "targets": ["Linear"]}}, "ignore": ["lm_head"]},
            ATTENTION | MLP,
        ),
    ],
)
def test_only_quantised_layers_are_listed(shapes_of, quantization, layers):
    assert set(shapes_of({**LLAMA_8B, "quantization_config": quantization})) == layers


def test_modelopts_file_beside_the_config_is_read(shapes_of, tmp_path):
    excluded = ["lm_head", "*.self_attn", "*.w2"]
    modelopt = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": excluded}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(modelopt))
    assert set(shapes_of(MIXTRAL)) == {"experts.gate_up_proj"}


def test_a_checkpoint_in_another_format_is_read_with_a_warning(shapes_of, caplog):
    fp8 = {**LLAMA_8B, "quantization_config": {"quant_method": "fp8"}}
    assert shapes_of(fp8) == shapes_of(LLAMA_8B)
    assert "holds no NVFP4" in caplog.text


@pytest.mark.parametrize(
    ("config", "split", "reason"),
    [
        ({**LLAMA_8B, "model_type": "mamba"}, {}, "unknown architecture 'mamba'"),
        ({"hidden_size": 64}, {}, "no model_type"),
        ([], {}, "not a JSON object"),
        ({**LLAMA_8B, "hidden_size": None}, {}, "no hidden_size"),
        ({**LLAMA_8B, "hidden_size": "4096"}, {}, "hidden_size is '4096'"),
        ({**LLAMA_8B, "num_hidden_layers": 10**9}, {}, "above the limit"),
        ({**LLAMA_8B, "vocab_size": 10**400}, {}, "lm_head has n="),
        (LLAMA_8B, {"tp": 3}, r"tp=3 does not divide num_attention_heads \(32\)"),
        ({**LLAMA_8B, "num_key_value_heads": 6}, {"tp": 4}, "num_key_value_heads"),
        ({**LLAMA_8B, "intermediate_size": 1040}, {"tp": 2}, "k=520, but NVFP4 needs"),
        (LLAMA_8B, {"tp": 2, "ep": 2}, "no experts"),
        (MIXTRAL, {"tp": 2, "ep": 3}, "one must divide the other"),
        (MIXTRAL, {"tp": 16, "ep": 16}, r"num_local_experts \(8\)"),
        ({**LLAMA_8B, "quantization_config": {"ignore": ["*"]}}, {}, "no layer in NVFP4"),
        ({**LLAMA_8B, "quantization_config": {"ignore": ["re:("]}}, {}, "malformed"),
        ({**LLAMA_8B, "quantization_config": {"ignore": "lm_head"}}, {}, "not a list"),
    ],
)
def test_what_cannot_be_known_or_split_is_refused(shapes_of, config, split, reason):
    with pytest.raises(InputError, match=reason):
        shapes_of(config, **split)


def test_a_hub_name_is_served_from_the_hubs_cache_when_offline(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--org--Llama-3.1", "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (snapshot / "config.json").write_text(json.dumps(LLAMA_8B))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_shapes("org/Llama-3.1")[0] == LayerShape("qkv_proj", 6144, 4096)
    assert "org/other is no file or folder" in error_of("shapes", "org/other")


def test_the_command_names_experts_only_for_grouped_layers(tmp_path):
    path = tmp_path / "mixtral.json"
    path.write_text(json.dumps(MIXTRAL))
    dense, _, grouped, *_ = json_of("shapes", path, "--tp", 4, "--ep", 2)
    assert dense == {"layer": "qkv_proj", "n": 1536, "k": 4096}
    assert (grouped["n"], grouped["k"], grouped["experts"]) == (14336, 4096, 4)
    dense, _, grouped, *_ = json_of("shapes", path, "--max-tokens", 4)
    assert (dense["buckets"], grouped["buckets"]) == ([1, 2, 4], [1, 2, 4, 8])


def test_a_csv_lists_shapes_once_each(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text("K,N,Layer,Experts\n64,32,up,8\n128,16,,\n64,32,up,8\n")
    assert load_shapes(path) == [LayerShape("up", 32, 64, 8), LayerShape("16x128", 16, 128)]
    assert "one rank" in error_of("shapes", path, "--tp", 2)


@pytest.mark.parametrize(("row", "reason"), [("0,64", "n=0"), ("8,24", "multiple of 16")])
def test_an_impossible_csv_row_is_named_by_its_line(tmp_path, row, reason):
    (tmp_path / "shapes.csv").write_text(f"n,k\n64,64\n{row}\n")
    assert "line 3" in (error := error_of("shapes", tmp_path / "shapes.csv"))
    assert reason in error
