import copy
import json

import pytest
import torch

from autotune_model import models
from autotune_model.cli.commands.gpu_job import requested_layers
from autotune_model.cli.main import parse_arguments
from autotune_model.linear import convert_linears
from autotune_model.models import shared_input, warmup_layers
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import layer_of
from tests.autotune_model.models.gemm_calls import gemm_calls
from tests.autotune_model.models.test_pretrained import modelopt_checkpoint
from tests.autotune_model.models.tiny_models import TOKENS, logits, tiny_model
from tests.command_line import json_of


def tuned(folder, *words):
    args = parse_arguments(["warmup", str(folder), f"--max-tokens={TOKENS.numel()}", *words])
    return {layer.problem: layer.max_rows for layer in requested_layers(args)}


def called(model):
    with gemm_calls() as problems:
        logits(model, TOKENS[:1, :1])
        logits(model)
    return {layer_of(problem): problem.m for problem in sorted(problems)}


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"])
def test_warmup_tunes_exactly_what_a_converted_or_loaded_model_calls(tmp_path, name):
    model = tiny_model(name, torch.float16)
    model.config.dtype = torch.float16
    model.config.save_pretrained(tmp_path)
    other = copy.deepcopy(model)
    models.convert(model)
    convert_linears(other)
    assert called(model) | called(other) == tuned(tmp_path)
    models.save_pretrained(model, tmp_path)
    assert called(models.load_pretrained(tmp_path, "cpu")) == tuned(tmp_path)


@pytest.mark.parametrize("activations", ["auto", "nvfp4"])
def test_so_it_does_for_layers_with_global_scales_of_their_own(tmp_path, activations):
    modelopt_checkpoint(tmp_path, "mixtral")
    model = models.load_pretrained(tmp_path, "cpu", dtype=torch.bfloat16, activations=activations)
    assert called(model) == tuned(tmp_path, "--output-dtype=bfloat16", "--activations", activations)


def test_what_a_checkpoint_ignores_is_not_tuned(tmp_path):
    model = tiny_model("mixtral", torch.bfloat16)
    models.convert(model, skip=["*.experts", "*.k_proj"])
    models.save_pretrained(model, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert called(model) == tuned(tmp_path)


def test_layers_that_run_apart_for_many_tokens_are_tuned_apart_too(tmp_path, monkeypatch):
    for module in shared_input, warmup_layers:
        monkeypatch.setattr(module, "MAX_EAGER_TOKENS", 4)
    model = tiny_model("llama", torch.bfloat16)
    models.convert(model)
    models.save_pretrained(model, tmp_path)
    assert called(model).keys() == tuned(tmp_path).keys()


def test_servers_shapes_are_one_flag_away(tmp_path):
    tiny_model("llama").config.save_pretrained(tmp_path)
    assert {problem.dtype for problem in tuned(tmp_path, "--for=ops")} == {"nvfp4"}
    assert {problem.dtype for problem in tuned(tmp_path, "--tp=2")} == {"nvfp4"}


def test_a_model_that_only_a_server_can_run_is_tuned_for_one(tmp_path, caplog):
    tiny_model("deepseek_v3").config.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("deepseek_v3", "kimi_k2"), "utf-16")
    assert tuned(tmp_path) == tuned(tmp_path, "--for=ops")
    assert "transformers cannot build" in caplog.text
    with pytest.raises(InputError, match="kimi_k2"):
        tuned(tmp_path, "--for=models")


def test_a_plan_follows_the_named_card_and_not_this_machine(tmp_path):
    def planned(*words):
        plan = json_of("warmup", tmp_path, "--effort=predict", "--max-tokens=2", *words)
        return {row["dtype"] for row in plan["problems"]}

    tiny_model("llama", intermediate_size=128).config.save_pretrained(tmp_path)
    assert planned("--device=b200") == {"nvfp4"}
    (tmp_path / "hf_quant_config.json").write_text('{"quant_algo": "NVFP4"}')
    assert planned("--device=b200", "--for=models") == {"nvfp4"}
    assert planned("--device=h100") == {"w4a16_nvfp4"}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_layer": 10**7},
        {"model_type": "t5", "num_decoder_layers": 10**7},
        {"model_type": "qwen2_vl", "vision_config": {"depth": 10**7}},
    ],
)
def test_a_model_with_too_many_layers_is_never_built(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="10000000, above the limit"):
        tuned(tmp_path, "--for=models")


def test_a_kernel_that_the_config_names_is_not_loaded(tmp_path):
    (config := tiny_model("llama").config).save_pretrained(tmp_path)
    expected = tuned(tmp_path)
    values = config.to_dict() | {"attn_implementation": "flash_attention_2"}
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert tuned(tmp_path, "--for=models") == expected
