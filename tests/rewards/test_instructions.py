import json

import pytest

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards import constraints
from jaxrl_llm.rewards.verifiers.instructions import INSTRUCTIONS

ENGLISH, GERMAN = "this is what we would like to say about the weather", "das ist alles, was wir über das wetter sagen"
FEW, MANY = {"relation": "less than"}, {"relation": "at least"}
CASES = [  # the id, its arguments, a text that follows it, and texts that do not
    ("keywords:existence", {"keywords": ["c++", "Tea"]}, "C++ teapot", "cc tea", "c++"),
    ("keywords:frequency", {"keyword": "a.b", "frequency": 2} | MANY, "a.b A.B", "a.b axb"),
    ("keywords:forbidden_words", {"forbidden_words": ["tea", "c++"]}, "teapot", "Tea.", "in C++ too"),
    ("keywords:letter_frequency", {"letter": "#", "let_frequency": 2, "let_relation": "at least"}, "#a #b", "#a"),
    ("language:response_language", {"language": "de"}, GERMAN, ENGLISH, "123"),
    (
        "length_constraints:number_sentences",
        {"num_sentences": 3} | FEW,
        "Dr. Li has 2.5 kg, e.g. tea. Yes!",
        'Go. "Why?" So',
    ),
    ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, "a\n***\nb\n***", "a\n\nb", "a *** *** b"),
    ("length_constraints:number_words", {"num_words": 3} | FEW, "one - two", "it's two"),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        *('a\n\n\n\n"So, b', "So\n\nb", "a\n\nSo\n\nc", "a\n\nSoon"),
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[a] [b]", "[[a]] [b\n]"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "a\np. s. b", "a\nPASS b"),
    ("detectable_format:number_bullet_lists", {"num_bullets": 2}, "* a\n  - b\n**c**", "* a", "* a\n* b\n* c"),
    ("detectable_format:constrained_response", {}, "My answer is maybe.", "My answer is never."),
    ("detectable_format:number_highlighted_sections", {"num_highlights": 2}, "*a* **b**", "**a** * *"),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1 Day 2",
        "Day 1 day 2",
    ),
    ("detectable_format:json_format", {}, '```json\n{"a": 1}\n```', "{'a': 1}", "[" * 100_000),
    ("detectable_format:title", {}, "a <<b>>", "<< >>", "<<a\nb>>"),
    ("combination:two_responses", {}, "a\n******\nb", "a ****** a", "a ****** b ****** c"),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Say hi."}, "say hi. Hi!", "Well: Say hi."),
    ("startend:end_checker", {"end_phrase": "Any questions?"}, '"So. any questions?"', "Any questions? Bye"),
    ("startend:quotation", {}, '"a"', '"', '"a" b'),
    (
        "change_case:capital_word_frequency",
        {"capital_frequency": 2, "capital_relation": "at least"},
        "NASA's BIG",
        "U.S. Big",
        "DON'T go",
    ),
    ("change_case:english_capital", {}, ENGLISH.upper(), ENGLISH, GERMAN.upper()),
    ("change_case:english_lowercase", {}, ENGLISH, ENGLISH.capitalize(), GERMAN),
    ("punctuation:no_comma", {}, "<think>a, b</think>c", "a, b"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_each_instruction_is_followed_broken_and_never_met_by_silence(case):
    name, arguments, *texts = case
    texts += [" \n", f"<think>{texts[0]}</think>"]
    assert constraints(texts, [[name]] * len(texts), [[arguments]] * len(texts)) == [1] + [0] * (len(texts) - 1)


def test_the_published_rows_pass_the_check_and_use_exactly_our_instructions(real_data):
    rows = [json.loads(line) for line in (real_data / "ifeval/en_input_data.jsonl").read_text().splitlines()]
    ids, kwargs = [row["instruction_id_list"] for row in rows], [row["kwargs"] for row in rows]
    traits_of(constraints).check(instruction_id_list=ids, kwargs=kwargs, detector=None)
    assert {name.removeprefix("en:") for row in ids for name in row} == set(INSTRUCTIONS) == {case[0] for case in CASES}


def test_rows_as_arrow_pandas_and_csv_give_them():
    ids = ["punctuation:no_comma", "length_constraints:number_words"]
    kwargs = [{"num_words": None, "relation": None}, {"num_words": 2.0, "letter": None} | MANY]
    columns = [ids, json.dumps(ids), None, []], [kwargs, json.dumps(kwargs), None, []]
    assert constraints(["a, b", "a b", "a", "a"], *columns) == [0.5, 1, None, None]
    assert constraints(["a, b", "a b", "a", "a"], *columns, require_all=True) == [0, 1, None, None]


def test_a_detector_of_ones_own_has_its_own_codes():
    assert constraints(["qapla"], [["language:response_language"]], [[{"language": "QAPLA"}]], detector=str.upper) == [
        1
    ]


@pytest.mark.parametrize(
    ("ids", "kwargs", "message"),
    [
        (["punctuation:no_commas"], [{}], "Did you mean 'punctuation:no_comma'"),
        ("punctuation:no_comma", [{}], "must be a list"),
        (["punctuation:no_comma"], [], "one mapping for each"),
        (["punctuation:no_comma"], ["a"], "must be a mapping"),
        (["length_constraints:number_words"], [{"num_words": None} | FEW], "no num_words"),
        (["length_constraints:number_words"], [{"num_words": 2.5} | FEW], "whole number"),
        (["length_constraints:number_words"], [{"num_word": 2} | FEW], "Did you mean 'num_words'"),
        (["length_constraints:number_words"], [{"num_words": 2, "relation": "at most"}], "'less than' or"),
        (["keywords:existence"], None, "no keywords"),
        (["keywords:existence"], [{"keywords": "tea"}], "list of words"),
        (["language:response_language"], [{"language": "German"}], "no language code"),
        ([CASES[8][0]], [CASES[8][1] | {"nth_paragraph": 0}], "from 1 to"),
    ],
)
def test_rows_that_cannot_be_checked_are_refused(ids, kwargs, message):
    with pytest.raises(ConfigError, match=message):
        traits_of(constraints).check(instruction_id_list=[ids], kwargs=[kwargs], detector=None)
