"""gpt-oss checkpoints, whose experts are published in MXFP4."""

import json

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import jaxrl_llm as jr

ONE = {"mesh": {"fsdp": 1}}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]  # From the OCP Microscaling specification.
DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "mxfp4"
    jr.load(tiny.write_family(tmp_path / "plain", "gpt_oss", **tiny.GPT_OSS), **ONE).save(folder)
    tensors = load_file(folder / "model.safetensors")
    random = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = random.integers(120, 126, (experts, outputs, inputs // 32), np.uint8)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.endswith("dtype")}  # as published
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return folder


def decoded(tensors, name):
    """Return [experts, outputs, inputs]. The low half of a byte comes first."""
    blocks = tensors[f"{name}_blocks"]
    values = np.take(E2M1, np.stack([blocks % 16, blocks // 16], -1)).reshape(*blocks.shape[:3], 32)
    return (values * 2.0 ** (tensors[f"{name}_scales"][..., None] - 127.0)).reshape(*blocks.shape[:2], -1)


@pytest.mark.parametrize("mesh", [{"fsdp": 1}, {"fsdp": 2, "expert": 2, "tensor": 2}], ids=str)
def test_each_weight_is_its_4_bit_value_times_its_blocks_power_of_two(folder, mesh):
    tensors = load_file(folder / "model.safetensors")
    layers = jr.load(folder, mesh=mesh).params["layers"]
    gate_up = decoded(tensors, "model.layers.1.mlp.experts.gate_up_proj")
    np.testing.assert_array_equal(layers["expert_gate"][1], gate_up[:, 0::2])
    np.testing.assert_array_equal(layers["expert_up"][1], gate_up[:, 1::2])
    np.testing.assert_array_equal(layers["expert_down"][1], decoded(tensors, DOWN))


def test_a_lora_base_is_held_in_bfloat16_without_rounding_the_experts(folder):
    down = jr.load(folder, lora={"rank": 2}, dtype="bfloat16", **ONE).base["layers"]["expert_down"]
    assert down.dtype.name == "bfloat16"
    np.testing.assert_array_equal(np.float32(down[1]), decoded(load_file(folder / "model.safetensors"), DOWN))


@pytest.mark.parametrize("scales", [None, np.zeros((8, 32, 1), np.uint8), np.zeros((8, 32, 2), np.float32)])
def test_scales_that_are_missing_or_do_not_fit_are_refused(folder, scales):
    tensors = load_file(folder / "model.safetensors") | {f"{DOWN}_scales": scales}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(jr.ConfigError, match=r"down_proj_scales are not MXFP4's bytes"):
        jr.load(folder, **ONE)


@pytest.mark.parity
def test_the_export_has_the_weights_that_transformers_dequantises(folder, tmp_path):
    torch = pytest.importorskip("torch", reason="the parity extra is not installed")
    import transformers

    jr.load(folder, **ONE).save(tmp_path / "export")
    assert "quantization_config" not in json.loads((tmp_path / "export/config.json").read_text())
    load = transformers.AutoModelForCausalLM.from_pretrained
    original = load(folder, dtype=torch.float32, quantization_config=transformers.Mxfp4Config(dequantize=True))
    exported = dict(load(tmp_path / "export", dtype=torch.float32).named_parameters())
    for name, expected in original.named_parameters():
        np.testing.assert_array_equal(exported[name].detach(), expected.detach().float(), err_msg=name)
