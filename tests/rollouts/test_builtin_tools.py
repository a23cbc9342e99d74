import json
import math
import os
import shutil

import pytest

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits_of
from jaxrl_llm.tools import calculator, python, search

isolated = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("(12 + 3.5) * 4", "62"),
        ("0.1 + 0.2", "0.3"),
        ("2 / 3", "0.666666666667"),
        ("1 / 3 * 3", "1"),
        ("123456789 * 987654321", "121932631112635269"),
        ("2^3^2 =", "512"),
        ("-2 ** 2", "-4"),
        ("2 ** -2", "0.25"),
        ("7 // 2 + 7 % 2", "4"),
        ("$1,250 \u00d7 08 \u00f7 1e2", "100"),
        ("sqrt(2) ** 2", "2"),
        ("round(2.5) + round(-0.125, 2) + floor(1.9) + ceil(1.1) + abs(-1)", "6.87"),
        ("1.05 ** 1000 / 1.05 ** 999", "1.05"),
        (12, "12"),
    ],
)
def test_the_calculator_is_exact(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    ("expressions", "error"),
    [
        (["1 / 0", "1 % 0", "0 ** -1"], "division by zero"),
        (["9 ** 9 ** 9 ** 9", "1e999999999", "1e200 * 1e200", "round(1, 10 ** 9)"], "too large"),
        (["sqrt(-1)"], "not a real number"),
        (["1" * 1001], "over 1000 characters"),
        (["", "x + 1", "len('a')", "'a' * 3", "1 << 9", "[1]", "_[0]", "abs(1, 2)", "1,5", "1 +", "\0"], "use numbers"),
    ],
)
def test_the_calculator_names_what_it_cannot_do(expressions, error):
    for expression in expressions:
        assert calculator(expression).startswith("Error: ")
        assert error in calculator(expression), expression


@isolated
def test_python_gives_what_is_printed_a_closing_value_or_the_traceback():
    assert python("def f(x):\n    return x * 7\nprint('a')\nf(6)") == "a\n42"
    assert python("x = 1") == "(no output)"
    failed = python("print('before')\nx\n")
    assert failed.startswith('before\nTraceback (most recent call last):\n  File "<code>", line 2')
    assert failed.endswith("NameError: name 'x' is not defined")
    assert "SyntaxError" in python("def")


@isolated
def test_python_is_bounded_and_sees_none_of_our_files(tmp_path):
    assert python("print(1)\nwhile True: pass", timeout=0.1) == "1\nError: the program went over its limit (timeout)"
    assert python("print('a' * 50 + 'b' * 50)", max_chars=4) == "aa\n[96 characters left out]\nbb"
    (tmp_path / "mine").write_text("text")
    assert "FileNotFoundError" in python(f"open({str(tmp_path / 'mine')!r}).read()")


def test_python_refuses_where_there_is_no_isolation(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(ConfigError, match=r"needs (bubblewrap|Linux).*the python tool's sandbox: unsafe"):
        traits_of(python).check()


def test_search_ranks_as_bm25_does():
    corpus = ["cat cat cat dog", "cat", "dog bird fish cow hen pig", "Cat, bird!", "fish", "cat"]
    rows = [text.lower().replace(",", "").replace("!", "").split() for text in corpus]
    average = sum(map(len, rows)) / len(rows)

    def score(row):
        having = {word: sum(word in other for other in rows) for word in ("cat", "bird")}
        room = 1.5 * (0.25 + 0.75 * len(row) / average)
        return sum(
            math.log(1 + (6.5 - n) / (n + 0.5)) * row.count(w) / (row.count(w) + room) for w, n in having.items()
        )

    wanted = sorted((n for n in range(6) if score(rows[n])), key=lambda n: -score(rows[n]))
    assert search("cat BIRD", corpus=corpus, top=9).split("\n") == [f"[{n + 1}] {corpus[n]}" for n in wanted]
    assert search("cat bird", corpus=corpus, top=4).split("\n")[-1] == "[2] cat"  # which ties with the last
    assert search("whale", corpus=corpus) == search("", corpus=corpus) == "No passage has any of those words."


def test_search_reads_files_cuts_passages_and_sees_a_change(tmp_path):
    path, settings = tmp_path / "corpus.jsonl", {"columns": ("title", "body"), "max_chars": 16}
    rows = [{"title": None, "body": "\u6771\u4eac\u306f\u9996\u90fd"}, {"title": "Oslo", "body": "A city\non a fjord"}]
    path.write_text("\n".join(map(json.dumps, rows)))
    assert search("fjord", corpus=path, **settings) == "[2] Oslo: A city on ..."
    assert search("\u9996\u90fd", corpus={"name": str(path)}, **settings).startswith("[1] ")
    path.write_text(json.dumps(rows[1]))
    os.utime(path, (1, 1))
    assert search("fjord", corpus=path, **settings).startswith("[1] ")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "has no corpus"),
        ({"corpus": "missing.jsonl"}, "does not exist"),
        ({"corpus": [{"texts": "a"}]}, "row 1 has no column 'text'.*'texts'"),
        ({"corpus": ["..."]}, "no words"),
        ({"corpus": [3]}, "not a passage"),
        ({"corpus": {"name": ["a"], "splits": "x"}}, "Did you mean 'split'"),
        ({"corpus": ["a"], "top": 0}, "top is 0"),
    ],
)
def test_a_bad_corpus_is_refused_early(settings, message):
    with pytest.raises(ConfigError, match=message):
        traits_of(search).check(**settings)


def test_chat_templates_can_read_the_docstrings():
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    for tool, argument in ((calculator, "expression"), (python, "code"), (search, "query")):
        assert list(parse_google_format_docstring(tool.__doc__)[1]) == [argument]
