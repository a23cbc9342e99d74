"""Runs whose episodes have images. `test_episode_images_parity.py` holds their log-probs to transformers'."""

import gc
import re

import numpy as np
import pictures
import pytest
import tiny
from agent_harnesses import watched
from looking import Looking, look
from pictures import asking, picture

import jaxrl_llm as jr
from jaxrl_llm.data.examples import Example
from jaxrl_llm.environments import Episode
from jaxrl_llm.models.vision.images import read_image
from jaxrl_llm.rollouts.partial_rollouts import PartialRollouts
from jaxrl_llm.rollouts.trajectories import Completion, Group, Outcome, Trajectory

ROWS = [{"prompt": "what?", "image": picture(0)}, {"prompt": "why?", "image": None}, {"prompt": "how?", "image": None}]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return pictures.write_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def job(job, seeing):
    return job | {
        "model": str(seeing),
        "data": {"train": ROWS, "shuffle": False},
        "environment": Looking,
        "episode": {"max_turns": 3, "max_turn_tokens": 4},
        "rollout": {"group_size": 2, "max_new_tokens": 128},
        "batch_size": 2,
    }


@pytest.mark.slow
def test_the_sampler_the_learner_the_reference_and_the_rewards_get_the_same_images(job, tmp_path):
    def decodable(completion_ids, episodes):
        assert all(min(ids) >= 0 and len(tiny.VOCAB) in ids for ids in completion_ids)
        return [episode.messages[1]["image_parts"][0].open().getpixel((0, 0))[0] / 255 for episode in episodes]

    job |= {"data": {"train": ROWS[1:]}, "episode": job["episode"] | {"images": True}}
    run, batches = watched(job | {"method": {"name": "grpo", "beta": 0.1}}, reward=decodable, steps=3, output=tmp_path)
    lines = run.metrics
    assert all((batch.tokens < 0).any(-1).all() for batch in batches)
    assert max(line["sampler_gap"] for line in lines) < 1e-4
    assert lines[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert lines[0]["grad_norm"] > 0
    assert len({line["compilations"] for line in lines}) == 1
    assert "<image of " in (tmp_path / "samples.jsonl").read_text()


@pytest.mark.slow
def test_a_run_that_samples_ahead_resumes_exactly(job, tmp_path):
    job |= {"rollout": job["rollout"] | {"lag": 1}, "steps": 3}
    expected = tiny.flat(jr.train(**job).params)

    def interrupt(metrics):
        if metrics["step"] == 2:
            raise KeyboardInterrupt

    job |= {"output": tmp_path, "checkpoint": {"every": 1}}
    with pytest.raises(KeyboardInterrupt):
        jr.train(**job, callbacks=interrupt)
    np.testing.assert_array_equal(tiny.flat(jr.train(**job).params), expected)


@pytest.mark.slow
def test_partial_rollouts_of_rows_with_images_resume_exactly(job, tmp_path):
    job |= {"environment": None, "episode": {}, "steps": 3}
    job["rollout"] = {"group_size": 2, "max_new_tokens": 128, "staleness": 1}
    expected = tiny.flat(jr.train(**job).params)
    jr.train(**job | {"steps": 1}, output=tmp_path)
    np.testing.assert_array_equal(tiny.flat(jr.train(**job, output=tmp_path).params), expected)


@pytest.mark.slow
def test_partial_rollouts_of_episodes_with_images_resume(job, tmp_path):
    job |= {"rollout": job["rollout"] | {"staleness": 1}, "output": tmp_path, "steps": 1}
    watched(job)
    run, (batch,) = watched(job, steps=2)
    assert (batch.tokens < 0).any(-1).all()
    assert run.metrics[-1]["rollout/turns"] == 3


def test_the_stored_work_of_partial_rollouts_has_its_images():
    def stored():
        image = read_image(picture(55))
        messages = [{"role": "tool", "content": "<image>", "image_parts": [image]}]
        ended = Trajectory([Completion(0, 1, [image.id])], outcomes=[Outcome("", False, Episode([], messages))])
        example = Example(-1, "a", np.array([1]), {"prompt": "a"}, "a row")
        partial = PartialRollouts(None, 1, 1)
        partial.runner.add(Group(0, example, np.zeros((1, 1, 2), np.uint32), 0, 0, [ended], images={image.id: image}))
        return partial.to_json([])

    text = stored()
    gc.collect()
    restored = PartialRollouts(None, 1, 1)
    restored.restore(text, [], replay_ended=False)
    (trajectory,) = restored.runner.groups[0].trajectories
    (image,) = trajectory.outcomes[0].episode.messages[0]["image_parts"]
    np.testing.assert_array_equal(image.open(), picture(55))
    assert trajectory.completions[0].given == [image.id]


@pytest.mark.slow
def test_generate_plays_a_prompt_with_an_image(seeing):
    model = jr.load(seeing, mesh={"fsdp": 1})
    keys = {"environment": Looking, "episode": {"max_turns": 2, "max_turn_tokens": 4}, "max_new_tokens": 128}
    prompts = [asking(picture(seed), "what?") for seed in range(2)]
    for prompt, episode in zip(prompts, jr.generate(model, prompts, episodes=True, **keys), strict=True):
        first, _ = episode.turns
        assert re.sub("<.*?>", "", first.text) == jr.generate(model, prompt, max_new_tokens=4)
        (image,) = first.observation[0]["image_parts"]
        np.testing.assert_array_equal(image.open(), look(sum(map(ord, first.text)))[1]["image"])


def test_episodes_that_declare_images_are_checked_before_weights_load(job, folder, no_weights, tmp_path):
    job |= {"data": {"train": tiny.ROWS}, "episode": {"images": True}}
    cases = [
        ("episode.images is set, but .* has no vision tower", {"model": str(folder)}),
        ("cannot see", {"reward": tiny.write_reward_model(tmp_path / "rm")}),
    ]
    for message, keys in cases:
        with pytest.raises(jr.ConfigError, match=message):
            jr.train(**job | keys)
