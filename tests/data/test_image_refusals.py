"""Rows with images that a run or a recipe cannot take. No weights are read."""

from types import SimpleNamespace

import jax
import pictures
import pytest
from pictures import asking, picture

import jaxrl_llm as jr
from jaxrl_llm import recipes
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.models.vision.images import read_image
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts.actor import Actor

pytestmark = pytest.mark.usefixtures("no_weights")
ROW = {"prompt": "what?", "image": picture(0)}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return str(pictures.write_model(tmp_path_factory.mktemp("seeing")))


@pytest.mark.parametrize("generated", [ROW, {"prompt": asking(picture(0), "what?")}], ids=["column", "part"])
def test_a_generated_row_may_have_an_image_only_if_the_data_has_one(job, seeing, generated):
    def actor_of(rows):
        config = parse(job | {"model": seeing, "data": rows})
        task = build_job(config, RunStart.of(config))[0].task
        model = SimpleNamespace(tokenizer=task.model.files.tokenizer, decoder=task.model.decoder)
        return Actor(SimpleNamespace(model=model), task.scorer, 1, jax.random.key(0), TrainerState(0, 1, 0.0))

    ids = actor_of([ROW]).example(generated).ids
    assert ids[ids < 0].tolist() == [read_image(picture(0)).id] * 20  # It has four tiles and the whole, of 4 tokens.
    with pytest.raises(jr.ConfigError, match=r"A generated row has an image, but no row of data\.train has one"):
        actor_of([{"prompt": "why?"}]).example(generated)


def test_a_stage_that_writes_data_refuses_rows_with_images(seeing, tmp_path):
    def copying(recipe, *, first):
        recipe.write("first", first, lambda examples: pytest.fail("the stage ran"), like={"prompt": "a"})

    with pytest.raises(jr.ConfigError, match="a stage that writes data cannot keep"):
        recipes.run(copying, model=seeing, output=tmp_path, mesh={"fsdp": 1}, first={"data": [ROW]})
