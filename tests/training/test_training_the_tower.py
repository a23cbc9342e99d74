"""Runs with `model.train_tower`. `models/test_vision_parity.py` holds their gradients to torch's."""

import shutil

import jax
import numpy as np
import pictures
import pytest
import tiny
from observing import SGD, observed
from pictures import asking, picture
from safetensors.numpy import load_file, save_file

import jaxrl_llm as jr
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.vision.tower_programs import TowerPasses
from jaxrl_llm.models.vision.vision_files import VISION_MODELS

pytestmark = pytest.mark.slow
ONE = {"mesh": {"fsdp": 1}}
ROWS = [{"prompt": "what?", "image": picture(n, *size), "answer": "a"} for n, size in enumerate([(20, 20), (40, 10)])]
ROWS += [{"prompt": "why?", "image": None, "answer": "b"}, ROWS[0] | {"prompt": "how?"}]
PROMPTS = [asking(picture(9), "what?")]
LAYER = "model.vision_model.encoder.layers"
PROJECTION = "model.connector.modality_projection.proj.weight"
WHOLE_AND_LORA = pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return pictures.write_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def job(job, seeing):
    model = {"name": str(seeing), "train_tower": True}
    return job | {"model": model, "data": {"train": ROWS, "shuffle": False}, "batch_size": 4}


def with_model(job, **keys):
    return job | {"model": job["model"] | keys}


def stored(folder):
    return load_file(folder / "model.safetensors")


def test_the_gradient_does_not_depend_on_microbatches_the_mesh_or_the_number_of_passes(job, seeing):
    splits = [{}, {"microbatch_tokens": 48, "two_passes": True}, {"mesh": {"fsdp": 4, "tensor": 2}}]
    start = stored(seeing)[f"{LAYER}.0.mlp.fc1.weight"]
    runs = [observed(job, jr.methods.grpo(beta=0), **keys)[0] for keys in splits]
    whole, *others = (start - run.params["tower"]["layers"]["mlp.fc1.weight"][0] for run in runs)
    assert np.abs(whole).max() > 1e-4
    for other in others:
        tiny.assert_close(np.ravel(other), np.ravel(whole), 1e-3)


def test_an_image_runs_backward_once_for_all_its_sequences(job, monkeypatch):
    counts, backward = [], TowerPasses.backward
    monkeypatch.setattr(TowerPasses, "backward", lambda *given: counts.append(len(given[3])) or backward(*given))
    jr.train(**job | {"steps": 1})
    assert sorted(counts) == [3, 5]  # The square picture has four tiles and the wide one two, each beside the whole.


@WHOLE_AND_LORA
def test_the_sampler_follows_the_tower_and_the_reference_does_not(job, lora):
    """With the language model frozen, only the tower can move the policy away from the reference."""
    freeze = ["model.layers"] if lora else ["model.layers", "embed_tokens", "lm_head", "model.norm"]
    keys = {"method": {"name": "grpo", "beta": 0.1}, "steps": 3}
    run = jr.train(**with_model(job, lora=lora, freeze=freeze) | keys)
    assert max(line["sampler_gap"] for line in run.metrics) < 1e-4
    assert abs(run.metrics[0]["kl"]) < 1e-8
    assert run.metrics[-1]["kl"] > 1e-6
    assert len({line["compilations"] for line in run.metrics}) == 1


@WHOLE_AND_LORA
def test_a_run_resumes_exactly_and_its_folder_and_exports_see_as_it_did(job, seeing, lora, tmp_path):
    start = shutil.copytree(seeing, tmp_path / "start")
    job = with_model(job, name=start, lora=lora) | {"rollout": job["rollout"] | {"lag": 1}, "steps": 3}

    def interrupt(metrics):
        if metrics["step"] == 2:
            raise KeyboardInterrupt

    whole = jr.train(**job)
    job |= {"output": tmp_path / "run", "checkpoint": {"every": 1}}
    with pytest.raises(KeyboardInterrupt):
        jr.train(**job, callbacks=interrupt)
    np.testing.assert_array_equal(tiny.flat(jr.train(**job).params), tiny.flat(whole.params))

    expected = jr.logprobs(whole, PROMPTS, ["abc"])[0]
    assert np.abs(stored(tmp_path / "run/model")[PROJECTION] - stored(start)[PROJECTION]).max() > 1e-4
    if not lora:
        shutil.rmtree(start)
    for name in ("run", "run/model", *(["run/adapter"] if lora else [])):
        actual = jr.logprobs(jr.load(tmp_path / name, **ONE), PROMPTS, ["abc"])[0]
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    again = jr.train(**job | {"model": tmp_path / "run", "output": tmp_path / "again", "steps": 1})
    np.testing.assert_array_equal(tiny.flat(jr.load(tmp_path / "again", **ONE).params), tiny.flat(again.params))
    assert (tiny.flat(again.params["tower"]) != tiny.flat(whole.params["tower"])).any()
    with pytest.raises(ConfigError, match="has a trained vision tower, so it cannot take a new adapter"):
        jr.train(**job | {"model": {"name": tmp_path / "run", "lora": {"rank": 3}}, "output": None})


def test_a_run_from_an_adapter_of_some_layers_opens_again_and_refuses_text_alone(job, offline, tmp_path):
    jr.train(**with_model(job, lora={"rank": 2}) | {"steps": 1}).model.save(tmp_path / "some", adapter=True)
    file = tmp_path / "some/adapter_model.safetensors"
    kept = {name: tensor for name, tensor in load_file(file).items() if "vision_model" not in name or "v_proj" in name}
    save_file(kept, file, {"format": "pt"})
    run = jr.train(**job | {"model": tmp_path / "some", "steps": 1, "output": tmp_path / "run"})
    assert sorted(run.params["tower"]["layers"]) == ["self_attn.v_proj.lora_a", "self_attn.v_proj.lora_b"]
    np.testing.assert_array_equal(tiny.flat(jr.load(tmp_path / "run", **ONE).params), tiny.flat(run.params))
    for method in ("dpo", "reward_model"):
        with pytest.raises(ConfigError, match="start from its export"):
            jr.train(**offline | {"model": tmp_path / "run", "method": method})


@pytest.mark.parametrize("train_tower", [False, True])
def test_an_adapter_on_a_base_that_the_run_keeps_can_see(job, train_tower, tmp_path):
    jr.train(**with_model(job, train_tower=False) | {"steps": 1, "output": tmp_path / "first"})
    job = with_model(job, name=tmp_path / "first", lora={"rank": 2}, train_tower=train_tower)
    jr.train(**job | {"steps": 1, "output": tmp_path / "run"})
    expected = jr.logprobs(jr.train(**job | {"steps": 2, "output": tmp_path / "run"}), PROMPTS, ["abc"])[0]
    shutil.rmtree(tmp_path / "first")
    for name in ("run", "run/model", "run/adapter"):
        actual = jr.logprobs(jr.load(tmp_path / name, **ONE), PROMPTS, ["abc"])[0]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_freeze_names_parts_of_the_tower(job, seeing, tmp_path):
    optimizer = job["optimizer"] | {"weight_decay": 0.5}
    frozen = ["vision_model.embeddings", "encoder.layers.0"]
    jr.train(**with_model(job, freeze=frozen) | {"optimizer": optimizer, "steps": 1}).save(tmp_path / "out")
    before, after = stored(seeing), stored(tmp_path / "out")
    for name in (name for name in before if name.endswith("weight") and before[name].ndim > 1):
        assert np.array_equal(before[name], after[name]) == any(part in name for part in frozen), name


def test_an_own_critic_trains_a_tower_of_its_own(job):
    method = {"name": "ppo", "critic": {"network": "own", "warmup": 0}}
    run = jr.train(**job | {"method": method, "steps": 1, "batch_size": 4})
    assert np.isfinite(run.metrics[0]["critic/grad_norm"])
    assert run.metrics[0]["sampler_gap"] < 1e-4


def test_bfloat16_gives_nearly_the_gradient_of_float32(job, seeing):
    rows = [row | {"completion": "abc"} for row in ROWS]
    keys = SGD | {"method": "sft", "reward": None, "rollout": {"max_new_tokens": 8}, "data": rows}
    runs = [jr.train(**with_model(job, dtype=dtype) | keys) for dtype in ("float32", "bfloat16")]
    start = stored(seeing)[PROJECTION]
    exact, rounded = (start - run.params["tower"][PROJECTION.removeprefix("model.")] for run in runs)
    assert np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


def test_models_whose_towers_differ_are_merged_with_their_towers(seeing, tmp_path):
    other = pictures.write_model(tmp_path / "other", seed=1)
    jr.merge([seeing, other], weights=[0.25, 0.75]).save(tmp_path / "merged")
    for name, tensor in stored(tmp_path / "merged").items():
        np.testing.assert_allclose(tensor, 0.25 * stored(seeing)[name] + 0.75 * stored(other)[name], atol=1e-6)


def test_towers_that_cannot_be_run_are_not_merged(seeing, tmp_path, monkeypatch, caplog):
    other = pictures.write_model(tmp_path / "other", seed=1)
    monkeypatch.delitem(VISION_MODELS, "idefics3")
    jr.merge([seeing, other], weights=[0.25, 0.75]).save(tmp_path / "merged")
    np.testing.assert_array_equal(stored(tmp_path / "merged")[PROJECTION], stored(seeing)[PROJECTION])
    assert "The first's are kept" in caplog.text


def test_what_cannot_train_a_tower_is_refused_before_weights_load(job, folder, no_weights):
    with pytest.raises(ConfigError, match="has no vision tower"):
        jr.train(**with_model(job, name=str(folder)))
    with pytest.raises(ConfigError, match="trpo measures the curvature of the language model alone"):
        jr.train(**job | {"method": "trpo"})
    with pytest.raises(ConfigError, match="reference has train_tower"):
        jr.train(**job | {"method": "grpo", "reference": job["model"]})
    with pytest.raises(ConfigError, match="no row was seen to have an image"):
        jr.train(**job | {"data": tiny.ROWS})


def test_a_gradient_through_a_trained_tower_is_refused_outside_a_run(job):
    model = jr.train(**job | {"steps": 1}).model
    with pytest.raises(ConfigError, match=r"under jax\.grad"):
        jax.grad(lambda model: jr.logprobs(model, PROMPTS, ["abc"])[0].sum())(model)


@pytest.mark.parametrize("damage", ["is missing", r"has shape \(3,\)"])
def test_a_damaged_tower_is_named(seeing, damage, tmp_path):
    folder = shutil.copytree(seeing, tmp_path / "damaged")
    tensors = stored(folder) | {PROJECTION: np.zeros(3, np.float32)}
    if damage == "is missing":
        del tensors[PROJECTION]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match=f"modality_projection.proj.weight {damage}"):
        jr.logprobs(jr.load(folder, **ONE), PROMPTS, ["abc"])
