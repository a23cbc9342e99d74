"""What an export leaves in its folder, and which adapters load."""

import copy
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

import jaxrl_llm as jr
from jaxrl_llm.models.files import portable_config
from jaxrl_llm.models.hf_config import read_architecture, text_config

ONE = {"mesh": {"fsdp": 1}}
QUERY = "model.layers.{}.self_attn.q_proj"
EMBED, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_template(model, template):
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.chat_template = template
    return model.replace(files=model.files.with_tokenizer(tokenizer))


@pytest.mark.parametrize("other", ["notes.txt", "notes/in_a_subfolder.txt"])
def test_an_export_leaves_nothing_of_the_old_model_and_keeps_other_files(model, tmp_path, other):
    old = jr.load(tiny.write_model(tmp_path / "old", seed=1, generation={"eos_token_id": [2, 9]}), **ONE)
    old = with_template(old, {"default": "old", "tool_use": "old tools"})
    old.save(out := tmp_path / "out")
    old.save(out, overwrite=True)
    (out / other).parent.mkdir(exist_ok=True)
    (out / other).write_text("mine")
    new = with_template(model, None)
    new.save(out, overwrite=True)
    new.save(tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh") | {other: b"mine"}
    assert jr.load(out, **ONE).files.stop_ids == (tiny.EOS,)


def test_an_export_that_fails_while_its_files_move_leaves_the_old_model(model, tmp_path, monkeypatch):
    def rename(path, target):
        if path.parent.name == "draft" and path.name == "config.json":
            raise OSError("lost")
        os.rename(path, target)

    (tiny.write_model(tmp_path / "out", seed=1) / "subfolder").mkdir()
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(jr.Error, match="cannot be written"):
        model.save(tmp_path / "out", overwrite=True)
    assert contents(tmp_path) == before


def test_weights_that_are_not_finite_are_not_exported(model, tmp_path):
    before = contents(tiny.write_model(tmp_path))
    diverged = model.replace(params=model.params | {"norm": model.params["norm"].at[3].set(np.nan)})
    with pytest.raises(jr.Error, match=r"model\.norm\.weight has values that are not finite"):
        diverged.save(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_files_follow_the_umask(model, tmp_path):
    previous = os.umask(0o027)
    try:
        model.save(tmp_path / "out")
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}


def test_every_export_of_a_run_stops_where_the_run_did(job, tmp_path):
    job["rollout"] |= {"stop": ["?", 9]}
    run = jr.train(**job | {"steps": 1}, output=tmp_path / "run")
    run.model.save(tmp_path / "returned")
    jr.load(tmp_path / "run", **ONE).save(tmp_path / "loaded")
    for name in ("run/model", "returned", "loaded"):
        settings = json.loads((tmp_path / name / "generation_config.json").read_text())
        assert (settings["eos_token_id"], settings["stop_strings"]) == ([tiny.EOS, 9], ["?"])
    assert jr.load(tmp_path / "loaded", **ONE).files.stops == ("?",)


LINEAR = {"rope_type": "linear", "factor": 8.0}
PLAIN = {"rope_type": "default", "rope_theta": 5e5}


@pytest.mark.parametrize(
    ("newer", "older"),
    [
        ({"rope_parameters": PLAIN}, {"rope_theta": 5e5, "rope_scaling": None}),
        ({"rope_parameters": PLAIN | LINEAR}, {"rope_theta": 5e5, "rope_scaling": LINEAR}),
        ({"model_type": "qwen3_moe", "num_local_experts": 8}, {"num_experts": 8}),
        (
            {
                "model_type": "gemma3_text",
                "rope_parameters": {"full_attention": PLAIN | LINEAR, "sliding_attention": PLAIN | {"rope_theta": 7.0}},
            },
            {"rope_theta": 5e5, "rope_scaling": LINEAR, "rope_local_base_freq": 7.0},
        ),
    ],
)
def test_a_config_is_written_in_the_keys_that_transformers_4_reads(newer, older):
    config = {key: value for key, value in tiny.CONFIG.items() if key != "rope_theta"} | newer
    written = portable_config(config)
    assert {key: written[key] for key in older} == older
    assert read_architecture(text_config(written)) == read_architecture(text_config(config))


def test_a_tokenizer_is_written_in_the_keys_that_transformers_4_reads(model, tmp_path):
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<bot>"]})
    model.files.with_tokenizer(tokenizer).save(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["additional_special_tokens"] == ["<bot>"]
    assert "extra_special_tokens" not in config
    assert "token_type_ids" not in config["model_input_names"]


def write_adapter(folder, base, whole=(), **settings):
    """Write an adapter of scale 2 as PEFT does, and return the merged weights."""
    weights, random = tiny.read(base), np.random.default_rng(0)
    stored = dict(whole)
    for query in map(QUERY.format, range(2)):
        a, b = random.normal(0, 0.2, (4, 32)), random.normal(0, 0.2, (32, 4))
        stored |= {f"{query}.lora_A.weight": a, f"{query}.lora_B.weight": b}
        weights[f"{query}.weight"] += 2 * b @ a
    folder.mkdir(exist_ok=True)
    tensors = {f"base_model.model.{name}": tensor.astype(np.float32) for name, tensor in stored.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 4, "lora_alpha": 8, "base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return weights | dict(whole)


def assert_merges_to(adapter, expected, out):
    jr.load(adapter, **ONE).save(out)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), tiny.read(out), expected)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (HEAD not in expected)


@pytest.mark.parametrize("weights_beside", [False, True])
def test_an_adapter_beside_a_config_is_applied(folder, tmp_path, weights_beside):
    adapter = tiny.write_model(tmp_path / "adapter", seed=1)
    named = {"base_model_name_or_path": str(folder)}
    expected = write_adapter(adapter, adapter if weights_beside else folder, **named)
    if not weights_beside:
        (adapter / "model.safetensors").unlink()
    assert_merges_to(adapter, expected, tmp_path / "out")


@pytest.mark.parametrize(
    ("names", "vocab", "tying"),
    [([EMBED, HEAD], 56, False), ([EMBED], 48, False), ([HEAD], 48, False), ([EMBED], 48, True), ([NORM], 48, False)],
)
def test_modules_that_an_adapter_trained_whole_replace_those_of_its_tied_base(folder, tmp_path, names, vocab, tying):
    random = np.random.default_rng(1)
    whole = {name: random.normal(0, 0.2, 32 if name == NORM else (vocab, 32)) for name in names}
    listed = [name.split(".")[-2] for name in names]
    expected = write_adapter(tmp_path / "adapter", folder, whole, modules_to_save=listed, ensure_weight_tying=tying)
    if names == [EMBED] and not tying:  # PEFT trained a copy, so the head is still the old embeddings.
        expected[HEAD] = tiny.read(folder)[EMBED]
    assert_merges_to(tmp_path / "adapter", expected, tmp_path / "out")


def test_an_exported_adapter_refuses_a_base_that_has_changed(folder, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base")
    jr.load(base, lora={"rank": 2}, **ONE).save(tmp_path / "adapter", adapter=True)
    assert jr.load(tmp_path / "adapter", **ONE).base is not None
    tiny.write_model(base, seed=1)
    with pytest.raises(jr.ConfigError, match="have changed since the adapter"):
        jr.load(tmp_path / "adapter", **ONE)


def test_an_export_forbids_the_ids_that_its_tokenizer_lacks(tmp_path):
    jr.load(tiny.write_family(tmp_path / "padded", "llama", vocab_size=51), **ONE).save(tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["suppress_tokens"] == [48, 49, 50]


def test_a_revision_of_a_folder_is_refused(folder):
    with pytest.raises(jr.ConfigError, match="revision is 'v2', but the model is not on the hub"):
        jr.load(folder, revision="v2")
