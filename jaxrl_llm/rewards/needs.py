"""Whether the data has what the rewards take, found before weights load."""

import difflib
import inspect
import logging
from collections.abc import Callable, Sequence

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import call, parameters, required, unbind
from jaxrl_llm.rewards.entries import IF_NAMED, SUPPLIED, Reward


def check_columns(rewards: Sequence[Reward], columns: list[str], prompt_column: str) -> None:
    for reward in rewards:
        for name in reward.receives([n for n in columns if n in SUPPLIED], [n for n in columns if n in IF_NAMED]):
            if not name == prompt_column == "prompts" and reward.model is None:
                raise ConfigError(
                    f"The data has a column {name!r}, but reward {reward.name} receives the run's own {name} "
                    f"under that name. Rename the column, as with data.rename: {{{name}: data_{name}}}."
                )
        for name in required(reward.function):
            if name not in (*SUPPLIED, *IF_NAMED, *columns):
                raise ConfigError(
                    f"Reward {reward.name} takes {name!r}, which is neither a column nor supplied by the run. "
                    f"{suggest(name, [*columns, *SUPPLIED])} data.rename gives a column another name."
                )
        _check_settings(reward, columns)
        _check_spelling(reward, columns)


def _check_settings(reward: Reward, columns: list[str]) -> None:
    """Refuse a parameter that could be either a column or a setting, and say so when a setting hides a column."""
    unset = parameters(reward.function)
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
    if _own_check(reward):  # It knows which columns it needs.
        return
    wanted = parameters(reward.function)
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


def _own_check(reward: Reward) -> Callable[..., object] | None:
    """Return the function's attribute `check`. An object's method of that name is not meant for the run."""
    function = unbind(reward.function)[0]
    return getattr(function, "check", None) if inspect.isfunction(function) else None


def check_set(rewards: Sequence[Reward], examples: list[Example], columns: list[str]) -> None:
    """A column may be missing from a set that another reward serves. A reward's own `check` sees whole columns."""
    present = {*SUPPLIED, *IF_NAMED, *(name for example in examples for name in example.row)}
    lacking = [[name for name in required(reward.function) if name not in present] for reward in rewards]
    if rewards and all(lacking):
        raise ConfigError(
            f"Reward {rewards[0].name} takes {lacking[0][0]!r}, which {examples[0].where} and the rows "
            f"after it lack. {suggest(lacking[0][0], examples[0].row)}"
        )
    for reward in rewards:
        if reward.model and reward.model.gold not in (None, *columns):
            gold = reward.model.gold
            raise ConfigError(f"Reward {reward.name}'s gold is {gold!r}, which is no column. {suggest(gold, columns)}")
        function, bound = unbind(reward.function)
        if check := _own_check(reward):
            defaults = {name: p.default for name, p in parameters(function).items() if p.default is not p.empty}
            columns_read = {name: [e.row.get(name) for e in examples] for name in reward.receives(columns)}
            call(check, defaults | columns_read | {"prompts": [example.prompt for example in examples]} | bound)
