"""A tiny multimodal checkpoint, and checks of what its exports hold."""

import json

import jax.numpy as jnp
import numpy as np
import tiny
from safetensors.numpy import load_file, save_file

UP = "language_model.model.layers.1.mlp.up_proj.weight"
TOWERS = {
    "vision_tower.patches.weight": np.arange(24).reshape(2, 3, 4).astype(jnp.bfloat16),
    "vision_tower.position_ids": np.arange(5),
    "vision_tower.gain": np.array(0.1, np.float32),
    "multi_modal_projector.linear.weight": np.full((32, 4), 1 / 3, np.float32),
}
PROCESSOR = {
    "preprocessor_config.json": '{"size": 32}',
    "processor_config.json": '{"image_seq_length": 4}',
    "video_preprocessor_config.json": '{"fps": 2}',
    "chat_template.json": '{"chat_template": "with images"}',
}


def write_multimodal(folder, nested=False, **settings):
    """A small Gemma 3 in either layout of its names. Its towers are only tensors, and compute nothing."""
    tiny.write_family(folder, "gemma3_text", **settings)
    text = load_file(folder / "model.safetensors")
    if nested:
        tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in text.items()}
        tensors |= {f"model.{name}": tensor for name, tensor in TOWERS.items()}
    else:
        tensors = {f"language_model.{name}": tensor for name, tensor in text.items()} | TOWERS
    save_file(tensors, folder / "model.safetensors")
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "dtype": "float32",
        "tie_word_embeddings": settings.get("tie_word_embeddings", True),
        "text_config": config_of(folder) | {"dtype": "float32"},
        "vision_config": {"image_size": 32},
    }
    (folder / "config.json").write_text(json.dumps(config))
    for name, content in PROCESSOR.items():
        (folder / name).write_text(content)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def bits(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def assert_whole(folder, model=None):
    assert config_of(folder)["architectures"] == ["Gemma3ForConditionalGeneration"]
    assert bits({name: tensor for name, tensor in stored(folder).items() if name in TOWERS}) == bits(TOWERS)
    assert {name: (folder / name).read_text() for name in PROCESSOR} == PROCESSOR
    if model:
        up = stored(folder)[UP]
        np.testing.assert_array_equal(up, model.params["layers"]["up"][1])


def assert_text_only(folder, architecture="Gemma3ForCausalLM"):
    assert config_of(folder)["model_type"] == "gemma3_text"
    assert config_of(folder)["architectures"] == [architecture]
    assert not [name for name in stored(folder) if "vision" in name or "language_model" in name]
    assert not [name for name in PROCESSOR if (folder / name).exists()]
