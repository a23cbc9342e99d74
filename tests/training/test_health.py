import logging

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr


@pytest.fixture
def warned(job, caplog):
    """The warnings of a run of six steps."""

    def train(**keys):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "jaxrl_llm.training.health"):
            jr.train(**job | {"steps": 6} | keys)
        return [record.getMessage() for record in caplog.records if record.name == "jaxrl_llm.training.health"]

    return train


def naming(words, warnings):
    return [warning for warning in warnings if words in warning]


def constant(responses):
    return [0.0] * len(responses)


def test_a_healthy_run_gives_no_warning(warned, job):
    assert warned(rollout=job["rollout"] | {"stop": list("aeiou0123456789")}) == []


def test_groups_without_spread_and_cut_off_answers_are_each_named_once(warned):
    warnings = warned(reward=constant)
    (flat,), (cut,) = naming("same reward", warnings), naming("cut off", warnings)
    assert flat.startswith("Step 5: In 10 of the last 10 groups")
    assert "rollout.group_size (now 4) or rollout.temperature (now 1)" in flat
    assert "If that reward is the best, give harder prompts" in flat
    assert "rollout.max_new_tokens (now 8)" in cut


def test_a_task_that_is_solved_asks_for_harder_prompts(warned):
    def solved(responses, trainer_state):
        return [float(trainer_state.global_step > 0 or place % 2) for place in range(len(responses))]

    (flat,) = naming("same reward", warned(reward=solved))
    assert "In 8 of the last 10 groups" in flat
    assert "harder ones in data.train" in flat


def test_groups_that_got_no_reward_are_not_called_equal(warned):
    def seldom(responses, trainer_state):
        return [None if trainer_state.global_step % 2 or place > 3 else place for place in range(len(responses))]

    assert not naming("same reward", warned(reward=seldom))


def test_equal_rewards_are_no_fault_in_a_method_that_learns_from_them(warned):
    method = jr.methods.grpo(beta=0).replace(advantage=lambda rewards: rewards - 1)
    assert not naming("same reward", warned(reward=constant, method=method))


def test_a_collapse_of_entropy_is_named(warned):
    def certainty(entropy):
        return 10 * entropy

    keys = {"method": jr.methods.grpo(beta=0).replace(penalties=certainty), "steps": 25}
    (warning,) = naming("Entropy", warned(**keys, optimizer={"name": "adamw", "learning_rate": 0.03}))
    assert "lower optimizer.learning_rate" in warning
    assert "clip_high" not in warning  # which cannot act in a batch's only update


def test_a_gap_names_only_the_settings_that_can_cause_it(warned, job):
    keys = {"rollout": job["rollout"] | {"lag": 1}, "optimizer": {"name": "adamw", "learning_rate": 0.05}}
    (warning,) = naming("disagree", warned(**keys))
    assert "lower rollout.lag (now 1)" in warning
    assert "dtype" not in warning


def test_a_training_reward_that_rises_while_a_held_out_check_falls_is_named_once(warned):
    def proxy(responses, trainer_state):
        return [trainer_state.global_step + place / 10 for place in range(len(responses))]

    def truth(responses, trainer_state):
        return [float(trainer_state.global_step < 6)] * len(responses)

    keys = {"data": {"train": tiny.ROWS, "eval": tiny.ROWS}, "eval": {"every": 6}, "steps": 12}
    (warning,) = naming("hacking", warned(**keys, reward=[proxy, {"name": truth, "weight": 0}]))
    assert warning.startswith("Step 6: This may be reward hacking. Since step 0 the training reward has risen")
    assert "eval/reward/truth has fallen from 1 to 0" in warning


def test_a_reward_that_length_explains_is_named_unless_it_is_meant_to_be(warned, job):
    def brevity(completion_ids):
        return [-len(ids) for ids in completion_ids]

    def helpfulness(completion_ids):
        return [len(ids) for ids in completion_ids]

    keys = {"rollout": job["rollout"] | {"stop": list("aeiou0123456789")}, "steps": 50}
    (warning,) = naming("hacking", warned(**keys, reward=[brevity, helpfulness]))
    assert "Length alone explains the reward helpfulness" in warning
    assert "the longer one scored higher 100% of the time" in warning


def test_samples_carry_the_advantages_that_were_trained_on(job, tmp_path):
    run = jr.train(**job, output=str(tmp_path))
    for line in tiny.lines(tmp_path / "samples.jsonl"):
        rewards = np.array(line["rewards"])
        np.testing.assert_allclose(line["advantages"], (rewards - rewards.mean()) / rewards.std(ddof=1), atol=1e-3)
        assert "kept" not in line
    assert run.metrics[0]["time/compute"] == run.metrics[0]["time/step"]  # on one device
