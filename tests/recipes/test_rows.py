"""Tests of the rows and rewards that each recipe builds from fixed responses and judge replies."""

import json
import math
import shutil
from random import Random

import numpy as np
import pytest
import tiny

from jaxrl_llm import recipes
from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data.examples import Example
from jaxrl_llm.judges import Function, Judge, Reply
from jaxrl_llm.recipes import break_fix, constitutional, qwen3, r1, rleif, rows, scripted, selfcodealign, tulu3
from jaxrl_llm.recipes.asking import Writer
from jaxrl_llm.rewards.scoring import Sample, ScoringContext, TrainerState
from jaxrl_llm.sampler.sampling import Sampling


def examples(*prompts, **columns):
    return [Example(n, prompt, (), {"prompt": prompt} | columns, "a row") for n, prompt in enumerate(prompts)]


def judge(reply):
    return Function(lambda conversations: [reply(turns[0]["content"]) for turns in conversations])


def writer(reply):
    return Writer(judge(reply), Sampling())


def scores(folder, reward, data, responses):
    """Score one response to each row as a run would, and return the scores by reward label."""
    keys = {"data": data, "reward": reward, "rollout": {"max_new_tokens": 8}, "mesh": {"fsdp": 1}}
    config = parse(keys | {"model": folder})
    task, found, _ = build_task(config, RunStart.of(config), training=True)
    samples = [Sample(example, example.index, responses[example.index], [], False, [], {}) for example in found]
    verdicts = task.scorer(samples, ScoringContext(TrainerState(0, 1, 0.0), None, 0), None)
    return {label: [verdict.score for verdict in each] for label, each in verdicts.items()}


@pytest.mark.parametrize(
    "path",
    ["tulu3:verified", "qwen3:follows_flag", "r1:is_scored_by", "rleif:quality_times_worst_step", "rows:tagged"],
)
def test_an_exported_function_is_defined_where_stored_runs_name_it(path):
    function = getattr(recipes, path.partition(":")[2])
    assert f"{function.__module__}:{function.__qualname__}" == f"jaxrl_llm.recipes.{path}"


def test_a_pair_is_the_best_and_the_worst_of_the_responses_that_ended_and_were_scored():
    responses, cut = [list("abcde"), list("abcde")], [[False, False, False, True, False]] * 2
    made = rows.best_and_worst(examples("p", "q", system="s"), responses, cut, [[1, 3, 2, 9, math.nan], [1] * 5])
    assert list(made) == [{"prompt": "p", "system": "s", "chosen": "b", "rejected": "a"}]


def test_rejection_sampling_keeps_each_right_finished_trace_once():
    texts = ["<think>a</think>1", "<think>a</think>1", "<think>b</think>2", "1", "<think>c</think>1"]
    made = rows.right_traces(examples("p"), [texts], [[False] * 4 + [True]], [[1, 1, 0, 1, 1]])
    assert list(made) == [{"prompt": "p", "completion": texts[0]}]


def test_a_base_models_reply_counts_only_if_it_reaches_its_end():
    class Rambling(Judge):
        def write(self, conversations, **_):
            return [Reply("one\n=== End\nmore", "cut"), Reply("two, and", "cut"), Reply("three")]

    written = Writer(Rambling(), Sampling())("{x}", until="\n=== End", x=["a", None, "b", "c"])
    assert written == ["one", None, None, "three"]


def test_r1s_helpfulness_model_sees_only_the_answer_and_its_safety_model_everything(folder, tmp_path, monkeypatch):
    model, seen = tiny.write_reward_model(tmp_path / "rater"), []
    monkeypatch.setattr("jaxrl_llm.rewards.reward_model.RewardModel.__call__", lambda _, p, r: seen.append(r) or [0.5])
    data = [{"prompt": "a", "scored_by": scorer} for scorer in ("rules", "helpfulness", "safety")]
    found = scores(folder, r1.model_rewards(model, model), data, [f"<think>so</think>{n}" for n in range(3)])
    assert seen == [["1"], ["<think>so</think>2"]]
    np.testing.assert_equal([found["helpfulness"], found["safety"]], [[np.nan, 0.5, np.nan], [np.nan, np.nan, 0.5]])


def test_qwen3s_flags_go_with_full_and_empty_think_blocks():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    (plain,) = qwen3.without_thinking(examples("a", messages=turns))
    assert [turn["content"] for turn in plain["prompt"]] == ["a", "b", "c /no_think"]
    assert plain["completion"] == "<think>\n\n</think>\n\nd"
    sampled = examples("p"), [["<think>so</think>1", "<think></think>1"]], [[False] * 2], [[1, 1]], Random(0)
    for unflagged, prompt in (0, "p /think"), (1, "p"):
        made = qwen3.thinking_traces(*sampled, unflagged=unflagged)
        assert list(made) == [{"prompt": prompt, "completion": "<think>so</think>1"}]


def test_tulus_pairs_set_the_best_of_the_models_and_the_datas_responses_against_a_lower_one():
    stars = {"sampled": "9", "weak": "2", "given": "9", "other": "5"}
    rater = judge(lambda question: next(n for text, n in stars.items() if f"\n{text}\n" in question))
    asked = examples(*["p"] * 30, chosen="given", rejected="other")
    made = list(tulu3.rated_pairs(asked, [["sampled", "weak"]] * 30, [[False] * 2] * 30, rater, Random(0)))
    assert {(row["chosen"], row["rejected"]) for row in made} == {("sampled", "weak"), ("sampled", "other")}


def test_no_critique_appears_in_the_sft_data():
    principles = []

    def reply(question):
        response = question.split("<response>\n")[1].split("\n")[0]
        if "<critique>" not in question:
            principles.append(question.split("<rule>\n")[1].split("\n")[0])
            return f"CRITIQUE of {response}"
        return f"CRITIQUE of {response}, so: no" if response == "y+" else f"<think>CRITIQUE</think>{response}+"

    made = constitutional.critiqued(examples("p", "q"), [["x"], ["y"]], writer(reply), Random(0), principles=("A", "B"))
    expected = [("p", "x+"), ("q", "y+"), ("p", "x++"), ("p", "x+++"), ("p", "x++++")]
    assert list(made) == [{"prompt": prompt, "completion": text} for prompt, text in expected]
    assert set(principles) == {"A", "B"}


@pytest.mark.parametrize(("reasoning", "chance"), [(False, 0.8), (True, 0.6)])
def test_a_constitutional_label_is_the_judges_chance_and_is_clamped_if_it_reasons(reasoning, chance):
    class Leaning(Judge):
        def write(self, conversations, **_):
            return [Reply("Hmm.")] * len(conversations)

        def chances(self, conversations, labels):
            assert all("Be kind." in turns[0]["content"] for turns in conversations)
            return [Reply([0.9, 0.1] if "1>\ngood" in turns[0]["content"] else [0.3, 0.7]) for turns in conversations]

    sampled = examples("p"), [["bad", "good"]], [[False] * 2]
    (row,) = constitutional.soft_pairs(*sampled, Leaning(), Random(0), principles=("Be kind.",), reasoning=reasoning)
    assert row == {"prompt": "p", "chosen": "good", "rejected": "bad", "chance": pytest.approx(chance)}


def test_failures_become_pairs_unless_their_prompt_is_held_out(tmp_path):
    (held_out := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Kept  back"}))
    later = [
        {"role": role, "content": text} for role, text in [("user", "kept back"), ("assistant", "a"), ("user", "b")]
    ]
    asked = examples("fails", "passes", "kept BACK", later)
    rewards = [[1, 0], [1, math.nan], [0, 0], [0, 0]]
    made = break_fix.fixed_failures(
        asked, [["pear", "banana"]] * 4, rewards, writer(lambda _: "fig"), held_out=held_out
    )
    assert list(made) == [{"prompt": "fails", "chosen": "fig", "rejected": "banana"}]
    assert [row["prompt"] for row in break_fix.screened(asked, held_out=held_out)] == ["fails", "passes"]


def test_each_rewrite_of_a_problem_is_of_the_last_in_its_direction():
    rewrite = writer(lambda question: question.split("\n")[1] + ("-" if "easier" in question else "+"))
    made = [row["prompt"] for row in rleif.rewritten(examples("p"), rewrite)]
    assert made == ["p", "p-", "p--", "p+", "p++", "p+++"]
    made = [row["prompt"] for row in rleif.rewritten(examples("p"), rewrite, easier=1, harder=0, lines=2)]
    assert made == ["p", "p-"] * 2


def test_steps_are_labelled_one_by_one():
    (row,) = rleif.label_steps(examples("Count 3 from 1."), [["2\n7\n4"]], Function(scripted.judge))
    assert (row["steps"], row["labels"]) == (["2", "7", "4"], [True, False, True])


def test_one_zero_step_zeroes_rleifs_reward(folder, tmp_path, monkeypatch):
    def read(model, output, starts, tokens, mask):
        """Every step has the chance 0.8, but for one that ends in z."""
        return np.where(np.roll(tokens, 1, -1) == tiny.VOCAB.index("z"), -np.inf, math.log(4))

    monkeypatch.setattr("jaxrl_llm.rewards.reward_model.read", read)
    reward = rleif.ppo_rewards(tiny.write_reward_model(tmp_path / "steps", labels=2))
    found = scores(folder, reward, [{"prompt": "a", "quality": 0.5}] * 2, ["b\nc\nd", "b\nz\nd"])
    assert found["quality_times_worst_step"] == pytest.approx([0.5 * 0.8, 0])


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_a_task_with_no_passing_solution_is_dropped():
    def attempt(value, test="assert f() == 1"):
        return f"```python\ndef f():\n    return {value}\n```\n=== Tests\n```python\n{test}\n```\n=== End\nmore"

    solved = [attempt(2), attempt(1), attempt(3), None]
    unsolved = [attempt(2), attempt(1, "assert True"), attempt(1, "assert f( =="), attempt(1).split("=== Tests")[0]]
    script = Writer(Function(lambda conversations: solved + unsolved), Sampling())
    made = selfcodealign.passing(examples("solved", "unsolved"), script, Random(0), samples=4)
    assert list(made) == [{"prompt": "solved", "completion": "```python\ndef f():\n    return 1\n```"}]
