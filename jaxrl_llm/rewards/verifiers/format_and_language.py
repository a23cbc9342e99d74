"""Rewards for the form of a response: its think block, how much it repeats itself, and the language that it is in.

`magistral_reward` combines format, correctness and language as Magistral does. Magistral's length penalty is not here,
because a method applies it as reward shaping.
"""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jaxrl_llm.data.cells import UNSPACED
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.response_text import POST_COMPLETION, answer_part, last_box, normalize_unicode, thinking_part
from jaxrl_llm.rewards.verifiers.answers import gold_texts, math_answer
from jaxrl_llm.runtime.worker_pool import check_timeout

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

Detector = Callable[[str], str | None]  # A function from a text to its language's code, or None.

_DETECTOR_CHUNK = 512  # In characters.
# This matches code, maths and tags. A block that is never closed runs to the end of the text, so that no text is
# scanned twice. "$5 and $6" does not count as maths.
_NOT_PROSE = re.compile(
    r"```.*?(?:```|\Z)|`[^`\n]*`|\$\$.*?(?:\$\$|\Z)|\\\[.*?(?:\\\]|\Z)|\\\(.*?(?:\\\)|\Z)"
    r"|\$(?!\s)[^$\n]*+(?<!\s)\$(?!\d)|\\[a-zA-Z]+|</?(?:think|answer)>",
    re.DOTALL,
)


@traits(finds_own_text=True, parallel=True)
def think_format(responses: list[str], *, answer_block: bool = False, opened: bool | None = None) -> list[float]:
    """Return 1 if the response starts with a think block and has no other.

    This is the format reward of DeepSeek-R1 (Guo et al. 2025, arXiv:2501.12948).

    Args:
        answer_block: Whether the rest of the response must be one `<answer>` block, as for R1-Zero.
        opened: Whether the prompt or its template ends with `<think>`. By default the opening tag is optional.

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

    return [float(well_formed(response.partition(POST_COMPLETION)[0].strip())) for response in responses]


def _check_repetition(ngram_size: int) -> None:
    if ngram_size < 1:
        raise ConfigError(f"repetition's ngram_size is {ngram_size}, but an n-gram needs a token. Set it to 1 or more.")


@traits(finds_own_text=True, parallel=True, check=_check_repetition)
def repetition(completion_ids: list[list[int]], *, ngram_size: int = 3) -> list[float]:
    """Return minus the share of token n-grams that repeat an earlier n-gram.

    This is the repetition penalty of Yeo et al. 2025 (arXiv:2502.03373), as TRL computes it.

    >>> repetition([[1, 2, 3, 4], [5, 5, 5, 5, 5], [1]], ngram_size=2)
    [0.0, -0.75, 0.0]
    """
    _check_repetition(ngram_size)

    def score(ids: list[int]) -> float:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0

    return list(map(score, completion_ids))


def _check_language_consistency(think_in: str | None, detector: Detector | None, span: int) -> None:
    as_detector(detector)
    if think_in is not None:
        check_language(think_in, detector, "language_consistency's think_in")
    if span < 1:
        raise ConfigError(f"language_consistency's span is {span}, which covers no word. Set it to 1 or more words.")


@traits(finds_own_text=True, parallel=True, check=_check_language_consistency)
def language_consistency(
    prompts: list[Prompt],
    responses: list[str],
    *,
    think_in: str | None = None,
    detector: Detector | None = None,
    span: int = 24,
) -> list[float | None]:
    """Return the share of the thinking's words that are in the target language.

    This is the language consistency reward of DeepSeek-R1 (Guo et al. 2025, arXiv:2501.12948). Maths and code are left
    out, and thinking that has no words gives 0.

    Args:
        think_in: The target language's code. The default is the prompt's language, and a prompt that has no words then
            gives None.
        detector: A function from a text to its language's code. The default is py3langid.
        span: The words of each script are classified in chunks of at least this many, because a single word is too
            little to identify a language.

    >>> language_consistency([""], ["<think>therefore the answer 三</think>"], think_in="en")
    [0.75]
    """
    _check_language_consistency(think_in, detector, span)
    detect = as_detector(detector)

    def share(prompt: Prompt, response: str) -> float | None:
        target = think_in or _language_of(_last_user_turn(prompt), detect)
        if target is None:
            return None
        words_by_script = collections.defaultdict(list)
        for script, word in _words_with_scripts(thinking_part(response)):
            words_by_script[script].append(word)
        in_target = 0
        total = 0
        for words in words_by_script.values():
            in_target += sum(len(chunk) for chunk in _even_chunks(words, span) if detect(_join_words(chunk)) == target)
            total += len(words)
        return in_target / max(total, 1)

    return [share(prompt, response) for prompt, response in zip(prompts, responses, strict=True)]


def _check_magistral(
    code_reward: str | None, detector: Detector | None, timeout: float, answer: Sequence[object] | None = None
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
    answer: Sequence[object] | None = None,
    other_scores: list[dict[str, float | None]] | None = None,
    *,
    code_reward: str | None = None,
    opened: bool | None = None,
    detector: Detector | None = None,
    timeout: float = 5.0,
) -> Noted:
    r"""Return the reward of Magistral (Mistral AI 2025, arXiv:2506.10910, section 2.2).

        r = 0.1 + 0.9 * correct + 0.1 * (problem, thinking and answer are in one language),   or 0 if malformed

    A well-formed response has one think block and then a boxed answer. For a code row, a fenced block that names its
    language takes the place of the box.

    Args:
        code_reward: The label of an earlier reward, whose score of 1 marks a row without an `answer` as correct.
        opened: As for `think_format`.
        detector: As for `language_consistency`. The paper uses fastText.
        timeout: As for `math_answer`.

    >>> magistral_reward(["1 + 1"] * 3, [r"<think>a</think>\boxed{2}", r"a</think>\boxed{3}", r"\boxed{2}"], [2] * 3)
    [1.0, 0.1, 0.0]
    """
    _check_magistral(code_reward, detector, timeout, answer)
    detect = as_detector(detector)
    golds = [gold_texts(cell) for cell in answer or [None] * len(responses)]
    code_scores = [_code_score(scores, code_reward) for scores in other_scores or [{}] * len(responses)]

    well_formed = []
    for has_thinking, response, gold in zip(think_format(responses, opened=opened), responses, golds, strict=True):
        find_answer = last_box if gold else _has_code_block
        well_formed.append(bool(has_thinking and find_answer(answer_part(response))))
    # A malformed response is given no gold answer, so that it costs no call to math-verify.
    golds_to_check = [gold if is_well_formed else [] for gold, is_well_formed in zip(golds, well_formed, strict=True)]
    math_scores = math_answer(responses, golds_to_check, timeout=timeout)

    def score(index: int) -> Score:
        if not golds[index] and code_scores[index] is None:
            return None, ""
        if not well_formed[index]:
            return 0.0, "malformed"
        correct = math_scores[index] if golds[index] else float(code_scores[index] == 1)
        if correct is None:
            return None, ""
        parts = (_last_user_turn(prompts[index]), thinking_part(responses[index]), answer_part(responses[index]))
        languages = {_language_of(part, detect) for part in parts}
        one_language = len(languages) == 1 and None not in languages
        return 0.1 + 0.9 * correct + 0.1 * one_language, math_scores.notes[index]

    return Noted(map(score, range(len(responses))))


def as_detector(detector: Detector | None) -> Detector:
    """Return the user's language detector, or py3langid if there is none."""
    if detector is not None and not callable(detector):
        raise ConfigError(
            f"detector is {detector!r}, which cannot be called. It must be a function from a text to its language's "
            "code."
        )
    return detector or _detect_with_py3langid


def check_language(code: str, detector: Detector | None, key: str) -> None:
    """Raise `ConfigError`, naming the setting `key`, if the default detector is in use and never returns `code`."""
    if detector is not None:
        return
    codes = _identifier().labels
    if code not in codes:
        raise ConfigError(f"{key} is {code!r}, which is no language code that py3langid knows. {suggest(code, codes)}")


def _language_of(text: str, detect: Detector) -> str | None:
    """Return the language of the text's prose, or None if it has no prose."""
    words = [word for _, word in _words_with_scripts(text)]
    return detect(_join_words(words)) if words else None


def _last_user_turn(prompt: Prompt) -> str:
    """Return the text that sets a prompt's language. A system turn may be in another language."""
    if isinstance(prompt, str):
        return prompt
    return next((str(turn["content"]) for turn in reversed(prompt) if turn["role"] == "user"), "")


def _even_chunks(words: list[str], min_size: int) -> list[list[str]]:
    """Split the words into as many chunks of nearly equal size as can have `min_size` words, and at least one."""
    count = max(len(words) // min_size, 1)
    bounds = [len(words) * index // count for index in range(count + 1)]
    return [words[start:end] for start, end in itertools.pairwise(bounds)]


def _words_with_scripts(text: str) -> list[tuple[str, str]]:
    """Return the script and the text of each word of prose.

    In a script that has no spaces, each character counts as a word. A lone Latin or Greek letter is taken for a
    variable, and is left out.
    """
    words = []
    for script, letters in itertools.groupby(normalize_unicode(_NOT_PROSE.sub(" ", text)), _script):
        word = "".join(letters)
        if script in ("CJK", "THAI", "LAO"):
            words += [(script, letter) for letter in word]
        elif script and (len(word) > 1 or script not in ("LATIN", "GREEK")):
            words.append((script, word))
    return words


@functools.lru_cache(maxsize=2**16)
def _script(character: str) -> str:
    """Return the script of a letter or mark, such as "LATIN", or "" for any other character. Kana count as "CJK"."""
    if unicodedata.category(character)[0] not in "LM":
        return ""
    script = unicodedata.name(character, "UNNAMED").split()[0]
    return "CJK" if script.startswith(("HIRAGANA", "KATAKANA", "IDEOGRAPHIC")) else script


def _join_words(words: list[str]) -> str:
    """Join words with spaces, except between the characters of a script that has no spaces."""
    return re.sub(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])", "", " ".join(words))


def _detect_with_py3langid(text: str) -> str | None:
    if not any(map(str.isalpha, text)):
        return None
    # py3langid normalises the text, which takes quadratic time in a run of combining marks. Spaces break up such runs.
    chunks = (text[start : start + _DETECTOR_CHUNK] for start in range(0, len(text), _DETECTOR_CHUNK))
    return _identifier().classify(" ".join(chunks))[0]


@functools.cache
def _identifier() -> "LanguageIdentifier":
    """Return py3langid's model, limited to the languages that have two-letter codes."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    # The longer codes are mostly dialects and creoles, which take short texts from the languages that they resemble.
    identifier.set_languages([code for code in identifier.labels if len(code) == 2])
    return identifier


def _code_score(scores: dict[str, float | None], code_reward: str | None) -> float | None:
    """Return the score that the reward labelled `code_reward` gave, or None if there is no such setting."""
    if code_reward is None:
        return None
    if code_reward not in scores:
        raise ConfigError(
            f"magistral_reward's code_reward is {code_reward!r}, but no reward with that label is listed before "
            f"magistral_reward. {suggest(code_reward, scores)}".strip()
        )
    return scores[code_reward]


def _has_code_block(text: str) -> bool:
    """Return whether the text has a closed code block whose fence names a language."""
    return any(re.match(r"[ \t]*[A-Za-z]\S*[ \t\r]*\n", block) for block in text.split("```")[1:-1:2])
