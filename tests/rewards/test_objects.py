import itertools
import random

import numpy as np
import pytest

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import bind, run_check
from jaxrl_llm.rewards import box_iou, object_count

SQUARE = [0, 0, 10, 10]
FAR = [20, 20, 30, 30]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("[0, 0, 10, 10]", 1),
        ("[5, 5, 15, 15]", 25 / 175),
        ("[-10, 0, 10.0, 1e1]", 100 / 200),
        ("[10, 0, 20, 10]", 0),  # It only touches.
        ("[20, 20, 30, 30]", 0),  # Two negative overlaps must not make a positive area.
        ("[10, 10, 0, 0]", 0),
        ("<|box_start|>(0,0),(10,5)<|box_end|>", 0.5),
        ('```json\n[\n  {"bbox_2d": [\n 0,\n 0,\n 10,\n 5\n], "label": "cat 2"}\n]\n```', 0.5),
        ('Answer: [\n{"bbox_2d": [0, 0, 10, 5]}\n]', 0.5),
        ("Perhaps [20, 20, 30, 30].\nAnswer: [0, 0, 10, 10]", 1),
        ("<think>[0, 0, 10, 10]</think><answer>[0, 0, 10, 2]</answer>", 0.2),
        ("[0, 0, 10, 10] [0, 0, 10, 10]", 0.5),  # A gold box pays once.
        ("[]", 0),
    ],
)
def test_a_box_scores_its_overlap(response, expected):
    scores = box_iou([response], [SQUARE])
    assert scores == pytest.approx([expected])
    assert scores.notes == [""]


@pytest.mark.parametrize(
    "response", ["", "A cat.", "[0, 0, 10]", "[0, 0, 10, 10, 10]", "<think>[0, 0, 10, 10]", f"[0, 0, 10, {'9' * 400}]"]
)
def test_a_response_without_a_box_is_counted(response):
    scores = box_iou([response] * 2, [SQUARE, []])
    assert scores == [0, 0]
    assert scores.notes == ["no_answer"] * 2


@pytest.mark.parametrize(
    "gold",
    [
        [2, 2, 12, 12],
        (2.0, 2.0, 12.0, 12.0),
        [[2, 2, 12, 12]],
        [[2, 2], [12, 12]],
        np.array([2, 2, 12, 12]),
        "[2,2,12,12]",
        {"bbox_2d": [2, 2, 12, 12], "label": "cat"},
    ],
)
def test_every_form_of_a_gold_box_means_the_same(gold):
    assert box_iou(["[2, 2, 12, 7]"], [gold]) == [0.5]


def test_gold_boxes_may_be_corners_and_sizes():
    assert box_iou(["[2, 4, 12, 9]"], [[2, 4, 10, 10]], gold_format="xywh") == [0.5]


def test_an_empty_list_means_no_object_and_an_empty_cell_means_no_gold():
    assert box_iou(["[]", "[0, 0, 1, 1]"], [[], "[]"]) == [1, 0]
    assert box_iou(["[0, 0, 1, 1]"] * 3, [None, " ", float("nan")]) == [None] * 3


def test_a_threshold_counts_the_pairs_that_reach_it():
    responses = ["[0, 0, 10, 5]", "[0, 0, 10, 4.9]", f"{FAR} [0, 0, 10, 6]", f"{FAR}"]
    assert box_iou(responses, [SQUARE, SQUARE, [SQUARE, FAR], [SQUARE, FAR]], threshold=0.5) == [1, 0, 1, 0.5]


@pytest.mark.parametrize("threshold", [None, 0.25])
def test_boxes_score_as_the_best_pairing_of_their_pixels(threshold):
    chance = random.Random(0)

    def boxes():
        spans = [[sorted(chance.sample(range(7), 2)) for _ in "xy"] for _ in range(chance.randint(1, 4))]
        return [[left, top, right, bottom] for (left, right), (top, bottom) in spans]

    def overlap(*pair):
        one, other = (set(itertools.product(range(box[0], box[2]), range(box[1], box[3]))) for box in pair)
        share = len(one & other) / len(one | other)
        return share if threshold is None else share >= threshold

    for _ in range(100):
        guesses, golds = boxes(), boxes()
        few, many = sorted((guesses, golds), key=len)
        best = max(sum(map(overlap, few, order)) for order in itertools.permutations(many, len(few)))
        assert box_iou([str(guesses)], [golds], threshold=threshold) == pytest.approx([best / len(many)])


@pytest.mark.parametrize(
    ("gold", "settings", "message"),
    [
        ("a cat", {}, "cannot read the answer 'a cat'"),
        ([1, 2, 3], {}, "cannot read the answer"),
        ([SQUARE, [1, 2, 3]], {}, "cannot read the answer"),
        ([SQUARE, [1, 2, 3, None]], {}, "cannot read the answer"),
        ({"bbox": {"x": 1, "y": 1, "w": 2, "h": 2}, "tags": []}, {}, "cannot read the answer"),
        ([50, 50, 10, 10], {}, "set gold_format to xywh"),
        ([50, 50, 0, 10], {"gold_format": "xywh"}, "no area"),
        (SQUARE, {"gold_format": "coco"}, "gold_format is 'coco'"),
        (SQUARE, {"threshold": 50}, "threshold is 50"),
    ],
)
def test_bad_boxes_are_refused_before_training(gold, settings, message):
    with pytest.raises(ConfigError, match=message):
        run_check(bind(box_iou, **settings), {"answer": [SQUARE, gold]})


@pytest.mark.parametrize(
    ("response", "count"),
    [
        ("3", 3),
        (" Three.", 3),
        ("There are **3** cats, and all 3 are black.", 3),
        ("I see 2 on the left and 1 on the right.\nAnswer: 3", 3),
        (r"2 + 1 gives \boxed{3}", 3),
        ("<think>4?</think><answer>3.0</answer>", 3),
        ("The 2nd row has 3 3D shapes.", 3),
        ("Someone holds seventeen.", 17),
        ("Twenty-one", 21),
        ("sixty six", 66),
        ("1,200 people", 1200),
        ("None.", 0),
        ("There are no cats.", 0),
        ("There are no dogs, but 3 cats.", 3),
    ],
)
def test_only_the_count_that_is_given_is_right(response, count):
    assert object_count([response] * 3, [count, count + 1, [count + 1, str(count)]]) == [1, 0, 1]


@pytest.mark.parametrize(
    "response", ["", "Many.", "3 or 4", "3-4", "1,2,3", "three dozen", "three hundred", "I have no idea.", "<think>3"]
)
def test_a_response_without_one_count_is_counted(response):
    scores = object_count([response], [[0, 1, 2, 3, 4]])
    assert scores == [0]
    assert scores.notes == ["no_answer"]


@pytest.mark.parametrize("response", ["-3", "\u22123", "3.5", ".3", "33", "3" * 5000])
def test_a_number_is_read_whole(response):
    assert object_count([response], [3]) == [0]


def test_gold_counts_may_be_text_or_missing():
    golds = [3.0, "three", "<answer> 3 </answer>", None, "", float("nan")]
    assert object_count(["3"] * 6, golds) == [1, 1, 1, None, None, None]


@pytest.mark.parametrize("gold", ["yes", 2.5, -1, "3 or 4"])
def test_a_gold_answer_that_is_no_count_is_refused_before_training(gold):
    with pytest.raises(ConfigError, match="as a count"):
        run_check(object_count, {"answer": [3, gold]})
