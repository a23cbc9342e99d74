"""FP8 checkpoints, against weights that are dequantised here from the definition of the format."""

import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import jaxrl_llm as jr
from jaxrl_llm.models import weights
from jaxrl_llm.models.files import ModelFiles

ONE = {"mesh": {"fsdp": 1}}
UP = "model.layers.1.mlp.up_proj.weight"


def blocks(rows, columns, **settings):
    return {"quant_method": "fp8", "weight_block_size": [rows, columns]} | settings


def compressed(**changes):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


# Each case has its quantization_config, the block that one scale covers, and the scales' name and dtype.
CASES = {
    "tiles": (blocks(8, 16), (8, 16), "weight_scale_inv", "float32"),
    # Two scales span 32 columns, but they cover 24 and 8 of them, and not 16 each.
    "ragged_tiles": (blocks(12, 24), (12, 24), "weight_scale_inv", "bfloat16"),
    "powers_of_two": (blocks(1, 16, scale_fmt="ue8m0"), (1, 16), "weight_scale_inv", "float8_e8m0fnu"),
    "powers_of_two_as_bytes": (blocks(1, 16, scale_fmt="ue8m0"), (1, 16), "weight_scale_inv", "uint8"),
    "per_tensor": (
        {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
        None,
        "weight_scale_inv",
        "bfloat16",
    ),
    "compressed_rows": (compressed(), (1, 64), "weight_scale", "float32"),
    "compressed_tiles": (compressed(strategy="block", block_structure=[12, 24]), (12, 24), "weight_scale", "float32"),
}


def e4m3(codes):
    """One sign bit, four bits of exponent with a bias of 7, and three bits of mantissa."""
    exponent = (codes >> 3) % 16
    mantissa = (codes % 8) / 8
    return np.where(codes >= 128, -1, 1) * np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa / 64)


def quantise(folder, case):
    """Give the folder's projections random FP8 values and scales, and return the weights that they stand for."""
    settings, block, scale_name, scale_dtype = CASES[case]
    random = np.random.default_rng(0)
    expected = load_file(folder / "model.safetensors")
    values = dict(expected)
    scales = {}
    for name in [name for name in expected if name.endswith("proj.weight")]:
        shape = expected[name].shape
        codes = random.integers(0, 127, shape) + 128 * random.integers(0, 2, shape)  # 127 and 255 are NaN.
        grid = (-(-shape[0] // block[0]), -(-shape[1] // block[1])) if block else ()
        if settings.get("scale_fmt"):
            exponents = random.integers(-12, -8, grid)
            scale = 2.0**exponents
            stored = (exponents + 127).astype(np.uint8).view(jnp.dtype(scale_dtype))
        else:
            stored = np.asarray(random.uniform(1e-3, 3e-3, grid), jnp.dtype(scale_dtype))
            scale = stored.astype(np.float64)
        if block:
            scale = np.kron(scale, np.ones(block))[: shape[0], : shape[1]]
        else:
            scales[name.replace("weight", "activation_scale")] = np.ones((), np.float32)
        values[name] = codes.astype(np.uint8).view(jnp.float8_e4m3fn)
        scales[name.replace("weight", scale_name)] = stored
        expected[name] = (e4m3(codes) * scale).astype(np.float32)

    (folder / "model.safetensors").unlink()
    shards = {"model-1.safetensors": values, "model-2.safetensors": scales}  # A scale may be in another file.
    for file, tensors in shards.items():
        save_file(tensors, folder / file, {"format": "pt"})
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings, "dtype": "bfloat16"}))
    return expected


def assert_exports(model, expected, folder):
    model.save(folder)
    np.testing.assert_equal(load_file(folder / "model.safetensors"), expected)
    assert "quantization_config" not in (folder / "config.json").read_text()


@pytest.mark.parametrize("case", CASES)
def test_each_weight_is_its_fp8_value_times_the_scale_of_its_block(case, tmp_path):
    expected = quantise(tiny.write_model(tmp_path), case)
    model = jr.load(tmp_path, **ONE)
    np.testing.assert_array_equal(model.params["layers"]["up"][1], expected[UP])
    assert_exports(model, expected, tmp_path / "export")


@pytest.mark.parametrize("hosts", [1, 2])
def test_shards_that_cut_through_blocks_get_the_right_scales(hosts, tmp_path, monkeypatch):
    expected = quantise(tiny.write_family(tmp_path, "qwen3_moe", **tiny.EXPERTS), "ragged_tiles")
    with monkeypatch.context() as patch:
        patch.setattr(weights, "jax", types.SimpleNamespace(**vars(jax) | {"process_count": lambda: hosts}))
        model = jr.load(tmp_path, mesh={"fsdp": 2, "tensor": 2, "expert": 2})
    assert_exports(model, expected, tmp_path / "export")


def test_a_lora_base_is_not_rounded_to_the_dtype_that_the_config_names(tmp_path):
    expected = quantise(tiny.write_model(tmp_path), "tiles")
    model = jr.load(tmp_path, lora={"rank": 2}, dtype="bfloat16", **ONE)
    assert_exports(model, expected, tmp_path / "merged")
    model.save(tmp_path / "adapter", adapter=True)
    assert_exports(jr.load(tmp_path / "adapter", **ONE), expected, tmp_path / "again")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": "fbgemm_fp8"}, "quant_method is 'fbgemm_fp8'"),
        ("fp8", "quant_method is None"),
        (blocks(128, 128, expert_dtype="fp4"), "expert_dtype is 'fp4'"),
        (blocks(128, 0), r"blocks of size \[128, 0\]"),
        (compressed() | {"format": "pack-quantized"}, "format is 'pack-quantized'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config is"),
        (compressed(num_bits=4), "num_bits is 4"),
        (compressed(symmetric=False), "symmetric is False"),
    ],
)
def test_any_other_scheme_is_refused_from_the_config_alone(settings, message, tmp_path):
    for config in (
        tiny.CONFIG | {"quantization_config": settings},
        {"model_type": "gemma3", "text_config": {"quantization_config": settings}},
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(jr.ConfigError, match=message):
            ModelFiles.open(str(tmp_path))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (None, f"neither {UP}_scale_inv nor"),
        (np.ones((5, 2), np.float32), r"shape \(5, 2\), which is not one float for each block.*\(64, 32\)"),
        (np.ones((8, 2), np.int32), "is I32 of shape"),
    ],
)
def test_scales_that_are_missing_or_do_not_fit_are_refused(scale, message, tmp_path):
    quantise(tiny.write_model(tmp_path), "tiles")
    scales = load_file(tmp_path / "model-2.safetensors") | {f"{UP}_scale_inv": scale}
    save_file({name: tensor for name, tensor in scales.items() if tensor is not None}, tmp_path / "model-2.safetensors")
    with pytest.raises(jr.ConfigError, match=message):
        jr.load(tmp_path, **ONE)


def test_fp8_weights_that_the_config_does_not_describe_are_refused(tmp_path):
    quantise(tiny.write_model(tmp_path), "tiles")
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG))
    with pytest.raises(jr.ConfigError, match=r"stored as F8_E4M3.*quantization_config"):
        jr.load(tmp_path, **ONE)


@pytest.mark.parity
@pytest.mark.parametrize("case", ["tiles", "per_tensor", "powers_of_two_as_bytes"])
def test_transformers_dequantises_to_the_same_weights(case, tmp_path):
    torch = pytest.importorskip("torch", reason="the parity extra is not installed")
    pytest.importorskip("accelerate", reason="the parity extra is not installed")
    from transformers import AutoModelForCausalLM

    quantise(tiny.write_model(tmp_path), case)
    jr.load(tmp_path, **ONE).save(tmp_path / "export")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, device_map="cpu").state_dict()
    for name, tensor in load_file(tmp_path / "export/model.safetensors").items():
        np.testing.assert_array_equal(tensor, theirs[name].numpy())
