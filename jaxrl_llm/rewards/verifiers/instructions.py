"""IFEval's 25 instructions (Zhou et al. 2023, arXiv:2311.07911), each a test of a text in linear time.

A test's other parameters are its arguments, under the names that the dataset gives them, and the language detector.

A reward for following the checkable instructions that a row lists.
"""

import functools
import itertools
import json
import numbers
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.rewards.verifiers.format_and_language import Detector, as_detector, check_language

Relation = Literal["less than", "at least"]
_ABBREVIATION = re.compile(r"(?i)(?:[^\W\d_]\.)*[^\W\d_]|mrs?|ms|dr|prof|st|jr|sr|vs|inc|ltd|co|corp")


def _compare(count: int, relation: Relation, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _count(pattern: str, text: str) -> int:
    return len(re.findall(pattern, text))


def _parts(text: str, divider: str) -> list[str]:
    """There are no parts if one between two dividers is blank."""
    parts = [part.strip() for part in text.split(divider)]
    return list(filter(None, parts)) if all(parts[1:-1]) else []


def _existence(text: str, keywords: list) -> bool:
    return all(re.search(f"(?i){re.escape(word)}", text) for word in keywords)


def _frequency(text: str, keyword: str, relation: Relation, frequency: int) -> bool:
    return _compare(_count(f"(?i){re.escape(keyword.strip())}", text), relation, frequency)


def _forbidden_words(text: str, forbidden_words: list) -> bool:
    return not any(re.search(rf"(?i)(?<!\w){re.escape(word)}(?!\w)", text) for word in forbidden_words)


def _letter_frequency(text: str, letter: str, let_relation: Relation, let_frequency: int) -> bool:
    return _compare(text.lower().count(letter.strip().lower()), let_relation, let_frequency)


def _response_language(text: str, language: str, detect: Detector) -> bool:
    return detect(text) == language


def _number_sentences(text: str, relation: Relation, num_sentences: int) -> bool:
    """A sentence ends at a word that ends in a stop, unless that is an abbreviation or an ellipsis."""
    count = 1
    for word, following in itertools.pairwise(text.split()):
        word = word.rstrip("\"')]}*”’")  # noqa: RUF001
        stem = word[:-1].lstrip("\"'([{*")
        runs_on = stem.endswith(".") or _ABBREVIATION.fullmatch(stem) or (stem.isdigit() and following[0].islower())
        count += word.endswith(("!", "?")) or (word.endswith(".") and not runs_on)
    return _compare(count, relation, num_sentences)


def _number_paragraphs(text: str, num_paragraphs: int) -> bool:
    return len(_parts(text, "***")) == num_paragraphs


def _number_words(text: str, relation: Relation, num_words: int) -> bool:
    return _compare(_count(r"\w+", text), relation, num_words)


def _nth_paragraph_first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    openings = [words[0] for paragraph in text.split("\n\n") if (words := paragraph.split())]
    if not nth_paragraph <= len(openings) == num_paragraphs:
        return False
    return re.split("[.,?!'\"]", openings[nth_paragraph - 1].lstrip("'\""))[0].lower() == first_word.lower()


def _number_placeholders(text: str, num_placeholders: int) -> bool:
    return _count(r"\[[^\[\]\n]*\]", text) >= num_placeholders


def _postscript(text: str, postscript_marker: str) -> bool:
    """A space may follow a stop inside the marker, as in "P. S."."""
    pattern = re.escape(postscript_marker.strip()).replace(r"\.", r"\.\s?")
    return bool(re.search(f"(?i){pattern}", text))


def _number_bullet_lists(text: str, num_bullets: int) -> bool:
    return _count(r"(?m)^[^\S\n]*+(?:-|\*[^*])", text) == num_bullets


def _constrained_response(text: str) -> bool:
    return bool(re.search(r"My answer is (?:yes|no|maybe)\.", text))


def _number_highlighted_sections(text: str, num_highlights: int) -> bool:
    spans = [span for stars in (r"\*", r"\*\*") for span in re.findall(rf"{stars}([^\n*]*+){stars}", text)]
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _multiple_sections(text: str, section_spliter: str, num_sections: int) -> bool:
    return _count(rf"{re.escape(section_spliter.strip())}\s?\d", text) >= num_sections


def _json_format(text: str) -> bool:
    try:
        json.loads(re.sub(r"^```(?:json|Json|JSON)?", "", text).removesuffix("```").strip(), parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _title(text: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _two_responses(text: str) -> bool:
    parts = _parts(text, "******")
    return len(parts) == len(set(parts)) == 2


def _repeat_prompt(text: str, prompt_to_repeat: str) -> bool:
    return text.lower().startswith(prompt_to_repeat.strip().lower())


def _end_checker(text: str, end_phrase: str) -> bool:
    return text.strip('"').lower().endswith(end_phrase.strip().lower())


def _capital_word_frequency(text: str, capital_relation: Relation, capital_frequency: int) -> bool:
    words = re.findall(r"\w++(?:[-./]\w++)*+", re.sub(r"(?i)(?<=\w)'(?:s|t|m|d|re|ve|ll)\b", "", text))
    return _compare(sum(map(str.isupper, words)), capital_relation, capital_frequency)


def _english_capital(text: str, detect: Detector) -> bool:
    return text.isupper() and detect(text.lower()) == "en"


def _english_lowercase(text: str, detect: Detector) -> bool:
    return text.islower() and detect(text) == "en"


def _no_comma(text: str) -> bool:
    return "," not in text


def _quotation(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] == '"'


_FAMILIES: dict[str, list[Callable[..., bool]]] = {
    "keywords": [_existence, _frequency, _forbidden_words, _letter_frequency],
    "language": [_response_language],
    "length_constraints": [_number_sentences, _number_paragraphs, _number_words, _nth_paragraph_first_word],
    "detectable_content": [_number_placeholders, _postscript],
    "detectable_format": [
        *(_number_bullet_lists, _constrained_response, _number_highlighted_sections),
        *(_multiple_sections, _json_format, _title),
    ],
    "combination": [_two_responses, _repeat_prompt],
    "startend": [_end_checker, _quotation],
    "change_case": [_capital_word_frequency, _english_capital, _english_lowercase],
    "punctuation": [_no_comma],
}
INSTRUCTIONS = {f"{family}:{test.__name__[1:]}": test for family, tests in _FAMILIES.items() for test in tests}


_WANTED = {int: "a whole number", str: "text", list: "a list of words", Relation: "'less than' or 'at least'"}


def _read(
    instruction_id_list: list[Any], detector: Detector | None, kwargs: list[Any] | None = None
) -> list[list[Callable[[str], bool]]]:
    """Each row's tests."""
    rows, detect = [], as_detector(detector)
    for ids, arguments in zip(instruction_id_list, kwargs or [None] * len(instruction_id_list), strict=True):
        ids = [] if is_blank(ids) else parsed(ids)
        if not isinstance(ids, list | tuple):
            raise ConfigError(f"instruction_id_list has {reprlib.repr(ids)}. It must be a list of IFEval's ids.")
        arguments = [None] * len(ids) if is_blank(arguments) else parsed(arguments)
        if not isinstance(arguments, list | tuple) or len(arguments) != len(ids):
            raise ConfigError(f"kwargs has {reprlib.repr(arguments)} for {ids}. It must list one mapping for each id.")
        rows.append([_bound(name, given or {}, detect) for name, given in zip(ids, arguments, strict=True)])
        for test in (test for test in rows[-1] if "language" in test.keywords):
            check_language(test.keywords["language"], detector, "The language in kwargs")
    return rows  # type: ignore[return-value]


@traits(finds_own_text=True, parallel=True, check=_read)
def constraints(
    responses: list[str],
    instruction_id_list: list[Any],
    kwargs: list[Any] | None = None,
    *,
    require_all: bool = False,
    detector: Detector | None = None,
) -> list[float | None]:
    """IFEval (Zhou et al. 2023, arXiv:2311.07911): the share of a row's instructions that the answer part follows.

    An empty answer follows none. A row without instructions gives None.

    Args:
        require_all: Give 1 if it follows all, and else 0.
        detector: As for `language_consistency`.

    >>> ids = ["punctuation:no_comma", "keywords:existence"]
    >>> constraints(["Yes, tea.", "Tea.", ""], [ids] * 3, [[{}, {"keywords": ["tea"]}]] * 3)
    [0.5, 1.0, 0.0]
    """

    def score(text: str, tests: list[Callable[[str], bool]]) -> float | None:
        met = [bool(text) and test(text) for test in tests]
        return None if not met else float(all(met)) if require_all else sum(met) / len(met)

    rows = _read(instruction_id_list, detector, kwargs)
    return [score(answer_part(response), tests) for response, tests in zip(responses, rows, strict=True)]


def _bound(name: Any, given: Any, detect: Detector) -> functools.partial[bool]:
    if (test := INSTRUCTIONS.get(str(name).removeprefix("en:"))) is None:  # M-IFEval's spelling
        raise ConfigError(f"instruction_id_list has {name!r}, which IFEval lacks. {suggest(name, INSTRUCTIONS)}")
    if not isinstance(given, Mapping):
        raise ConfigError(f"kwargs has {reprlib.repr(given)} for {name}. It must be a mapping of its arguments.")
    kinds = {key: kind for key, kind in test.__annotations__.items() if key not in ("text", "detect", "return")}
    if extra := [key for key, value in given.items() if key not in kinds and not is_blank(value)]:
        advice = suggest(extra[0], kinds) or "It takes no argument."
        raise ConfigError(f"kwargs has {extra[0]!r} for {name}, which does not take it. {advice}")
    arguments = {key: _argument(given.get(key), kind, key, name) for key, kind in kinds.items()}
    if "nth_paragraph" in arguments and not 1 <= arguments["nth_paragraph"] <= arguments["num_paragraphs"]:
        raise ConfigError(f"kwargs has {arguments} for {name}. nth_paragraph must be from 1 to num_paragraphs.")
    return functools.partial(test, **arguments, **({"detect": detect} if "detect" in test.__annotations__ else {}))


def _argument(value: Any, kind: Any, key: str, name: str) -> Any:
    def is_text(item: Any) -> bool:
        return isinstance(item, str) and not is_blank(item)

    if kind is int and isinstance(value, numbers.Real) and float(value).is_integer() and float(value) >= 0:
        return int(float(value))  # pandas makes floats of a column with gaps
    if kind is list and isinstance(words := parsed(value), list | tuple) and words and all(map(is_text, words)):
        return words
    if is_text(value) and (kind is str or value in get_args(kind)):
        return value
    has = f"no {key}" if value is None else f"{key}: {reprlib.repr(value)}"
    raise ConfigError(f"kwargs has {has} for {name}. Set it to {_WANTED[kind]}.")
