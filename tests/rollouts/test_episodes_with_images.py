"""Episodes whose prompts, tool results or observations have images."""

import pictures
import pytest
from pictures import picture

import jaxrl_llm as jr
from jaxrl_llm.environments import Step

ROWS = [{"prompt": "what?", "image": picture(number)} for number in range(3)]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return pictures.write_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def job(job, seeing):
    limits = {"episode": {"max_turns": 3, "max_turn_tokens": 4}, "rollout": {"group_size": 2, "max_new_tokens": 96}}
    return job | limits | {"model": str(seeing), "data": {"train": ROWS, "shuffle": False}, "batch_size": 2}


class Nagging:
    rewarded = False

    def reset(self):
        pass

    def step(self, action):
        return Step("again")


@pytest.mark.slow
def test_a_row_with_an_image_is_played_against_an_environment(job):
    run = jr.train(**job, environment=Nagging)
    assert run.metrics[0]["rollout/turns"] == 3
    assert max(line["sampler_gap"] for line in run.metrics) < 1e-4
