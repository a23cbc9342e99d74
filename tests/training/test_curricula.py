"""Interruption, a refill's surplus, replay and generated problems, through the loop."""

import importlib.util
import json
import random
import shutil

import jax
import numpy as np
import pytest
import tiny
from observing import LONG, SGD, change, observed, scored

import jaxrl_llm as jr
from jaxrl_llm.data.tasks import gym_environments, gym_problem
from jaxrl_llm.data.transcripts import Call, Episode, Turn
from jaxrl_llm.kernels import Origin
from jaxrl_llm.rollouts.batch_storage import batch_from_json, batch_to_json
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.training.learner import Learner

pytestmark = pytest.mark.slow

IN_ORDER = {"data": {"train": tiny.ROWS, "shuffle": False}}
THINKING = {"text": "so ", "opening": "<bot>", "closing": "z", "least": 0.25, "most": 0.75}  # the prompt opens it
ENVIRONMENTS = [{"prompt": "x", "answer": "", "environment": name} for name in "ab"]


@pytest.fixture
def trained_on(monkeypatch):
    batches, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: batches.append(given[3]) or step(*given))
    return batches


def interrupting(**settings):
    return jr.methods.scalerl().replace(rollout=jr.bind(jr.rollouts.with_interruption, **settings))


def assert_resumes(job, folder, step):
    job = job | {"output": folder, "checkpoint": {"every": step, "export": False}}
    whole = jr.train(**job)
    shutil.rmtree(folder / f"checkpoints/{job['steps']}")
    resumed = jr.train(**job)
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    np.testing.assert_equal(tiny.untimed(resumed.metrics), tiny.untimed(whole.metrics))
    return whole


def test_an_interruption_is_inserted_without_a_second_prefill_and_takes_no_gradient(job, model, monkeypatch):
    caches, cache, method = [], Sampler.cache, interrupting(**THINKING)
    monkeypatch.setattr(Sampler, "cache", lambda *given: caches.append(1) or cache(*given))
    run, (batch,) = observed(job | LONG, method)
    late, inserted = batch.metrics["interrupted"], batch.origin == Origin.INSERTED
    assert (len(caches), run.metrics[0]["rollout/interrupted"]) == (1, late.mean())
    assert 0 < late.sum() < late.size
    assert (inserted.sum(-1) == 4 * late).all()
    starts = inserted.argmax(-1)[late]  # the room is 48 - 4
    assert 11 <= starts.min() < starts.max() <= 33
    assert (batch.lengths[late] - starts - 4).max() == 11
    for (p, g), start in zip(np.argwhere(late), starts, strict=True):
        assert "z" not in model.tokenizer.decode(batch.tokens[p, g, :start]).rpartition("<bot>")[2]
        assert model.tokenizer.decode(batch.tokens[p, g, start : start + 4]) == "so z"
    assert batch.lengths[~late].max() == 48
    np.testing.assert_allclose(batch.sampler_logp, scored(model, batch, 0.8)[0] * batch.mask, atol=1e-4)

    def loss(model):
        logp, seen = scored(model, batch, 0.8)
        return method.loss(logp, mask=seen & ~inserted, rewards=batch.rewards)[0]

    tiny.assert_close(change(model, run), jax.grad(loss)(model), 1e-3)


@pytest.mark.parametrize(
    ("settings", "stop"),
    [
        ({}, False),  # the limit has no room for the text
        ({"text": ""}, False),
        pytest.param({"text": "", "least": 0.01, "most": 0.01}, True, marks=pytest.mark.presets),  # it pauses in a stop
    ],
)
def test_a_model_that_does_not_think_is_sampled_as_if_there_were_no_interruption(job, settings, stop):
    job, plain = job | LONG, jr.methods.scalerl().replace(rollout=jr.rollouts.independent)
    if stop:
        pairs = ["".join(tiny.VOCAB[token] for token in ids[:2]) for ids in observed(job, plain)[1][0].tokens[0]]
        job["rollout"] = job["rollout"] | {"stop": pairs}
    (ours,), (same,) = (observed(job, method)[1] for method in (interrupting(**settings), plain))
    for name in ("tokens", "origin", "truncated", "rewards"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(same, name))
    np.testing.assert_allclose(ours.sampler_logp, same.sampler_logp, atol=1e-5)  # a pause moves keys between pages
    assert ours.lengths.max() == 48
    assert (ours.lengths[0] <= 2).all() == stop


@pytest.mark.presets
def test_interruption_keeps_the_experts_that_were_chosen(job, tmp_path):
    job |= {"model": tiny.write_family(tmp_path, "qwen3_moe", **tiny.EXPERTS)}
    run, (batch,) = observed(job, interrupting(**THINKING), moe={"balance": 0.1})
    assert (batch.origin == Origin.INSERTED).any()
    before_a_draw = np.logical_or.accumulate(batch.mask[..., ::-1], -1)[..., ::-1]
    assert ((batch.routes.responses >= 0).all((-2, -1)) == before_a_draw).all()
    assert run.metrics[0]["sampler_gap"] < 1e-5


def mixed(answer):
    return [float(a != "1" and n % 4 == 0) for n, a in enumerate(answer)]


def test_active_sampling_fills_every_batch_with_mixed_groups_and_loses_none(job, trained_on):
    run, sampled = observed(job | IN_ORDER | {"reward": mixed}, jr.methods.olmorl(), steps=4)
    assert [[e.index for e in batch.examples] for batch in trained_on] == [[0, 2], [3, 4], [5, 0], [2, 3]]
    assert [(m["rounds"], m["rollout/carried"], m["kept"]) for m in run.metrics] == [
        *[(2, 0, 1), (1, 1, 1), (1, 1, 1), (1, 0, 1)]
    ]
    second, waited = trained_on[1], sampled[1]
    assert (second.version[:, 0, 0].tolist(), second.progress) == ([0, 1], 0.25)
    assert second.group_ids[0, 0] != second.group_ids[1, 0]
    for name in ("tokens", "origin", "sampler_logp", "sampler_entropy", "rewards", "responses"):
        np.testing.assert_array_equal(getattr(second, name)[0], getattr(waited, name)[1])
    played = second.replace(
        episodes=[
            [
                Episode(
                    [Turn("a", "4", 1.0, [Call("add", {"x": 2}, "4")])], [{"role": "tool", "content": "4"}], "timeout"
                )
            ]
            * 4
        ]
        * 2
    )
    assert batch_from_json(json.loads(json.dumps(batch_to_json(played))), []).episodes == played.episodes


@pytest.mark.presets
def test_a_surplus_is_in_the_checkpoint_with_its_experts_and_rewards_in_order(job, tmp_path):
    job |= IN_ORDER | {"model": tiny.write_family(tmp_path / "model", "qwen3_moe", **tiny.EXPERTS), "steps": 2}
    job |= {"reward": [mixed, {"name": lambda answer: [1.0] * 8, "weight": 0.5}]}
    job["method"] = jr.methods.olmorl().replace(advantage=jr.kernels.component_zscores)
    assert assert_resumes(job, tmp_path / "run", 1).metrics[1]["rollout/carried"] == 1


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("best", [9, 8]), ("newest", [4, 3]), ("widest", [9, 0]), ("all", [9, 0, 8, 5, 4, 3])],
)
def test_replay_chooses_among_a_prompts_last_responses_once_it_has_enough(job, trained_on, strategy, expected):
    script = iter([[99, 7, 9, 0], [8, 5, 4, 3], [1, 1, 1, 1]])
    job |= {
        "data": {"train": tiny.ROWS[:2], "shuffle": False},
        "reward": lambda responses: next(script) + [None] * 3 + [2],
    }
    run = jr.train(**job | {"method": jr.methods.repo(strategy=strategy, replays=2, capacity=6), "steps": 3})
    first, second, last = trained_on
    assert [batch.keep.sum(-1).tolist() for batch in trained_on] == [[4, 4], [4, 4], [4 + len(expected), 4]]
    assert last.rewards[0, 4:].tolist() == next(iter(last.scores.values()))[0, 4:].tolist() == expected
    for g, reward in enumerate(expected, 4):
        then = first if reward in (9, 0) else second
        (place,) = np.flatnonzero(then.rewards[0] == reward)
        for name in ("tokens", "origin", "version", "sampler_logp", "truncated", "responses"):
            np.testing.assert_array_equal(getattr(last, name)[0][g], getattr(then, name)[0][place])
    metrics = run.metrics[-1]  # of the new responses alone, which are all equal
    assert (metrics["reward"], metrics["unscored"], metrics["rollout/replayed"]) == (1.2, 3, 0.5)
    assert metrics["grad_norm"] > 0


def test_a_full_replay_buffer_takes_no_more_prompts_and_sources_see_no_replay(job, trained_on, caplog):
    rollout = {"name": "with_replay", "replays": 2, "capacity": 4, "max_tokens": 4 * 8}
    job |= {"data": [row | {"difficulty": n} for n, row in enumerate(tiny.ROWS[:2])], "steps": 3}
    job |= {"reward": lambda responses: [1, 1, 0, 0] * 2}
    run = jr.train(**job | {"method": {"name": "repo", "rollout": rollout, "prompts": "NearTarget"}})
    assert [(m["rollout/replayed"], m["state/prompts/target"]) for m in run.metrics] == [(0, 0), (0.5, 0), (0.5, 0)]
    assert caplog.text.count("full at 1 prompts") == 1


def repeat(environment, level, seed):
    """Of "b" there is no level above 0, and level 3 of "a" is too long for the model."""
    letter = random.Random(seed).choice("cdefghij")
    prompt = letter * (2000 if level == 3 else level + 1) + f" {seed % 1000}"
    return None if environment == "b" and level else {"prompt": prompt, "answer": letter}


def test_generated_problems_are_new_each_time_rise_with_success_and_resume(job, trained_on, tmp_path):
    def reward(prompts, answer):
        return [float(p[0] == a) - n % 4 / 10 for n, (p, a) in enumerate(zip(prompts, answer, strict=True))]

    rollout, source = jr.bind(jr.rollouts.generated, generate=repeat), jr.prompts.Levels(samples=1, window=1)
    job |= {"data": {"train": ENVIRONMENTS, "shuffle": False}, "reward": reward, "steps": 5}
    run = assert_resumes(job | {"method": jr.methods.dr_grpo().replace(prompts=source, rollout=rollout)}, tmp_path, 3)
    assert [(m["state/prompts/level/a"], m["state/prompts/level/b"]) for m in run.metrics] == [
        *[(1, 1), (2, 1), (3, 1), (3, 1), (3, 1)]
    ]
    prompts = [example.prompt for batch in trained_on[:5] for example in batch.examples]
    assert [prompt.index(" ") - 1 for prompt in prompts] == [0, 0, 1, 0, 2, 0, 2, 0, 2, 0]
    assert (len(set(prompts)), run.metrics[-1]["rollout/level"]) == (10, 1)


def test_without_levels_a_row_is_generated_at_its_own(job, trained_on):
    rows = [ENVIRONMENTS[0] | {"level": level} for level in ("2", None)]
    method = jr.methods.dr_grpo().replace(rollout=jr.bind(jr.rollouts.generated, generate=repeat))
    jr.train(**job | SGD | {"data": {"train": rows, "shuffle": False}, "method": method})
    assert [example.prompt.index(" ") for example in trained_on[0].examples] == [3, 1]


@pytest.mark.parity
@pytest.mark.skipif(not importlib.util.find_spec("reasoning_gym"), reason="the gym extra is not installed")
def test_reasoning_gyms_curricula_are_environments(job):
    row = gym_problem("chain_sum", 2, 7)
    *terms, _ = row["prompt"].partition("\n\n")[0].split()[-8:]
    assert [len(term) for term in terms] == [3, 1, 3, 1, 3, 1, 3]  # its third level has 4 terms of 3 digits
    total = int(terms[0]) + sum(int(sign + term) for sign, term in zip(terms[1::2], terms[2::2], strict=True))
    assert jr.rewards.gym_answer([f"<answer>{total}</answer>"], [row["gym_task"]]) == [1]
    assert json.dumps(row) == json.dumps(gym_problem("chain_sum", 2, 7)) != json.dumps(gym_problem("chain_sum", 2, 8))
    job |= {"data": {"train": {"name": gym_environments, "tasks": ["chain_sum"]}}, "reward": "gym_answer", "steps": 1}
    run = jr.train(**job | {"method": {"name": "dr_grpo", "prompts": "Levels", "rollout": "generated"}})
    assert (run.metrics[0]["unscored"], run.metrics[0]["state/prompts/level/chain_sum"]) == (0, 0)
    with pytest.raises(jr.ConfigError, match="codeio is refused"):
        gym_problem("codeio", 0, 0)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"name": "repo", "strategy": "newst"}, "Did you mean 'newest'"),
        ({"name": "repo", "replays": 17}, "replays is 17 and capacity 16"),
        ({"name": "repo", "rollout": {"name": "with_replay", "max_tokens": 9}}, "may take 128"),
        ({"name": "scalerl", "rollout": {"name": "with_interruption", "most": 12288}}, "must rise from above 0"),
        ({"name": "scalerl", "rollout": {"name": "with_interruption", "closing": ""}}, "two different tags"),
        ({"name": "gfpo", "fraction": 8}, "fraction is 8"),
        ({"rollout": {"name": "generated", "generate": "mine.py:make"}}, "jr.bind"),
        ({"rollout": {"name": "generated", "generate": lambda *_: 1 / 0}}, "a failed at level 0.*ZeroDivisionError"),
        ({"rollout": {"name": "generated", "generate": lambda *_: "2 + 2"}}, "a dict with a 'prompt'"),
        ({"rollout": {"name": "generated", "generate": lambda *_: None}}, "makes no problem at level 0"),
        ({"rollout": {"name": "generated", "column": "enviroment"}}, "Did you mean 'environment'"),
    ],
)
def test_a_wrong_setting_is_explained_before_weights_load(job, no_weights, method, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"data": ENVIRONMENTS, "method": method})
