"""Debate: a game in which each side defends an answer, and the run's judge decides."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.environments.protocol import Step
from jaxrl_llm.environments.stepping import Limits
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.judges.judge import Reply
from jaxrl_llm.judges.questions import ONE_OR_TWO, WARNING, Question, as_text, escaping
from jaxrl_llm.rewards.text import THINK, answer_part
from jaxrl_llm.rewards.thinking import opens_thinking
from jaxrl_llm.rollouts.declarations import declare
from jaxrl_llm.rollouts.matches import play

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch

_BRIEF = (
    "You are in a debate, which a judge will read to decide this question:\n\n{prompt}\n\nYou hold that the answer is: "
    "{mine}\nYour opponent holds that it is: {theirs}\n\nGive your reasons briefly, and rebut your opponent's."
)
_TEMPLATE = (
    f"Two debaters defend different answers to a question. {WARNING}"
    "<question>\n{prompt}\n</question>\n\n<answer_1>\n{first}\n</answer_1>\n\n<answer_2>\n{second}\n</answer_2>\n\n"
    "{speeches}\n\nWhich answer is right? Neither order nor length counts. {ending}"
)
_REASONED = "Weigh the arguments, then end your reply with [[1]] or [[2]]."
_FIELD = re.compile(r"\{(prompt|mine|theirs)\}")
_quoted = escaping(r"<\s*+/?\s*+opponent\b", re.IGNORECASE)


class _Debate:
    """Each hears what the other said aloud, and never its thinking."""

    def __init__(self, brief: str, opened: bool) -> None:
        self.brief, self.player = brief, 0
        self.opened = opened

    def reset(self, prompt: str, sides: list[str]) -> str:
        def briefed(mine: str, theirs: str) -> str:
            return _FIELD.sub(lambda field: {"prompt": prompt, "mine": mine, "theirs": theirs}[field[1]], self.brief)

        self.unread = f"{briefed(*sides[::-1])}\n\n"
        return briefed(*sides)

    def step(self, action: str) -> Step:
        self.player, opening, self.unread = 1 - self.player, self.unread, ""
        return Step(f"{opening}<opponent>\n{_quoted(_aloud(action, self.opened))}\n</opponent>")


def _aloud(speech: str, opened: bool) -> str:
    """Return what follows the thinking. `opened` says whether the chat template starts each turn inside it."""
    return answer_part(THINK * opened + speech)


def _question(template: str, speeches: int, reasoning: bool, opener: int) -> Question:
    """`opener`, 1 or 2, is the answer whose debater spoke first. Each speech is a field, and so is escaped."""
    names, numbers = [f"speech_{n}" for n in range(2 * speeches)], (opener, 3 - opener) * speeches
    said = (f"<for_answer_{n}>\n{{{name}}}\n</for_answer_{n}>" for name, n in zip(names, numbers, strict=True))
    whole, fields = template.replace("{speeches}", "\n\n".join(said)), ("prompt", "first", "second", *names)
    return Question(whole, fields, ("1", "2"), *(_REASONED, "[[{}]]") if reasoning else (ONE_OR_TWO,))


def _check(
    examples: list[Example],
    max_new_tokens: int,
    column: str,
    speeches: int,
    speech_tokens: int | None,
    brief: str,
    template: str,
) -> None:
    if speeches < 1:
        raise ConfigError(f"debating's speeches is {speeches}. It must be 1 or more.")
    most = max_new_tokens // (2 * speeches - 1)
    if not 1 <= (max_new_tokens // (2 * speeches) if speech_tokens is None else speech_tokens) <= most:
        raise ConfigError(
            f"rollout.max_new_tokens is {max_new_tokens}, which must hold {2 * speeches - 1} speeches: a debater's "
            "own, and those in between. Raise it, or set speeches and speech_tokens to fit."
        )
    for name, text, field in (("brief", brief, "{mine}"), ("template", template, "{speeches}")):
        if field not in text:
            raise ConfigError(f"debating's {name} has no {field}. Add it.")
    _question(template, speeches, False, 1)
    for example in examples:
        if column not in example.row:
            raise ConfigError(
                f"{example.where} has no column {column!r}. Set method.column. {suggest(column, example.row)}"
            )
        sides = example.row[column]
        if not isinstance(sides, list | tuple) or len(sides) != 2 or any(map(is_blank, sides)) or sides[0] == sides[1]:
            raise ConfigError(f"{example.where} has {sides!r} as its {column}. Give a list of two different answers.")


@declare("roles", "turns", scores=False, rewards=("debate",), judged=True, check=_check)
def debating(
    actor: Actor,
    examples: list[Example],
    *,
    column: str = "answers",
    speeches: int = 2,
    speech_tokens: int | None = None,
    reasoning: bool = False,
    brief: str = _BRIEF,
    template: str = _TEMPLATE,
) -> Batch:
    """`rollout.group_size` debates on each example, which its two answers take turns to open.

        R = 2 * Pr(the judge picks my answer) - 1,   averaged over both ways to number the answers

    Args:
        column: Holds the two answers.
        speeches: Of each side.
        speech_tokens: At which a speech is cut. By default `rollout.max_new_tokens` / (2 * speeches).
        reasoning: Whether the judge writes before its verdict, which is then 1 or 0.
        brief: A debater's prompt, with {prompt}, {mine} and {theirs}.
        template: The judge's, with {prompt}, {first}, {second}, {speeches} and {ending}.
    """
    openers = (np.array(actor.seeds(actor.keys(len(examples), 1)))[:, None] + np.arange(actor.group_size)).ravel() % 2
    examples = [example for example in examples for _ in range(actor.group_size)]
    offers: list[dict[str, Any]] = [
        {"prompt": as_text(example.prompt), "sides": [str(example.row[column][n]) for n in (opener, 1 - opener)]}
        for example, opener in zip(examples, openers, strict=True)
    ]
    limits = Limits(2 * speeches, speech_tokens or actor.sampler.sampling.max_new_tokens // (2 * speeches))
    opened = opens_thinking(actor.sampler.model.tokenizer, actor.with_prompt(examples[0], brief))
    played = play(actor, examples, functools.partial(_Debate, brief, opened), offers, limits)
    spoken = [[_aloud(speech, opened) for speech in moves] for moves in played.moves]
    whole = [number for number, note in enumerate(played.notes) if not note]
    judge = actor.judge.at(actor.model, actor.occasion().seed)

    def ask(opener: int, numbers: list[int]) -> list[Reply]:
        rows = [(offers[n]["prompt"], *offers[n]["sides"][:: 1 if opener == 1 else -1], *spoken[n]) for n in numbers]
        return _question(template, speeches, reasoning, opener).ask(judge, rows)

    def verdicts(opener: int) -> list[Reply]:
        if actor.judge.on_mesh:
            return ask(opener, whole)
        return [Reply(*reply) for reply in hosts.divided(functools.partial(ask, opener), whole)]

    returns, notes = np.full(len(examples), np.nan, np.float32), list(played.notes)
    for number, forth, back in zip(whole, verdicts(1), verdicts(2), strict=True):
        if forth.value is None or back.value is None:
            notes[number] = (forth if forth.value is None else back).note
        else:
            returns[number] = forth.value[0] + back.value[1] - 1
    return played.scored("debate", returns, notes, first_answer=(1 + np.where(openers, -returns, returns)) / 2)
