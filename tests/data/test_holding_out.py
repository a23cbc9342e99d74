"""Slices of a source, a held-out share, and held-out rows that are also trained on."""

import datetime
import json

import datasets
import pytest

import jaxrl_llm as jr
from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse

pytestmark = pytest.mark.quick
ROWS = [{"prompt": str(number)} for number in range(20)]


@pytest.fixture
def prompts(job, no_weights):
    def of(training=True, **data):
        built = build_task(parse(job | {"data": data}), RunStart(1, datetime.datetime(2001, 2, 3)), training)
        return [[int(example.prompt) for example in each] for each in (built.examples, *built.task.eval_sets.values())]

    return of


@pytest.fixture(params=["jsonl", "parquet", "list", "dataset", "splits"])
def source(request, tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    sources = {"list": ROWS, "dataset": dataset, "splits": datasets.DatasetDict(train=dataset)}
    return sources.get(request.param, str(tmp_path / f"a.{request.param}"))


def test_a_slice_is_taken_of_any_source_and_an_unknown_split_is_refused(prompts, source, caplog):
    train, held_out = ({"name": source, "split": split} for split in ("train[:2]+train[25%:90%]", "train[90%:]"))
    assert prompts(train=train, eval=held_out) == [[0, 1, *range(5, 18)], [18, 19]]
    assert "also in data.train" not in caplog.text
    with pytest.raises(jr.ConfigError, match=r"no split 'test'.*train\[90%:\]"):
        prompts(train={"name": source, "split": "test"})
    with pytest.raises(jr.ConfigError, match="cannot be read"):
        prompts(train={"name": source, "split": "train[a:]"})
    with pytest.raises(jr.ConfigError, match="subset is 'main'"):
        prompts(train={"name": source, "subset": "main"})


def test_a_share_holds_out_whole_prompts_whatever_their_order(prompts):
    train, held_out = prompts(train=ROWS * 2, eval=0.1)
    assert (len(train), len(held_out), len(set(held_out))) == (36, 4, 2)
    assert sorted(train + held_out) == sorted([*range(20)] * 2)
    assert set(prompts(train=ROWS[::-1], eval=0.1)[1]) == set(held_out)
    assert prompts(training=False, train=ROWS * 2, eval=0.1) == [[], held_out]


@pytest.mark.parametrize(("rows", "share", "message"), [(ROWS, 1, "between 0 and 1"), (ROWS[:1], 0.1, "leaves none")])
def test_a_share_must_leave_rows_on_both_sides(prompts, rows, share, message):
    with pytest.raises(jr.ConfigError, match=message):
        prompts(train=rows, eval=share)


def test_held_out_rows_that_are_trained_on_are_counted(prompts, caplog):
    prompts(train=ROWS[:10], eval=ROWS[7:])
    assert "3 of the 13 examples of data.eval have a prompt that is also in data.train" in caplog.text
