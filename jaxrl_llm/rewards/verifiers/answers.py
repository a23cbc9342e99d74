"""Rewards that compare a response's final answer with the gold answer in the dataset's `answer` column.

This module finds the answers and prepares them. `answer_matching` holds the rules that compare them.
"""

import re
from collections.abc import Sequence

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
def exact_match(responses: list[str], answer: Sequence[object]) -> list[float | None]:
    """Return 1 if the last `<answer>` block, or else the whole response, matches the answer or one of a list.

    Case, articles, punctuation and spacing are ignored, as in Search-R1 (Jin et al. 2025, arXiv:2503.09516),
    except where a sign has meaning, as in `-5`, `C++` or `x > 3`. A row without an answer gives None.

    >>> exact_match(["The Nile.", "-5", "<answer>b</answer>"], ["nile", 5, ["a", "b"]])
    [1.0, 0.0, 1.0]
    """

    def score(response: str, golds: list[str]) -> float | None:
        if not golds:
            return None
        return float(normalise(conclusion(response)) in map(normalise, golds))

    return [score(response, gold_texts(gold)) for response, gold in zip(responses, answer, strict=True)]


@traits(finds_own_text=True, parallel=True, check=check_timeout)
def math_answer(responses: list[str], answer: Sequence[object], *, timeout: float = 5.0) -> Noted:
    r"""Return 1 if math-verify finds that the response's final answer equals the gold answer.

    The final answer is the last `\boxed{}`, else what follows `####` or `Answer:`, else what math-verify finds. The
    gold answer may be a number, LaTeX, or a worked solution that ends in such a form, as in GSM8K and MATH. A row whose
    gold answer is missing or unreadable gives None. An answer that takes over `timeout` seconds to check gets 0, with
    the note "timeout". `3 million` equals 3000000, and an answer in a different unit from the gold answer is wrong.

    >>> math_answer([r"\boxed{1,000}", "Answer: 7"], ["#### 1000", 8])
    [1.0, 0.0]
    """
    check_timeout(timeout)
    golds_by_response = [gold_texts(cell) for cell in answer]
    jobs_by_response = [
        _comparisons(conclusion(response), golds) for response, golds in zip(responses, golds_by_response, strict=True)
    ]
    all_scores = iter(check_all([job for jobs in jobs_by_response for job in jobs], timeout))

    best_scores: list[Score] = []
    for jobs, golds in zip(jobs_by_response, golds_by_response, strict=True):
        scores = [next(all_scores) for _ in jobs]
        if golds and not any(comparable_golds for comparable_golds, _ in jobs):
            best_scores.append((0.0, "wrong_unit"))
        else:
            best_scores.append(max(scores, key=lambda score: score[0] or 0.0))
    return Noted(best_scores)


def _check_choices(answer: Sequence[object], letters: str, numbered_from: int | None = None) -> None:
    """Raise `ConfigError` if an answer names no option, or if the column's numbers could count from 0 or from 1."""
    golds = {gold.strip(" ().") for cell in answer for gold in gold_texts(cell)}
    numbers = {gold for gold in golds if gold.isdecimal()}
    if numbered_from is None and numbers and "0" not in numbers and not any(map(str.isdigit, str(letters))):
        raise ConfigError(
            f"multiple_choice's answers include the number {min(numbers)} but never 0, so they may be counted from 1. "
            "Set its numbered_from to 1 if the first option is 1, or to 0 if the first option is 0."
        )
    _gold_letters(answer, letters, numbered_from)


@traits(finds_own_text=True, parallel=True, check=_check_choices)
def multiple_choice(
    responses: list[str], answer: Sequence[object], *, letters: str = _LETTERS, numbered_from: int | None = None
) -> Noted:
    """Return 1 if the response chooses exactly one of `letters`, and that letter is the answer or one of a list.

    The choice is the last box, `<answer>` block or `Answer:` line, else what follows the last "answer is", else the
    whole response.

    Args:
        letters: The options' labels, one character each.
        numbered_from: The number of the first option, 0 or 1, for gold answers that are numbers. By default a number
            that is not among `letters` is counted from 0, as in MMLU, and a run refuses a column of numbers with no 0.

    >>> multiple_choice(["Answer: (B)", "Answer: A or B", "The answer is C."], ["B", "B", 2])
    [1.0, 0.0, 1.0]
    """

    def score(response: str, golds: list[str]) -> Score:
        if not golds:
            return None, ""
        choice = _chosen_letter(response, letters.upper())
        if choice is None and numbered_from == 1:  # The prompt may number its options too, as some of ARC's do.
            number = _chosen_letter(response, "123456789"[: len(letters)])
            choice = number and letters.upper()[int(number) - 1]
        return float(choice in golds), "" if choice else "no_answer"

    return Noted(map(score, responses, _gold_letters(answer, letters, numbered_from)))


def gold_texts(answer: object) -> list[str]:
    """Return the gold answers in a cell that holds one answer or a list, as text, without the missing ones."""
    texts = []
    for gold in answer if isinstance(answer, list | tuple) else [answer]:
        if gold is None or gold != gold:  # Only NaN differs from itself.
            continue
        if isinstance(gold, float) and gold.is_integer():
            gold = int(gold)
        texts.append(str(gold))
    return [text for text in texts if text.strip()]


def final_quantities(text: str) -> list[Quantity]:
    """Return the quantities of the last box or marked line, or else of the whole text. A unit may follow the box."""
    box = last_box(text)
    if box is None:
        return quantities(marked_line(text) or text)
    after = text.rpartition(box + "}")[2][:40].partition("\n")[0] if box else ""
    return quantities(box) or quantities(box + " " + re.split(r"(?<![\^{])\d", after)[0])


def _comparisons(text: str, golds: list[str]) -> list[Job]:
    """Return a job for each reading of a response's conclusion, leaving out gold answers that are in other units."""
    for gold in golds:
        if _repeats_gold(text, gold):
            # Compare the gold answer with itself, so that no rule can read the two copies differently.
            prepared = _for_math_verify(spelled_out(gold), is_gold=True)
            return [((prepared,), prepared)]
    spelled_golds = [spelled_out(gold) for gold in golds]
    jobs = []
    for guess in readings(text):
        comparable = [gold for gold in spelled_golds if not _in_other_units(gold, guess)]
        prepared_golds = tuple(_for_math_verify(gold, is_gold=True) for gold in comparable)
        jobs.append((prepared_golds, _for_math_verify(guess, is_gold=False)))
    return jobs


def _repeats_gold(text: str, gold: str) -> bool:
    """Return whether the final answer is written like the gold answer, with no scale word outside its box."""

    def bare(answer: str) -> str:
        return re.sub(r"^\$+([^$]+)\$+$", r"\1", " ".join(answer.split()))

    stated = stated_answer(text) or text
    if bare(stated) != bare(gold):
        return False
    plain = text.replace("$", "")
    box = last_box(plain)
    return box is None or last_box(spelled_out(plain)) == spelled_out(box)


def _in_other_units(gold: str, guess: str) -> bool:
    """Return whether the guess gives one of the gold answer's numbers in a different unit."""
    gold_quantities = final_quantities(gold)
    if stated_answer(gold) is None and len(gold_quantities) > 1 and not re.search(r"^\W*\d", gold):
        gold_quantities = gold_quantities[-1:]  # A worked solution ends with its result.
    return bool(gold_quantities) and units_conflict(gold_quantities, final_quantities(guess))


def _for_math_verify(text: str, *, is_gold: bool) -> str:
    """Return the text in a box if it is only a formula, and otherwise as prose in which math-verify will search."""
    box = last_box(text)
    if box is not None:
        return boxed(box)
    marked = marked_line(text)
    text = (marked or text).strip()
    if is_gold:
        is_formula = not re.search(r"(?<!\\)\$[^$\n]*\$|\\\(|\\\[|(?<![\\{a-zA-Z])[a-zA-Z]{3,} ", text)
    else:
        has_prose = re.search(r"\$|\*\*|\\\(|\\\[|\d \d|(?<![\\{a-zA-Z])[a-zA-Z]{2}", text)
        is_formula = marked is not None and not has_prose
    if is_formula:
        return boxed(re.sub(r"(?<=\d)e\+?(-?\d+)$", r"\\cdot10^{\1}", text.removesuffix(".")))
    text = re.sub(r"(?<!\d)\*\*|\*\*(?![\d(])", "", text)  # This removes bold markers, but keeps powers.
    # math-verify looks for the word "answer", but "she answered 5" does not announce a result.
    return re.sub(r"(?i)\banswer(?:s|ed|ing)\b(?! are|:)", "said", text)


def _gold_letters(answer: Sequence[object], letters: str, numbered_from: int | None) -> list[list[str]]:
    """Return each row's correct options as upper-case labels. A gold answer may be a label or an option's number."""
    if not (isinstance(letters, str) and letters.isalnum() and len(set(letters.upper())) == len(letters) > 1):
        raise ConfigError(
            f"multiple_choice's letters is {letters!r}, which cannot label the options. Give each of two or more "
            "options its own letter or digit, as in ABCD."
        )
    if numbered_from not in (None, 0, 1):
        raise ConfigError(
            f"multiple_choice's numbered_from is {numbered_from!r}, but options are counted from 0 or from 1. Set it "
            "to 0 or 1."
        )
    by_label = {label: label for label in letters.upper()}
    by_number = {str(number): label for number, label in enumerate(by_label, numbered_from or 0)}
    if numbered_from is not None:
        options = by_label | by_number
    elif any(map(str.isdigit, by_label)):  # A number could then be either a label or a position.
        options = by_label
    else:
        options = by_number | by_label

    def letter(gold: str) -> str:
        label = options.get(gold.strip(" ().").upper())
        if label is None:
            raise ConfigError(
                f"multiple_choice cannot read the answer {gold!r}. It must be one of {letters}, or an option's number "
                f"counted from {numbered_from or 0}. Set letters or numbered_from, or convert the column with data.map."
            )
        return label

    return [[letter(gold) for gold in gold_texts(cell)] for cell in answer]


def _chosen_letter(response: str, letters: str) -> str | None:
    """Return the one option that the response chooses, or None if it chooses none or hedges between several."""
    text = stated_answer(response)
    if text is None:
        text = re.split(r"(?i)\banswer(?: is\b:?|\**:)", conclusion(response))[-1].strip(" \n*").partition("\n")[0]
    text = re.sub(r"\\(?:text|math)[a-z]*|\\[()]|[{}$*]", "", text).strip()
    # The letter may stand alone, or come before its option's text, as in "B) Paris".
    match = re.fullmatch(r"(?is)(?:option )?[(\[]?(\w)(?:[)\]]?\.?|[)\].:]+\s(.*))", text)
    if not match or match[1].upper() not in letters:
        return None
    letter = match[1].upper()
    other = f"[{letters.replace(letter, '')}]"
    hedged = re.search(rf"^\W*{other}\W*$|\b{other}(?:\)|[.:] )|(?:\bor|\band|[,/]) ?\(?{other}\b", match[2] or "")
    return None if hedged else letter
