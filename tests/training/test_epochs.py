import json

import numpy as np
import observing
import pairs
import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.config.yaml_text import with_overrides

FIVE = [{"prompt": "ab" * (number + 1), "number": number} for number in range(5)]


def in_epochs(job, epochs, **keys):
    return {key: value for key, value in job.items() if key != "steps"} | {"epochs": epochs} | keys


@pytest.mark.parametrize(("epochs", "rows", "steps"), [(1, 5, 3), (3, 5, 9), (0.5, 8, 2), (0.01, 5, 1), (1.1, 100, 55)])
def test_epochs_come_to_whole_steps_and_a_schedule_spans_them(job, epochs, rows, steps):
    optimizer = {"name": "sgd", "learning_rate": {"name": "linear_schedule", "init_value": 1.0, "end_value": 0.0}}
    config = parse(in_epochs(job, epochs, data=[{"prompt": "ab"}] * rows, optimizer=optimizer))
    built, description = build_job(config, RunStart.of(config))
    assert built.task.settings.steps == built.horizon == description["steps"] == steps
    assert built.optimizers.policy.learning_rate(steps - 1) == pytest.approx(1 / steps, rel=1e-4)


def test_each_epoch_sees_each_row_once_and_a_run_can_be_given_more_epochs(job, tmp_path, capsys):
    seen = []

    def reward(responses, number):
        seen.extend(number[::4])
        return tiny.vowels(responses)

    keys = in_epochs(job, 2, data=FIVE, reward=reward)
    whole = jr.train(**keys | {"log": {"quiet": False}})
    assert "Training takes 6 steps, which is 2 epochs of 5 examples." in capsys.readouterr().out
    assert sorted(seen[:5]) == sorted(seen[5:]) == list(range(5))

    jr.train(**keys | {"epochs": 1, "output": tmp_path})
    resumed = jr.train(**keys | {"output": tmp_path})
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    logged = [json.loads(line)["step"] for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert logged == [1, 1, 2, 2, 3, 4, 4, 5, 5, 6]

    recorded = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (recorded["steps"], parse(recorded).epochs) == (6, 2)
    with pytest.raises(jr.ConfigError, match=r"epochs is 1, which comes to 3 steps, but .* has reached step 6"):
        jr.train(**keys | {"epochs": 1, "output": tmp_path})


@pytest.mark.parametrize("method", ["sft", "dpo", "simpo"])
def test_a_short_batch_has_the_gradient_of_a_full_batch_of_its_rows(offline, model, method):
    keys = offline | {"method": method, "data": {"train": pairs.PAIRS[:3], "shuffle": False}}
    short = jr.train(**in_epochs(keys, 1))
    full = jr.train(**keys | {"batch_size": 3})
    assert short.metrics[-1]["loss"] == pytest.approx(full.metrics[-1]["loss"], rel=1e-5)
    np.testing.assert_allclose(observing.change(model, short), observing.change(model, full), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "reinforce_pp", "ppo"])
def test_a_short_batch_of_prompts_has_the_gradient_of_a_full_one(job, model, method):
    keys = job | observing.SGD | observing.ONE_UPDATE | {"method": method, "data": FIVE[:3], "batch_size": 4}
    short = jr.train(**in_epochs(keys, 1))
    full = jr.train(**keys | {"batch_size": 3})
    np.testing.assert_allclose(observing.change(model, short), observing.change(model, full), atol=1e-5)


def test_only_one_of_steps_and_epochs_is_given_and_an_override_replaces_the_other(job):
    with pytest.raises(jr.ConfigError, match="epochs is 3 and steps is 2, but only one"):
        parse(job | {"epochs": 3})
    with pytest.raises(jr.ConfigError, match="epochs is 0"):
        parse(in_epochs(job, 0))
    assert with_overrides({"steps": 5}, ["epochs=2"]) == {"epochs": 2}
    assert with_overrides({"epochs": 2}, ["steps=5"]) == {"steps": 5}
