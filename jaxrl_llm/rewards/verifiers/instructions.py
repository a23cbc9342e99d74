"""The reward `constraints`, which checks the instructions that a row lists, and IFEval's 25 instructions.

Each instruction (Zhou et al. 2023, arXiv:2311.07911) has a checker that returns whether a text follows it, in time
linear in the length of the text. After `text`, a checker's parameters are the instruction's arguments, with the names
that the dataset gives them, and `detect` if it needs the language detector. The parameters' annotations say how a row's
`kwargs` are validated, so they must be `int`, `str`, `list` or `Relation`.
"""

import functools
import itertools
import json
import numbers
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, get_args

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.rewards.verifiers.format_and_language import Detector, as_detector, check_language

Relation = Literal["less than", "at least"]
_ABBREVIATION = re.compile(r"(?i)(?:[^\W\d_]\.)*[^\W\d_]|mrs?|ms|dr|prof|st|jr|sr|vs|inc|ltd|co|corp")
_ARGUMENT_DESCRIPTIONS: dict[object, str] = {
    int: "a whole number",
    str: "text",
    list: "a list of words",
    Relation: "'less than' or 'at least'",
}


def _read_checkers(
    instruction_id_list: Sequence[object], detector: Detector | None, kwargs: Sequence[object] | None = None
) -> list[list[functools.partial[bool]]]:
    """Return each row's checkers with their arguments bound. Raise `ConfigError` if a row cannot be checked."""
    detect = as_detector(detector)
    rows = []
    for ids_cell, kwargs_cell in zip(instruction_id_list, kwargs or [None] * len(instruction_id_list), strict=True):
        ids = [] if is_blank(ids_cell) else parsed(ids_cell)
        if not isinstance(ids, list | tuple):
            raise ConfigError(
                f"The column instruction_id_list has {reprlib.repr(ids)}, which cannot be read. It must be a list of "
                "IFEval's instruction ids."
            )
        row_kwargs = [None] * len(ids) if is_blank(kwargs_cell) else parsed(kwargs_cell)
        if not isinstance(row_kwargs, list | tuple) or len(row_kwargs) != len(ids):
            raise ConfigError(
                f"The column kwargs has {reprlib.repr(row_kwargs)}, which does not match the instructions {ids}. It "
                "must list one mapping for each id."
            )
        checkers = [_bind_checker(name, values or {}, detect) for name, values in zip(ids, row_kwargs, strict=True)]
        for checker in checkers:
            if "language" in checker.keywords:
                check_language(checker.keywords["language"], detector, "The language in kwargs")
        rows.append(checkers)
    return rows


@traits(finds_own_text=True, parallel=True, check=_read_checkers)
def constraints(
    responses: list[str],
    instruction_id_list: Sequence[object],
    kwargs: Sequence[object] | None = None,
    *,
    require_all: bool = False,
    detector: Detector | None = None,
) -> list[float | None]:
    """Return the share of a row's IFEval instructions (Zhou et al. 2023, arXiv:2311.07911) that the answer follows.

    Only the answer part is checked. An empty answer follows no instruction, and a row without instructions gives None.

    Args:
        require_all: Whether to give 1 if the answer follows every instruction, and otherwise 0.
        detector: As for `language_consistency`.

    >>> ids = ["punctuation:no_comma", "keywords:existence"]
    >>> constraints(["Yes, tea.", "Tea.", ""], [ids] * 3, [[{}, {"keywords": ["tea"]}]] * 3)
    [0.5, 1.0, 0.0]
    """

    def score(text: str, checkers: Sequence[Callable[[str], bool]]) -> float | None:
        if not checkers:
            return None
        followed = [bool(text) and checker(text) for checker in checkers]
        return float(all(followed)) if require_all else sum(followed) / len(followed)

    rows = _read_checkers(instruction_id_list, detector, kwargs)
    return [score(answer_part(response), checkers) for response, checkers in zip(responses, rows, strict=True)]


def _bind_checker(instruction: object, values: object, detect: Detector) -> functools.partial[bool]:
    """Return an instruction's checker, with the row's `values` validated and bound as its arguments."""
    checker = INSTRUCTIONS.get(str(instruction).removeprefix("en:"))  # M-IFEval adds this prefix to its ids.
    if checker is None:
        raise ConfigError(
            f"The column instruction_id_list has {instruction!r}, which is not one of IFEval's instructions. "
            f"{suggest(instruction, INSTRUCTIONS)}"
        )
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"The column kwargs has {reprlib.repr(values)} for {instruction}, which cannot be read. It must be a "
            "mapping of the instruction's arguments."
        )
    types = {key: kind for key, kind in checker.__annotations__.items() if key not in ("text", "detect", "return")}
    for key, value in values.items():
        if key not in types and not is_blank(value):
            advice = suggest(key, types) or "The instruction takes no argument."
            raise ConfigError(f"The column kwargs has {key!r} for {instruction}, which does not take it. {advice}")

    arguments = {key: _read_argument(values.get(key), kind, key, instruction) for key, kind in types.items()}
    if "nth_paragraph" in arguments and not 1 <= float(values["nth_paragraph"]) <= float(values["num_paragraphs"]):
        raise ConfigError(
            f"The column kwargs has {arguments} for {instruction}, which no text can follow. nth_paragraph must be "
            "from 1 to num_paragraphs."
        )
    if "detect" in checker.__annotations__:
        arguments["detect"] = detect
    return functools.partial(checker, **arguments)


def _read_argument(value: object, kind: object, key: str, instruction: object) -> object:
    """Return the value of the argument `key` as the type `kind`, or raise `ConfigError` if it is of another type."""
    if kind is int and isinstance(value, numbers.Real) and float(value).is_integer() and float(value) >= 0:
        return int(float(value))  # pandas turns a column of integers into floats if it has gaps.
    if kind is list:
        words = parsed(value)
        if isinstance(words, list | tuple) and words and all(map(_is_text, words)):
            return words
    if _is_text(value) and (kind is str or value in get_args(kind)):
        return value
    problem = f"no {key}" if value is None else f"{key}: {reprlib.repr(value)}"
    raise ConfigError(
        f"The column kwargs has {problem} for {instruction}, so the instruction cannot be checked. Set {key} to "
        f"{_ARGUMENT_DESCRIPTIONS[kind]}."
    )


def _is_text(value: object) -> bool:
    return isinstance(value, str) and not is_blank(value)


def _existence(text: str, keywords: list) -> bool:
    """Return whether every keyword occurs, in any case, even inside a longer word."""
    return all(re.search(f"(?i){re.escape(word)}", text) for word in keywords)


def _frequency(text: str, keyword: str, relation: Relation, frequency: int) -> bool:
    """Return whether the keyword occurs often or rarely enough, in any case."""
    return _compare(_count(f"(?i){re.escape(keyword.strip())}", text), relation, frequency)


def _forbidden_words(text: str, forbidden_words: list) -> bool:
    """Return whether none of the words occurs as a whole word, in any case."""
    return not any(re.search(rf"(?i)(?<!\w){re.escape(word)}(?!\w)", text) for word in forbidden_words)


def _letter_frequency(text: str, letter: str, let_relation: Relation, let_frequency: int) -> bool:
    return _compare(text.lower().count(letter.strip().lower()), let_relation, let_frequency)


def _response_language(text: str, language: str, detect: Detector) -> bool:
    return detect(text) == language


def _number_sentences(text: str, relation: Relation, num_sentences: int) -> bool:
    """Return whether the text has enough, or few enough, sentences.

    A sentence ends at a word that ends in "!", "?" or a full stop. A full stop does not count in an abbreviation, in an
    ellipsis, or between a number and a lower-case word.
    """
    count = 1
    for word, following in itertools.pairwise(text.split()):
        word = word.rstrip("\"')]}*”’")  # noqa: RUF001
        stem = word[:-1].lstrip("\"'([{*")
        runs_on = stem.endswith(".") or _ABBREVIATION.fullmatch(stem) or (stem.isdigit() and following[0].islower())
        count += word.endswith(("!", "?")) or (word.endswith(".") and not runs_on)
    return _compare(count, relation, num_sentences)


def _number_paragraphs(text: str, num_paragraphs: int) -> bool:
    """Return whether `***` divides the text into exactly this many paragraphs."""
    return len(_split_sections(text, "***")) == num_paragraphs


def _number_words(text: str, relation: Relation, num_words: int) -> bool:
    return _compare(_count(r"\w+", text), relation, num_words)


def _nth_paragraph_first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    """Return whether blank lines make exactly `num_paragraphs` paragraphs, and the nth starts with `first_word`."""
    first_words = [paragraph.split()[0] for paragraph in text.split("\n\n") if paragraph.strip()]
    if not nth_paragraph <= len(first_words) == num_paragraphs:
        return False
    word = re.split("[.,?!'\"]", first_words[nth_paragraph - 1].lstrip("'\""))[0]
    return word.lower() == first_word.lower()


def _number_placeholders(text: str, num_placeholders: int) -> bool:
    """Return whether the text has at least this many placeholders in square brackets."""
    return _count(r"\[[^\[\]\n]*\]", text) >= num_placeholders


def _postscript(text: str, postscript_marker: str) -> bool:
    """Return whether the marker occurs. A space may follow each full stop in the marker, as in "P. S."."""
    pattern = re.escape(postscript_marker.strip()).replace(r"\.", r"\.\s?")
    return bool(re.search(f"(?i){pattern}", text))


def _number_bullet_lists(text: str, num_bullets: int) -> bool:
    """Return whether exactly this many lines are Markdown bullets."""
    return _count(r"(?m)^[^\S\n]*+(?:-|\*[^*])", text) == num_bullets


def _constrained_response(text: str) -> bool:
    return bool(re.search(r"My answer is (?:yes|no|maybe)\.", text))


def _number_highlighted_sections(text: str, num_highlights: int) -> bool:
    """Return whether at least this many spans are in Markdown italics or bold."""
    spans = [span for stars in (r"\*", r"\*\*") for span in re.findall(rf"{stars}([^\n*]*+){stars}", text)]
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _multiple_sections(text: str, section_spliter: str, num_sections: int) -> bool:
    """Return whether at least this many numbered headings occur. `section_spliter` is the dataset's spelling."""
    return _count(rf"{re.escape(section_spliter.strip())}\s?\d", text) >= num_sections


def _json_format(text: str) -> bool:
    """Return whether the whole text is JSON, which may be inside a code fence."""
    try:
        json.loads(re.sub(r"^```(?:json|Json|JSON)?", "", text).removesuffix("```").strip(), parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _title(text: str) -> bool:
    """Return whether a line has a title in double angle brackets."""
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _two_responses(text: str) -> bool:
    """Return whether `******` divides the text into two different responses."""
    parts = _split_sections(text, "******")
    return len(parts) == len(set(parts)) == 2


def _repeat_prompt(text: str, prompt_to_repeat: str) -> bool:
    return text.lower().startswith(prompt_to_repeat.strip().lower())


def _end_checker(text: str, end_phrase: str) -> bool:
    """Return whether the text ends with the phrase, ignoring case and surrounding double quotes."""
    return text.strip('"').lower().endswith(end_phrase.strip().lower())


def _capital_word_frequency(text: str, capital_relation: Relation, capital_frequency: int) -> bool:
    """Return whether enough, or few enough, words are all in capitals. Endings such as "'s" are ignored."""
    words = re.findall(r"\w++(?:[-./]\w++)*+", re.sub(r"(?i)(?<=\w)'(?:s|t|m|d|re|ve|ll)\b", "", text))
    return _compare(sum(map(str.isupper, words)), capital_relation, capital_frequency)


def _english_capital(text: str, detect: Detector) -> bool:
    return text.isupper() and detect(text.lower()) == "en"


def _english_lowercase(text: str, detect: Detector) -> bool:
    return text.islower() and detect(text) == "en"


def _no_comma(text: str) -> bool:
    return "," not in text


def _quotation(text: str) -> bool:
    """Return whether the whole text is in double quotes."""
    return len(text) > 1 and text[0] == text[-1] == '"'


def _compare(count: int, relation: Relation, bound: int) -> bool:
    """Return whether `count` stands in `relation` to `bound`."""
    return count < bound if relation == "less than" else count >= bound


def _count(pattern: str, text: str) -> int:
    return len(re.findall(pattern, text))


def _split_sections(text: str, divider: str) -> list[str]:
    """Return the stripped parts between the dividers, or no parts at all if one between two dividers is blank."""
    parts = [part.strip() for part in text.split(divider)]
    return list(filter(None, parts)) if all(parts[1:-1]) else []


# The checkers, by IFEval's instruction ids.
INSTRUCTIONS: dict[str, Callable[..., bool]] = {
    "keywords:existence": _existence,
    "keywords:frequency": _frequency,
    "keywords:forbidden_words": _forbidden_words,
    "keywords:letter_frequency": _letter_frequency,
    "language:response_language": _response_language,
    "length_constraints:number_sentences": _number_sentences,
    "length_constraints:number_paragraphs": _number_paragraphs,
    "length_constraints:number_words": _number_words,
    "length_constraints:nth_paragraph_first_word": _nth_paragraph_first_word,
    "detectable_content:number_placeholders": _number_placeholders,
    "detectable_content:postscript": _postscript,
    "detectable_format:number_bullet_lists": _number_bullet_lists,
    "detectable_format:constrained_response": _constrained_response,
    "detectable_format:number_highlighted_sections": _number_highlighted_sections,
    "detectable_format:multiple_sections": _multiple_sections,
    "detectable_format:json_format": _json_format,
    "detectable_format:title": _title,
    "combination:two_responses": _two_responses,
    "combination:repeat_prompt": _repeat_prompt,
    "startend:end_checker": _end_checker,
    "startend:quotation": _quotation,
    "change_case:capital_word_frequency": _capital_word_frequency,
    "change_case:english_capital": _english_capital,
    "change_case:english_lowercase": _english_lowercase,
    "punctuation:no_comma": _no_comma,
}
