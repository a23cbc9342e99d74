"""Prompt sources on scripted outcomes. Their state goes through JSON at every call, as a checkpoint would take it."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.data.examples import Example, Order, Share
from jaxrl_llm.prompts import Curriculum, Epochs, Levels, NearTarget, Retrying, Stages, Unsolved

pytestmark = pytest.mark.quick


class Driven:
    def __init__(self, source, rows, shuffle=False, shares=()):
        rows = [{}] * rows if isinstance(rows, int) else rows
        self.source, self.state = source, source.init(len(rows))
        self.order = Order([Example(n, "", [], row, "") for n, row in enumerate(rows)], shuffle, 0, shares)

    def draw(self, count, **progress):
        state, self.examples = self.source.draw(self.state, self.order, count, **progress)
        self.state = json.loads(json.dumps(state))
        return [example.index for example in self.examples]

    def observe(self, *wins, size=16):
        """So many of each group are correct. None is a group with no reward."""
        rewards = np.array([np.full(size, np.nan) if n is None else np.arange(size) < n for n in wins], np.float32)
        batch = SimpleNamespace(examples=self.examples, rewards=rewards, correct=rewards > 0.5)
        self.state = json.loads(json.dumps(self.source.observe(self.state, batch)))


def column(name, values):
    return [{name: value} for value in values]


def test_scalerl_retires_at_fifteen_of_sixteen_and_not_at_fourteen():
    run = Driven(jr.methods.scalerl().prompts, 4)
    run.draw(4)
    run.observe(15, 14, None, 0)
    assert (run.draw(3), run.draw(3), run.state["retired"]) == ([1, 2, 3], [1, 2, 3], 0.25)


def test_srpo_brings_back_all_but_the_prompts_that_were_all_correct():
    run = Driven(jr.methods.srpo().prompts, 3)
    run.draw(3)
    run.observe(0, 16, 15)
    assert run.draw(2) == run.draw(2) == [0, 2]


def test_retired_prompts_return_when_a_batch_cannot_be_filled_and_it_warns_once(caplog):
    run = Driven(Unsolved(), 3)
    for _ in range(3):
        assert sorted(run.draw(3)) == [0, 1, 2]
        run.observe(16, 16, 0)
    assert caplog.text.count("the 2 retired ones return") == 1


def test_with_nothing_to_skip_a_weighted_mix_is_walked_as_epochs_walks_it_and_then_rows_keep_their_odds():
    shares = (Share(2, 3.0), Share(4, 1.0))
    run, plain = (Driven(source, 6, True, shares) for source in (Unsolved(), Epochs()))
    first = run.draw(32)
    assert first == plain.draw(32)
    run.observe(*(16 * (index == 0) for index in first))
    assert Counter(index for _ in range(10) for index in run.draw(1)) == {1: 6, 2: 1, 3: 1, 4: 1, 5: 1}


def test_a_million_prompts_take_a_bit_each():
    assert len(json.dumps(Unsolved().init(10**6))) < 10**6 / 6 + 200


@pytest.mark.parametrize(("progress", "hardest"), [(0, 0), (0.0625, 1), (0.25, 5), (0.4375, 8), (0.5, 9), (1, 9)])
def test_a_curriculum_opens_evenly_from_the_easiest(progress, hardest):
    values = [5, 0, 9, 0, 1, 5, "7", 8, 3.5, 5]  # the second step takes 3 of 10, and the third 6 and their tie
    run = Driven(Curriculum(), column("difficulty", values), shuffle=True)
    drawn = {index for _ in range(10) for index in run.draw(2, progress=progress)}
    assert drawn == {n for n, value in enumerate(values) if float(value) <= hardest}


def test_a_curriculum_always_opens_a_whole_batch():
    assert Driven(Curriculum(first=0.01), column("difficulty", [4, 3, 2, 1, 0])).draw(3) == [2, 3, 4]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["a", "ab", "abc"]),
        ({"keep": False}, ["a", "b", "c"]),
        ({"keep": False, "starts": [0, 0, 0.9]}, ["ab", "ab", "c"]),
    ],
)
def test_stages_take_up_their_domains_in_turn(settings, expected):
    run = Driven(Stages(domains=["a", "b", "c"], **settings), column("domain", "cabcab"), shuffle=True)
    seen = [{"cabcab"[index] for index in run.draw(12, progress=progress)} for progress in (0.3, 1 / 3, 0.9)]
    assert seen == list(map(set, expected))


def test_a_stage_that_is_solved_returns_without_opening_the_next():
    run = Driven(Stages(domains=["a", "b"], solved=1), column("domain", "aab"))
    run.draw(2)
    run.observe(16, 16)
    assert run.draw(2) == [0, 1]


def test_adarft_moves_its_target_by_the_mean_reward_within_bounds():
    run = Driven(jr.methods.adarft().prompts, column("difficulty", range(101)))
    assert sorted(run.draw(3)) == [0, 1, 2]
    run.observe(16, 16, None)
    assert run.state["target"] == pytest.approx(38.08, abs=0.005)
    assert sorted(run.draw(4)) == [37, 38, 39, 40]
    targets = []
    for wins in (8, None, 16, 16, 4, 0, 0, 0):
        run.observe(*[wins] * 4)
        targets.append(run.state["target"])
    assert targets == pytest.approx([38.08, 38.08, 76.16, 100, 76.894, 38.814, 0.735, 0], abs=0.005)


def test_adarft_breaks_ties_at_random_on_any_scale_and_repeats_only_when_it_must():
    run = Driven(NearTarget(), column("difficulty", [1, 2, 2, 2, 5]))
    draws = [run.draw(2) for _ in range(300)]
    counts = Counter(index for drawn in draws for index in drawn)
    assert [counts[index] for index in range(5)] == pytest.approx([300, 100, 100, 100, 0], abs=25)
    run.observe(16, 16)
    assert 0 < min(drawn := run.draw(3)) <= max(drawn) < 4  # 38 is nearest to 2, which is 25
    assert sorted(run.draw(10)) == sorted([*range(5)] * 2)


def test_adarft_takes_each_sets_share_of_a_weighted_mix():
    run = Driven(NearTarget(), column("difficulty", [9, 8, 7, 6, 1, 0, 2]), shares=(Share(4, 3.0), Share(3, 1.0)))
    assert sorted(run.draw(4)) == [1, 2, 3, 5]


def test_a_failing_prompt_comes_back_until_it_passes_or_has_had_its_tries():
    run, seen = Driven(Retrying(share=0.5, tries=2), 100), []
    for _ in range(4):
        seen.append(run.draw(4))
        run.observe(*(0 if index == 1 or (index, len(seen)) in ((2, 1), (3, 1), (3, 2)) else 1 for index in seen[-1]))
    assert seen == [[0, 1, 2, 3], [1, 2, 4, 5], [3, 1, 6, 7], [8, 9, 10, 11]]


def test_the_buffer_of_failures_drops_its_oldest_and_what_gets_no_reward():
    run = Driven(Retrying(share=1, capacity=2, failed=0.25), 100)
    run.draw(4)
    run.observe(0, 4, 0, 5)
    assert run.draw(3) == [1, 2, 4]
    run.observe(None, 0, 16)
    assert run.draw(2) == [2, 5]


def test_a_top_level_rises_by_its_own_outcomes_and_never_falls():
    run, tops = Driven(Levels(most=6), column("environment", "ab")), []

    def step(top_wins, lower_wins):
        run.draw(128)
        top = run.state["level/a"]
        levels = [(e.row["environment"], e.row["level"]) for e in run.examples]
        assert set(levels) == {("b", 0)} | {("a", level) for level in range(int(max(top - 3, 0)), int(top) + 1)}
        run.observe(*(0 if name == "b" else top_wins if n == top else lower_wins for name, n in levels), size=10)
        tops.append(run.state["level/a"])

    for wins in [(9, 0), (8, 10), (0, 10), *[(9, 0)] * 6]:
        step(*wins)
    assert tops == [1, 1, 1, 2, 3, 4, 5, 6, 6]


def test_a_level_is_judged_after_eight_prompts_and_its_count_then_starts_again():
    run, tops = Driven(Levels(), column("environment", "a")), []
    for wins in [0] + [16] * 6 + [None] + [16] * 9:
        run.draw(1)
        run.observe(wins)
        tops.append(run.state["level/a"])
    assert tops == [0] * 16 + [1]  # 7 of the first 8 are too few


def test_the_loop_gives_a_source_the_runs_progress_and_logs_its_state(job):
    seen, rows = [], [row | {"Domain": "code" if n < 2 else "math"} for n, row in enumerate(tiny.ROWS[:4])]
    job |= {"data": {"train": rows, "shuffle": False}, "steps": 4}
    job |= {"reward": lambda answer: seen.append(answer[::4]) or [float(a == "0") for a in answer]}
    run = jr.train(
        **job | {"method": {"name": "srpo", "prompts": {"name": "Stages", "domains": ["math", "code"], "solved": 1}}}
    )
    assert seen == [["2", "3"], ["2", "3"], ["0", "1"], ["2", "3"]]
    assert [(m["state/prompts/open"], m["state/prompts/retired"]) for m in run.metrics[1:]] == [
        (0.5, 0),
        (1, 0.25),
        (0.75, 0.25),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Curriculum", "row 1 has nothing in column 'difficulty'.*data.map"),
        ({"name": "NearTarget", "column": "prompt"}, "row 1 has 'say  0\\?' in column 'prompt'.*finite number"),
        ({"name": "NearTarget", "column": "kind"}, "Every row's 'kind' is 1"),
        ({"name": "NearTarget", "rate": -1}, "rate is -1"),
        ({"name": "Curriculum", "until": 0}, "until 0.0. It must be above 0"),
        ({"name": "Unsolved", "solved": 90}, "solved 90"),
        ("Stages", "List each value of 'domain' once"),
        ({"name": "Stages", "column": "answer", "domains": [0, 1]}, "row 3 is of '2', which has no stage"),
        ({"name": "Stages", "column": "kind", "domains": [1, 2]}, "No row's 'kind' is '2'"),
        ({"name": "Stages", "domains": ["a", "b"], "starts": [0.1, 0.5]}, "rising from 0"),
        ({"name": "Retrying", "failed": 1}, "failed is 1"),
        ({"name": "Levels", "window": 0}, "window is 0"),
        ("Levels", "nothing in column 'environment'"),
    ],
)
def test_a_wrong_source_is_explained_before_weights_load(job, no_weights, source, message):
    job |= {"data": [row | {"kind": 1} for row in tiny.ROWS], "method": {"name": "dr_grpo", "prompts": source}}
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job)
