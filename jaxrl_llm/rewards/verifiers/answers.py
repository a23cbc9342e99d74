"""Rewards that compare a response's final answer with the dataset's `answer` column."""

import re
from typing import Any

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.response_text import conclusion, last_box, marked_line, stated_answer
from jaxrl_llm.rewards.verifiers.answer_matching import (
    Job,
    Quantity,
    boxed,
    check_all,
    normalise,
    quantities,
    readings,
    spelled_out,
    units_conflict,
)
from jaxrl_llm.runtime.worker_pool import check_timeout

_LETTERS = "ABCDEFGHIJ"


@traits(finds_own_text=True, parallel=True)
def exact_match(responses: list[str], answer: list[Any]) -> list[float | None]:
    """1 if the last `<answer>` block, or else the whole response, is the answer or one of a list of them.

    Case, articles, punctuation and spacing are ignored, as in Search-R1 (Jin et al. 2025, arXiv:2503.09516),
    except where a sign has meaning, as in `-5`, `C++` or `x > 3`. A row without an answer gives None.

    >>> exact_match(["The Nile.", "-5", "<answer>b</answer>"], ["nile", 5, ["a", "b"]])
    [1.0, 0.0, 1.0]
    """

    def score(response: str, golds: list[str]) -> float | None:
        return float(normalise(conclusion(response)) in map(normalise, golds)) if golds else None

    return [score(response, gold_texts(gold)) for response, gold in zip(responses, answer, strict=True)]


@traits(finds_own_text=True, parallel=True, check=check_timeout)
def math_answer(responses: list[str], answer: list[Any], *, timeout: float = 5.0) -> Noted:
    r"""1 if the response's final answer equals the gold one, by math-verify.

    The final answer is the last `\boxed{}`, else what follows `####` or `Answer:`, else what math-verify finds. The
    gold may be a number, LaTeX, or a worked solution that ends in such a form, as GSM8K's and MATH's do. A row whose
    gold is missing or unreadable gives None. An answer that takes over `timeout` seconds gets 0, noted "timeout".
    `3 million` is 3000000, and an answer in another unit than the gold's is wrong.

    >>> math_answer([r"\boxed{1,000}", "Answer: 7"], ["#### 1000", 8])
    [1.0, 0.0]
    """
    check_timeout(timeout)
    golds = list(map(gold_texts, answer))
    jobs = [_jobs(conclusion(response), own) for response, own in zip(responses, golds, strict=True)]
    verdicts = iter(check_all([job for own in jobs for job in own], timeout))

    def best(own: list[Job], has_gold: bool) -> Score:
        found = [next(verdicts) for _ in own]
        if has_gold and not any(comparable for comparable, _ in own):
            return 0.0, "wrong_unit"
        return max(found, key=lambda verdict: verdict[0] or 0.0)

    return Noted(map(best, jobs, map(bool, golds)))


def _check_choices(answer: list[Any], letters: str, numbered_from: int | None = None) -> None:
    """Refuse a whole column of numbers that could be counted from either 0 or 1."""
    golds = {gold.strip(" ().") for cell in answer for gold in gold_texts(cell)}
    numbers = {gold for gold in golds if gold.isdecimal()}
    if numbered_from is None and numbers and "0" not in numbers and not any(map(str.isdigit, str(letters))):
        raise ConfigError(
            f"multiple_choice's answers include the number {min(numbers)} but never 0, so they may be counted from 1. "
            "Set its numbered_from to 1 if the first option is 1, or to 0 if it is 0."
        )
    _gold_letters(answer, letters, numbered_from)


@traits(finds_own_text=True, parallel=True, check=_check_choices)
def multiple_choice(
    responses: list[str], answer: list[Any], *, letters: str = _LETTERS, numbered_from: int | None = None
) -> Noted:
    """1 if the response chooses exactly one of `letters`, and that is the answer or one of a list of them.

    The choice is the last box, `<answer>` block or `Answer:` line, else what follows the last "answer is", else the
    whole response.

    Args:
        letters: The options' labels, a character each.
        numbered_from: 0 or 1: the first option's number, where a gold is a number. By default a number that is not
            among `letters` is counted from 0, as in MMLU, and a run refuses a column of numbers that has no 0.

    >>> multiple_choice(["Answer: (B)", "Answer: A or B", "The answer is C."], ["B", "B", 2])
    [1.0, 0.0, 1.0]
    """

    def score(response: str, golds: list[str]) -> tuple[float | None, str]:
        if not golds:
            return None, ""
        choice = _choice(response, letters.upper())
        if choice is None and numbered_from == 1:  # The prompt may number its options too, as some of ARC's do.
            number = _choice(response, "123456789"[: len(letters)])
            choice = number and letters.upper()[int(number) - 1]
        return float(choice in golds), "" if choice else "no_answer"

    return Noted(map(score, responses, _gold_letters(answer, letters, numbered_from)))


def gold_texts(answer: Any) -> list[str]:
    golds = answer if isinstance(answer, list | tuple) else [answer]
    texts = [str(int(g) if isinstance(g, float) and g.is_integer() else g) for g in golds if g is not None and g == g]
    return [text for text in texts if text.strip()]


def _jobs(text: str, golds: list[str]) -> list[Job]:
    """Return a comparison for each reading of a response's conclusion, without the golds that are in other units."""
    for gold in golds:
        if _repeats(text, gold):  # The gold is compared with itself, so that no rule can read the two differently.
            parsed = _to_parse(spelled_out(gold), gold=True)
            return [((parsed,), parsed)]
    spelled = list(map(spelled_out, golds))
    jobs = []
    for guess in readings(text):
        comparable = tuple(_to_parse(gold, gold=True) for gold in spelled if not _in_other_units(gold, guess))
        jobs.append((comparable, _to_parse(guess, gold=False)))
    return jobs


def _repeats(text: str, gold: str) -> bool:
    """Return whether the final answer is written as the gold is, and no scale word outside its box changes it."""

    def bare(answer: str) -> str:
        return re.sub(r"^\$+([^$]+)\$+$", r"\1", " ".join(answer.split()))

    stated = stated_answer(text) or text
    if bare(stated) != bare(gold):
        return False
    plain = text.replace("$", "")
    box = last_box(plain)
    return box is None or last_box(spelled_out(plain)) == spelled_out(box)


def _in_other_units(gold: str, guess: str) -> bool:
    gold_quantities = final_quantities(gold)
    if stated_answer(gold) is None and len(gold_quantities) > 1 and not re.search(r"^\W*\d", gold):
        gold_quantities = gold_quantities[-1:]  # A worked solution ends with its result.
    return bool(gold_quantities) and units_conflict(gold_quantities, final_quantities(guess))


def final_quantities(text: str) -> list[Quantity]:
    """Return the quantities of the last box or marked line, or else of the whole text. A unit may follow the box."""
    if (box := last_box(text)) is None:
        return quantities(marked_line(text) or text)
    after = text.rpartition(box + "}")[2][:40].partition("\n")[0] if box else ""
    return quantities(box) or quantities(box + " " + re.split(r"(?<![\^{])\d", after)[0])


def _to_parse(text: str, *, gold: bool) -> str:
    """A box, if the answer is a formula alone. Otherwise prose, for math-verify to search."""
    if (box := last_box(text)) is not None:
        return boxed(box)
    marked = marked_line(text)
    text = (marked or text).strip()
    if gold:
        bare = not re.search(r"(?<!\\)\$[^$\n]*\$|\\\(|\\\[|(?<![\\{a-zA-Z])[a-zA-Z]{3,} ", text)
    else:
        bare = marked is not None and not re.search(r"\$|\*\*|\\\(|\\\[|\d \d|(?<![\\{a-zA-Z])[a-zA-Z]{2}", text)
    if bare:
        return boxed(re.sub(r"(?<=\d)e\+?(-?\d+)$", r"\\cdot10^{\1}", text.removesuffix(".")))
    text = re.sub(r"(?<!\d)\*\*|\*\*(?![\d(])", "", text)  # bold, not a power
    return re.sub(r"(?i)\banswer(?:s|ed|ing)\b(?! are|:)", "said", text)  # "she answered 5" announces no result


def _gold_letters(answer: list[Any], letters: str, numbered_from: int | None) -> list[list[str]]:
    if not (isinstance(letters, str) and letters.isalnum() and len(set(letters.upper())) == len(letters) > 1):
        raise ConfigError(f"multiple_choice's letters is {letters!r}. Give each option one character, as in ABCD.")
    if numbered_from not in (None, 0, 1):
        raise ConfigError(f"multiple_choice's numbered_from is {numbered_from!r}. Set it to 0 or 1.")
    labels = {label: label for label in letters.upper()}
    places = {str(place): label for place, label in enumerate(labels, numbered_from or 0)}
    if numbered_from is not None:
        known = labels | places
    else:  # Labels that are digits leave no room for places.
        known = labels if any(map(str.isdigit, labels)) else places | labels

    def letter(gold: str) -> str:
        if (found := known.get(gold.strip(" ().").upper())) is None:
            raise ConfigError(
                f"multiple_choice cannot read the answer {gold!r}. It must be one of {letters}, or its place counted "
                f"from {numbered_from or 0}. Set letters or numbered_from, or convert the column with data.map."
            )
        return found

    return [list(map(letter, gold_texts(gold))) for gold in answer]


def _choice(response: str, letters: str) -> str | None:
    if (text := stated_answer(response)) is None:
        text = re.split(r"(?i)\banswer(?: is\b:?|\**:)", conclusion(response))[-1].strip(" \n*").partition("\n")[0]
    text = re.sub(r"\\(?:text|math)[a-z]*|\\[()]|[{}$*]", "", text).strip()
    # A letter alone, or one that heads its option's text: "B) Paris".
    found = re.fullmatch(r"(?is)(?:option )?[(\[]?(\w)(?:[)\]]?\.?|[)\].:]+\s(.*))", text)
    if not found or found[1].upper() not in letters:
        return None
    other = f"[{letters.replace(found[1].upper(), '')}]"
    hedged = re.search(rf"^\W*{other}\W*$|\b{other}(?:\)|[.:] )|(?:\bor|\band|[,/]) ?\(?{other}\b", found[2] or "")
    return None if hedged else found[1].upper()
