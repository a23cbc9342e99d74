"""What a reward is called with and may return: columns and settings, and the conventions of TRL and verl."""

import types

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.data.examples import Example
from jaxrl_llm.rewards.calling import adapt_verl_reward
from jaxrl_llm.rewards.scoring import Sample, Scorer, ScoringContext, TrainerState
from jaxrl_llm.rewards.specification import Reward

VERL_ROW = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"hint": None}}


def results(function, responses=("4", "5"), **row):
    example = Example(0, "hi", [1], {"prompt": "hi"} | row, "")
    scorer = Scorer([Reward("mine", adapt_verl_reward(function))], [[example]], "prompt", True)
    samples = [Sample(example, 0, text, [], False, [], {}) for text in responses]
    return scorer(samples, ScoringContext(TrainerState(0, 1, 0), None, 0), None)["mine"]


def scores(function, **row):
    return [verdict.score for verdict in results(function, **row)]


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.0):
    assert (data_source, extra_info["hint"]) == ("sums", None)
    return {"score": (solution_str == ground_truth) + bonus, "acc": np.bool_(solution_str == "4"), "pred": solution_str}


async def compute_score_later(solution_str, **kwargs):
    return float(solution_str == kwargs["ground_truth"])


def compute_score_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(compute_score, data_sources, solution_strs, ground_truths, extra_infos))


@pytest.mark.parametrize("function", [compute_score, compute_score_later, compute_score_batch])
def test_verls_functions_run_unchanged(function):
    assert scores(function, **VERL_ROW) == [1, 0]


def test_verls_function_takes_settings_and_its_other_keys_are_kept():
    found = results(jr.bind(compute_score, bonus=0.5), **VERL_ROW)
    assert [(v.score, v.logged) for v in found] == [
        (1.5, {"acc": True, "pred": "4"}),
        (0.5, {"acc": False, "pred": "5"}),
    ]
    with pytest.raises(jr.ConfigError, match="no column 'reward_model'"):
        results(compute_score, answer="4")


def test_a_dict_of_lists_is_read_and_a_dict_without_a_score_is_refused():
    found = results(lambda responses: {"score": np.array([1, 2]), "size": [7, 8], "version": "b"})
    assert [(v.score, v.logged) for v in found] == [(1, {"size": 7, "version": "b"}), (2, {"size": 8, "version": "b"})]
    with pytest.raises(jr.RewardError, match="no key 'score'"):
        results(lambda responses: [{"acc": 1}] * 2)
    with pytest.raises(jr.RewardError, match="logged 1 values of 'x' for 2"):
        results(lambda log_extra: log_extra("x", [1]) or [0, 0])


def test_what_a_reward_logs_as_in_trl_reaches_the_metrics_and_the_logs(job, tmp_path):
    def chatty(completions, log_metric, **kwargs):
        log_metric("level", 1)
        log_metric("level", 4)
        kwargs["log_extra"]("place", range(len(completions)))
        kwargs["log_extra"]("echo", completions)
        return tiny.vowels(completions)

    data = {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}
    metrics = jr.train(**job | {"reward": chatty, "steps": 1, "data": data, "output": tmp_path}).metrics[-1]
    assert (metrics["reward/chatty/level"], metrics["reward/chatty/place"]) == (2.5, 3.5)
    assert metrics["eval/reward/chatty/place"] == 0.5
    for log in ("samples.jsonl", "evaluations.jsonl"):
        line = tiny.lines(tmp_path / log)[0]
        assert line["logged"]["chatty/echo"] == line["responses"]


def limited(responses, *, limit=64):
    return [limit] * len(responses)


def test_a_column_never_replaces_a_setting_wherever_the_function_is_defined(caplog):
    ours = types.FunctionType(limited.__code__, {"__name__": "jaxrl_llm.rewards.verifiers.format_and_language"})
    ours.__kwdefaults__ = {"limit": 64}
    assert scores(limited, limit=3) == scores(ours, limit=3) == [64, 64]
    assert "has a setting named limit, so it is not given the data's column" in caplog.text
    assert scores(jr.bind(lambda responses, **given: [given["limit"]] * 2, limit=5), limit=3) == [5, 5]


def test_an_input_is_a_parameter_without_a_default_or_with_none():
    assert scores(lambda *, limit: limit, limit=3) == scores(lambda limit=None: limit, limit=3) == [3, 3]


@pytest.mark.parametrize("function", [lambda responses, limit=64: [], lambda responses, *, limit=None: []])
def test_a_parameter_that_could_be_a_column_or_a_setting_is_refused_until_it_is_set(function):
    with pytest.raises(jr.ConfigError, match="could be a setting or an input"):
        results(function, limit=3)
    assert results(jr.bind(function, limit=5), responses=(), limit=3) == []


@pytest.mark.parametrize(
    ("function", "meant"),
    [(lambda responses, answr=None: [], "answer"), (lambda responses, completion_id=None, **_: [], "completion_ids")],
)
def test_a_misspelt_optional_input_is_refused(function, meant):
    with pytest.raises(jr.ConfigError, match=f"would always be None. Did you mean '{meant}'"):
        results(function, answer="4")
    assert scores(lambda responses, tokenizer=None: [0, 0], answer="4") == [0, 0]
