"""What the loop supplies to the methods that are defined by their rewards."""

import jax
import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.rewards.response_text import POST_COMPLETION
from jaxrl_llm.runs import run as inference
from jaxrl_llm.sampler.logit_processors import sharpened
from jaxrl_llm.training.learner import Learner

pytestmark = pytest.mark.slow


@pytest.fixture
def batches(monkeypatch):
    """Each batch that any learner is given."""
    seen, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: (seen.append(given[3]), step(*given))[1])
    return seen


def saying(*texts):
    """A rollout whose responses read as these texts, whatever was sampled."""

    def rollout(actor, examples):
        return actor.score(actor.generate(examples).replace(responses=[list(texts)] * len(examples)))

    return rollout


def responses_of(batch):
    for (p, g), length in np.ndenumerate(batch.lengths):
        yield (p, g), list(batch.examples[p].ids), batch.tokens[p, g, :length].tolist()


def test_a_budget_is_in_the_prompt_that_the_model_sees(job, model, batches):
    rollout = {"name": "with_budget", "least": 2, "instruction": "use {}."}
    jr.train(**job | {"method": {"name": "lcpo", "beta": 0, "rollout": rollout}, "steps": 4})
    budgets = [(example, int(n)) for batch in batches for example, n in zip(batch.examples, batch.budgets, strict=True)]
    for example, budget in budgets:
        assert model.tokenizer.decode(example.ids) == f"<s><user>{example.row['prompt']}\n\nuse {budget}.\n<bot>"
    assert {budget for _, budget in budgets} <= set(range(2, 9))
    assert len({budget for _, budget in budgets}) > 2
    assert [batch.progress for batch in batches] == [0, 0.25, 0.5, 0.75]


def test_a_process_model_scores_each_step_on_its_last_token(job, tmp_path, batches):
    folder = tiny.write_reward_model(tmp_path / "steps", labels=2)
    reward = {"name": folder, "steps": "each", "step_separator": "e", "weight": 2}
    jr.train(**job | {"method": {"name": "cot_ro", "beta": 0}, "reward": reward, "batch_size": 6, "steps": 1})
    (batch,), judge, several = batches, jr.load(folder, mesh={"fsdp": 1}), 0
    for (p, g), _, ids in responses_of(batch):
        text, ends = batch.responses[p][g], np.flatnonzero(batch.step_ends[p, g])
        first = text.partition("e")[0]
        assert ends[-1] == len(ids) - 1
        assert [tiny.VOCAB[ids[end]] for end in ends[:-1]] == ["e"] * (len(ends) - 1)
        if len(ends) > 1 and first.strip():
            (chance,) = jr.score(judge, [batch.examples[p].prompt], [first], step_separator="e")
            assert batch.step_rewards[p, g, ends[0]] == pytest.approx(2 * (2 * chance - 1), abs=1e-5)
            several += 1
    assert several
    np.testing.assert_allclose(batch.step_rewards.sum(-1), batch.rewards, atol=1e-6)


def test_the_implicit_model_starts_as_the_reference_and_learns_the_outcomes(job):
    """Its first loss is log 2, at any temperature."""
    job |= {"reward": lambda responses: [1, 0, 0, 1] * 2, "passes": 2, "steps": 1}
    job["rollout"]["temperature"] = 0.7
    once, twice = (jr.train(**job | {"method": "prime", "passes": n}).metrics[0] for n in (1, 2))
    assert once["loss/critic"] == pytest.approx(np.log(2), abs=1e-6)
    assert twice["loss/critic"] < np.log(2) - 0.01


def test_self_certainty_leaves_out_the_padding_of_the_vocabulary(job, tmp_path, batches, monkeypatch):
    monkeypatch.setattr(tiny, "VOCAB", [*tiny.VOCAB, *(f"<spare{n}>" for n in range(9))])
    folder = tiny.write_model(tmp_path / "padded", vocab_size=len(tiny.VOCAB))
    monkeypatch.setattr(tiny, "VOCAB", tiny.VOCAB[:-9])
    tiny.write_tokenizer(folder)
    method = jr.methods.intuitor(beta=0).replace(
        advantage=lambda rewards: rewards, surrogate=lambda advantage: advantage
    )
    (metrics,) = jr.train(**job | {"model": folder, "method": method, "reward": None, "steps": 1}).metrics
    each = (tiny.distributions(tiny.read(folder), *both)[:, :-9] for _, *both in responses_of(batches[0]))
    each = (kept - np.log(np.exp(kept).sum(-1, keepdims=True)) for kept in each)  # The spare ids have no chance.
    assert metrics["loss"] == pytest.approx(1 + np.mean([-log_probs.mean() for log_probs in each]), rel=1e-5)


def test_minimising_entropy_lowers_it_on_the_same_prefixes(job, folder, tmp_path, batches):
    optimizer = {"name": "sgd", "learning_rate": 1e-3}
    jr.train(**job | {"method": "em_ft", "reward": None, "optimizer": optimizer, "steps": 1}).save(tmp_path / "after")

    def entropy(folder):
        each = [tiny.distributions(tiny.read(folder), *both) for _, *both in responses_of(batches[0])]
        return -sum((np.exp(log_probs) * log_probs).sum() for log_probs in each)

    assert entropy(tmp_path / "after") < entropy(folder)


@pytest.mark.parametrize("name", ["ttrl", "empo", "intuitor", "em_rl"])
def test_the_gold_only_evaluates_a_method_that_needs_none(name, job):
    job |= {
        "method": {"name": name, "beta": 0},
        "rollout": job["rollout"] | tiny.FEW_ANSWERS,
        "batch_size": 6,
    }
    with_gold = jr.train(**job | {"reward": "exact_match", "data": {"train": tiny.ROWS, "eval": tiny.ROWS}})
    without = jr.train(**job | {"reward": None, "data": [{"prompt": row["prompt"]} for row in tiny.ROWS]})
    np.testing.assert_array_equal(tiny.flat(with_gold.params), tiny.flat(without.params))
    assert "eval/reward/exact_match" in with_gold.metrics[-1]
    assert any(line["grad_norm"] for line in without.metrics)


def test_editing_the_thinking_leaves_the_reward_alone(job, tmp_path, batches):
    rollout = saying("<think>a</think>yes", "<think>bcd</think>yes", "<think>a</think>no", "yes")
    rewards = [tiny.write_reward_model(tmp_path / "judge"), "think_format"]
    jr.train(**job | {"method": jr.methods.rlmt(beta=0).replace(rollout=rollout), "reward": rewards, "steps": 1})
    first, second, other, bare = batches[0].scores["reward_model"][0]
    assert first == second == bare != other
    assert batches[0].scores["think_format"][0].tolist() == [1, 1, 1, 0]


def test_each_round_is_judged_by_the_model_that_it_began_with(job, model):
    judges = []

    def spy(responses, judge):
        judges.append(tiny.flat(judge.model.params))
        return tiny.vowels(responses)

    method = jr.methods.self_rewarding(rounds=2)
    assert method.reward.settings[0] == ("judge", "policy")
    jr.train(**job | {"method": method.replace(reward=jr.bind(spy, judge="policy")), "reward": None, "steps": 4})
    assert [np.array_equal(judge, tiny.flat(model.params)) for judge in judges] == [True, True, False, False]
    np.testing.assert_array_equal(*judges[2:])


@pytest.mark.parametrize(("rewrite", "pairs"), [("no", 2), ("Yes.", 0), (None, 0)])
def test_a_reward_model_learns_from_rewrites_that_the_rule_rejects(rewrite, pairs, job, tmp_path):
    folder, rows = tiny.write_reward_model(tmp_path / "start"), [{"prompt": "is it?", "answer": "yes"}] * 2
    keys = {
        "method": jr.methods.co_optimized(beta=0).replace(rollout=saying("no", "yes", "no", "no")),
        "reward": [{"name": folder, "gold": "answer"}, {"name": "exact_match", "weight": 0}],
        "judge": lambda conversations: [rewrite] * len(conversations),
        "optimizer": {"name": "sgd", "learning_rate": 1e-3},
    }
    first, second = jr.train(**job | keys | {"data": rows, "output": tmp_path / "run"}).metrics

    def scores(folder):
        return jr.score(jr.load(folder, mesh={"fsdp": 1}), ["is it?\n\nReference answer: yes"] * 2, ["yes", "no"])

    (yes, no), after = scores(folder), scores(tmp_path / "run/rater")
    assert first["reward"] == pytest.approx((yes + 3 * no) / 4, abs=1e-5)
    assert first["rater/pairs"] == pairs
    if pairs:
        assert first["rater/loss"] == pytest.approx(np.log1p(np.exp(no - yes)), abs=1e-5)
        assert after[0] - after[1] > yes - no
        assert second["reward"] != first["reward"]
    else:
        assert after == [yes, no]


def test_inference_stops_where_the_self_evaluation_would_begin(job, monkeypatch):
    run = jr.train(**job | {"reward": [tiny.vowels, "self_evaluation"], "steps": 1})
    assert run._sampling.stop == (POST_COMPLETION,)
    monkeypatch.setattr(inference, "POST_COMPLETION", "i")  # which the tiny model can write
    whole, cut = (run.generate(["say"] * 8, temperature=1.0, max_new_tokens=32, stop=stop) for stop in ((), "i"))
    assert cut == [text.partition("i")[0] for text in whole] != whole


def test_sharpening_is_adam_on_the_entropy_and_stops_at_the_floor(model):
    logits = np.array([[[1.0, 0.0, -1.0, -np.inf], [9.0, 0.0, 0.0, 0.0]]], np.float32)
    # Adam's first step is its rate times the sign of the slope, which is -p * (log p + H).
    np.testing.assert_allclose(
        sharpened(None, 1, 0.3, logits, None), logits + np.array([[0.1, -0.1, -0.1, 0], [0] * 4]), 1e-5
    )
    sharp = jax.nn.softmax(sharpened(None, 500, 0.3, logits, None)[0, 0, :3])
    assert 0.25 < -(sharp * np.log(sharp)).sum() < 0.3
    drawn = (jr.generate(model, ["say"] * 32, temperature=1.0, max_new_tokens=1, sharpen=n) for n in (0, 60))
    assert len(set(next(drawn))) > 2 * len(set(next(drawn)))


def test_a_soup_is_the_weighted_average(folder, tmp_path):
    models = [jr.load(each, mesh={"fsdp": 1}) for each in (folder, tiny.write_model(tmp_path / "other", 1))]
    first, second = (tiny.flat(model.params) for model in models)
    np.testing.assert_array_equal(tiny.flat(jr.merge(models, weights=[0, 1]).params), second)
    np.testing.assert_allclose(
        tiny.flat(jr.merge(models, weights=[0.25, 0.75]).params), first / 4 + second * 0.75, atol=1e-6
    )
    with pytest.raises(jr.ConfigError, match="summing to 1"):
        jr.merge(models, weights=[1, 1])
