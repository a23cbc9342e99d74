import ast
import importlib.util
import json

import pytest

from jaxrl_llm.data import gym
from jaxrl_llm.data.tasks import gym_tasks
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards import gym_answer

needs_gym = pytest.mark.skipif(not importlib.util.find_spec("reasoning_gym"), reason="the gym extra is not installed")


def test_without_the_extra_the_error_says_how_to_get_it(monkeypatch):
    gym._catalogue.cache_clear()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"jaxrl-llm\[gym\]"):
        gym_tasks("chain_sum")


@pytest.mark.parity
@needs_gym
def test_sums_are_scored_by_the_tasks_checker():
    (row,) = gym_tasks("chain_sum", size=1, min_terms=2, max_terms=2, min_digits=3, max_digits=3, instruction="")
    a, sign, b, _ = row["prompt"].split()[-4:]
    total = str(int(a) + int(sign + b))
    responses = [f"<think>a</think><answer>{total}</answer>", f"So {total}", "x", f"<think>{total}", total]
    tasks = [row["gym_task"]] * 4 + [None]
    assert gym_answer(responses, tasks) == [1, len(total) / (len(total) + 3), 0, 0, None]
    assert gym_answer(responses, tasks, partial=False) == [1, 0, 0, 0, None]


@pytest.mark.parity
@needs_gym
@pytest.mark.parametrize("task", ["arc_agi", "graph_color", "knights_knaves", "mini_sudoku"])
def test_structured_tasks_survive_a_json_file(task):
    rows = json.loads(json.dumps(gym_tasks(task, size=2)))
    tasks = [row["gym_task"] for row in rows]
    metadata = [ast.literal_eval(each)[2]["metadata"] for each in tasks]
    right = [row["gym_solution"] or json.dumps(m["possible_answer"]) for row, m in zip(rows, metadata, strict=True)]
    assert gym_answer([*right, "no idea"], [*tasks, tasks[0]], partial=False) == [1, 1, 0]


@pytest.mark.parity
@needs_gym
def test_rows_repeat_exactly_and_seeds_and_splits_share_none():
    def prompts(**settings):
        return [row["prompt"] for row in gym_tasks("chain_sum", size=20, min_digits=4, **settings)]

    assert prompts() == prompts()
    assert gym_tasks("list_functions", size=50) == gym_tasks("list_functions", size=50)
    assert len({*prompts(), *prompts(seed=1), *prompts(split="test")}) == 60


@pytest.mark.parity
@needs_gym
def test_a_checker_that_fails_on_one_answer_gives_zero_and_one_that_always_fails_raises():
    (row,) = gym_tasks("prime_factorization", size=1)
    scores = gym_answer(["no idea"], [row["gym_task"]])
    assert (scores, scores.notes) == ([0], ["malformed"])
    with pytest.raises(RuntimeError, match="KeyError"):
        gym_answer(["2"], [repr(("prime_factorization", {}, {}))])


@pytest.mark.parity
@needs_gym
@pytest.mark.parametrize(
    "task",
    [
        *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24", "composite"),
        *("simple_integration", "intermediate_integration", "polynomial_multiplication", "codeio"),
    ],
)
def test_tasks_that_evaluate_code_are_refused_as_data_and_by_the_checker(task):
    entry = repr((task, {}, {"answer": "1"}))
    for attempt in (lambda: gym_tasks(task), lambda: gym_answer(["1"], [entry])):
        with pytest.raises(ConfigError, match="is refused"):
            attempt()
    assert "is refused" in gym.workers.call("score", (entry, "1"), 5)[0][1]


@pytest.mark.parity
@needs_gym
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "chain_sums"}, "Did you mean 'chain_sum'"),
        ({"min_term": 2}, "Did you mean 'min_terms'"),
        ({"min_terms": 0}, "cannot make"),
        ({"split": "dev"}, "train or test"),
        ({"size": 0}, "size 0"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        gym_tasks(**{"task": "chain_sum"} | settings)
