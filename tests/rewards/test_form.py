import random

import pytest

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards import language_consistency, magistral_reward, repetition, self_evaluation, think_format

ENGLISH = "First we add the two numbers together, and then we check whether the result makes sense."
GERMAN = "Zuerst addieren wir die beiden Zahlen, und dann prüfen wir, ob das Ergebnis sinnvoll ist."


@pytest.mark.parametrize(
    ("response", "settings", "expected"),
    [
        ("\n<think>a\nb</think>\nc", {}, 1),
        ("c", {}, 0),
        ("Well <think>a</think>c", {}, 0),
        ("<think><think>a</think>c", {}, 0),
        ("<think>a</think>c</think>", {}, 0),
        ("<think>a</think>c<post-completion><think>d</think>", {}, 1),
        ("a</think>c", {"opened": True}, 1),
        ("a</think>c", {"opened": False}, 0),
        ("<think>a</think>c", {"opened": True}, 0),
        ("<think>a</think>c", {"opened": False}, 1),
        ("<think>a</think> <answer>c</answer>\n", {"answer_block": True}, 1),
        ("<think>a</think>c", {"answer_block": True}, 0),
        ("<think>a</think><answer>c</answer>d", {"answer_block": True}, 0),
        ("<think>a</think><answer>c</answer><answer>d</answer>", {"answer_block": True}, 0),
    ],
)
def test_think_format(response, settings, expected):
    assert think_format([response], **settings) == [expected]


def test_repetition_counts_repeated_trigrams():
    assert repetition([[1, 2, 3, 1, 2, 3], [1, 1], []]) == [-0.25, 0, 0]
    with pytest.raises(ConfigError, match="1 or more"):
        traits_of(repetition).check(ngram_size=0)


@pytest.mark.parity
@pytest.mark.parametrize("size", [1, 3, 5])
def test_repetition_is_trls(size):
    peer = pytest.importorskip("trl.rewards").get_repetition_penalty_reward(size)
    ids = [random.Random(length).choices(range(3), k=length) for length in range(60)]
    assert repetition(ids, ngram_size=size) == pytest.approx(peer(ids))


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [
        ("one two three VIER", 0.75),
        ("one $AB$ `CD` ```\nEF\n``` \\[GH\\] \\(IJ\\) $$KL$$ \\MN X = 12", 1),
        ("$5 AND $6 each", 0.5),
        ("12 + 3", 0),
    ],
)
def test_language_share_is_of_the_thinkings_prose(thinking, expected):
    def detector(text):
        return "loud" if text.isupper() else "quiet"

    assert language_consistency(["ask"], [f"<think>{thinking}</think>NO"], detector=detector, span=1) == [expected]


def test_the_target_language_is_the_last_user_turns_unless_it_is_set():
    chat = [{"role": "system", "content": ENGLISH * 3}, {"role": "user", "content": GERMAN}]
    prompts, responses = [chat, chat, "1 + 1"], [f"{GERMAN}</think>", f"{ENGLISH}</think>", f"{ENGLISH}</think>"]
    assert language_consistency(prompts, responses) == [1, 0, None]
    assert language_consistency(prompts, responses, think_in="en") == [0, 1, 1]


def test_mixed_languages_are_found_within_a_script_and_across_scripts():
    responses = [f"<think>{ENGLISH} {ENGLISH} {GERMAN} {GERMAN} ja ja</think>", f"<think>{ENGLISH}我们检查</think>"]
    assert language_consistency([ENGLISH] * 2, responses) == [32 / 64, 16 / 20]


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("ja", "まず二つの数を足して、それから結果を確認します。"),
        ("zh", "我们先把这两个数加起来。然后检查结果是否正确。"),
        ("hi", "पहले हम दोनों संख्याओं को जोड़ते हैं और फिर परिणाम की जाँच करते हैं।"),
        ("th", "ก่อนอื่นเราบวกตัวเลขสองตัวแล้วตรวจสอบผลลัพธ์"),
    ],
)
def test_other_scripts_are_read_whole(code, text):
    assert language_consistency([""], [f"<think>{text}</think>"], think_in=code) == [1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"think_in": "english"}, "no language code"), ({"span": 0}, "span"), ({"detector": 1}, "function")],
)
def test_language_settings_are_checked(settings, message):
    with pytest.raises(ConfigError, match=message):
        traits_of(language_consistency).check(**{"think_in": None, "detector": None, "span": 1} | settings)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (rf"<think>{ENGLISH}</think>{ENGLISH} \boxed{{4}}", 1.1),
        (rf"<think>{GERMAN}</think>{ENGLISH} \boxed{{4}}", 1.0),
        (rf"<think>{ENGLISH}</think>{GERMAN} \boxed{{4}}", 1.0),
        (rf"<think></think>{ENGLISH} \boxed{{4}}", 1.0),
        (rf"<think>{ENGLISH}</think>{ENGLISH} \boxed{{5}}", 0.2),
        (rf"<think>{ENGLISH} \boxed{{4}}</think>{ENGLISH} It is 4", 0),
        (rf"{ENGLISH} \boxed{{4}}", 0),
    ],
)
def test_magistral_on_maths(response, expected):
    assert magistral_reward([ENGLISH], [response], [4]) == [pytest.approx(expected)]


def test_magistral_takes_a_time_out_for_a_wrong_answer():
    scores = magistral_reward([ENGLISH], [r"a</think>\boxed{9^{9^{9^9}}}"], [4], timeout=0.2)
    assert (scores, scores.notes) == ([0.1], ["timeout"])


def test_magistral_on_code_wants_a_named_language_and_every_test():
    good, bare = (f"<think>{ENGLISH}</think>{ENGLISH}\n```{name}\npass\n```" for name in ("python", ""))
    others = [{"tests": x} for x in (1.0, 0.9, 1.0, None)]
    scores = magistral_reward([ENGLISH] * 4, [good, good, bare, good], None, others, code_reward="tests")
    assert scores == [pytest.approx(1.1), pytest.approx(0.2), 0, None]
    with pytest.raises(ConfigError, match="Did you mean 'tests'"):
        magistral_reward([ENGLISH], [good], None, others[:1], code_reward="test")
    with pytest.raises(ConfigError, match="nothing to grade by"):
        magistral_reward([ENGLISH], [good])


@pytest.mark.parametrize(
    ("afterword", "actual", "expected"),
    [
        ("<reward>1, 0</reward>", (1, 0), 1),
        ("<reward>0, 1</reward>", (1, 0), 0),
        ("<reward>0 0</reward> no: <reward>r1: .5, r_2: -0.25</reward>", (1, 0), 0.625),
        ("<reward>900, 0</reward>", (1, 0), 0.5),
        ("<reward>0, 0.5</reward>", (None, 1), 0.5),
        ("<reward>1, 0, 1</reward>", (1, 0), 0),
        ("1, 0", (1, 0), 0),
        ("<reward>1, 0</reward>", (None, None), None),
    ],
)
def test_self_evaluation(afterword, actual, expected):
    assert self_evaluation([f"4<post-completion>{afterword}"], [dict(zip("ab", actual, strict=True))]) == [expected]


def test_a_prediction_counts_only_after_the_marker_and_for_the_rewards_chosen():
    responses, others = ["<reward>0</reward>", "<post-completion><reward>0</reward>"], [{"right": 1, "form": 0}] * 2
    scores = self_evaluation(responses, others, predicts=("form",))
    assert (scores, scores.notes) == ([0, 1], ["no_prediction", ""])
    with pytest.raises(ConfigError, match="Did you mean 'form'"):
        self_evaluation(responses, others, predicts=("from",))
    with pytest.raises(ConfigError, match="after the others"):
        self_evaluation(responses, [{}, {}])
