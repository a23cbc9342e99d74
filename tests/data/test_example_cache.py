"""Data that is kept on disk gives the examples that memory would, and the cache never serves stale ones."""

import datetime
import json
import os
import random
import sys
from pathlib import Path

import chats
import datasets
import numpy as np
import pairs
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config import training_data
from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data import example_cache, parallel_encoding
from jaxrl_llm.data.example_files import StoredExamples
from jaxrl_llm.data.examples import digest
from jaxrl_llm.runs.state_digests import state_digest

OUTSET = RunStart(1, datetime.datetime(2001, 2, 3))
ROWS = [{"prompt": f"say {number}?", "completion": "a" * (1 + number % 5), "id": number} for number in range(90)]
REWRITING = (
    "{% for m in messages %}{{ m.content if loop.last or m.role == 'user' else m.content.split('?')[-1] }}"
    "{{ eos_token }}{% endfor %}"
)


@pytest.fixture(autouse=True)
def prepared(monkeypatch, tmp_path):
    """Caches all data, in small chunks. Its value has an item for each time that data is tokenised into the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training_data, "SMALL_BYTES", 0)
    monkeypatch.setattr(parallel_encoding, "_CHUNK_ROWS", 7)
    calls = []
    write = example_cache.write_entry
    monkeypatch.setattr(example_cache, "write_entry", lambda *args, **keys: calls.append(write(*args, **keys)))
    return calls


@pytest.fixture
def build(offline):
    def task_and_examples(source, method="sft", keys=(), **data):
        config = parse(offline | {"method": method, "data": {"train": source, **data}} | dict(keys))
        return build_task(config, OUTSET, training=True)

    return task_and_examples


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def facts(examples):
    def plain(value):
        return (value.dtype.str, value.tolist()) if isinstance(value, np.ndarray) else value

    return [
        (
            each.index,
            each.prompt,
            plain(each.ids),
            each.row,
            each.where,
            each.margin,
            [list(map(plain, response)) for response in each.given],
        )
        for each in examples
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("method", "rows", "data"),
    [
        ("sft", [*ROWS, {"prompt": "a", "completion": "", "id": "007"}, {**ROWS[0], "id": "x"}], {"max_tokens": 14}),
        ("sft", [{"text": "ab" * size} for size in (2, 30, 3)], {"max_tokens": 8}),
        ("sft", [{"messages": chats.turns("ab", "c?d", "fg", "h?i")}] * 9, {"template": REWRITING}),
        ("dpo", [row | {"margin": 0.5, "day": datetime.date(2001, 2, 3), "ids": (1, 2)} for row in pairs.PAIRS], {}),
        ("process_reward_model", [{"prompt": "a", "completions": ["b", "cd"], "labels": [True, False]}] * 9, {}),
        ("sft", [{"name": ROWS[:20], "weight": 3}, {"name": ROWS[20:], "weight": 1}], {"eval": 0.2}),
        ("sft", ROWS, {"map": lambda row: None if row["id"] % 3 else [{}, {"completion": "e"}]}),
    ],
    ids=["drops and mixed types", "split texts", "branches", "pairs", "steps", "a mix with a share", "map"],
)
def test_examples_on_disk_equal_those_in_memory(build, prepared, caplog, method, rows, data):
    expected = build(rows, method, cache=False, **data)
    warnings = list(caplog.messages)
    for _ in range(2):
        caplog.clear()
        found = build(rows, method, **data)
        assert isinstance(found.examples, StoredExamples)
        assert len(prepared) == 1
        assert facts(found.examples) == facts(found.examples[:]) == facts(expected.examples)
        assert (digest(found.examples), found.shares) == (digest(expected.examples), expected.shares)
        assert facts(found.task.eval_sets.get("eval", ())) == facts(expected.task.eval_sets.get("eval", ()))
        assert sorted(caplog.messages) == sorted(warnings)


def test_rows_that_a_map_drops_are_counted(build, caplog):
    build(write(ROWS), map=lambda row: None if row["id"] % 3 == 2 else row)
    assert "Dropped 30 of the 90 rows of data.train for being left out by data.map" in caplog.text
    assert "the first is rows.jsonl, line 3." in caplog.text
    with pytest.raises(jr.ConfigError, match=r"Every row of data\.train is left out by data\.map"):
        build("rows.jsonl", map=lambda row: None)


@pytest.mark.parametrize("kind", ["jsonl", "glob", "parquet", "dataset", "list"])
def test_a_change_to_the_last_row_is_seen_even_if_its_files_size_and_time_stay(build, prepared, kind):
    def source(last):
        rows = [*ROWS, {**ROWS[0], "completion": last}]
        write(rows)
        datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
        for name in ("rows.jsonl", "rows.parquet"):
            os.utime(name, (1, 1))
        return {"glob": "r*.jsonl", "dataset": datasets.Dataset.from_list(rows), "list": rows}.get(kind, f"rows.{kind}")

    assert [build(source(last)).examples[-1].given[0].text for last in "abb"] == list("abb")
    assert len(prepared) == 2


def test_a_change_to_the_template_the_tokenizer_or_a_setting_is_seen(build, prepared, tmp_path):
    rows = [*ROWS, {"prompt": "z", "completion": "z"}]  # Only the last row shows the changes.
    template = "{% for m in messages %}{{ m.content | replace('z', LETTER) }}{% endfor %}"
    first, second = (
        build([*ROWS, {"prompt": "z", "completion": "a"}], template=template.replace("LETTER", f"'{letter}'"))
        for letter in "xy"
    )
    assert tiny.VOCAB[first.examples[-1].ids[-1]] + tiny.VOCAB[second.examples[-1].ids[-1]] == "xy"

    model = tiny.write_model(tmp_path / "model")
    before = build(rows, keys={"model": model}).examples[-1]
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["z"], vocabulary["q"] = vocabulary["q"], vocabulary["z"]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    after = build(rows, keys={"model": model}).examples[-1]
    assert tiny.VOCAB[before.given[0].ids[0]] + tiny.VOCAB[after.given[0].ids[0]] == "zq"

    longer = [*ROWS, {"prompt": "a" * 40, "completion": "a"}]
    assert [len(build(longer, max_tokens=limit).examples) for limit in (30, 60)] == [90, 91]


MAPS = {
    "its code": "def convert(row): return {'completion': 'LAST' if row['id'] == 89 else 'a'}",
    "a helper": "last = lambda: 'LAST'\ndef convert(row): return {'completion': last() if row['id'] == 89 else 'a'}",
    "a table": "table = {89: 'LAST'}\ndef convert(row): return {'completion': table.get(row['id'], 'a')}",
    "a default": "def convert(row, table={89: 'LAST'}): return {'completion': table.get(row['id'], 'a')}",
    "an array": (
        "import numpy\ntable = numpy.array(['a'] * 89 + ['LAST'])\n"
        "def convert(row): return {'completion': str(table[row['id']])}"
    ),
    "a file": "def convert(row): return {'completion': open('last.txt').read() if row['id'] == 89 else 'a'}",
    "a long pattern": (
        "import re\npattern = re.compile('x' * 300 + '|LAST')\n"
        "def convert(row): return {'completion': pattern.search('bc')[0] if row['id'] == 89 else 'a'}"
    ),
    "the length of a list": (
        "lists = (['b'], ['c']) if 'LAST' == 'b' else ([], ['b', 'c'])\n"
        "def convert(row): return {'completion': (lists[0] or lists[1])[-1] if row['id'] == 89 else 'a'}"
    ),
    "an installed callable": (
        "import operator\npick = operator.itemgetter('LAST')\n"
        "def convert(row): return {'completion': pick({'b': 'b', 'c': 'c'}) if row['id'] == 89 else 'a'}"
    ),
    "a slot": (
        "class Table:\n  __slots__ = ('last',)\ntable = Table()\ntable.last = 'LAST'\n"
        "def convert(row): return {'completion': table.last if row['id'] == 89 else 'a'}"
    ),
    "an object": (
        "class Convert:\n  def __call__(self, row): return {'completion': self.table.get(row['id'], 'a')}\n"
        "convert = Convert()\nconvert.table = {89: 'LAST'}"
    ),
}


@pytest.mark.parametrize("changed", MAPS)
def test_a_change_to_what_a_map_function_reads_is_seen(build, prepared, changed):
    def last_response(letter):
        if not Path("last.txt").exists() or Path("last.txt").read_text() != letter:
            Path("last.txt").write_text(letter)
        module = {"__name__": "my_script"}
        exec(MAPS[changed].replace("LAST", letter), module)
        return build(write(ROWS), map=module["convert"]).examples[-1].given[0].text

    assert list(map(last_response, "bcc")) == list("bcc")
    assert len(prepared) == 2


def test_a_map_functions_digest_covers_the_users_other_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_tables", raising=False)
    Path("my_tables.py").write_text("words = {'a'}")
    import my_tables

    def convert(row):
        return row["prompt"] in my_tables.words

    before = state_digest(convert)
    my_tables.words.add("b")
    assert state_digest(convert) != before


def test_a_map_functions_digest_covers_what_it_imports_and_the_files_beside_it(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "code")
    source = "def convert(row):\n  import my_helpers\n  return open(os.path.join(HERE, 'words.txt')).read()"
    module = {"__name__": "__main__"}
    exec(compile(source, tmp_path / "code/convert.py", "exec"), module)
    digests = set()
    for name, text in [("my_helpers.py", "a = 1"), ("words.txt", "a"), ("my_helpers.py", "a = 2"), ("words.txt", "bc")]:
        (tmp_path / "code" / name).write_text(text)
        digests.add(state_digest(module["convert"]))
    assert len(digests) == 4


@pytest.mark.parametrize("state", ["a set", "a random number"])
def test_a_map_function_that_keeps_state_runs_at_every_launch(build, prepared, caplog, monkeypatch, state):
    monkeypatch.setattr("jaxrl_llm.data.dataset._ROWS_AT_ONCE", 70)  # The first checks read this many rows.

    def held_out(**data):
        seen = set()
        random.seed(0)
        maps = {
            "a set": lambda row: None if row["id"] in seen else seen.add(row["id"]) or row,
            "a random number": lambda row: {"completion": "a" * random.randint(1, 9)},
        }
        other = [ROWS[-1], ROWS[0] | {"id": 90}]
        return facts(build(ROWS, map=maps[state], eval=other, **data).task.eval_sets["eval"])

    assert held_out() == held_out() == held_out(cache=False)
    assert len(prepared) == 2
    assert "data.map keeps state" in caplog.text


def test_a_map_function_sees_the_rows_in_order_and_workers_give_the_same_examples(build, monkeypatch):
    def first_of_each_length():
        seen = set()
        return lambda row: None if (key := row["id"] % 40) in seen else seen.add(key) or row

    monkeypatch.setattr(parallel_encoding, "_SECONDS_BEFORE_WORKERS", -1)
    monkeypatch.setattr(parallel_encoding.loky, "cpu_count", lambda: 2)
    found = build(ROWS, map=first_of_each_length()).examples
    assert [example.row["id"] for example in found] == list(range(40))
    assert facts(found) == facts(build(ROWS, map=first_of_each_length(), cache=False).examples)


def test_a_bad_row_leaves_no_entry_and_a_damaged_entry_is_written_again(build, prepared):
    with pytest.raises(jr.ConfigError, match=r"rows\.jsonl, line 91 has no response"):
        build(write([*ROWS, {"prompt": "a"}]))
    assert not list(Path("cache").glob("*/examples/*/*"))
    expected = facts(build(write(ROWS)).examples)
    for name in ("examples.arrow", "index.pickle"):
        (file,) = Path("cache").rglob(name)
        os.truncate(file, 100)
        assert facts(build("rows.jsonl").examples) == expected
    next(Path("cache").rglob("held_out.pickle")).unlink()
    assert facts(build("rows.jsonl").examples) == expected
    assert len(prepared) == 4


def test_only_the_three_newest_entries_of_a_source_are_kept(build):
    for limit in range(30, 35):
        build(write(ROWS), max_tokens=limit)
    assert len(list(Path("cache").rglob("examples.arrow"))) == 3


def test_rows_stay_in_memory_if_they_hold_objects_or_the_cache_cannot_be_written(build, caplog):
    assert build([row | {"check": write} for row in ROWS]).examples[0].row["check"] is write
    with pytest.raises(jr.ConfigError, match=r"line 90 holds a function .* set data\.cache to false"):
        build(write(ROWS), map=lambda row: {"check": write if row["id"] == 89 else None})
    os.environ["XDG_CACHE_HOME"] = str(Path("rows.jsonl").absolute())
    assert len(build(ROWS).examples) == 90
    assert "held in memory, since the cache cannot be written" in caplog.text


def test_a_run_from_disk_equals_one_from_memory(offline):
    runs = [jr.train(**offline | {"steps": 3, "data": {"train": pairs.PAIRS, "cache": on}}) for on in (True, False)]
    np.testing.assert_array_equal(*(tiny.flat(run.params) for run in runs))
