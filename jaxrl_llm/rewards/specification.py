"""The record that describes one reward of a run, and the checks of the rewards against the data.

A `Reward` is one entry of the config's `reward` list: a function, how to call it, and how to use its scores. A reward
function's parameters are filled by name, from the data's columns and from the values that the run supplies. The checks
here run before any weights load.
"""

import dataclasses
import difflib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jaxrl_llm.data.dataset_summary import summary_of
from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import Part, PartSpec, run_check, spec_of
from jaxrl_llm.rewards.judges.judge import JudgeProvider
from jaxrl_llm.rewards.response_text import answer_part, thinking_part

if TYPE_CHECKING:
    from jaxrl_llm.rewards.reward_model import RewardModel

LOGGERS = ("log_metric", "log_extra")
# The run supplies these arguments to a reward that names them or has `**kwargs`.
SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "responses", "truncated", "rivals", *LOGGERS)
# The run supplies these arguments only to a reward that names them.
SUPPLIED_IF_NAMED = ("group_ids", "other_scores", "judge", "response_steps", "episodes", "environments", "_records")
# For each value of `reads`, the function that returns that part of a response.
READS: dict[str, Callable[[str], str]] = {"response": str, "answer": answer_part, "thinking": thinking_part}

_RUN_ARGUMENTS = (*SUPPLIED, *SUPPLIED_IF_NAMED)
# These arguments describe one sampled response, so a pairwise reward, which compares two texts, cannot require them.
_SINGLE_RESPONSE_ARGUMENTS = {"completion_ids", "truncated", "other_scores", "episodes", "environments"}


@dataclasses.dataclass(frozen=True)
class Gate:
    """A condition on a reward: it is called only for the responses that an earlier reward scored above a threshold.

    Attributes:
        name: The earlier reward's label.
        above: The threshold.
        otherwise: The other responses' score: a number, `null`, or an earlier reward's label to use that reward's.
    """

    name: str
    above: float = 0.0
    otherwise: float | str | None = 0.0

    @property
    def needs(self) -> list[str]:
        """Return the labels of the rewards that the gate reads."""
        return [self.name, self.otherwise] if isinstance(self.otherwise, str) else [self.name]


@dataclasses.dataclass(frozen=True)
class Reward:
    """A reward function, and how a run calls it and uses its scores.

    Attributes:
        name: The reward's label, in metrics and messages.
        function: The reward function.
        weight: The weight of its score in a response's total reward.
        gate: The condition under which it is called for a response.
        reads: The part of a response that it is given, as a key of `READS`.
        threads: The number of background threads among which a host's groups are split.
        separator: The text between a response's steps.
        judge: What provides the judge, if the function takes one.
        model: The reward model, if the function is a reward model's.
        cost: Whether the method treats the score as a cost to hold down, whatever its weight.
    """

    name: str
    function: Part
    weight: float = 1.0
    gate: Gate | None = None
    reads: str = "response"
    threads: int | None = None
    separator: str = "\n"
    judge: JudgeProvider | None = None
    model: "RewardModel | None" = None
    cost: bool = False

    def __post_init__(self) -> None:
        if self.reads not in READS:
            raise ConfigError(f"Reward {self.name} has reads: {self.reads}. It must be one of: {', '.join(READS)}.")
        if self.stepwise and (self.reads != "response" or self.pairwise or self.threads):
            raise ConfigError(
                f"Reward {self.name} scores steps, and each score must map to a position in the whole response. "
                "Leave reads, rivals and threads out."
            )
        if self.threads and self.on_mesh:
            raise ConfigError(
                f"Reward {self.name} has threads: {self.threads}, but it runs on the mesh, in one call. "
                "Leave threads out."
            )
        if self.threads is not None and self.threads < 1:
            raise ConfigError(f"Reward {self.name} has threads: {self.threads}. It must be 1 or more.")
        if self.pairwise and _SINGLE_RESPONSE_ARGUMENTS.intersection(self.spec.required):
            raise ConfigError(
                f"Reward {self.name} takes rivals, so it compares texts and is not told how they were sampled. "
                "Leave completion_ids, truncated, episodes and other_scores out of its parameters."
            )

    @functools.cached_property
    def spec(self) -> PartSpec:
        """Return the function's parameters and traits."""
        return spec_of(self.function)

    @property
    def counts(self) -> bool:
        """Return whether the score affects a response's reward. If not, it is only logged or read by other rewards."""
        return self.weight != 0 or self.cost

    @property
    def lower_is_better(self) -> bool:
        """Return whether the score is a penalty or a cost."""
        return self.weight < 0 or self.cost

    @property
    def pairwise(self) -> bool:
        """Return whether the reward compares each response with an opponent, which it receives in `rivals`."""
        return "rivals" in self.spec.parameters

    @property
    def stepwise(self) -> bool:
        """Return whether this is a process reward, which scores each step of a response."""
        return "response_steps" in self.spec.parameters

    @property
    def on_mesh(self) -> bool:
        """Return whether all hosts must call the reward together, with all the responses."""
        return self.model is not None or (self.judge is not None and self.judge.on_mesh)

    @property
    def in_background(self) -> bool:
        """Return whether the reward runs on background threads.

        A plain function stays on the main thread unless it opts in, because it may rely on signals.
        """
        opts_in = self.spec.is_async or self.threads or self.judge or self.spec.traits.parallel
        return not self.on_mesh and bool(opts_in)

    @property
    def settings(self) -> set[str]:
        """Return the parameters that no column fills: those that the user set, and keyword-only ones with a default."""
        parameters = self.spec.parameters
        keyword_only = {name for name in self.spec.defaults if parameters[name].kind is parameters[name].KEYWORD_ONLY}
        return keyword_only.difference(_RUN_ARGUMENTS) | self.spec.bound.keys()

    def receives(self, names: Sequence[str], supplied: Sequence[str] = ()) -> list[str]:
        """Return the `names` that the function takes as inputs, then the `supplied` that it names explicitly."""
        parameters = self.spec.parameters
        settings = self.settings
        taken = [name for name in names if self.spec.takes_anything or name in parameters]
        return [name for name in taken if name not in settings] + [name for name in supplied if name in parameters]


def reward_stages(rewards: Sequence[Reward]) -> list[list[Reward]]:
    """Return the rewards in stages. A stage's rewards can run concurrently, once the earlier stages have finished."""
    stage_of: dict[str, int] = {}
    for reward in rewards:
        dependencies = reward.gate.needs if reward.gate else []
        for name in dependencies:
            if name not in stage_of:
                earlier = f"The earlier rewards are: {', '.join(stage_of)}" if stage_of else "No reward is earlier"
                raise ConfigError(
                    f"Reward {reward.name}'s gate names {name!r}, which is not an earlier reward. "
                    f"List that reward first. {earlier}."
                )
        if "other_scores" in reward.spec.parameters:
            dependencies = list(stage_of)
        stage_of[reward.name] = 1 + max((stage_of[name] for name in dependencies), default=-1)
    stages = sorted(set(stage_of.values()))
    return [[reward for reward in rewards if stage_of[reward.name] == stage] for stage in stages]


def check_columns(rewards: Sequence[Reward], columns: list[str], prompt_column: str) -> None:
    """Raise `ConfigError` if a reward's parameter cannot be filled, or could be filled in two ways."""
    for reward in rewards:
        _check_name_clashes(reward, columns, prompt_column)
        for name in reward.spec.required:
            if name not in (*_RUN_ARGUMENTS, *columns):
                raise ConfigError(
                    f"Reward {reward.name} takes {name!r}, which is neither a column nor supplied by the run. "
                    f"{suggest(name, [*columns, *SUPPLIED])} Use data.rename to give a column another name. "
                    f"If {name} is a setting, set it in the reward's entry."
                )
        _check_settings(reward, columns)
        _check_spelling(reward, columns)


def check_dataset(rewards: Sequence[Reward], examples: Sequence[Example], columns: list[str]) -> None:
    """Raise `ConfigError` if no reward can score this dataset, and run each reward's own check on whole columns.

    A dataset may lack one reward's columns, as long as another reward can score it.
    """
    present = {*summary_of(examples).columns, *_RUN_ARGUMENTS}
    missing_by_reward = [[name for name in reward.spec.required if name not in present] for reward in rewards]
    if rewards and all(missing_by_reward):
        missing = missing_by_reward[0][0]
        raise ConfigError(
            f"Reward {rewards[0].name} takes {missing!r}, which {examples[0].where} and the rows "
            f"after it lack. {suggest(missing, examples[0].row)}"
        )
    for reward in rewards:
        gold = reward.model.gold if reward.model else None
        if gold is not None and gold not in columns:
            raise ConfigError(
                f"Reward {reward.name}'s gold is {gold!r}, which is not a column of the data. {suggest(gold, columns)}"
            )
        if reward.spec.traits.check:
            check = spec_of(reward.spec.traits.check)
            # Reading a column reads every row, so only the columns that the check takes are read.
            taken = [name for name in reward.receives(columns) if check.takes_anything or name in check.parameters]
            values = {name: [example.row.get(name) for example in examples] for name in taken}
            if check.takes_anything or "prompts" in check.parameters:
                values["prompts"] = [example.prompt for example in examples]
            run_check(reward.function, values)


def _check_name_clashes(reward: Reward, columns: list[str], prompt_column: str) -> None:
    """Raise `ConfigError` if a column has the name of an argument that the run supplies to the reward."""
    if reward.model is not None:
        return
    clashes = reward.receives(
        [name for name in columns if name in SUPPLIED], [name for name in columns if name in SUPPLIED_IF_NAMED]
    )
    for name in clashes:
        is_prompt_column = name == "prompts" and prompt_column == "prompts"
        if not is_prompt_column:
            raise ConfigError(
                f"The data has a column {name!r}, but reward {reward.name} receives the run's own {name} "
                f"under that name. Rename the column, as with data.rename: {{{name}: data_{name}}}."
            )


def _check_settings(reward: Reward, columns: list[str]) -> None:
    """Raise `ConfigError` if a parameter could be either a column or a setting. Warn if a setting hides a column."""
    defaults = reward.spec.defaults
    for name in columns:
        is_setting = name in reward.settings
        if name in defaults and name not in _RUN_ARGUMENTS:
            looks_like_input = defaults[name] is None
            if looks_like_input == is_setting:
                raise ConfigError(
                    f"Reward {reward.name} takes {name}={defaults[name]!r}, and the data has a column {name!r}, so "
                    f"that could be a setting or an input. To make it a setting, set {name} in the reward's entry. "
                    f"To read the column, give the parameter no default, or the default None before any *."
                )
        if is_setting:
            message = "Reward %s has a setting named %s, so it is not given the data's column of that name."
            logging.getLogger(__name__).warning(message, reward.name, name)


def _check_spelling(reward: Reward, columns: list[str]) -> None:
    """Raise `ConfigError` if nothing fills an optional input, and its name looks like a typo for an unused one."""
    if reward.spec.traits.check:  # A reward with its own check knows which columns it needs.
        return
    parameters = reward.spec.parameters
    offered = [*columns, *_RUN_ARGUMENTS]
    unused = [name for name in offered if name not in parameters]
    for name, parameter in parameters.items():
        if parameter.default is not None or name in offered or name in reward.settings:
            continue
        similar = difflib.get_close_matches(name, unused, n=1, cutoff=0.8)
        if similar:
            raise ConfigError(
                f"Reward {reward.name} takes {name!r}, which is neither a column nor supplied by the run, and so would "
                f"always be None. Did you mean {similar[0]!r}? If it is a setting, set it in the reward's entry."
            )
