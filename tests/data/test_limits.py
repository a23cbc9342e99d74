"""The limits that docs/explanation/trust.md states. The numbers here are that page's."""

import dataclasses
import functools
import gzip
import json
import time

import datasets
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config.schema import parse
from jaxrl_llm.config.yaml_text import read_config
from jaxrl_llm.data import limits
from jaxrl_llm.data.cells import as_number
from jaxrl_llm.data.sources import read_rows
from jaxrl_llm.runs.folder import saved_config

pytestmark = pytest.mark.slow

DEEP = "nested over 64 levels deep"


def nested(levels, inner=0):
    return functools.reduce(lambda inner, _: [inner], range(levels), inner)


def doubled(levels):
    return functools.reduce(lambda inner, _: {"a": inner, "b": inner}, range(levels), 0)


def cyclic():
    value = {}
    value["self"] = value
    return value


def aliased(line):
    return "k0: &k0 {x: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {line.replace('*', f'*k{n}')}\n" for n in range(40))


PYTHON = {"deep": lambda: nested(5000), "cyclic": cyclic, "doubled": lambda: doubled(60)}
OVER = "nested over 64 levels deep, or holds itself|over 10,000,000 values"
YAML = {
    "flow": ("a: " + "[" * 100_000, DEEP),
    "block": ("".join(" " * n + "a:\n" for n in range(200)), DEEP),
    "itself": ("a: &a {b: *a}", DEEP),
    "merged with itself": ("a: &a {<<: *a}", DEEP),
    "aliases": (aliased("[*, *]"), "aliases that add over 1,000,000"),
    "merges": (aliased("{<<: [*, *]}"), "aliases that add over 1,000,000"),
    "text": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "aliases that add over 1,000,000"),
}


@pytest.fixture(autouse=True)
def quick(no_weights, folder):
    """Without the limits these take minutes, or all the memory."""
    start = time.thread_time()
    yield
    assert time.thread_time() - start < 30


def rows_of(source):
    return [row for _, row in read_rows(source, "data.train", ["prompt"], "train")]


@pytest.mark.parametrize("kind", YAML)
def test_yaml_is_bounded_in_a_config_and_in_a_run_folder(tmp_path, kind):
    text, message = YAML[kind]
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(jr.ConfigError, match=message):
        read_config(str(tmp_path / "config.yaml"))
    with pytest.raises(jr.ConfigError, match=message):
        jr.load(tmp_path)


@pytest.mark.parametrize("override", ["a=" + "[" * 5000, "a." * 5000 + "a=1", "a=[&a [*a]]"], ids=len)
def test_an_override_is_bounded_and_not_echoed(override):
    with pytest.raises(jr.ConfigError, match=DEEP) as caught:
        read_config("quickstart", [override])
    assert len(str(caught.value)) < 200


def test_a_file_of_rows_is_not_parsed_as_a_config(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n' * 62_501)
    with pytest.raises(jr.ConfigError, match="over 1,000,000 bytes"):
        read_config(str(tmp_path / "a.jsonl"))


def test_ordinary_aliases_and_merges_are_read(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a {x: 1, y: 1}\nb: {c: &c {<<: *a, x: 2}}\nd: {<<: *c, y: 3}\ne: *a")
    expected = {"a": {"x": 1, "y": 1}, "b": {"c": {"x": 2, "y": 1}}, "d": {"x": 2, "y": 3}, "e": {"x": 1, "y": 1}}
    assert read_config(str(tmp_path / "a.yaml")) == expected


def test_the_deepest_setting_is_taken_and_can_be_read_back_from_a_run(job, tmp_path):
    parse(job | {"data": {"template_args": {"a": nested(62)}}})
    with pytest.raises(jr.ConfigError, match=f"data is {DEEP}"):
        parse(job | {"data": {"template_args": {"a": nested(63)}}})
    saved = {"reward": [{"name": "f", "a": nested(64)}], "record": {"format": 1}}
    (tmp_path / "config.yaml").write_text(json.dumps(saved))
    assert saved_config(tmp_path) == saved


@pytest.mark.parametrize("kind", PYTHON)
def test_python_values_are_bounded_wherever_they_enter(job, tmp_path, kind):
    @dataclasses.dataclass
    class Holder:
        table: object

        def __call__(self, responses): ...

    def recipe(recipe, *, first):
        recipe.train("first", first)

    value = PYTHON[kind]()
    row = {"prompt": "a", "extra": value}
    for keys in (
        {"steps": value},
        {"data": {"train": tiny.ROWS, "template_args": {"a": value}}},
        {"reward": [{"name": lambda responses, table: 0, "table": value}]},
        {"data": [row]},
        {"data": {"train": tiny.ROWS, "map": lambda _: row}},
        *[{"reward": Holder(value)}] * (kind != "doubled"),
    ):
        with pytest.raises(jr.ConfigError, match=OVER):
            jr.train(**job | keys)
    for first in ({"log": value}, {"data": [row]}):
        with pytest.raises(jr.ConfigError, match=OVER):
            jr.recipes.run(recipe, model=job["model"], output=tmp_path, first=first | {"reward": tiny.vowels})


@pytest.mark.parametrize("levels", [64, 100_000])
def test_a_deep_row_of_a_file_is_refused_with_its_line(tmp_path, levels):
    file = tmp_path / "a.jsonl"
    file.write_text("".join(f'{{"a": {"[" * n}{"]" * n}}}\n' for n in (63, levels)))
    with pytest.raises(jr.ConfigError, match=f"line 2.*{DEEP}"):
        rows_of(file)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.txt", "a.parquet", "list", "dataset"])
def test_a_huge_row_is_refused_from_every_source(tmp_path, monkeypatch, name):
    def source(size):
        rows, file = [{"text": "a"}, {"text": "a" * size}], tmp_path / f"{size}{name}"
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        texts = {"a.jsonl": lines, "a.json": json.dumps(rows), "a.csv": f"text\na\n{'a' * size}", "a.txt": "a" * size}
        if name in texts:
            file.write_text(texts[name])
        elif name == "a.jsonl.gz":
            file.write_bytes(gzip.compress(lines.encode()))
        elif name == "a.parquet":
            datasets.Dataset.from_list(rows).to_parquet(file)
        return {"list": rows, "dataset": datasets.Dataset.from_list(rows)}.get(name, file)

    monkeypatch.setattr(limits, "ROW", 1000)
    # A line of a file has the same limit as a row, and its JSON syntax counts.
    most = 1000 - len('{"text": ""}') if "jsonl" in name else 1000
    assert rows_of(source(most))[-1] == {"text": "a" * most}
    with pytest.raises(jr.ConfigError, match=r"(line|item|row) \d has over 1,000 (characters|bytes)"):
        rows_of(source(most + 1))


@pytest.mark.parametrize(
    ("name", "message"), [("a.jsonl.gz", "line 1 has over 250,000,000"), ("a.json.gz", "100 times")]
)
def test_a_small_file_that_unpacks_to_gigabytes_is_not_unpacked(tmp_path, name, message):
    (tmp_path / name).write_bytes(gzip.compress(b"a" * 10**7) * 200)
    with pytest.raises(jr.ConfigError, match=message):
        rows_of(tmp_path / name)


def test_rows_are_limited_one_by_one_and_a_row_may_be_large(job):
    row = {"prompt": "a", "tests": ["x" * 10**6] * 250}
    with pytest.raises(jr.ConfigError, match="row 1 has over 250,000,000 characters"):
        rows_of([row])
    rows = [row | {"prompt": ""}] * 3
    assert rows_of(parse(job | {"data": rows}).data.train) == rows


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("grpo", {"prompt": "a" * 10**7}, "over 10,000,000 characters"),
        ("sft", {"text": "a" * (10**7 + 1)}, "over 10,000,000 characters"),
        ("rrhf", {"prompt": "a" * 10**6, "completions": ["a"] * 10**4}, "over 10,000,000 characters"),
        ("sft", {"messages": [{"role": r, "content": "a"} for r in ("user", "assistant")] * 2501}, "over 5,000 turns"),
    ],
    ids=["prompt", "text", "responses", "turns"],
)
def test_too_much_text_is_refused_before_it_is_tokenised(job, method, row, message):
    with pytest.raises(jr.ConfigError, match=f"row 1 has {message}"):
        jr.train(
            **job | {"method": method, "data": [row]} | ({} if method == "grpo" else {"reward": None, "rollout": None})
        )


def test_so_is_plain_text_that_a_method_mixes_in(job):
    data = {"train": tiny.ROWS, "pretraining": [{"text": "a" * (10**7 + 1)}]}
    with pytest.raises(jr.ConfigError, match="row 1 has over 10,000,000 characters"):
        jr.train(**job | {"method": {"name": "grpo", "pretraining": True}, "data": data})


def test_wide_and_long_values_take_linear_time(job, tmp_path):
    names = [f"c{n}" for n in range(200_000)]
    (tmp_path / "a.csv").write_text(",".join(names) + "\n" + ",".join("1" * len(names)))
    assert rows_of(tmp_path / "a.csv") == [dict.fromkeys(names, "1")]
    with pytest.raises(jr.ConfigError, match="finite number"):
        as_number("1" * 10**6 + "x", "score")
    for steps in ("1" * 10**6 + "x", 10**400):
        with pytest.raises(jr.ConfigError, match="whole number"):
            parse(job | {"steps": steps})
