import collections
import math

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.evaluation.searcher import Prefix, Searcher, _examples
from jaxrl_llm.evaluation.searcher import row as found_row
from jaxrl_llm.evaluation.tree_search import Node, grow_trees
from jaxrl_llm.sampler.forking import Paths
from jaxrl_llm.search import beam, mcts

ROWS = tiny.ROWS[:2]
SHORT = {"max_new_tokens": 8, "stop": list(range(31, 41)), "separator": "e"}  # a digit stops a response


@pytest.fixture
def every_token_is_a_step(monkeypatch):
    grow = Paths.grow
    monkeypatch.setattr(
        Paths, "grow", lambda self, keys, budgets, pause: grow(self, keys, np.minimum(budgets, 1 if pause else 8))
    )


def watched(calls):
    def checksum(completion_ids, answer):
        calls.append([(own, tuple(ids)) for own, ids in zip(answer, completion_ids, strict=True)])
        return list(map(worth, completion_ids))

    return checksum


def worth(ids):
    return sum(n * token for n, token in enumerate(ids, 1)) % 101 / 101


@pytest.mark.parametrize("branches", [1, 2])
def test_a_beam_extends_its_best_steps_and_with_one_branch_prunes_nothing(model, every_token_is_a_step, branches):
    partial, whole = [], []
    settings = {"max_new_tokens": 8, "width": 4, "branches": branches, "depth": 4, "stop": [31, 32, 33]}
    beam(model, ROWS, value=watched(partial), reward=watched(whole), **settings)
    seen = [each for call in partial + whole for each in call]
    for answer in "01":
        for length in (1, 2):
            live = [ids for own, ids in partial[length - 1] if own == answer]
            kept = sorted(live, key=worth, reverse=True)[: 4 // branches]
            assert len(kept) == (len(live) if branches == 1 else 2)
            parents = [ids[:-1] for own, ids in seen if own == answer and len(ids) == length + 1]
            assert collections.Counter(parents) == collections.Counter(kept * branches)


@pytest.mark.parametrize("search", [beam, mcts])
def test_rows_hold_the_responses_that_stopped_best_first_whatever_is_searched_beside_them(model, search):
    partial, whole, size = [], [], {"width": 4} if search is beam else {"descents": 3}
    settings = SHORT | size | {"branches": 4, "value": watched(partial)}
    rows = search(model, ROWS, reward=watched(whole), **settings)
    assert all("e" in tiny.VOCAB[ids[-1]] for call in partial for _, ids in call)
    for given, row in zip(ROWS, rows, strict=True):
        stopped = [ids for call in whole for own, ids in call if own == given["answer"]]
        assert stopped
        assert all(ids[-1] in (tiny.EOS, *SHORT["stop"]) for ids in stopped)
        texts = {
            model.tokenizer.decode(ids[:-1], skip_special_tokens=True): worth(ids) for ids in sorted(stopped, key=worth)
        }
        assert row == given | {
            "completions": sorted(texts, key=texts.get, reverse=True),
            "scores": sorted(texts.values())[::-1],
        }
    assert search(model, [ROWS[0], tiny.ROWS[5]], reward=watched([]), **settings)[0] == rows[0]
    assert search(model, ROWS, reward=watched([]), **settings, seed=1) != rows


def test_uct_takes_the_unvisited_first_and_then_trades_value_against_visits():
    def node(*returns, children=()):
        return Node(Prefix([], "", False, False, math.nan), list(returns), list(children))

    good, rare, new = node(1, 1, 1, 0), node(0), node()
    assert node(*[0] * 5, children=[good, rare, new]).choose(0.0) is new
    # 0.75 + c * sqrt(ln 5 / 4) against c * sqrt(ln 5): they cross at c = 1.182.
    assert node(*[0] * 5, children=[good, rare]).choose(1.18) is good
    assert node(*[0] * 5, children=[good, rare]).choose(1.19) is rare


@pytest.mark.parametrize("valued", [False, True])
def test_root_visits_equal_descents_and_steps_come_from_their_own_prefix(
    model, folder, monkeypatch, every_token_is_a_step, valued
):
    sampling, weights, step = {"max_new_tokens": 8, "stop": SHORT["stop"]}, tiny.read(folder), Searcher.step
    searcher = Searcher(model, ROWS, watched([]) if valued else None, watched([]), "e", 2, 4, 0, sampling)

    def checked(self, examples, paths, used, *rest):
        found = step(self, examples, paths, used, *rest)
        for p, w in np.argwhere(used):
            last = paths.lengths[p, w] - 1
            expected = tiny.logp(weights, examples[p].ids, found[p][w].ids)[-1]
            assert paths.trail.logp[p, w, last] == pytest.approx(expected, abs=2e-5)
        return found

    def ends(node, depth=0):
        """The outcomes of the descents through it."""
        visits = node.returns[valued and depth > 0 :]
        below = [outcome for child in node.children for outcome in ends(child, depth + 1)]
        assert depth <= 4
        assert len({tuple(child.prefix.ids) for child in node.children}) == len(node.children)
        outcome = worth(node.prefix.ids) * node.prefix.stopped
        assert sorted(visits) == ([outcome] * len(visits) if node.prefix.ended else sorted(below))
        return visits

    monkeypatch.setattr(Searcher, "step", checked)
    for root in grow_trees(searcher, *next(searcher.chunks()), descents=9, branches=4, depth=4, exploration=1.0):
        assert len(ends(root)) == 9
        assert all(child.returns for child in root.children)


@pytest.mark.presets
def test_a_process_model_guides_by_its_last_step_and_the_rows_train_as_demonstrations_and_pairs(
    model, offline, tmp_path
):
    judge = jr.load(tiny.write_reward_model(tmp_path / "steps", labels=2), mesh={"fsdp": 1})
    rows = beam(model, [row["prompt"] for row in ROWS], value=judge, width=4, branches=2, **SHORT)
    for row in rows:
        prompts = [row["prompt"]] * len(row["scores"])
        expected = jr.score(judge, prompts, row["completions"], step_separator="e", steps="last")
        assert row["scores"] == pytest.approx(expected, abs=1e-5)
    for method in ("sft", "dpo"):
        assert jr.train(**offline | {"method": method, "data": {"train": rows}}).metrics[-1]["grad_norm"] > 0


@pytest.mark.quick
@pytest.mark.parametrize(
    ("search", "changes", "message"),
    [
        (beam, {"width": 6}, "must divide width"),
        (beam, {"depth": 0}, "depth is 0"),
        (beam, {"value": None}, "pruned by it"),
        (beam, {"value": "some/model"}, "jr.load"),
        (beam, {"value": lambda responses, rivals: responses}, "takes rivals"),
        (beam, {"value": lambda responses, gold: responses}, "gold"),
        (beam, {"prompts": "hello"}, "must be a list"),
        (beam, {"prompts": [{"question": "hello"}]}, "Prompt 0"),
        (mcts, {"value": None}, "Neither reward nor value"),
        (mcts, {"exploration": -1}, "exploration is -1"),
        (mcts, {"temperature": 0}, "every branch would be the same"),
        (mcts, {"temperture": 1}, "temperature"),
        (mcts, {"separator": ""}, "ends a step"),
        (mcts, {"max_new_tokens": 1020}, "leaves 4 of"),
    ],
)
def test_bad_input_is_refused(model, search, changes, message):
    with pytest.raises(jr.ConfigError, match=message):
        search(model, **{"prompts": ROWS, "value": tiny.vowels} | changes)


def test_a_row_is_searched_as_it_will_be_trained_and_loses_its_old_responses(model, job):
    given = {"prompt": "a", "system": "be brief", "completion": "gold", "answer": 1}
    (example,) = _examples([given], Renderer(model.tokenizer, Chat()), 99)
    assert model.tokenizer.decode(example.ids) == "<s><user>be brief\n<user>a\n<bot>"
    rows = [found_row(example, []), found_row(example, [Prefix([], "found", True, True, 1.0)])]
    assert rows[1] == {"prompt": "a", "system": "be brief", "answer": 1, "completions": ["found"], "scores": [1.0]}
    keys = parse(job | {"data": rows, "method": "sft", "reward": None, "rollout": {}})
    assert [e.given[0].text for e in build_task(keys, RunStart.of(keys), True).examples] == ["found"]
