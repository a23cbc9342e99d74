"""One policy on both sides of a game. docs/how-to/self-play.md is the reference.

Debate: a game in which each side defends an answer, and the run's judge decides.
"""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.data.transcripts import Step
from jaxrl_llm.errors import ConfigError, Error, TrainingError, printable, suggest, summary
from jaxrl_llm.parts import name_of, spec_of, traits
from jaxrl_llm.rewards.failures import is_responses_fault
from jaxrl_llm.rewards.judges.judge import Reply
from jaxrl_llm.rewards.judges.questions import ONE_OR_TWO, WARNING, Question, as_text, escaping
from jaxrl_llm.rewards.response_text import THINK, answer_part
from jaxrl_llm.rollouts.actor import opens_thinking
from jaxrl_llm.rollouts.batch import Batch, join
from jaxrl_llm.rollouts.builtin_environments import Game, KuhnPoker
from jaxrl_llm.rollouts.environment_pool import Crowd, Limits
from jaxrl_llm.rollouts.episodes import OFFERED, Dialogues, offer, stops_of
from jaxrl_llm.rollouts.tool_calls import awaited
from jaxrl_llm.runtime import hosts

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.data.transcripts import Observation
    from jaxrl_llm.rollouts.actor import Actor


class Matches(NamedTuple):
    """Game n has groups 2n and 2n + 1, each of one response: player 1's prompt differs from game to game."""

    batch: Batch  # not yet scored
    moves: list[list[str]]  # of both players, in order
    returns: np.ndarray  # [N] player 0's; NaN if the game failed through no player's move
    notes: list[str]  # why

    def scored(self, name: str, returns: np.ndarray, notes: list[str], **metrics: np.ndarray) -> Batch:
        """Player 1 gets minus player 0's `returns`. If the players kept a judge from deciding, both lose."""
        metrics |= {"first_player": returns, "moves": np.array(list(map(len, self.moves)))}
        both = np.stack([returns, 0.0 - returns], 1)
        if not np.isnan(returns).all():
            both[list(map(is_responses_fault, returns, notes))] = -_stake(returns)
        batch = self.batch.with_scores(**{name: both.reshape(-1, 1)})
        return batch.replace(
            notes={name: np.repeat(notes, 2)[:, None]}, metrics={key: np.repeat(x, 2) for key, x in metrics.items()}
        )


def _stake(returns: np.ndarray) -> float:
    """Return the most that any player lost, or 1 if that is more."""
    return float(np.nanmax(np.abs(returns), initial=1.0))


class _Tables(Crowd):
    def players(self, games: list[int]) -> dict[int, int]:
        def player(game: int) -> int:
            if (found := self.environments[game].player) not in (0, 1):
                raise ConfigError(f"The game's player is {found!r}. It must be 0 or 1.")
            return int(found)

        return self._each(player, dict.fromkeys(games))


def play(actor: Actor, examples: list[Example], make: Callable[[], Any], offers: list[Any], limits: Limits) -> Matches:
    """A game for each example, whose `reset` takes from its offer. A player who is out of tokens moves with no text."""
    games, tables = range(len(examples)), _Tables(make, range(len(examples)), limits)
    moves, returns, stop = [list[str]() for _ in games], np.zeros(len(games), np.float32), stops_of(_specimen(make))
    sides: list[Dialogues] = []
    forfeited: dict[int, int] = {}  # by game, the player whose move broke it
    try:
        seen = tables.reset(dict(enumerate(offers)))
        if any((turn := tables.players(list(seen))).values()):
            raise ConfigError("The game's player is 1 after reset. Player 0 is the one who moves first.")
        while turn or len(sides) < 2:
            player = min(turn.values(), default=len(sides))  # so player 1 starts once every game has its prompt
            now = [game for game in turn if turn[game] == player]
            if player == len(sides):
                prompts = _prompts(actor, examples, {game: seen[game] for game in now}, tables.failures)
                sides.append(Dialogues(actor, prompts, group_size=1, stop=stop, sampler=actor.sampler.dividing(2)))
                now = [game for game in now if game not in tables.failures]
            else:
                sides[player].tell({(game, 0): seen[game] for game in now})
            texts = sides[player].sample(np.isin(games, now)[:, None], limits.max_turn_tokens)
            for game in now:
                moves[game].append(texts.get((game, 0), ""))
            steps = tables.step({game: moves[game][-1] for game in now})
            forfeited |= {game: player for game in now if game not in steps}
            for game, step in steps.items():
                seen[game] = step.observation
                returns[game] += (step.reward or 0.0) * (-1 if player else 1)
            going = [game for game in steps if seen[game] is not None and len(moves[game]) < limits.max_turns]
            turn = {game: other for game, other in turn.items() if other != player} | tables.players(going)
    finally:
        tables.close()
    _report(list(tables.failures.values()), len(games))
    returns[list(tables.failures)] = np.nan
    stake = _stake(returns)
    for game, player in forfeited.items():
        returns[game] = stake if player else -stake
    notes = ["forfeit" if game in forfeited else "failed" * (game in tables.failures) for game in games]
    batch = join([_whole(side) for side in sides]).take(np.arange(2 * len(games)).reshape(2, -1).T.ravel())
    roles = np.indices(batch.keep.shape, np.int32)[0] % 2
    batch = batch.replace(group_ids=roles, extras=batch.extras | {"roles": roles})
    return Matches(batch, moves, returns, notes)


def _specimen(make: Callable[[], Any]) -> Any:
    """A game that says what all of them are like, already closed."""
    awaited(getattr(one := make(), "close", lambda: None)())
    return one


def _prompts(
    actor: Actor, examples: list[Example], seen: dict[int, Observation | None], failures: dict[int, str]
) -> list[Example]:
    """The data's stands in where a game gave none. One that is too long fails its game."""
    model, prompts, room = actor.sampler.model, list(examples), actor.prompt_room
    special = [re.escape(token.content) for token in model.tokenizer.added_tokens_decoder.values() if token.special]
    escape = escaping("|".join(special) or "(?!)")  # the opponent may have spelled one
    for game, prompt in seen.items():
        if prompt is None:
            continue
        safe = escape(prompt) if isinstance(prompt, str) else [m | {"content": escape(m["content"])} for m in prompt]
        if len((example := actor.with_prompt(examples[game], safe)).ids) > room:
            failures[game] = f"a prompt of over {room} tokens, the limit of the context or data.max_prompt_tokens"
        else:
            prompts[game] = example
    return prompts


def _whole(side: Dialogues) -> Batch:
    """With all of a player's moves as its text."""
    said = ([m["content"] for m in messages if m["role"] == "assistant"] for messages in side.messages.values())
    return side.batch().replace(responses=[["\n\n".join(texts)] for texts in said])


def _report(causes: list[str], games: int) -> None:
    if len(causes) == games > 1:
        raise TrainingError(f"All {games} games of a step failed, the last with {printable(causes[-1])}.")
    for cause in causes:
        _warn(printable(cause))


@functools.lru_cache(maxsize=1024)
def _warn(cause: str) -> None:
    logging.getLogger(__name__).warning("A game failed with %s. If a move caused that, its player loses.", cause)


def _check_matches(
    examples: list[Example], game: Any, max_turns: int, max_turn_tokens: int | None, timeout: float
) -> None:
    Limits(max_turns, max_turn_tokens, timeout=timeout)
    if not callable(make := game or KuhnPoker):
        raise ConfigError(
            f"game is {game!r}, but each match needs its own. Give a class, or a function that makes one."
        )
    try:
        one = _specimen(make)
    except Error:
        raise
    except Exception as error:  # the user's code
        raise ConfigError(f"The game {name_of(make)} could not be made ({summary(error)}).") from error
    if not isinstance(one, Game):
        raise ConfigError(f"game is {name_of(make)}, which made {one!r}. That must have player, reset and step.")
    for name in set(spec_of(one.reset).required) - set(OFFERED):
        for example in (example for example in examples if name not in example.row):
            raise ConfigError(f"The game takes {name!r}, which {example.where} lacks. {suggest(name, example.row)}")


@traits(standard_ranges=True, gives=("roles", "turns"), scores=False, own_rewards=("game",), check=_check_matches)
def both_sides(
    actor: Actor,
    examples: list[Example],
    *,
    game: Any = None,
    max_turns: int = 50,
    max_turn_tokens: int | None = None,
    timeout: float = 60.0,
) -> Batch:
    """`rollout.group_size` games for each example. Each player's moves are one response, whose role is the player.

    Args:
        game: Makes a `Game`. By default `KuhnPoker`.
        max_turns: Moves of both players, after which a game ends with the rewards so far.
        max_turn_tokens: Of one move. `rollout.max_new_tokens` bounds all that a player writes and is told.
        timeout: Seconds for one `reset` or `step`. A move on which the game raises or runs over loses.
    """
    examples = [example for example in examples for _ in range(actor.group_size)]
    offers = list(map(offer, examples, actor.seeds(actor.keys(len(examples), 1))))
    played = play(actor, examples, game or KuhnPoker, offers, Limits(max_turns, max_turn_tokens, timeout=timeout))
    return played.scored("game", played.returns, played.notes)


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


def _check_debates(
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


@traits(
    standard_ranges=True,
    gives=("roles", "turns"),
    scores=False,
    own_rewards=("debate",),
    asks_judge=True,
    check=_check_debates,
)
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
