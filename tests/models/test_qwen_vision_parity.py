"""Qwen's vision towers, multimodal RoPE and language models, against transformers on checkpoints that it wrote."""

import functools
import json
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
import qwen_vision_models as qwen
import tiny
from safetensors.numpy import load_file, save_file

import jaxrl_llm as jr
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.hf_config import read_architecture, text_config
from jaxrl_llm.models.vision.qwen_vision import VISION_MODELS
from jaxrl_llm.models.vision.tower_programs import TowerPasses
from jaxrl_llm.models.vision.tower_table import stacked_weights

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch", reason="the parity extra is not installed")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft", reason="the parity extra is not installed")

ONE = {"mesh": {"fsdp": 1}}
IDS = np.random.default_rng(0).integers(3, 48, 40)
SIZES = [(16, 16), (40, 24), (23, 57), (300, 200), (190, 8), (5, 3), (3, 1), (9, 150)]  # Widths and heights.
LARGE = {"max_pixels": 10**6}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda model_type: qwen.write(tmp_path_factory.mktemp(model_type), model_type))


def picture(width, height):
    return PIL.Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def loaded(folder):
    auto = transformers.AutoModelForImageTextToText
    peer, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values())
    return peer


def vision_model(folder, vision=None, **settings):
    stored = config_of(folder)
    stored["vision_config"] |= vision or {}
    config = transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(stored).to_dict()
    model_class = VISION_MODELS[config["model_type"]]
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | settings
    return model_class(config, getattr(transformers, model_class.processor_class).from_dict(settings))


def tower_weights(model, folder, dtype=np.float32):
    tensors = {model.table_name(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    return jax.device_put(stacked_weights(model.table(), lambda name, _: tensors[name].astype(dtype)))


def encode(model, weights, image):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("devices",))
    return np.concatenate(TowerPasses(mesh, "float32").forward(weights, {}, model.pieces(image)))


@torch.no_grad()
def their_embeddings(peer, processor, image):
    inputs = processor(images=[image], return_tensors="pt")
    outputs = peer.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    return torch.stack([outputs.pooler_output, *outputs.get("deepstack_features", ())], 1).float().numpy()


@torch.no_grad()
def their_logits(peer, **inputs):
    return peer(**inputs or {"input_ids": torch.tensor(IDS[None])}).logits[0].numpy()


@jax.jit
def our_logits(model):
    return model.decoder.logits(model.decoder.head(model.weights), tiny.run_alone(model, IDS).hidden)[0]


def assert_same_embeddings(folder, sizes):
    model, peer = pickle.loads(pickle.dumps(vision_model(folder))), loaded(folder)
    weights = tower_weights(model, folder)
    for size in sizes:
        expected = their_embeddings(peer, qwen.image_processor(folder), picture(*size))
        assert expected.shape == (model.layout(*size).tokens, model.levels, 32)
        np.testing.assert_allclose(encode(model, weights, picture(*size)), expected, atol=2e-4, strict=True)


@pytest.mark.parametrize("model_type", qwen.MODEL_TYPES)
def test_a_tower_matches_for_images_of_any_shape(model_type, checkpoint):
    assert_same_embeddings(checkpoint(model_type), SIZES)


@pytest.mark.parametrize(
    ("model_type", "vision", "processor"),
    [
        ("qwen2_5_vl", {"window_size": 28}, {}),  # Windows of three tokens a side straddle the blocks.
        ("qwen2_5_vl", {"window_size": 160, "spatial_merge_size": 3}, {"merge_size": 3}),
        ("qwen3_vl", {"deepstack_visual_indexes": [3, 9, 1], "spatial_merge_size": 1}, {"merge_size": 1}),
    ],
)
def test_a_tower_matches_with_unusual_settings_and_many_patches(model_type, vision, processor, tmp_path):
    folder = qwen.write(tmp_path, model_type, vision=vision, processor=LARGE | processor)
    assert_same_embeddings(folder, [(152, 112), (590, 28)])


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_bfloat16_is_about_as_close_to_float32_as_in_torch(model_type, checkpoint):
    folder, image = checkpoint(model_type), picture(40, 32)
    model, peer = vision_model(folder), loaded(folder)
    exact = their_embeddings(peer, model.processor, image)
    theirs = their_embeddings(peer.to(torch.bfloat16), model.processor, image)
    ours = encode(model, tower_weights(model, folder, jnp.bfloat16), image)
    assert ours.dtype == jnp.bfloat16
    assert np.linalg.norm(ours.astype(np.float32) - exact) < 1.5 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_a_tower_compiles_once_for_each_power_of_two(model_type, checkpoint):
    folder, compiled = checkpoint(model_type), []
    weights = tower_weights(vision_model(folder), folder)

    def count(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for rows, columns in [(2, 2), (3, 7), (8, 8), (1, 64), (5, 13), (13, 5), (1, 128), (9, 11), (127, 1)]:
            encode(vision_model(folder, **LARGE), weights, picture(columns * qwen.TOKEN_SIDE, rows * qwen.TOKEN_SIDE))
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert len(compiled) == 2  # For up to 64 tokens, and for up to 128.


@pytest.mark.parametrize("settings", [{}, {"min_pixels": 3000, "max_pixels": 9000}, {"do_resize": False}], ids=str)
def test_a_layout_has_the_processors_grid_or_refuses_what_it_refuses(settings, checkpoint):
    model = vision_model(checkpoint("qwen3_vl"), **settings)
    drawn = np.exp(np.random.default_rng(0).uniform(0, 5.7, (200, 2))).astype(int).tolist()
    for size in [*drawn, *SIZES, (201, 1), (1, 200), (20, 28)]:
        try:
            _, rows, columns = model.processor(images=[PIL.Image.new("RGB", size)])["image_grid_thw"][0] // 2
        except ValueError:
            with pytest.raises(ValueError, match=r"aspect ratio|multiple of 8"):
                model.layout(*size)
        else:
            assert model.layout(*size) == ((rows * columns,), (rows, columns))


@pytest.mark.parametrize(
    ("vision", "settings", "message"),
    [
        ({}, {"patch_size": 8}, "patch_size is 8, but the vision tower's patch_size is 4"),
        ({}, {"merge_size": 1}, "merge_size is 1, but the vision tower's spatial_merge_size is 2"),
        ({}, {"temporal_patch_size": 1}, "temporal_patch_size is 1"),
        ({}, {"min_pixels": 0}, "Set its min_pixels and max_pixels"),
        ({"hidden_act": "relu"}, {}, "hidden_act is 'relu'"),
        ({"window_size": 7}, {}, "window_size is 7"),
        ({"out_hidden_size": 8}, {}, "out_hidden_size is 8"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, {}, "RoPE type is 'linear'"),
    ],
)
def test_settings_that_would_be_computed_wrongly_are_refused(vision, settings, message, checkpoint):
    with pytest.raises(ConfigError, match=message):
        vision_model(checkpoint("qwen2_5_vl"), vision, **settings)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_the_table_has_the_name_and_shape_of_every_tensor_of_the_tower(model_type, checkpoint):
    model, stored = vision_model(checkpoint(model_type)), load_file(checkpoint(model_type) / "model.safetensors")
    listed = {}
    stacked_weights(model.table(), lambda name, shape: np.zeros(listed.setdefault(name, shape)))
    assert listed == {model.table_name(name): tensor.shape for name, tensor in stored.items() if "visual." in name}


def assert_same_rotation(config, their_class, coordinates):
    """`coordinates` is [tokens, 3]."""
    rope = read_architecture(text_config(config)).attentions[0].rope
    their_rope = their_class(transformers.AutoConfig.for_model(**config).get_text_config())
    expected = their_rope(torch.zeros(1), torch.tensor(coordinates.T[:, None]))
    rotation = rope.rotation(np.arange(len(coordinates)), coordinates)
    for ours, theirs in zip((rotation.cos, rotation.sin), expected, strict=True):
        np.testing.assert_allclose(np.tile(ours[:, 0], 2), theirs[0], atol=1e-5)


@pytest.mark.parametrize("model_type", qwen.MODEL_TYPES)
def test_multimodal_rope_matches_with_the_configs_sections_and_the_default_ones(model_type, checkpoint):
    their_class = type(loaded(checkpoint(model_type)).model.language_model.rotary_emb)
    coordinates = np.random.default_rng(0).integers(0, 50, (30, 3))
    assert_same_rotation(config_of(checkpoint(model_type)), their_class, coordinates)
    assert_same_rotation({"model_type": model_type}, their_class, coordinates)

    stretched = config_of(checkpoint(model_type))
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    stretched["text_config"]["rope_parameters"] |= yarn
    assert_same_rotation(stretched, their_class, coordinates)


@pytest.mark.parametrize(("model_type", "sections"), [("qwen2_5_vl", [1, 2, 2]), ("qwen3_vl", [4, 4])])
def test_sections_that_do_not_fit_a_head_are_refused(model_type, sections, checkpoint):
    config = config_of(checkpoint(model_type))
    config["text_config"]["rope_parameters"]["mrope_section"] = sections
    with pytest.raises(ConfigError, match="mrope_section"):
        read_architecture(text_config(config))


def inputs_with_images(folder, sizes):
    content = [*[{"type": "image"}] * len(sizes), {"type": "text", "text": "what is it?"}]
    return qwen.torch_inputs(folder, [{"role": "user", "content": content}], [picture(*size) for size in sizes])


@pytest.mark.parametrize("model_type", qwen.MODEL_TYPES)
def test_transformers_coordinates_follow_from_the_layouts_grids(model_type, checkpoint):
    folder, sizes = checkpoint(model_type), [(40, 24), (23, 57)]
    inputs = inputs_with_images(folder, sizes)
    expected, start = [(0, 0, 0), (1, 1, 1)], 2  # The template opens with two tokens.
    for size in sizes:
        rows, columns = vision_model(folder).layout(*size).grid
        expected += [(start,) * 3, *(start + 1 + np.array([0, *place]) for place in np.ndindex(rows, columns))]
        start += 1 + max(rows, columns)
        expected.append((start,) * 3)
        start += 1
    expected += [(start + step,) * 3 for step in range(inputs["input_ids"].shape[1] - len(expected))]
    coordinates, _ = loaded(folder).model.get_rope_index(**inputs)
    np.testing.assert_array_equal(coordinates[:, 0].T, expected)


def in_published_form(folder, tied):
    """Rewrite a checkpoint with the config keys and tensor names of the models on the hub."""
    config = config_of(folder)
    text = config["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "tie_word_embeddings": tied}
    config["vision_config"].pop("rope_parameters")
    config["vision_config"]["model_type"] = config["model_type"]
    if config["model_type"] == "qwen2_5_vl":
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        del text["layer_types"]
        config = config.pop("text_config") | config
        tensors = load_file(folder / "model.safetensors")  # transformers still writes the published names.
        assert {name.split(".")[0] for name in tensors} - {"lm_head"} == {"visual", "model"}
        assert "model.layers.0.mlp.up_proj.weight" in tensors
    (folder / "config.json").write_text(json.dumps(config))


def nest_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    nested = {
        name.replace("model.", "model.language_model.").replace("visual.", "model.visual."): tensor
        for name, tensor in tensors.items()
    }
    save_file(nested, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("model_type", "form", "tied"),
    [
        ("qwen2_5_vl", "published", True),
        ("qwen2_5_vl", "published", False),
        ("qwen2_5_vl", "saved", True),
        ("qwen2_5_vl", "nested", False),
        ("qwen3_vl", "published", True),
        ("qwen3_vl", "saved", False),
    ],
)
def test_the_language_model_matches_and_is_exported_whole(model_type, form, tied, tmp_path):
    text = {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 2}
    if model_type == "qwen3_vl":
        text = {"attention_bias": True}
    folder = qwen.write(tmp_path / "original", model_type, text, tie_word_embeddings=tied)
    if form == "published":
        in_published_form(folder, tied)
    elif form == "nested":
        nest_tensors(folder)
    model, peer = jr.load(folder, **ONE), loaded(folder)
    np.testing.assert_allclose(our_logits(model), their_logits(peer), atol=1e-4)

    model.save(export := tmp_path / "export")
    assert load_file(export / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    expected = their_logits(peer, **inputs_with_images(folder, [(40, 24)]))
    np.testing.assert_array_equal(their_logits(loaded(export), **inputs_with_images(export, [(40, 24)])), expected)

    files = ModelFiles.open(str(folder))
    files.save(tmp_path / "run")
    assert ModelFiles.open(str(tmp_path / "run")).architecture == files.architecture

    shutil.rmtree(folder)
    model.save(tmp_path / "text")
    np.testing.assert_array_equal(our_logits(jr.load(tmp_path / "text", **ONE)), our_logits(model))


def test_peft_reads_an_adapter_and_new_embeddings_reach_a_flat_config(tmp_path):
    in_published_form(folder := qwen.write(tmp_path / "original", "qwen2_5_vl", tie_word_embeddings=True), tied=True)
    model = jr.load(folder, lora={"rank": 2}, **ONE)
    model = model.replace(params=jax.tree.map(lambda factor: factor + 0.02, model.params))
    model.save(adapter := tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(loaded(folder), adapter)
    np.testing.assert_allclose(our_logits(model), their_logits(adapted), atol=1e-4)

    matrices = np.random.default_rng(0).normal(0, 0.2, (2, 60, 32)).astype(np.float32)
    names = (f"base_model.model.{name}.weight" for name in ("model.language_model.embed_tokens", "lm_head"))
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | dict(zip(names, matrices, strict=True)), path)
    resized = jr.load(adapter, **ONE)
    resized.save(tmp_path / "export")
    np.testing.assert_allclose(our_logits(resized), their_logits(loaded(tmp_path / "export")), atol=1e-4)
