"""The recipe for Qwen3 (Yang et al. 2025, arXiv:2505.09388), in which a flag in the prompt turns thinking on or off."""

import re
from collections.abc import Iterator
from random import Random

from jaxrl_llm.config.values import Setting
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.recipes.r1 import ACCURACY
from jaxrl_llm.recipes.rows import DEMONSTRATION, Groups, complete_responses, right_traces, row_of, whole_row
from jaxrl_llm.recipes.sections import Section
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards import think_format
from jaxrl_llm.rewards.judges.questions import as_text
from jaxrl_llm.rewards.response_text import answer_part, thinking_part

THINK = "/think"
NO_THINK = "/no_think"
EMPTY_THINK_BLOCK = "<think>\n\n</think>\n\n"
_FLAG = re.compile(rf"(?<!\S)(?:{THINK}|{NO_THINK})\b")
_ON_POLICY = {"name": "distill", "on_policy": 1.0, "mix": 1.0}


def qwen3(
    recipe: Recipe,
    *,
    cold_start: Section,
    reasoning: Section,
    rejection: Section,
    chat: Section,
    fusion: Section,
    prompts: Section,
    general: Section,
    teacher_samples: Section | None = None,
    off_policy: Section | None = None,
    on_policy: Section | None = None,
    student: Setting = None,
) -> None:
    """Run SFT on long traces, GRPO, SFT on the result's correct samples and on plain chat, and GRPO on all prompts.

    The `student` is then fine-tuned on the final model's samples, and matches that model's logits on its own samples.
    The report does not give the direction of that KL divergence. This recipe uses the reverse KL.
    """
    policy = recipe.train("cold_start", cold_start, method="sft")
    policy = recipe.train("reasoning", ACCURACY | reasoning, model=policy, method="grpo")
    traces = recipe.write("rejection", ACCURACY | rejection, thinking_traces, model=policy, like=DEMONSTRATION)
    plain_chat = recipe.write("chat", chat, without_thinking)
    policy = recipe.train("fusion", fusion, model=policy, data=[traces, plain_chat], method="sft")
    flagged = recipe.write("prompts", prompts, in_either_mode)
    flag_reward = "jaxrl_llm.recipes:follows_flag"
    teacher = recipe.train("general", general, model=policy, data=[flagged], reward=[flag_reward], method="grpo")

    if all(setting is None for setting in (teacher_samples, off_policy, on_policy, student)):
        return
    if teacher_samples is None or off_policy is None or on_policy is None:
        raise ConfigError(
            "Distillation is only partly configured. A student needs teacher_samples, off_policy and on_policy. Set "
            "all three, or remove them and student."
        )
    samples = recipe.write(
        "teacher_samples", teacher_samples, flag_following, model=teacher, data=[flagged], like=DEMONSTRATION
    )
    student = recipe.train("off_policy", off_policy, model=student, data=[samples], method="sft")
    recipe.train("on_policy", on_policy, model=student, data=[flagged], reference=teacher, method=_ON_POLICY)


def _check_unflagged(unflagged: float) -> None:
    if not 0 <= unflagged <= 1:
        raise ConfigError(f"unflagged is {unflagged}, but it is a share of the traces. Set it from 0 to 1.")


@traits(check=_check_unflagged)
def thinking_traces(
    examples: list[Example],
    responses: Groups[str],
    truncated: Groups[bool],
    rewards: Groups[float],
    random: Random,
    *,
    least: float = 1.0,
    unflagged: float = 0.2,
) -> Iterator[Row]:
    """Yield the correct traces whose think block is not empty, with /think added to the prompt.

    A share `unflagged` of the prompts gets no flag, so that the model learns to think by default.
    """
    for row in right_traces(examples, responses, truncated, rewards, least=least):
        if thinking_part(row["completion"]):
            yield row if random.random() < unflagged else row | {"prompt": _with_flag(row["prompt"], THINK)}


def without_thinking(examples: list[Example]) -> Iterator[Row]:
    """Yield each chat with /no_think added to its prompt, and with an empty think block before its answer."""
    for example in examples:
        record = read_record(whole_row(example), "prompt", chat=True)
        response = record.single()
        if response is None:
            raise ConfigError(
                f"{example.where} has no response to train on. Give each row a column 'completion' or 'messages'."
            )
        prompt = _with_flag(record.asked or example.prompt, NO_THINK)
        yield row_of(example, prompt=prompt, completion=EMPTY_THINK_BLOCK + answer_part(as_text(response)))


def in_either_mode(examples: list[Example], random: Random) -> Iterator[Row]:
    """Yield each row with /think or /no_think, at random, added to its prompt."""
    for example in examples:
        yield example.row | {"prompt": _with_flag(example.prompt, random.choice((THINK, NO_THINK)))}


def flag_following(examples: list[Example], responses: Groups[str], truncated: Groups[bool]) -> Iterator[Row]:
    """Yield each distinct, complete response that is in the mode which its prompt asked for."""
    for example, texts, cuts in zip(examples, responses, truncated, strict=True):
        for text in complete_responses(texts, cuts):
            if _follows_flag(example.prompt, text):
                yield row_of(example, completion=text)


def follows_flag(prompts: list[Prompt], responses: list[str]) -> list[float]:
    """Return a reward of 1 for one think block that is empty if and only if the prompt's last flag is /no_think.

    >>> follows_flag(["a /no_think", "a /no_think", "a /no_think b /think", "a"], ["<think></think>b", "b"] * 2)
    [1.0, 0.0, 0.0, 0.0]
    """
    return [float(_follows_flag(prompt, response)) for prompt, response in zip(prompts, responses, strict=False)]


def _follows_flag(prompt: Prompt, response: str) -> bool:
    flags = _FLAG.findall(as_text(prompt))
    should_think = not flags or flags[-1] == THINK
    return bool(think_format([response])[0]) and bool(thinking_part(response)) == should_think


def _with_flag(prompt: Prompt, flag: str) -> Prompt:
    """Return the prompt with the flag appended to the user's last turn."""
    if isinstance(prompt, str):
        return f"{prompt} {flag}"
    last = max((index for index, turn in enumerate(prompt) if turn["role"] == "user"), default=0)
    return [turn | {"content": f"{turn['content']} {flag}"} if n == last else turn for n, turn in enumerate(prompt)]
