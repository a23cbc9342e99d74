"""A reward model is prompted as it was trained, and not as the policy is."""

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.rewards.reward_model import Prompting, trained_prompting

pytestmark = pytest.mark.slow

TRAINED = {"system": "be fair", "template_args": {"opening": "zz"}}
PAIRS = [{"prompt": f"say {n}?", "chosen": "a", "rejected": "b"} for n in range(4)]


def evaluated(job, reward, tmp_path, **data):
    """Return a policy's response to one prompt, and what the reward gave it."""
    results = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
    rows = {"train": tiny.ROWS, "eval": tiny.ROWS[:1]} | data
    jr.evaluate(**job | {"data": rows, "reward": reward}, into=results)
    (line,) = tiny.lines(results)
    return line["responses"], line["rewards"]


def test_a_model_from_elsewhere_is_not_given_the_policys_system_turn(job, tmp_path):
    folder = tiny.write_reward_model(tmp_path / "rm")
    responses, rewards = evaluated(job, folder, tmp_path, system="be brief")
    assert rewards == pytest.approx(jr.score(jr.load(folder), [tiny.ROWS[0]["prompt"]], responses), abs=1e-5)


def test_a_trained_model_keeps_its_own_system_turn_in_its_run_and_its_export(job, offline, tmp_path):
    keys = {"method": "reward_model", "data": {"train": PAIRS} | TRAINED, "steps": 1, "output": tmp_path / "rm"}
    run = jr.train(**offline | keys)
    (tmp_path / "rm/model").rename(tmp_path / "moved")
    prompts = [tiny.ROWS[0]["prompt"]]
    for name in ("rm", "moved"):
        responses, rewards = evaluated(job, str(tmp_path / name), tmp_path, system="be brief")
        assert rewards == pytest.approx(jr.score(run, prompts, responses, **TRAINED), abs=1e-5)
    assert rewards == pytest.approx(jr.score(run, prompts, responses), abs=1e-5)
    assert not np.allclose(rewards, jr.score(run, prompts, responses, system=""), atol=1e-4)


def test_an_export_that_records_nothing_takes_its_prompting_from_its_run_folder(tmp_path):
    files = ModelFiles.open(tiny.write_reward_model(tmp_path / "model"), with_tokenizer=False)
    (tmp_path / "config.yaml").write_text("data: {chat: false}")  # a job's file, and no run's
    assert trained_prompting(files) == Prompting()
    (tmp_path / "config.yaml").write_text("{data: {chat: true, system: be fair}, record: {format: 1}}")
    assert trained_prompting(files) == Prompting(system="be fair")
