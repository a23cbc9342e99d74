"""One entry of the `reward` list: a function, and how the run is to call it and use its scores.

Whether the data has what the rewards take, found before weights load.
"""

import dataclasses
import difflib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import Part, PartSpec, run_check, spec_of
from jaxrl_llm.rewards.response_text import answer_part, thinking_part

LOGGERS = ("log_metric", "log_extra")
SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "responses", "truncated", "rivals", *LOGGERS)
IF_NAMED = ("group_ids", "other_scores", "judge", "response_steps", "episodes", "_records")  # not for `**kwargs`
READS: dict[str, Callable[[str], str]] = {"response": str, "answer": answer_part, "thinking": thinking_part}


@dataclasses.dataclass(frozen=True)
class Gate:
    """A reward is called only where an earlier one scored above a threshold.

    Attributes:
        name: The earlier reward's label.
        above: The threshold.
        otherwise: What it gives elsewhere: a number, `null`, or an earlier reward's label for that one's score.
    """

    name: str
    above: float = 0.0
    otherwise: float | str | None = 0.0

    @property
    def needs(self) -> list[str]:
        return [self.name, *([self.otherwise] if isinstance(self.otherwise, str) else [])]


@dataclasses.dataclass(frozen=True)
class Reward:
    name: str
    function: Part
    weight: float = 1.0
    gate: Gate | None = None
    reads: str = "response"
    threads: int | None = None
    separator: str = "\n"  # between a response's steps
    judge: Any = None  # its `at(policy, seed)` gives the judge
    model: Any = None  # the `RewardModel` whose method the function is
    cost: bool = False  # whether the method holds its score down, whatever its weight

    def __post_init__(self) -> None:
        wanted = self.spec.parameters
        problems = {
            f"has reads: {self.reads}. It must be one of: {', '.join(READS)}": self.reads not in READS,
            "scores steps, whose places in the response must hold. Leave reads, rivals and threads out": (
                self.stepwise and (self.reads != "response" or self.pairwise or self.threads)
            ),
            "runs on the mesh, in one call. Leave threads out": self.threads and self.on_mesh,
            f"has threads: {self.threads}. It must be 1 or more": self.threads is not None and self.threads < 1,
            "takes rivals, so it compares texts. Leave completion_ids, truncated, episodes and other_scores out": (
                self.pairwise and any(wanted[n].default is wanted[n].empty for n in wanted.keys() & _OF_SAMPLES)
            ),
        }
        for problem in filter(problems.get, problems):
            raise ConfigError(f"Reward {self.name} {problem}.")

    @functools.cached_property
    def spec(self) -> PartSpec:
        """Return what the function takes and what it says of itself."""
        return spec_of(self.function)

    @property
    def counts(self) -> bool:
        """Whether it bears on a response's reward. One that does not is only logged, or read by other rewards."""
        return self.weight != 0 or self.cost

    @property
    def lower_is_better(self) -> bool:
        return self.weight < 0 or self.cost

    @property
    def pairwise(self) -> bool:
        return "rivals" in self.spec.parameters

    @property
    def stepwise(self) -> bool:
        return "response_steps" in self.spec.parameters

    @property
    def on_mesh(self) -> bool:
        """Whether all hosts must call it together, with all the responses."""
        return self.model is not None or (self.judge is not None and self.judge.on_mesh)

    @property
    def in_background(self) -> bool:
        """A plain function stays on the main thread unless it says otherwise, since it may rely on signals."""
        asks_for_it = self.spec.is_async or self.threads or self.judge or self.spec.traits.parallel
        return not self.on_mesh and bool(asks_for_it)

    @property
    def settings(self) -> set[str]:
        """The parameters that no column fills: those that the user set, and the keyword-only ones with a default."""
        optional = (p for p in self.spec.parameters.values() if p.default is not p.empty)
        keyword_only = {p.name for p in optional if p.kind is p.KEYWORD_ONLY} - {*SUPPLIED, *IF_NAMED}
        return keyword_only | self.spec.bound.keys()

    def receives(self, names: Sequence[str], supplied: Sequence[str] = ()) -> list[str]:
        """Return those of `names` that it takes as inputs, and those of `supplied` that it names."""
        wanted = self.spec.parameters
        taken = names if self.spec.takes_anything else [name for name in names if name in wanted]
        settings = self.settings
        return [name for name in taken if name not in settings] + [name for name in supplied if name in wanted]


_OF_SAMPLES = {"completion_ids", "truncated", "other_scores", "episodes"}


def waves(rewards: Sequence[Reward]) -> list[list[Reward]]:
    """The rewards, in sets that can run at once when the sets before have."""
    depths: dict[str, int] = {}
    for reward in rewards:
        needs = reward.gate.needs if reward.gate else []
        if unknown := [name for name in needs if name not in depths]:
            earlier = f"Those before it: {', '.join(depths)}" if depths else "None is before it"
            raise ConfigError(f"Reward {reward.name}'s gate names {unknown[0]!r}. List that reward first. {earlier}.")
        needs = list(depths) if "other_scores" in reward.spec.parameters else needs
        depths[reward.name] = 1 + max((depths[name] for name in needs), default=-1)
    return [[reward for reward in rewards if depths[reward.name] == depth] for depth in sorted(set(depths.values()))]


def check_columns(rewards: Sequence[Reward], columns: list[str], prompt_column: str) -> None:
    for reward in rewards:
        for name in reward.receives([n for n in columns if n in SUPPLIED], [n for n in columns if n in IF_NAMED]):
            if not name == prompt_column == "prompts" and reward.model is None:
                raise ConfigError(
                    f"The data has a column {name!r}, but reward {reward.name} receives the run's own {name} "
                    f"under that name. Rename the column, as with data.rename: {{{name}: data_{name}}}."
                )
        for name in reward.spec.required:
            if name not in (*SUPPLIED, *IF_NAMED, *columns):
                raise ConfigError(
                    f"Reward {reward.name} takes {name!r}, which is neither a column nor supplied by the run. "
                    f"{suggest(name, [*columns, *SUPPLIED])} data.rename gives a column another name."
                )
        _check_settings(reward, columns)
        _check_spelling(reward, columns)


def _check_settings(reward: Reward, columns: list[str]) -> None:
    """Refuse a parameter that could be either a column or a setting, and say so when a setting hides a column."""
    unset = reward.spec.parameters
    for name in columns:
        parameter = unset.get(name)
        if parameter and parameter.default is not parameter.empty and name not in (*SUPPLIED, *IF_NAMED):
            looks_like_input = parameter.default is None
            if looks_like_input == (name in reward.settings):
                raise ConfigError(
                    f"Reward {reward.name} takes {name}={parameter.default!r}, and the data has a column {name!r}, so "
                    f"that could be a setting or an input. To make it a setting, set {name} in the reward's entry. "
                    f"To read the column, give the parameter no default, or the default None before any *."
                )
        if name in reward.settings:
            message = "Reward %s has a setting named %s, so it is not given the data's column of that name."
            logging.getLogger(__name__).warning(message, reward.name, name)


def _check_spelling(reward: Reward, columns: list[str]) -> None:
    """Refuse an optional input that nothing fills, if its name is nearly that of one which the reward does not take."""
    if reward.spec.traits.check:  # It knows which columns it needs.
        return
    wanted = reward.spec.parameters
    offered = [*columns, *SUPPLIED, *IF_NAMED]
    unused = [name for name in offered if name not in wanted]
    for name, parameter in wanted.items():
        if parameter.default is not None or name in offered or name in reward.settings:
            continue
        if near := difflib.get_close_matches(name, unused, n=1, cutoff=0.8):
            raise ConfigError(
                f"Reward {reward.name} takes {name!r}, which is neither a column nor supplied by the run, and so would "
                f"always be None. Did you mean {near[0]!r}? If it is a setting, set it in the reward's entry."
            )


def check_set(rewards: Sequence[Reward], examples: list[Example], columns: list[str]) -> None:
    """A column may be missing from a set that another reward serves. A reward's own `check` sees whole columns."""
    present = {*SUPPLIED, *IF_NAMED, *(name for example in examples for name in example.row)}
    lacking = [[name for name in reward.spec.required if name not in present] for reward in rewards]
    if rewards and all(lacking):
        raise ConfigError(
            f"Reward {rewards[0].name} takes {lacking[0][0]!r}, which {examples[0].where} and the rows "
            f"after it lack. {suggest(lacking[0][0], examples[0].row)}"
        )
    for reward in rewards:
        if reward.model and reward.model.gold not in (None, *columns):
            gold = reward.model.gold
            raise ConfigError(f"Reward {reward.name}'s gold is {gold!r}, which is no column. {suggest(gold, columns)}")
        if reward.spec.traits.check:
            columns_read = {name: [e.row.get(name) for e in examples] for name in reward.receives(columns)}
            run_check(reward.function, columns_read | {"prompts": [example.prompt for example in examples]})
