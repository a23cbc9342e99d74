"""Runs on rows with images. `models/test_vision_parity.py` holds their numbers to transformers'."""

import shutil

import jax
import numpy as np
import pictures
import pytest
import tiny
from observing import change, observed
from pictures import asking, picture

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.models.vision import image_encoder
from jaxrl_llm.models.vision.idefics_vision import Idefics3

pytestmark = pytest.mark.slow
ONE = {"mesh": {"fsdp": 1}}
SIZES = [(20, 20), (40, 10), (9, 33), (20, 20)]
ROWS = [{"prompt": "what?", "image": picture(number, *size), "answer": "a"} for number, size in enumerate(SIZES)]
ROWS += [{"prompt": "why?", "image": None, "answer": "b"}] * 2


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return pictures.write_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def job(job, seeing):
    return job | {"model": str(seeing), "data": {"train": ROWS, "shuffle": False}}


@pytest.fixture
def encoded(monkeypatch):
    """The size of each image that the tower is given."""
    sizes, pieces = [], Idefics3.pieces
    monkeypatch.setattr(Idefics3, "pieces", lambda model, image: sizes.append(image.size) or pieces(model, image))
    return sizes


def test_each_image_is_encoded_once_and_no_size_compiles_a_program(job, encoded):
    run = jr.train(**job | {"method": {"name": "grpo", "beta": 0.1}, "steps": 5})
    assert sorted(encoded) == sorted(SIZES)
    assert max(line["sampler_gap"] for line in run.metrics) < 1e-4
    assert len({line["compilations"] for line in run.metrics}) == 1


def test_embeddings_that_are_forgotten_change_no_bit(job, encoded, monkeypatch):
    kept = jr.train(**job)
    monkeypatch.setattr(image_encoder, "CACHE_BYTES", 0)
    np.testing.assert_array_equal(tiny.flat(jr.train(**job).params), tiny.flat(kept.params))
    assert len(encoded) > 2 * len(SIZES)


def test_the_gradient_does_not_depend_on_microbatches_or_the_mesh(job, seeing):
    model, job = jr.load(seeing, **ONE), job | {"batch_size": 6}
    splits = [{}, {"microbatch_tokens": 64}, {"mesh": {"fsdp": 4, "tensor": 2}}]
    whole, *others = (change(model, observed(job, jr.methods.grpo(beta=0), **keys)[0]) for keys in splits)
    for other in others:
        tiny.assert_close(other, whole, 1e-4)


def test_a_teacher_sees_with_its_own_tower(job, tmp_path):
    """The teacher's language model is the student's, so they differ only in what they see."""
    teacher = str(pictures.write_model(tmp_path / "teacher", seed=1))
    rows = [row | {"completion": "abc"} for row in ROWS]
    keys = {"method": "distill", "reference": teacher, "reward": None, "rollout": {"max_new_tokens": 8}, "steps": 1}
    with_images, without = (jr.train(**job | keys | {"data": part}).metrics[0]["loss"] for part in (rows[:2], rows[4:]))
    assert with_images > 1e-4
    assert abs(without) < 1e-6


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_that_samples_ahead_resumes_exactly(job, streaming, tmp_path):
    job |= {"rollout": job["rollout"] | {"lag": 1}, "data": job["data"] | {"streaming": streaming}, "steps": 4}
    job["data"] |= {"max_prompt_tokens": 64}

    def interrupt(metrics):
        if metrics["step"] == 3:
            raise KeyboardInterrupt

    whole = jr.train(**job)
    job |= {"output": tmp_path / "run", "checkpoint": {"every": 1}}
    with pytest.raises(KeyboardInterrupt):
        jr.train(**job, callbacks=interrupt)
    np.testing.assert_array_equal(tiny.flat(jr.train(**job).params), tiny.flat(whole.params))


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_a_run_folder_and_its_export_see_as_the_run_did(job, seeing, lora, tmp_path, capsys):
    start = shutil.copytree(seeing, tmp_path / "start")
    data = {"train": ROWS, "eval": ROWS[:1], "image_processor": {"do_image_splitting": False}}
    run = jr.train(**job | {"model": {"name": start, "lora": lora}, "data": data, "output": tmp_path / "run"})
    image = picture(9)
    prompts = [asking(image, "what?")]
    expected = jr.logprobs(run, prompts, ["abc"])[0]
    if not lora:
        shutil.rmtree(start)
    else:
        jr.load(tmp_path / "run", **ONE).save(tmp_path / "again", adapter=True)
    for name in ("run", "run/model", *(["run/adapter", "again"] if lora else [])):
        actual = jr.logprobs(jr.load(tmp_path / name, **ONE), prompts, ["abc"])[0]
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert "<image of 20x20 pixels" in (tmp_path / "run/samples.jsonl").read_text()

    image.save(tmp_path / "a.png")
    assert main(["generate", str(tmp_path / "run"), "what?", f"--image={tmp_path}/a.png", "--max-new-tokens=8"]) == 0
    assert capsys.readouterr().out.endswith(run.generate(prompts[0]) + "\n")


def test_log_probs_of_a_prompt_with_an_image_have_a_gradient(seeing):
    model = jr.load(seeing, **ONE)

    def total(model):
        return jr.logprobs(model, [asking(picture(0), "what?")], ["abc"])[0].sum()

    gradient = jax.grad(total)(model).params
    up, down = (jax.tree.map(lambda w, g, h=h: w + h * g, model.params, gradient) for h in (1e-4, -1e-4))
    slope = (total(model.replace(params=up)) - total(model.replace(params=down))) / 2e-4
    assert slope == pytest.approx((tiny.flat(gradient) ** 2).sum(), rel=2e-2)
