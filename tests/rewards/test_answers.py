import itertools
import json

import pytest

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards import exact_match, math_answer, multiple_choice
from jaxrl_llm.rewards.response_text import last_box
from jaxrl_llm.rewards.verifiers import answer_matching


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("She makes 9 * 2 = $<<9*2=18>>18 a day.\n#### 18", "So she makes $18 every day.", 1),
        ("She makes 9 * 2 = $<<9*2=18>>18 a day.\n#### 18", "She sells 9.", 0),
        ("#### 1,080", "The total is 1080.", 1),
        ("#### 1080", "The total is $1,080.", 1),
        ("#### -3", "It is 3", 0),
        (18, "2 + 2 = 4\n#### 18\nNext, question 2", 1),
        (18, "#### Step 2\nThat makes 18.", 1),
        (12, r"\boxed{12} and so \boxed{12}", 1),
        (12, r"\boxed{12}, no: \boxed{13}", 0),
        (12, r"\boxed{12}, no: \boxed{12", 0),
        (41, "Final Answer: **41**", 1),
        ("1/3^40", r"\boxed{1/3^41}", 0),
        ("1/3^40", "1/3^41", 0),
        ("1/3^40", r"\boxed{\frac{1}{3^{40}}}", 1),
        ("2x+y=0", r"\boxed{5x-y=0}", 0),
        ("2x+y=0", "$5x-y=0$", 0),
        ("2x+y=0", r"\boxed{y + 2x = 0}", 1),
        (r"\frac{1}{2}", "It is 0.5", 1),
        (1e-7, r"\boxed{0.0000001}", 1),
        (r"Adding gives $\boxed{\sqrt{2}}$, as 1 + 1 = 2.", r"\boxed{2^{1/2}}", 1),
        (5, "<think>It may be 5</think>It is 6", 0),
        (5, "<think>It is 5", 0),
        (5, "It may be 6</think>It is 5", 1),  # the prompt opened the block
        (5, "", 0),
        (5, r"\boxed{6}<post-completion>\boxed{5}", 0),
        (r"x \in [-2,7]", r"\boxed{x \in [-2,7]}", 1),
        ([4, 5], "5", 1),
        (3, "It is 3 million.", 0),
        (3, r"\boxed{3\text{ million}}", 0),
        (3, r"\boxed{3} billion", 0),
        (3, "It costs $3M", 0),
        ("3 million", r"\boxed{3}", 0),
        ("3 million", r"\boxed{3 thousand}", 0),
        ("2.5 million", r"\boxed{2,500,000}", 1),
        (3000000, r"\boxed{3\text{ million}}", 1),
        (300000, "Answer: 3 hundred thousand dollars", 1),
        (3, r"\boxed{3\text{ and a half}}", 0),
        (3500000, "It is 3 and a half million.", 1),
        ("3k+1", r"\boxed{1+3k}", 1),
        (r"$2k\pi$", r"\boxed{2k\pi}", 1),
        ("$2k(k+1)$", r"\boxed{2k^2+2k}", 1),
        ("$2k!$", r"\boxed{2k!}", 1),
        (r"$2k \pi$", r"\boxed{2\pi k}", 1),
        (r"2k\pi", r"Answer: $2k\pi$", 1),
        (3000000, "Not $2M but $3M, or $3M in all.", 1),
        (3000000, r"$\boxed{\$3M}$", 1),
        ("$3M", r"$\boxed{$3M}$", 1),
        (3, r"\(\boxed{3}\) million", 0),
        (3, r"\boxed{3} **million**", 0),
        (3, "\\boxed{3}\n\nMillions agree.", 1),
        (3000000, r"\(\boxed{3}\) million", 1),
        (3000000, "\\[\n\\boxed{3}\n\\]\nmillion", 1),
        (3000000, "It is **3** million.", 1),
        (3000000, "Answer: 3 **million**", 1),
        (500000, r"It is $\frac{1}{2}$ million.", 1),
        (500000, r"\boxed{\frac{1}{2}\text{ million}}", 1),
        (1500000, r"\boxed{1\frac{1}{2}} million", 1),
        (1500000, "Answer: 1 1/2 million", 1),
        (5500000, "Answer: 11/2 million", 1),
        (8000, r"\boxed{2^{3}} thousand", 1),
        (3, r"\boxed{3} 万元", 1),
        (30000, r"\boxed{3} 万元", 1),
        (3, r"\boxed{3万}", 0),
        ("3亿元", r"\boxed{3} 万元", 0),
        ("2W+2L", r"\boxed{2L+2W}", 1),
        ("4C+4A", r"\boxed{4A + 4C}", 1),
        (r"2W\cdot L", r"\boxed{2L\cdot W}", 1),
        (r"30^\circ", r"\boxed{30} A triangle has three angles.", 1),
        ("5 V", r"\boxed{5} A.", 0),
        ("5 m", r"\boxed{5 cm}", 0),
        ("5 m", r"$\boxed{5}$ cm", 0),
        ("5 m", "After 2 m more it is 5 centimetres.", 0),
        ("5 m", r"\boxed{5.0\,\mathrm{km}}", 0),
        (r"5\text{ cm}", r"\boxed{5 \text{ cm}^2}", 0),
        ("60 mph", "Answer: 60 km/h", 0),
        ("5 pm", "5 am", 0),
        (r"20^\circ C", "It is 20 degrees Fahrenheit", 0),
        ("5 m", "After 2 cm more it is 5 metres.", 1),
        (r"5\text{ cm}^2", "Answer: 5 square centimeters", 1),
        ("5 m", r"\boxed{5}", 1),
        (5, "It is 5 cm", 1),
        (["5 m", "500 cm"], r"\boxed{500 cm}", 1),
        ("x > 3", r"\boxed{x < 3}", 0),
        (None, "5", None),
    ],
)
def test_math_verdicts(gold, response, expected):
    assert math_answer([response], [gold]) == [expected]


def test_an_answer_that_hangs_is_wrong_and_costs_no_other_its_verdict():
    scores = math_answer([r"\boxed{9^{9^{9^9}}}"] * 2 + ["So 7", r"\boxed{14/2}", "So 8"], [7] * 5, timeout=1)
    assert scores == [0, 0, 1, 1, 0]
    assert scores.notes == ["timeout", "timeout", "", "", ""]


def test_plain_numbers_get_math_verifys_verdict_without_a_worker():
    numbers = ["0", "-0", "7", "007", "7.00", "-7", "1,000", "1000", "0.5", "0.50", "10" * 20, "10" * 19 + "11"]
    jobs = [((answer_matching.boxed(a),), answer_matching.boxed(b)) for a in numbers for b in numbers]
    quick = {job: verdict for job in jobs if (verdict := answer_matching._compare_plain_numbers(*job))}
    assert len(quick) == 10 * 10 + 2 * 2
    assert list(quick.values()) == answer_matching._workers.map("score", list(quick), 5)


@pytest.mark.parametrize("timeout", [0, -1, float("inf")])
def test_a_timeout_that_is_no_limit_is_refused(timeout):
    with pytest.raises(ConfigError, match="positive number of seconds"):
        traits_of(math_answer).check(timeout=timeout)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_gsm8k_model_solution_gets_its_published_label(real_data):
    rows = read(real_data / "gsm8k/example_model_solutions.jsonl")
    cases = [(row["ground_truth"], each) for row in rows for each in row.values() if isinstance(each, dict)]
    assert len(cases) == 2400
    scores = math_answer([each["solution"] for _, each in cases], [gold for gold, _ in cases])
    assert scores == [each["is_correct"] for _, each in cases]


def test_math500_solutions_match_their_own_answer_and_not_the_next_problems(real_data):
    rows = read(real_data / "math500/test.jsonl")
    assert math_answer([row["solution"] for row in rows], [row["answer"] for row in rows]) == [1] * 500
    pairs = [(a["solution"], b["answer"]) for a, b in itertools.pairwise(rows) if a["answer"] != b["answer"]]
    scores = math_answer(*zip(*pairs, strict=True))
    matches = {(last_box(solution), gold) for (solution, gold), x in zip(pairs, scores, strict=True) if x != 0}
    assert matches <= {("5", "x=5")}  # one answer, spelled in two ways


def test_published_gsm8k_solutions_match_their_own_answer_and_not_the_next_number(real_data):
    golds = [json.loads(line)["answer"] for line in (real_data / "gsm8k/test.jsonl").read_text().splitlines()]
    numbers = [int(gold.rpartition("####")[2].replace(",", "")) for gold in golds]
    assert set(math_answer([f"The answer is {number}." for number in numbers], golds)) == {1}
    assert set(math_answer([f"The answer is {number + 1}." for number in numbers], golds)) == {0}


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("nile", " The Nile. ", 1),
        ("nile", "The Nile river", 0),
        ("nile", "<answer>Amazon</answer> or <answer>Nile</answer>", 1),
        (["x", "Nile"], "nile", 1),
        ("15", "1.5", 0),
        ("12", "1/2", 0),
        ("5", "-5", 0),
        ("5", ".5", 0),
        (1000, "1,000.", 1),
        (3.0, "3", 1),
        ("A", "", 0),
        ("A", "a.", 1),
        ("+", "-", 0),
        ("C++", "C", 0),
        ("C#", "C++", 0),
        ("C++", "**c++**.", 1),
        ("A*", "A", 0),
        ("O-", "O", 0),
        ("x > 3", "x < 3", 0),
        ("x > 3", "x >= 3", 0),
        ("x > 3", "$x>3$", 1),
        ("x-y", "xy", 0),
        ("-x", "x", 0),
        ("x^2", "x2", 0),
        ("2(x-1)", "2x-1", 0),
        ("2(x-1)", "2 (x - 1).", 1),
        ("x-1", "x1", 0),
        ("sin(x-1)", "sin(x)-1", 0),
        ("n!", "n", 0),
        ("f'(x)", "f(x)", 0),
        ("y'", "y", 0),
        ("x:y", "xy", 0),
        ("B", "'B'", 1),
        ("B", "(B)", 1),
        ("['a', 'b']", '["a", "b"]', 1),
        ("Wi-Fi", "WiFi!", 1),
        ("3:30 pm", "3:30 p.m.", 1),
        ("2001: A Space Odyssey", "2001 A Space Odyssey", 1),
        ("Paris", "**Paris", 1),
        ("Paris", "Paris**", 1),
        ("(a+b)*c", "a+b*c", 0),
        ("[0, 1)", "(0, 1)", 0),
        ("3:4", "34", 0),
        ("1,2", "12", 0),
        ("vitamin A", "vitamin", 0),
        ("3 million", "3", 0),
        ("Jean-Paul Sartre", '"JeanPaul Sartre!"', 1),
        ("U.S.A.", "USA", 1),
        ("18", "$18", 1),
        (None, "None", None),
    ],
)
def test_exact_match_verdicts(gold, response, expected):
    assert exact_match([response], [gold]) == [expected]


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("B", r"A is wrong, so \boxed{\text{(B)}}", 1),
        ("B", "**Answer:** b", 1),
        ("B", "Answer: A\nOn reflection:\nAnswer: B) Paris", 1),
        ("B", "Answer:\nB", 1),
        ("B", "<answer>B</answer>", 1),
        ("B", "So the answer is (B).", 1),
        ("B", "B", 1),
        (1, "B", 1),
        (["A", "B"], "B", 1),
        ("B", "Answer: C", 0),
        ("A", "Answer: A or B", 0),
        ("A", "Answer: A, B", 0),
        ("A", "Answer: A) x B) y", 0),
        ("A", "Answer: (A) or (B)", 0),
        ("A", r"\boxed{AB}", 0),
        ("A", "Answer: A good question", 0),
        ("A", "<think>Answer: A", 0),
        (None, "A", None),
    ],
)
def test_multiple_choice_verdicts(gold, response, expected):
    assert multiple_choice([response], [gold]) == [expected]


def test_multiple_choice_counts_missing_answers_and_takes_other_labels():
    scores = multiple_choice(["2", "5", "1"], [2, 2, 2], letters="1234")
    assert (scores, scores.notes) == ([1, 0, 0], ["", "no_answer", ""])


def test_choices_numbered_from_one_are_not_read_from_zero():
    with pytest.raises(ConfigError, match="may be counted from 1"):
        traits_of(multiple_choice).check(answer=[1, 2, "3", "B"], letters="ABCD")
    traits_of(multiple_choice).check(answer=[1, 2, 0], letters="ABCD")
    traits_of(multiple_choice).check(answer=[1, 4], letters="ABCD", numbered_from=1)
    assert multiple_choice(["A", "B", "D", "2", "B"], [1, 1, 4, "2", "B"], numbered_from=1) == [1, 0, 1, 1, 1]
    with pytest.raises(ConfigError, match="cannot read the answer '0'"):
        traits_of(multiple_choice).check(answer=[0, 1], letters="1234")
    assert multiple_choice(["1", "2"], [0, 1], letters="1234", numbered_from=0) == [1, 1]


@pytest.mark.parametrize(
    ("gold", "letters", "message"), [("Paris", "ABCD", "cannot read"), ("A", "A, B", "letters is")]
)
def test_multiple_choice_refuses_what_no_response_could_match(gold, letters, message):
    with pytest.raises(ConfigError, match=message):
        traits_of(multiple_choice).check(answer=[gold], letters=letters)
