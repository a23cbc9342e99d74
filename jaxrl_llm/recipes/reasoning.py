"""DeepSeek-R1-Zero and DeepSeek-R1 (Guo et al. 2025, arXiv:2501.12948).

Qwen3 (Yang et al. 2025, arXiv:2505.09388): one model that thinks or does not, as the prompt's flag says.
"""

import re
from collections.abc import Iterator
from random import Random
from typing import Any

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.recipes.rows import DEMONSTRATION, Groups, Section, right_traces, row_of, whole_row
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards import think_format
from jaxrl_llm.rewards.judges.questions import as_text
from jaxrl_llm.rewards.response_text import answer_part, thinking_part

ACCURACY = {"reward": "math_answer"}  # unless a section names another
_GRPO = {"name": "grpo", "beta": 0.001}
_FORM = ("think_format", "language_consistency")
_SCORERS = ("rules", "helpfulness", "safety")


def r1_zero(recipe: Recipe, *, grpo: Section) -> None:
    """GRPO from the base model, with rewards for accuracy and format alone."""
    recipe.train("grpo", ACCURACY | grpo, reward=[{"name": "think_format", "answer_block": True}], method=_GRPO)


def r1(
    recipe: Recipe,
    *,
    cold_start: Section,
    reasoning: Section,
    rejection: Section,
    sft: Section,
    helpfulness: Section,
    safety: Section,
    general: Section,
    rules_first: Section | None = None,
    distill: Section | None = None,
    student: Any = None,
) -> None:
    """SFT on long traces; GRPO; SFT of the base model on the right samples of that; and GRPO on all prompts.

    The paper's last stage takes general prompts only towards its end: `rules_first` is its part before that. With
    `distill`, the `student` is tuned on the third stage's data.
    """
    if student is not None and distill is None:
        raise ConfigError("student is set, but distill is not. Set that too, or leave it out.")
    policy = recipe.train("cold_start", cold_start, method="sft")
    policy = recipe.train("reasoning", ACCURACY | reasoning, model=policy, reward=_FORM, method=_GRPO)
    traces = recipe.write("rejection", ACCURACY | rejection, right_traces, model=policy, like=DEMONSTRATION)
    policy = tuned = recipe.train("sft", sft, data=[traces], method="sft")
    helpful = recipe.train("helpfulness", helpfulness, model=tuned, method="reward_model")
    safe = recipe.train("safety", safety, model=tuned, method={"name": "reward_model", "loss": "logistic"})
    if rules_first is not None:
        policy = recipe.train("rules_first", ACCURACY | rules_first, model=policy, reward=_FORM, method=_GRPO)
    models = model_rewards(helpful, safe)
    recipe.train("general", ACCURACY | general, model=policy, reward=[*models, *_FORM], method=_GRPO)
    if distill is not None:
        recipe.train("distill", {"data": sft.get("data")} | distill, model=student, data=[traces], method="sft")


def model_rewards(helpful: str, safe: str) -> list[Section]:
    """Each scores its own rows. Helpfulness is of the answer alone, and safety of the thinking too."""
    return [*_on_its_rows("helpfulness", helpful, reads="answer"), *_on_its_rows("safety", safe, reads="response")]


def _check_scorers(scored_by: list[Any]) -> None:
    if wrong := [each for each in scored_by if each not in _SCORERS]:
        raise ConfigError(f"A row's scored_by is {wrong[0]!r}. Set it on every row, to one of: {', '.join(_SCORERS)}.")


@traits(check=_check_scorers)
def is_scored_by(scored_by: list[str], *, scorer: str) -> list[float]:
    """A reward for R1 to gate on: 1 on the rows whose column `scored_by` names this scorer."""
    return [float(each == scorer) for each in scored_by]


def _on_its_rows(scorer: str, model: str, reads: str) -> list[Section]:
    gate = {"name": "jaxrl_llm.recipes:is_scored_by", "scorer": scorer, "label": f"for_{scorer}", "weight": 0}
    return [gate, {"name": model, "label": scorer, "reads": reads, "gate": {"name": gate["label"], "otherwise": None}}]


THINK, NO_THINK, NO_THOUGHT = "/think", "/no_think", "<think>\n\n</think>\n\n"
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
    student: Any = None,
) -> None:
    """SFT on long traces; GRPO; SFT on that model's right samples and plain chat; and GRPO on all prompts.

    The `student` then imitates the result's samples, and matches its logits on samples of its own. The report does
    not say which way that KL runs; here it is the reverse one.
    """
    policy = recipe.train("cold_start", cold_start, method="sft")
    policy = recipe.train("reasoning", ACCURACY | reasoning, model=policy, method="grpo")
    thinking = recipe.write("rejection", ACCURACY | rejection, thinking_traces, model=policy, like=DEMONSTRATION)
    plain = recipe.write("chat", chat, without_thinking)
    policy = recipe.train("fusion", fusion, model=policy, data=[thinking, plain], method="sft")
    both = recipe.write("prompts", prompts, in_either_mode)
    obeys = "jaxrl_llm.recipes:follows_flag"
    teacher = recipe.train("general", general, model=policy, data=[both], reward=[obeys], method="grpo")
    if all(each is None for each in (teacher_samples, off_policy, on_policy, student)):
        return
    if teacher_samples is None or off_policy is None or on_policy is None:
        raise ConfigError("A student needs teacher_samples, off_policy and on_policy. Set all three, or leave all out.")
    shown = recipe.write("teacher_samples", teacher_samples, obedient, model=teacher, data=[both], like=DEMONSTRATION)
    student = recipe.train("off_policy", off_policy, model=student, data=[shown], method="sft")
    recipe.train("on_policy", on_policy, model=student, data=[both], reference=teacher, method=_ON_POLICY)


def _check_share(unflagged: float) -> None:
    if not 0 <= unflagged <= 1:
        raise ConfigError(f"unflagged is {unflagged}. It must be from 0 to 1.")


@traits(check=_check_share)
def thinking_traces(
    examples: list[Example],
    responses: Groups,
    truncated: Groups,
    rewards: Groups,
    random: Random,
    *,
    least: float = 1.0,
    unflagged: float = 0.2,
) -> Iterator[Row]:
    """A share of them is left `unflagged`, so that thinking is the default."""
    for row in right_traces(examples, responses, truncated, rewards, least=least):
        if thinking_part(row["completion"]):
            yield row if random.random() < unflagged else row | {"prompt": flagged(row["prompt"], THINK)}


def without_thinking(examples: list[Example]) -> Iterator[Row]:
    for example in examples:
        record = read_record(whole_row(example), "prompt", chat=True)
        if (reply := record.single()) is None:
            raise ConfigError(f"{example.where} has no response, such as a column 'completion' or 'messages'.")
        prompt = flagged(record.asked or example.prompt, NO_THINK)
        yield row_of(example, prompt=prompt, completion=NO_THOUGHT + answer_part(as_text(reply)))


def in_either_mode(examples: list[Example], random: Random) -> Iterator[Row]:
    for example in examples:
        yield example.row | {"prompt": flagged(example.prompt, random.choice((THINK, NO_THINK)))}


def obedient(examples: list[Example], responses: Groups, truncated: Groups) -> Iterator[Row]:
    """The responses that end, in the mode that was asked for."""
    for example, texts, cuts in zip(examples, responses, truncated, strict=True):
        for text in dict.fromkeys(text for text, cut in zip(texts, cuts, strict=True) if not cut):
            if follows_flag([example.prompt], [text])[0]:
                yield row_of(example, completion=text)


def follows_flag(prompts: list[Prompt], responses: list[str]) -> list[float]:
    """A reward: 1 for one think block, which is empty if and only if the prompt's last flag is /no_think.

    >>> follows_flag(["a /no_think", "a /no_think", "a /no_think b /think", "a"], ["<think></think>b", "b"] * 2)
    [1.0, 0.0, 0.0, 0.0]
    """

    def follows(prompt: Prompt, response: str) -> bool:
        flags = [THINK, *re.findall(rf"(?<!\S)(?:{THINK}|{NO_THINK})\b", as_text(prompt))]
        return bool(think_format([response])[0]) and bool(thinking_part(response)) == (flags[-1] == THINK)

    return list(map(float, map(follows, prompts, responses)))


def flagged(prompt: Prompt, flag: str) -> Prompt:
    """At the end of the user's last turn."""
    if isinstance(prompt, str):
        return f"{prompt} {flag}"
    last = max((place for place, turn in enumerate(prompt) if turn["role"] == "user"), default=0)
    return [turn | {"content": f"{turn['content']} {flag}"} if n == last else turn for n, turn in enumerate(prompt)]
