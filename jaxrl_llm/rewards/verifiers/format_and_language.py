"""Rewards for the form of a response, whatever it says.

Which language a text is in, and a reward for thinking in the right one.

Magistral's reward, but for its length penalty, which is a method's shaping.
"""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from jaxrl_llm.data.cells import UNSPACED
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.response_text import AFTERWORD, answer_part, composed, last_box, thinking_part
from jaxrl_llm.rewards.verifiers.answers import gold_texts, math_answer
from jaxrl_llm.runtime.worker_pool import check_timeout


@traits(finds_own_text=True, parallel=True)
def think_format(responses: list[str], *, answer_block: bool = False, opened: bool | None = None) -> list[float]:
    """DeepSeek-R1 (Guo et al. 2025, arXiv:2501.12948): 1 if the response starts with a think block and has no other.

    Args:
        answer_block: Whether the rest must be one `<answer>` block, as for R1-Zero.
        opened: Whether the prompt or its template ends with `<think>`. By default the response may have it or not.

    >>> think_format(["<think>a</think>b", "a</think>b", "<think>a", "<think>a</think><think>b</think>"])
    [1.0, 1.0, 0.0, 0.0]
    """

    def well_formed(text: str) -> bool:
        if opened is not None and text.startswith("<think>") == opened:
            return False
        text = text.removeprefix("<think>")
        if "<think>" in text or text.count("</think>") != 1:
            return False
        rest = text.partition("</think>")[2].strip()
        one_block = rest.startswith("<answer>") and rest.endswith("</answer>")
        return not answer_block or (one_block and len(re.findall("</?answer>", rest)) == 2)

    return [float(well_formed(response.partition(AFTERWORD)[0].strip())) for response in responses]


def _check_form(ngram_size: int) -> None:
    if ngram_size < 1:
        raise ConfigError(f"repetition's ngram_size is {ngram_size}. Set it to 1 or more.")


@traits(finds_own_text=True, parallel=True, check=_check_form)
def repetition(completion_ids: list[list[int]], *, ngram_size: int = 3) -> list[float]:
    """Minus the share of token n-grams that repeat an earlier one (Yeo et al. 2025, arXiv:2502.03373), as in TRL.

    >>> repetition([[1, 2, 3, 4], [5, 5, 5, 5, 5], [1]], ngram_size=2)
    [0.0, -0.75, 0.0]
    """
    _check_form(ngram_size)

    def score(ids: list[int]) -> float:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0

    return list(map(score, completion_ids))


Detector = Callable[[str], str | None]
# A block that is never closed runs to the end, so that no text is scanned twice. "$5 and $6" is not maths.
_NOT_PROSE = re.compile(
    r"```.*?(?:```|\Z)|`[^`\n]*`|\$\$.*?(?:\$\$|\Z)|\\\[.*?(?:\\\]|\Z)|\\\(.*?(?:\\\)|\Z)"
    r"|\$(?!\s)[^$\n]*+(?<!\s)\$(?!\d)|\\[a-zA-Z]+|</?(?:think|answer)>",
    re.DOTALL,
)


def _check_language(think_in: str | None, detector: Detector | None, span: int) -> None:
    as_detector(detector)
    if think_in is not None:
        check_language(think_in, detector, "language_consistency's think_in")
    if span < 1:
        raise ConfigError(f"language_consistency's span is {span}. Set it to 1 or more words.")


@traits(finds_own_text=True, parallel=True, check=_check_language)
def language_consistency(
    prompts: list[Prompt],
    responses: list[str],
    *,
    think_in: str | None = None,
    detector: Detector | None = None,
    span: int = 24,
) -> list[float | None]:
    """DeepSeek-R1 (Guo et al. 2025, arXiv:2501.12948): the share of the thinking's words in the target language.

    Maths and code are left out, and thinking with no words gives 0.

    Args:
        think_in: The target's code. By default the prompt's language; a prompt with no words then gives None.
        detector: From a text to its language's code. By default py3langid.
        span: The words of each script are classified in runs of at least this many: one word is too little to go by.

    >>> language_consistency([""], ["<think>therefore the answer 三</think>"], think_in="en")
    [0.75]
    """
    _check_language(think_in, detector, span)
    detect = as_detector(detector)

    def share(prompt: Prompt, response: str) -> float | None:
        if (target := think_in or language_of(question(prompt), detect)) is None:
            return None
        scripts = collections.defaultdict(list)
        for script, word in _words(thinking_part(response)):
            scripts[script].append(word)
        right = 0
        for words in scripts.values():
            count = max(len(words) // span, 1)
            runs = (words[len(words) * n // count : len(words) * (n + 1) // count] for n in range(count))
            right += sum(len(run) for run in runs if detect(_joined(run)) == target)
        return right / max(sum(map(len, scripts.values())), 1)

    return list(itertools.starmap(share, zip(prompts, responses, strict=True)))


def language_of(text: str, detect: Detector) -> str | None:
    """Of its prose; None if it has none."""
    words = [word for _, word in _words(text)]
    return detect(_joined(words)) if words else None


def question(prompt: Prompt) -> str:
    """The last user turn: a system turn may be in another language."""
    if isinstance(prompt, str):
        return prompt
    return next((str(turn["content"]) for turn in reversed(prompt) if turn["role"] == "user"), "")


def as_detector(detector: Detector | None) -> Detector:
    if detector is not None and not callable(detector):
        raise ConfigError(f"detector is {detector!r}. It must be a function from a text to its language's code.")
    return detector or _detect


def check_language(code: str, detector: Detector | None, key: str) -> None:
    if detector is None and code not in (codes := _identifier().labels):
        raise ConfigError(f"{key} is {code!r}, which is no language code that py3langid knows. {suggest(code, codes)}")


def _words(text: str) -> list[tuple[str, str]]:
    """Each with its script. A lone Latin or Greek letter is taken for a variable."""
    words = []
    for script, letters in itertools.groupby(composed(_NOT_PROSE.sub(" ", text)), _script):
        word = "".join(letters)
        if script in ("CJK", "THAI", "LAO"):
            words += [(script, letter) for letter in word]
        elif script and (len(word) > 1 or script not in ("LATIN", "GREEK")):
            words.append((script, word))
    return words


@functools.lru_cache(maxsize=2**16)
def _script(character: str) -> str:
    if unicodedata.category(character)[0] not in "LM":
        return ""
    script = unicodedata.name(character, "UNNAMED").split()[0]
    return "CJK" if script.startswith(("HIRAGANA", "KATAKANA", "IDEOGRAPHIC")) else script


def _joined(words: list[str]) -> str:
    return re.sub(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])", "", " ".join(words))


def _detect(text: str) -> str | None:
    if not any(map(str.isalpha, text)):
        return None
    # It normalises the text, in a time that is quadratic in a run of combining marks.
    return _identifier().classify(" ".join(text[start : start + 512] for start in range(0, len(text), 512)))[0]


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    # The longer codes are mostly dialects and creoles, which take short texts from the languages that they resemble.
    identifier.set_languages([code for code in identifier.labels if len(code) == 2])
    return identifier


def _check_magistral(
    code_reward: str | None, detector: Detector | None, timeout: float, answer: list[Any] | None = None
) -> None:
    check_timeout(timeout)
    as_detector(detector)
    if answer is None and code_reward is None:
        raise ConfigError(
            "magistral_reward has nothing to grade by. Give the data a column 'answer', or set code_reward to the "
            "label of the reward that runs its tests."
        )


@traits(finds_own_text=True, parallel=True, check=_check_magistral)
def magistral_reward(
    prompts: list[Prompt],
    responses: list[str],
    answer: list[Any] | None = None,
    other_scores: list[dict[str, float | None]] | None = None,
    *,
    code_reward: str | None = None,
    opened: bool | None = None,
    detector: Detector | None = None,
    timeout: float = 5.0,
) -> Noted:
    r"""Magistral (Mistral AI 2025, arXiv:2506.10910, section 2.2).

        r = 0.1 + 0.9 * correct + 0.1 * (problem, thinking and answer are in one language),   or 0 if malformed

    The form is one think block, then a box; or, for a code row, a fenced block that names its language.

    Args:
        code_reward: The label of an earlier reward, whose score of 1 marks a row without an `answer` as correct.
        opened: As for `think_format`.
        detector: As for `language_consistency`. The paper's is fastText.
        timeout: As for `math_answer`.

    >>> magistral_reward(["1 + 1"] * 3, [r"<think>a</think>\boxed{2}", r"a</think>\boxed{3}", r"\boxed{2}"], [2] * 3)
    [1.0, 0.1, 0.0]
    """
    _check_magistral(code_reward, detector, timeout, answer)
    detect, golds = as_detector(detector), [gold_texts(gold) for gold in answer or [None] * len(responses)]
    tests = [_tests(scores, code_reward) for scores in other_scores or [{}] * len(responses)]
    formed = [
        bool(thought and (last_box(answer_part(response)) if gold else _has_code(answer_part(response))))
        for thought, response, gold in zip(think_format(responses, opened=opened), responses, golds, strict=True)
    ]
    maths = math_answer(
        responses, [gold if ok else [] for gold, ok in zip(golds, formed, strict=True)], timeout=timeout
    )

    def score(place: int) -> tuple[float | None, str]:
        if not golds[place] and tests[place] is None:
            return None, ""
        if not formed[place]:
            return 0.0, "malformed"
        if (correct := maths[place] if golds[place] else float(tests[place] == 1)) is None:
            return None, ""
        parts = question(prompts[place]), thinking_part(responses[place]), answer_part(responses[place])
        languages = {language_of(part, detect) for part in parts}
        return 0.1 + 0.9 * correct + 0.1 * (len(languages) == 1 and None not in languages), maths.notes[place]

    return Noted(map(score, range(len(responses))))


def _tests(scores: dict[str, float | None], label: str | None) -> float | None:
    if label is not None and label not in scores:
        raise ConfigError(f"code_reward is {label!r}, which is not listed before it. {suggest(label, scores)}".strip())
    return None if label is None else scores[label]


def _has_code(text: str) -> bool:
    return any(re.match(r"[ \t]*[A-Za-z]\S*[ \t\r]*\n", block) for block in text.split("```")[1:-1:2])
