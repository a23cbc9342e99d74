"""A stream gives every row once an epoch, from any kind of source, and a run on it resumes exactly."""

import collections
import datetime
import gzip
import itertools
import json
from pathlib import Path

import datasets
import numpy as np
import pairs
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data import streaming
from jaxrl_llm.data.streaming import START, Stream

ROWS = [{"prompt": f"say {number}?", "completion": "a", "id": number} for number in range(30)]
SHARDS = [ROWS[:10], ROWS[10:20], ROWS[20:]]


@pytest.fixture(autouse=True)
def _small_sample(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streaming, "_SAMPLE_ROWS", 2)


@pytest.fixture
def stream(offline):
    def order(source, keys=(), **data):
        data = {"train": source, "streaming": True, "shuffle_buffer": 4} | data
        config = parse(offline | {"method": "sft", "data": data} | dict(keys))
        return build_job(config, RunStart(1, datetime.datetime(2001, 2, 3)))[0].order()

    return order


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def ids(order, count):
    return [int(example.row["id"]) for example in order.take(START, count)[1]]


def generated():
    yield from ROWS


@pytest.mark.parametrize("kind", ["glob", "folder", "parquet folder", "iterable", "function", "pooled"])
def test_each_epoch_of_a_stream_has_each_row_once_in_a_new_order(stream, kind):
    Path("shards").mkdir()
    for number, rows in enumerate(SHARDS):
        if kind == "parquet folder":
            datasets.Dataset.from_list(rows).to_parquet(f"shards/{number}.parquet")
        else:
            Path(f"shards/{number}.jsonl").write_text(lines(rows))
    sources = {"glob": "shards/*.jsonl", "function": generated, "pooled": [{"name": rows} for rows in SHARDS]}
    source = datasets.IterableDataset.from_generator(generated) if kind == "iterable" else sources.get(kind, "shards")
    drawn = ids(stream(source, streaming=None if kind == "iterable" else True), 60)
    assert sorted(drawn[:30]) == sorted(drawn[30:]) == list(range(30))
    assert list(range(30)) != drawn[:30] != drawn[30:]
    assert ids(stream(source), 60) == drawn != ids(stream(source, {"seed": 1}), 60)
    assert ids(stream(source, shuffle=False), 32) == [*range(30), 0, 1]


def test_a_glob_reads_its_shards_in_order_of_name_whatever_their_formats(stream):
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines(SHARDS[0]).encode()))
    Path("b.csv").write_text("Prompt;completion;id\n" + "".join(f"a;b;{row['id']}\n" for row in SHARDS[1]))
    datasets.Dataset.from_list(SHARDS[2]).to_parquet("c.parquet")
    examples = stream("[abc].*", streaming=False).examples
    assert [int(example.row["id"]) for example in examples] == list(range(30))
    assert [examples[index].where for index in (0, 10, 29)] == [
        "a.jsonl.gz, line 1",
        "b.csv, line 2",
        "c.parquet, row 10",
    ]
    with pytest.raises(jr.ConfigError, match=r"'x\*\.jsonl', which matches no file"):
        stream("x*.jsonl")


def test_an_endless_source_is_read_only_as_far_as_needed_and_weights_are_kept(stream):
    def endless(first):
        while True:
            yield {"prompt": "a", "completion": "b", "id": first}

    mix = [{"name": endless, "first": 0, "weight": 3}, {"name": endless, "first": 1, "weight": 1}]
    assert collections.Counter(ids(stream(mix), 40)) == {0: 30, 1: 10}


def test_a_stream_goes_on_from_any_place_and_counts_the_rows_that_it_drops(stream, caplog):
    rows = [{"text": "ab" * (number % 7 + 1), "id": number} for number in range(12)]
    rows += [{"prompt": "a" * 20, "completion": "b", "id": 12}]
    settings = {"max_tokens": 6, "map": lambda row: None if row["id"] == 5 else row}

    def tokens(examples):
        return [(example.index, *example.ids, *example.given[0].ids) for example in examples]

    whole = stream(rows, **settings)
    expected = tokens(whole.take(START, 60)[1])
    for count in range(1, 55):
        place, _ = whole.take(START, count)
        resumed = Stream(whole.examples, shuffle=True, seed=0)
        assert tokens(resumed.take(json.loads(json.dumps(place)), 5)[1]) == expected[count : count + 5]
    assert "for being over 6 tokens; the first is data.train, row 13" in caplog.text
    assert "for being left out by data.map; the first is data.train, row 6" in caplog.text


def test_a_stream_whose_rows_have_changed_is_not_resumed(stream):
    place, _ = stream(ROWS).take(START, 25)
    with pytest.raises(jr.ConfigError, match=r"first 25 rows of the stream data\.train are not those"):
        stream([*ROWS[:9], ROWS[9] | {"completion": "b"}, *ROWS[10:]]).take(place, 1)


@pytest.mark.parametrize(
    ("keys", "data", "message"),
    [
        ({"epochs": 1, "steps": None}, {}, "length of a stream is not known"),
        ({}, {"eval": 0.1}, "a share of a stream cannot be held out"),
        ({}, {"train": generated()}, "Give the function that returns the generator"),
        ({"method": {"name": "sft", "prompts": type("Own", (jr.prompts.Epochs,), {})()}}, {}, "chooses among all"),
        ({"method": {"name": "grpo", "prompts": "Retrying"}, "reward": tiny.vowels}, {}, "chooses among all the rows"),
    ],
)
def test_what_needs_all_the_rows_is_refused_for_a_stream(stream, no_weights, keys, data, message):
    with pytest.raises(jr.ConfigError, match=message):
        stream(ROWS, keys, **data)


def test_what_gives_other_rows_when_read_again_is_refused(stream):
    seen = set()
    with pytest.raises(jr.ConfigError, match=r"Make data\.map depend on its row alone"):
        stream(ROWS, map=lambda row: None if row["id"] in seen else seen.add(row["id"]) or row)
    mix = [{"name": datasets.IterableDataset.from_generator(generated)}, {"name": generated}]
    with pytest.raises(jr.ConfigError, match=r"data\.train\[1\] is a generator, .* mixed with a stream"):
        stream(mix, streaming=None)


def test_an_endless_stream_that_lacks_a_rewards_column_is_refused(stream):
    def endless():
        return itertools.cycle(ROWS)

    with pytest.raises(jr.ConfigError, match="takes 'answer', which is neither a column"):
        stream(endless, {"method": "grpo", "reward": lambda responses, answer: 0})


def test_an_unshuffled_stream_trains_as_a_list_does_though_its_longest_rows_come_late(offline):
    rows = [*pairs.PAIRS[:3], pairs.PAIRS[3] | {"chosen": "a" * 70}, *pairs.PAIRS[4:]]
    data = {"train": rows, "shuffle": False}
    runs = [jr.train(**offline | {"steps": 2, "data": data | {"streaming": on}}) for on in (True, False)]
    tiny.assert_close(runs[0].params, runs[1].params)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "rollout"), [("dapo", {"lag": 1}), ("grpo", {"staleness": 1})])
def test_a_streamed_run_resumes_exactly_with_batches_in_flight(job, method, rollout):
    keys = job | {"method": method, "rollout": job["rollout"] | rollout, "steps": 5}
    keys["data"] = {"train": tiny.ROWS, "streaming": True, "shuffle_buffer": 3}
    whole = jr.train(**keys, output="whole")
    jr.train(**keys, output="parts", callbacks=lambda metrics: metrics["step"] == 2)
    np.testing.assert_array_equal(tiny.flat(jr.train(**keys, output="parts").params), tiny.flat(whole.params))
