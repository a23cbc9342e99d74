import pytest

from jaxrl_llm.data.tasks import split_text
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards import continuation

TEXT = "One two three.  Four {text} five,\nsix 3.5 seven! Eight nine ten"


@pytest.mark.parametrize(
    ("response", "whole", "of_four"),
    [
        ("<think>sat</think><answer>on the\nmat,</answer>", 1, 1),
        (r"Perhaps \boxed{on}", 1, 0.25),
        ("on the mat, and woke", 0, 1),
        ("on the ma", 0, 0.5),
        ("the mat", 0, 0),
        ("<answer> </answer>", 0, 0),
        ("on the mat, and slept on", 0, 1),
    ],
)
def test_a_prediction_must_begin_the_continuation(response, whole, of_four):
    assert continuation([response], ["on the mat, and slept"]) == [whole]
    assert continuation([response], ["on the mat, and slept"], first_words=4) == [of_four]


def test_words_in_other_scripts_and_rows_without_a_continuation():
    assert continuation(["我们", "कि", "a"], ["我们走吧", "किताब पढ़ो", None]) == [1, 0, None]
    with pytest.raises(ConfigError, match="1 or more"):
        traits_of(continuation).check(first_words=0)


def test_every_cut_parts_the_text_between_words():
    rows = split_text({"text": TEXT}, cuts=99, min_words=2, template="{text}")
    assert len(rows) == 11
    for row in rows:
        gap = TEXT.removeprefix(row["prompt"]).removesuffix(row["continuation"])
        assert row["prompt"] + gap + row["continuation"] == TEXT
        assert not gap.strip()


def test_sentence_cuts_and_limits():
    rows = split_text(
        {"body": TEXT},
        column="body",
        cuts=9,
        sentences=True,
        min_words=1,
        max_words=2,
        next_words=1,
        template="<{text}>",
    )
    assert [tuple(row.values()) for row in rows] == [("<three.>", "Four"), ("<five,>", "six"), ("<seven!>", "Eight")]


def test_cuts_depend_on_the_text_alone_and_short_texts_are_dropped():
    rows = [{"text": f"{n} " + " ".join(f"w{k}" for k in range(50))} for n in range(20)]
    first = [split_text(row) for row in rows]
    assert first == [split_text(row) for row in reversed(rows)][::-1]
    assert len({each["continuation"] for (each,) in first}) > 5
    assert split_text({"text": "Too short."}) == split_text({"text": None}) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"column": "txt"}, "Did you mean 'text'"), ({"template": "Go"}, "template"), ({"cuts": 0}, "1 or more")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        split_text({"text": TEXT}, **settings)
