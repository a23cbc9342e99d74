"""Rewards for finding and counting objects: the overlap of bounding boxes, and a count."""

import math
import re
import reprlib
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.response_text import conclusion, stated_answer
from jaxrl_llm.rewards.verifiers.answers import gold_texts

_GOLD_FORMATS = ("xyxy", "xywh")
_COORDINATE = r"\s*+(-?(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(?:[eE][-+]?\d{1,2})?)\s*+"
_POINT = f"{_COORDINATE},{_COORDINATE}"
# This matches [x1, y1, x2, y2] and (x1, y1), (x2, y2), with either kind of bracket.
_BOX = re.compile(rf"[\[(]{_POINT}(?:,|[\])]\s*+,?\s*+[\[(]){_POINT}[\])]")
_START_OF_BOX = re.compile(rf"\[{_COORDINATE},")
_EMPTY_LIST = re.compile(r"\[\s*+\]")

_UNITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEENS = ("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORD_VALUES = {word: value for value, word in enumerate(_UNITS + _TEENS)}
_WORD_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS, start=2)}
_IN_DIGITS = r"(?<![\w.])-?(?:\d++(?:,\d{3}(?!\d))*+(?:\.\d++)?+|\.\d++)"
_IN_WORDS = rf"\b(?:(?:{'|'.join(_TENS)})[ -](?:{'|'.join(_UNITS[1:])})|{'|'.join(_WORD_VALUES)})"
_NUMBER = re.compile(rf"(?:{_IN_DIGITS}|{_IN_WORDS})\b", re.ASCII)
_SCALE_WORD = re.compile(r"\b(?:half|dozen|hundred|thousand|million|billion)s?\b")
_NOTHING = re.compile(r"^\W*+none\b|\bthere (?:is|are) (?:no|none)\b")


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        """Return the area, which is 0 if the corners are in the wrong order."""
        return max(self.right - self.left, 0) * max(self.bottom - self.top, 0)

    def iou(self, gold: "_Box") -> float:
        """Return the intersection over the union with a box whose area is not 0."""
        left = max(self.left, gold.left)
        top = max(self.top, gold.top)
        right = min(self.right, gold.right)
        bottom = min(self.bottom, gold.bottom)
        shared = _Box(left, top, right, bottom).area
        return shared / (self.area + gold.area - shared)


def _check_boxes(answer: Sequence[object], threshold: float | None, gold_format: str) -> None:
    """Raise `ConfigError` if a setting of `box_iou` is invalid, or if a gold answer is not made of boxes."""
    if gold_format not in _GOLD_FORMATS:
        raise ConfigError(
            f"box_iou's gold_format is {gold_format!r}. Set it to xyxy for two corners, or to xywh for a corner, a "
            "width and a height."
        )
    if threshold is not None and not (isinstance(threshold, int | float) and 0 < threshold <= 1):
        raise ConfigError(f"box_iou's threshold is {threshold!r}. Set it above 0 and at most 1, such as 0.5.")
    for cell in answer:
        _gold_boxes(cell, gold_format)


@traits(finds_own_text=True, parallel=True, check=_check_boxes)
def box_iou(
    responses: list[str], answer: Sequence[object], *, threshold: float | None = None, gold_format: str = "xyxy"
) -> Noted:
    """Return the intersection over union (IoU) of the response's bounding boxes with the gold boxes.

    Boxes are paired one to one so that the total is highest. The total is divided by the larger number of boxes, so
    a missing box and an extra box both cost. If the gold answer is an empty list, the response must be one too.

    Args:
        threshold: If it is set, a pair scores 1 if its IoU is at least this, and otherwise 0.
        gold_format: `xyxy` if a gold box is two corners, or `xywh` if it is a corner and a size, as in COCO. A response
            always gives two corners.

    >>> box_iou(["[0, 0, 10, 5]", "(0,0),(10,10) and (20,20),(30,30)"], [[0, 0, 10, 10]] * 2)
    [0.5, 0.5]
    """
    _check_boxes([], threshold, gold_format)

    def score(response: str, cell: object) -> Score:
        golds = _gold_boxes(cell, gold_format)
        if golds is None:
            return None, ""
        guesses = _written_boxes(stated_answer(response) or "")
        if guesses is None:  # JSON may go on for several lines after "Answer:".
            guesses = _written_boxes(conclusion(response))
        if guesses is None:
            return 0.0, "no_answer"
        if not guesses or not golds:
            return float(guesses == golds), ""
        return _matched_total(guesses, golds, threshold) / max(len(guesses), len(golds)), ""

    return Noted(score(response, cell) for response, cell in zip(responses, answer, strict=True))


def _check_counts(answer: Sequence[object]) -> None:
    """Raise `ConfigError` if a gold answer is not a count."""
    for cell in answer:
        _gold_counts(cell)


@traits(finds_own_text=True, parallel=True, check=_check_counts)
def object_count(responses: list[str], answer: Sequence[object]) -> Noted:
    """Return 1 if the response gives exactly one count, and that count is the answer or one of a list.

    The count is read from the last box, `Answer:` line or `<answer>` block, or else from the whole response. It may be
    in digits, or in English words up to ninety-nine.

    >>> object_count(["There are three cats.", "3 or 4", "There are no cats."], [3, 3, 0])
    [1.0, 0.0, 1.0]
    """

    def score(response: str, cell: object) -> Score:
        golds = _gold_counts(cell)
        if not golds:
            return None, ""
        count = _written_count(response)
        return float(count in golds), "no_answer" if count is None else ""

    return Noted(score(response, cell) for response, cell in zip(responses, answer, strict=True))


def _written_boxes(text: str) -> list[_Box] | None:
    """Return the boxes in a text. The list is empty if the text has `[]`, and is None if it has neither."""
    boxes = [_Box(*map(float, coordinates)) for coordinates in _BOX.findall(text)]
    return boxes if boxes or _EMPTY_LIST.search(text) else None


def _gold_boxes(cell: object, gold_format: str) -> list[_Box] | None:
    """Return the boxes in a cell of the `answer` column as corners, or None if the cell is empty."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    # Lists and dicts are read as their text, so that a cell means the same in a JSON file and in a CSV file.
    text = str(cell.tolist() if isinstance(cell, np.ndarray) else cell)
    if not text.strip():
        return None
    boxes = _written_boxes(text) or []
    is_empty_list = _EMPTY_LIST.fullmatch(conclusion(text))
    has_broken_box = _START_OF_BOX.search(_BOX.sub("", text))
    if has_broken_box or not (boxes or is_empty_list):
        raise ConfigError(
            f"box_iou cannot read the answer {reprlib.repr(cell)}. It must be a box, as in [x1, y1, x2, y2], or a list "
            "of boxes. Convert the column with data.map."
        )
    if gold_format == "xywh":
        boxes = [_Box(x, y, x + width, y + height) for x, y, width, height in boxes]
    if not all(box.area for box in boxes):
        advice = "If it gives a width and a height, set gold_format to xywh. " if gold_format == "xyxy" else ""
        raise ConfigError(
            f"box_iou's answer {reprlib.repr(cell)} has a box with no area, which nothing can overlap. {advice}"
            "Correct or remove any row that is wrong."
        )
    return boxes


def _matched_total(guesses: list[_Box], golds: list[_Box], threshold: float | None) -> float:
    """Return the highest total score of any one-to-one pairing of guesses with gold boxes."""
    from scipy.optimize import linear_sum_assignment  # It is imported here because it is slow to import.

    ious = np.array([[guess.iou(gold) for gold in golds] for guess in guesses])
    scores = ious if threshold is None else ious >= threshold
    return float(scores[linear_sum_assignment(scores, maximize=True)].sum())


def _written_count(response: str) -> Decimal | None:
    """Return the one number that a response gives, or None if it gives none, several, or one that cannot be read."""
    stated = stated_answer(response)
    text = (conclusion(response) if stated is None else stated).lower().replace("\u2212", "-").replace("{,}", ",")
    numbers = {_value(number) for number in _NUMBER.findall(text)}
    if not numbers and _NOTHING.search(text):
        return Decimal(0)
    if len(numbers) != 1 or _SCALE_WORD.search(text):  # "Two dozen" must not be read as 2.
        return None
    return numbers.pop()


def _value(number: str) -> Decimal:
    """Return the value of a number in digits or in words."""
    if number[0].isalpha():
        return Decimal(sum(_WORD_VALUES[word] for word in re.split("[ -]", number)))
    return Decimal(number.replace(",", ""))


def _gold_counts(cell: object) -> list[Decimal]:
    """Return the accepted counts in a cell of the `answer` column."""
    counts = []
    for gold in gold_texts(cell):
        count = _written_count(gold)
        if count is None or count < 0 or count != count.to_integral_value():
            raise ConfigError(
                f"object_count cannot read the answer {reprlib.repr(gold)} as a count. It must be one whole number, 0 "
                "or more. Convert the column with data.map, or use math_answer for other numbers."
            )
        counts.append(count)
    return counts
