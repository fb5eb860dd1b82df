import json

import pytest

from autotune_model.shapes import LayerShape, load_shapes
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


GLM_AIR = {
    **MIXTRAL,
    "model_type": "glm4_moe",
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "vocab_size": 151553,
}


def test_an_mlp_is_split_over_fewer_ranks_where_tensorrt_llm_does_so(shapes_of):
    shapes = shapes_of(GLM_AIR, tp=8, ep=8)
    assert (shapes["gate_up_proj"], shapes["down_proj"]) == ((5472, 4096), (4096, 2736))
    assert shapes["shared_experts.down_proj"] == (4096, 176)


@pytest.mark.parametrize(
    ("host", "dense_k", "expert_shape", "vocabulary"),
    [
        (None, 2736, (2880, 176, 8), 18945),
        ("trtllm", 2752, (2880, 192, 8), 18976),
        ("vllm", 2752, (3072, 192, 8), 18976),
    ],
)
def test_shapes_are_padded_as_the_host_pads_them(
    shapes_of, host, dense_k, expert_shape, vocabulary
):
    shapes = shapes_of({**GLM_AIR, "hidden_size": 2880, "head_dim": 128}, tp=8, host=host)
    assert shapes["down_proj"] == (2880, dense_k)
    assert shapes["experts.down_proj"] == expert_shape
    assert shapes["experts.gate_up_proj"] == (2 * expert_shape[1], expert_shape[0], 8)
    assert shapes["lm_head"] == (vocabulary, 2880)


def test_experts_whose_share_cuts_a_scale_block_are_always_padded(shapes_of):
    shapes = shapes_of({**MIXTRAL, "intermediate_size": 2880}, tp=8)
    assert shapes["experts.down_proj"] == (4096, 384, 8)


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
        ({"ignore": ["lm_head", "*.gate_up_proj"]}, ATTENTION | {"down_proj"}),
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


@pytest.mark.parametrize(
    ("config", "ignore", "left_out"),
    [
        (LLAMA_8B, ["lm_head", "down_proj", "*.o_proj", "model.layers.0.mlp"], {"lm_head"}),
        (LLAMA_8B, ["re:.*self_attn$", "re:.*qkv_proj", "re:.*(feed_forward|language)"], set()),
        (LLAMA_8B, ["re:.*self_attn", "re:mlp"], ATTENTION),
        ({**LLAMA_8B, "model_type": "phi3"}, ["re:.*qkv_proj", "re:.*gate_proj"], {"qkv_proj"}),
        ({"text_config": LLAMA_8B}, ["re:model.language_model.*mlp"], MLP),
        ({"text_config": LLAMA_8B}, ["re:language_model.*mlp"], MLP),
        ({"text_config": LLAMA_8B}, [r"re:(?!model\.language_model)"], {"lm_head"}),
        ({"text_config": LLAMA_8B}, ["lm_head", "re:language_model.model.*mlp"], MLP | {"lm_head"}),
        (MIXTRAL, ["re:.*w2", r"re:.*experts\.0\."], {"experts.down_proj"}),
    ],
)
def test_compressed_tensors_lists_name_the_architectures_own_modules(
    shapes_of, config, ignore, left_out
):
    groups = {"group_0": {**NVFP4_GROUP, "targets": ["Linear"]}}
    quantized = {**config, "quantization_config": {"config_groups": groups, "ignore": ignore}}
    assert set(shapes_of(quantized)) == set(shapes_of(config)) - left_out


def groups_of(**weights):
    return {"config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}}}


@pytest.mark.parametrize(
    ("changes", "quantization", "name"),
    [
        ({}, {"quant_method": "mxfp4"}, "MXFP4"),
        ({}, {"quant_method": "awq", "bits": 4}, "AWQ"),
        ({}, {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "BITSANDBYTES"),
        ({}, {"quant_algo": "W4A8_MXFP4_FP8"}, "W4A8_MXFP4_FP8"),
        ({}, {"quant_algo": "NVFP4", "group_size": 32}, "FP4 in blocks of 32"),
        ({}, groups_of(num_bits=4, type="int", group_size=16), "INT4"),
        ({}, groups_of(num_bits=4, type="float", group_size=32), "MXFP4"),
        ({"expert_dtype": "fp4"}, {"quant_method": "fp8"}, "MXFP4"),
    ],
)
def test_another_4_bit_format_is_refused_by_name(shapes_of, changes, quantization, name):
    with pytest.raises(InputError, match=f"its weights are {name}, not NVFP4"):
        shapes_of({**LLAMA_8B, **changes, "quantization_config": quantization})


def test_modelopts_file_beside_the_config_is_read(shapes_of, tmp_path):
    excluded = ["lm_head", "*.self_attn", "*.w2"]
    modelopt = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": excluded}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(modelopt))
    assert set(shapes_of(MIXTRAL)) == {"experts.gate_up_proj"}


@pytest.mark.parametrize("settings", [{"quant_method": "fp8"}, {"quant_method": "gptq", "bits": 8}])
def test_a_checkpoint_in_eight_bits_is_read_with_a_warning(shapes_of, caplog, settings):
    assert shapes_of({**LLAMA_8B, "quantization_config": settings}) == shapes_of(LLAMA_8B)
    assert "holds no NVFP4" in caplog.text


@pytest.mark.parametrize(
    ("config", "split", "reason"),
    [
        ({**LLAMA_8B, "attention_bias": "false"}, {}, "not true or false"),
        (LLAMA_8B, {"host": "other"}, "choose from trtllm, vllm"),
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
        ({**LLAMA_8B, "quantization_config": {"ignore": ["re:" + "(" * 5000]}}, {}, "malformed"),
        ({**LLAMA_8B, "quantization_config": {"ignore": ["re:(a{999}){999}"]}}, {}, "too often"),
        ({**LLAMA_8B, "quantization_config": {"ignore": [r"re:(.|.|..)*\1\d$"]}}, {}, "too long"),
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


def test_the_command_shows_a_bias_where_there_is_one(tmp_path):
    path = tmp_path / "qwen.json"
    path.write_text(json.dumps({**LLAMA_8B, "model_type": "qwen2"}))
    assert [row["layer"] for row in json_of("shapes", path) if "bias" in row] == ["qkv_proj"]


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
