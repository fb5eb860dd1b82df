import json
import os
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from autotune_model import models
from autotune_model.linear import NVFP4Linear
from autotune_model.models import stored_model
from autotune_model.runners import nvfp4
from autotune_model.tactics.errors import InputError
from tests.autotune_model.models.tiny_models import (
    TOKENS,
    logits,
    relative_error,
    rounded,
    tiny_model,
)

UP = "model.layers.0.mlp.up_proj"
MODELOPT_CONFIG = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}


def saved(folder, name="llama", **options):
    model = tiny_model(name, torch.bfloat16)
    models.convert(model)
    models.save_pretrained(model, folder, **options)
    return model


def modelopt_tensors(weight):
    factor = nvfp4.global_scale_of(weight)
    packed, scales = nvfp4.quantize(weight, factor)
    scales = nvfp4.unswizzle_scales(scales, *weight.shape[-2:], tuple(weight.shape[:-2]))
    return {
        "weight": packed,
        "weight_scale": scales.view(torch.float8_e4m3fn),
        "weight_scale_2": 1 / factor[0],
        "input_scale": torch.tensor(0.01),
    }


def modelopt_checkpoint(folder, name):
    """Each matrix has its own global scale. Returns the float model that it stands for."""
    tiny_model(name).save_pretrained(folder)
    floats, packed = load_file(folder / "model.safetensors"), {}
    for key, weight in floats.items():
        if re.search(r"(_proj|_mqa|\.w\d)\.weight$", key):
            packed |= {key[:-6] + k: v for k, v in modelopt_tensors(weight).items()}
            floats[key] = rounded(weight)
        elif key.endswith("_proj"):  # All of gpt-oss's experts, [E, K, N].
            for k, v in modelopt_tensors(weight.mT).items():
                packed[key if k == "weight" else f"{key}_{k}"] = v.mT if v.dim() == 3 else v
            floats[key] = rounded(weight.mT).mT
        if key.endswith("k_proj.weight"):
            packed[key[:-6] + "k_scale"] = torch.tensor(1.0)
    write(folder, floats)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    write(folder, floats | packed)
    (folder / "hf_quant_config.json").write_text(json.dumps(MODELOPT_CONFIG))
    return reference


def write(folder, tensors):
    tensors = {key: each.contiguous() for key, each in tensors.items() if each is not None}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_quantization(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "t5"])
def test_a_saved_model_loads_bit_for_bit(tmp_path, name):
    model = saved(tmp_path, name, max_shard_size="20KB")
    loaded = models.load_pretrained(tmp_path, "cpu")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert not any(each.is_meta for each in loaded.state_dict().values())
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"])
def test_a_modelopt_checkpoint_loads_and_saves_again(tmp_path, name):
    reference = modelopt_checkpoint(tmp_path, name)
    model = models.load_pretrained(tmp_path, "cpu")
    assert relative_error(logits(model), logits(reference)) < 0.01
    models.save_pretrained(model, tmp_path)
    assert not (tmp_path / "hf_quant_config.json").exists()
    assert '"dynamic": "local"' in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(models.load_pretrained(tmp_path, "cpu")), logits(model))


def test_an_expert_that_calibration_never_reached_loads(tmp_path):
    reference = modelopt_checkpoint(tmp_path, "qwen3_moe")
    unreached = {"model.layers.0.mlp.experts.1.up_proj.input_scale": torch.tensor(0.0)}
    write(tmp_path, load_file(tmp_path / "model.safetensors") | unreached)
    assert relative_error(logits(models.load_pretrained(tmp_path, "cpu")), logits(reference)) < 0.01


def test_a_checkpoint_of_compressed_tensors_own_layers_loads(tmp_path):
    from tests.runners.third_party_nvfp4 import compress

    saved(tmp_path)  # For its config.
    reference = tiny_model("llama")
    tensors = {key: each.clone() for key, each in reference.state_dict().items()}
    for name, module in reference.named_modules():
        if name.endswith("_proj"):
            theirs, module.weight.data = compress(tensors.pop(f"{name}.weight"))
            tensors |= {f"{name}.{key}": each for key, each in theirs.items()}
    write(tmp_path, tensors)
    model = models.load_pretrained(tmp_path, "cpu", dtype=torch.float32)
    assert relative_error(logits(model), logits(reference)) < 1e-5


def test_compressed_tensors_reads_a_dense_model(tmp_path):
    model = saved(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits(theirs), logits(model)) < 0.02


def test_compressed_tensors_reads_an_expert_under_its_published_name(tmp_path):
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import QuantizationConfig

    saved(tmp_path, "mixtral")
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    [scheme] = QuantizationConfig.model_validate(config).config_groups.values()
    prefix, tensors = (
        "model.layers.1.block_sparse_moe.experts.2.w3.",
        load_file(tmp_path / "model.safetensors"),
    )
    layer = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
    up = tiny_model("mixtral", torch.bfloat16).model.layers[1].mlp.experts.gate_up_proj[2]
    theirs = NVFP4PackedCompressor.decompress(layer, scheme)["weight"]
    assert relative_error(theirs, rounded(up.detach())[96:]) < 0.01


def test_the_models_own_save_pretrained_works_too(tmp_path):
    model = tiny_model("llama")
    models.convert(model, convert_head=True)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path)
    loaded = models.load_pretrained(tmp_path, "cpu")
    assert isinstance(loaded.lm_head, NVFP4Linear)
    assert torch.equal(loaded.generate(TOKENS), model.generate(TOKENS))


def test_loading_never_allocates_a_quantised_layer_as_floats(tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode

    saved(tmp_path, "mixtral")
    shapes = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.is_floating_point() and not out.is_meta:
                shapes.add(out.shape[-2:])
            return out

    with Recorder():
        models.load_pretrained(tmp_path, "cpu")
    assert (128, 64) in shapes  # The embeddings.
    assert not shapes & {(64, 64), (96, 64), (192, 64), (64, 96)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: q["config_groups"]["group_0"]["weights"].update(type="int"), "INT4 weights"),
        (lambda q: q["config_groups"]["group_0"]["weights"].update(group_size=32), "MXFP4"),
        (lambda q: q.clear(), "is not NVFP4"),
        (
            lambda q: q.update(
                transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
            ),
            "transform R4",
        ),
    ],
)
def test_another_format_is_refused_from_the_config_alone(tmp_path, change, message):
    saved(tmp_path)
    edit_quantization(tmp_path, change)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        models.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{UP}.v_input.weight": torch.eye(16)}, "v_input.weight, which cannot be applied"),
        ({"lm_head.weight_scale": torch.ones(1)}, "lm_head.weight_scale, which cannot be"),
        ({f"{UP}.weight_scale": None}, f"has no {UP}.weight_scale"),
        ({f"{UP}.weight_packed": torch.zeros(96, 16, dtype=torch.uint8)}, r"uint8 \(96, 32\)"),
        ({f"{UP}.bias": torch.ones(96)}, "bias in the checkpoint, and none in the model"),
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
    ],
)
def test_bad_tensors_are_refused_before_a_layer_is_read(tmp_path, monkeypatch, change, message):
    saved(tmp_path)
    write(tmp_path, load_file(tmp_path / "model.safetensors") | change)
    monkeypatch.delattr(stored_model, "read_layer")
    with pytest.raises(InputError, match=message):
        models.load_pretrained(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_loads(tmp_path, encoding):
    model, config = saved(tmp_path), tmp_path / "config.json"
    config.write_text(config.read_text(), encoding, newline="\r\n")
    assert torch.equal(logits(models.load_pretrained(tmp_path, "cpu")), logits(model))


def test_a_shard_that_was_cut_short_is_named(tmp_path):
    saved(tmp_path, max_shard_size="20KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match=shard.name):
        models.load_pretrained(tmp_path)


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    model = saved(tmp_path, max_shard_size="20KB")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(*arguments, **options):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("transformers.modeling_utils.safe_save_file", full_disk)
        with pytest.raises(OSError, match="No space"):
            models.save_pretrained(model, tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    models.save_pretrained(model, tmp_path)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_saving_again_keeps_each_files_owner_and_mode(tmp_path):
    model = saved(tmp_path)
    os.chown(path := tmp_path / "model.safetensors", 1234, 1234)
    path.chmod(0o640)
    models.save_pretrained(model, tmp_path)
    assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (1234, 0o640)


def test_whoever_may_read_the_config_may_read_the_weights(tmp_path):
    saved(tmp_path, max_shard_size="20KB")
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
