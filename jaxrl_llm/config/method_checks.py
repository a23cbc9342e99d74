"""Trying a method on shapes alone, so that a part which the loop cannot serve fails before weights load.

Naming, at the start of a run, each setting that can have no effect in it.
"""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxrl_llm import methods
from jaxrl_llm.config.method_config import UpdateCounts
from jaxrl_llm.config.names import resolve
from jaxrl_llm.config.schema import Config
from jaxrl_llm.config.values import checked, named
from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.kernels.protocol import POLICY_OUTPUTS, Q_OUTPUTS, check_settings
from jaxrl_llm.kernels.statistics import check_group
from jaxrl_llm.methods import Method
from jaxrl_llm.methods.loss import loss_of, next_state
from jaxrl_llm.methods.method import CHAINS
from jaxrl_llm.methods.needs import VALUES, arrays_named, loss_parts
from jaxrl_llm.parts import Part, bind, name_of, run_check, spec_of, traits_of, unbind
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.training.abstract_inputs import STEP_ARRAYS, model_outputs, scored_arrays

_REWARDS = {"rewards", "token_rewards", "win_rate"}
_ADVICE = {
    "'values'": "Set method.critic.",
    "'advantage'": "Set method.advantage.",
    "'score'": "Set method.score.",
    "'baseline'": "Set method.rollout to one that gives it, such as against_greedy.",
    "'budgets'": "Set method.rollout to with_budget.",
    "'clusters'": "Set method.rollout to by_answer or by_format.",
    "'turns'": "Set tools or environment.",
    "The cost is": "List the cost last in reward.",
}


def check_method(method: Method, shape: tuple[int, int, int], rewards: int) -> list[str]:
    """It returns the names of the loss's metrics."""
    prompts, group, _ = shape
    if group < 1:
        raise ConfigError(f"method.group_size is {group}. It must be 1 or more.")
    _check_supplied(method, prompts)
    try:
        if method.paired:
            check_group(jax.numpy.zeros(shape[:2]))
            scored_arrays(method, shape, rewards)
            shape = (prompts, 2, shape[2])
        arrays = scored_arrays(method, shape, rewards) | model_outputs(method, shape)
        (_, metrics), _ = jax.eval_shape(
            lambda a: (loss_of(method, a), method.init() and next_state(method, a)), arrays
        )
    except Exception as error:  # a user's kernel may raise anything
        reason = str(error).partition(": pass ")[0] if isinstance(error, ValueError) else summary(error)
        advice = next((fix for name, fix in _ADVICE.items() if name in reason), "Change that part.")
        if group == 1 and "group" in reason:
            advice = "Set rollout.group_size to 2 or more." if method.needs.rollout.samples else "Change method.form."
        raise ConfigError(
            f"Method {method.name} cannot train on minibatches of {prompts} prompt(s) with rollout.group_size {group}. "
            f"{reason.rstrip('.')}. {advice}"
        ) from error
    _check_read(method)
    return ["loss", *metrics]


def _check_supplied(method: Method, prompts: int) -> None:
    """What the parts need of one another, beyond the arrays that a trace would miss."""
    heads, declared = method.heads, method.needs.rollout
    named = arrays_named(part for part in method.kernels if part != Method.ratio)
    of_logits = named & {*POLICY_OUTPUTS, "old_logp", "ref_logp", "log_ratio"} - set(Q_OUTPUTS)
    lacking, given = named & set(Q_OUTPUTS) - set(heads.outputs if heads else ()), method.form != "prompts"
    problems = {
        f"reads {min(lacking, default='')!r}, which its heads do not give. Set method.heads": lacking,
        f"reads {min(of_logits, default='')!r}, which a reward model lacks. Change that part": (
            heads and heads.classifies and of_logits
        ),
        "has heads that no part reads. Leave method.heads out": heads and not named & set(heads.outputs),
        "reads no divergence. Leave method.divergence out": method.divergence and "divergence" not in named,
        "cannot take a step of its own with heads or a divergence. Leave method.step out": (
            method.step and (heads or "divergence" in named)
        ),
        "sets each prompt with another's response. Raise batch_size": "mismatched" in named and prompts < 2,
        "takes responses from the data. Set method.form": not given
        and (not declared.samples or declared.extra_responses),
        f"samples, and would not read the data's {method.form}. Set method.rollout to given, or form to prompts": (
            given and declared.plain_sampling
        ),
        "has adjustments, but no advantage. Leave them out": method.advantage is None and method.adjustments,
    }
    for problem in filter(problems.get, problems):
        raise ConfigError(f"Method {method.name} {problem}.")


def _check_read(method: Method) -> None:
    """A part whose result nothing reads would do nothing, in silence."""
    credit = arrays_named(filter(None, (method.advantage, *method.adjustments)))
    loss = arrays_named(part for part in loss_parts(method) if part is not method.ratio)
    unread = {
        "costs": method.costs and not (credit if method.advantage else loss) & _REWARDS,
        "score": method.score and "score" not in loss,
        "shaping": method.shaping and not (credit | loss) & _REWARDS,
        "critic": method.critic and not (credit | loss) & VALUES,
        "ratio": method.ratio != Method.ratio and "log_ratio" not in loss,
    }
    if method.needs.reads_anything:
        return
    for field in filter(unread.get, unread):
        result = {"critic": "values", "ratio": "log_ratio", "score": "score"}.get(field, "rewards")
        reader = "surrogate" if field in ("ratio", "score") or not method.advantage else "advantage"
        raise ConfigError(
            f"method.{field} is set, but neither {name_of(getattr(method, reader))} nor any other part of "
            f"{method.name} reads its {result}. Leave it out, or choose another method.{reader}."
        )
    if method.critic and not method.critic.loss and "values" not in loss:
        raise ConfigError("method.critic.loss is null, and no other loss reads values, so it would not learn. Set it.")


def check_steps(method: Method, rewards: Sequence[Reward]) -> None:
    if method.needs.arrays & STEP_ARRAYS - set(method.needs.rollout_arrays) and not any(
        reward.stepwise and reward.weight for reward in rewards
    ):
        raise ConfigError(
            f"{method.name} needs a reward for each step. List a process reward model with steps: each, or a function "
            "that takes response_steps."
        )


def check_resets(method: Method, evaluated: bool) -> None:
    """`evaluated` says whether the run has a held-out reward every so many steps."""
    if (resets := method.resets) is None:
        return
    if not (resets.optimizer and not method.step) and not (resets.reference and method.needs.reference):
        raise ConfigError(f"method.resets is set, but {method.name} has nothing that it would reset. Leave it out.")
    if resets.patience and not evaluated:
        message = "method.resets.patience counts evaluations, but data.eval, eval.every or reward is not set"
        if not resets.every:
            raise ConfigError(f"{message}. Set them, or method.resets.every.")
        logging.getLogger(__name__).warning("%s, so resets come only every %d steps.", message, resets.every)


def check_host_parts(method: Method, examples: list[Example], weighted: bool, max_new_tokens: int) -> None:
    """The parts that cannot be traced. `weighted` says whether the data is a mix with weights."""
    if weighted and traits_of(method.prompts).has_own_weights:
        raise ConfigError(f"data.train has weights, but {name_of(method.prompts)} draws by its own. Leave them out.")
    if check := getattr(method.prompts, "check", None):
        check(examples)
    if traits_of(method.prompts).needs_generated_problems and method.needs.rollout.plain_sampling:
        raise ConfigError(
            "method.prompts is Levels, but nothing makes problems at them. Set method.rollout to generated."
        )
    for field, supplied in (("rollout", 2), ("step", 1)):
        if (part := getattr(method, field)) is None:
            continue
        bound = spec_of(part).bound
        if wrong := [
            name for name in spec_of(part).required[supplied:] if field == "step" or name not in ("reference", "memory")
        ]:
            raise ConfigError(
                f"method.{field} takes {wrong[0]!r}, which the loop does not supply. Set it, or use bind."
            )
        if traits_of(part).standard_ranges:
            check_settings(f"method.{field}", bound, ConfigError)
    run_check(method.rollout, {"examples": examples, "max_new_tokens": max_new_tokens})


_ONE_UPDATE = "a batch gets one update, so the policy is always compared with itself"


def warn_of_idle_settings(config: Config, method: Method, counts: UpdateCounts) -> None:
    """Give one warning for each reason that some settings cannot act."""
    by_reason: dict[str, list[str]] = {}
    for key, reason in (*_of_method(config, method, counts), *_of_run(config, method)):
        by_reason.setdefault(reason, []).append(key)
    for reason, keys in by_reason.items():
        logging.getLogger(__name__).warning("%s can have no effect in this run: %s.", ", ".join(keys), reason)


def _of_method(config: Config, method: Method, counts: UpdateCounts) -> Iterator[tuple[str, str]]:
    """Yield the settings that the user chose, or that the method was designed around, and that change nothing.

    A preset's setting is idle if another value gives the same method, once the parts' idle settings are set aside.
    """
    single = counts.total == 1 and not method.step
    one_update = f"{_ONE_UPDATE}. Raise passes" + (" or minibatches" if config.batch_size > 1 else "")
    was_cut = single and method.passes * method.minibatches > 1
    name, stated = named(config.method, "method", default="grpo")
    preset = resolve(name, "method", methods.PRESETS) if name in methods.PRESETS or ":" in str(name) else name
    own = spec_of(preset).parameters if callable(preset) else {}
    settings = checked(preset, {key: stated[key] for key in own if key in stated}, "method") if own else {}
    for key in own if was_cut else settings:
        if (other := _varied(preset, settings, key)) is None:
            continue
        built = preset(**settings)
        if other == built and key in settings:
            yield f"method.{key}", f"{method.name}'s other settings leave no part that reads it"
        elif single and other != built and _at_one_update(other) == _at_one_update(built):
            yield f"method.{key}", one_update
    if single:
        usual = preset(**settings) if callable(preset) else methods.PRESETS.get(method.name, lambda: None)()
        known = usual.kernels if usual and (callable(preset) or not was_cut) else ()
        for part in (part for part in method.kernels if part not in known):
            yield from ((f"{name_of(part)}'s {key}", one_update) for key in _idle_at_one_update(method, part))


def _varied(preset: Part, settings: Mapping[str, Any], key: str) -> Method | None:
    """Return the preset with another value for one setting, or None if no other valid value is known."""
    default = spec_of(preset).parameters[key].default
    value = settings.get(key, default)
    if value != default and default is not spec_of(preset).parameters[key].empty:
        other = default
    elif isinstance(value, float):
        other = value / 2 or 0.25
    else:
        return None
    try:
        return preset(**{**settings, key: other})
    except (ConfigError, ValueError):
        return None


def _idle_at_one_update(method: Method, part: Part) -> list[str]:
    """Return the settings bound to a part that need several updates a batch to act."""
    spec = spec_of(part)
    settings = spec.bound
    idle = [key for key in spec.traits.multi_update_settings if key in settings]
    if "old_values" in spec.parameters:  # A critic's loss compares values, whatever the policy's ratio is.
        return [key for key in idle if settings[key] is not None]
    if not traits_of(method.ratio).starts_at_one:
        return []
    excludes_one = (settings.get("cap") or 1) < 1 or (settings.get("least") or 0) > 1
    return [] if excludes_one else idle


def _at_one_update(method: Method) -> Method:
    """Return the method without the settings that need several updates a batch to act."""

    def stripped(part: Part) -> Part:
        function, settings = unbind(part)
        idle = _idle_at_one_update(method, part)
        kept = {key: value for key, value in settings.items() if key not in idle and value is not None}
        return bind(function, **kept) if kept else function

    chains = {field: tuple(map(stripped, getattr(method, field))) for field in CHAINS}
    critic = {"loss": stripped(method.critic.loss)} if method.critic and method.critic.loss else method.critic
    return method.replace(ratio=stripped(method.ratio), surrogate=stripped(method.surrogate), critic=critic, **chains)


def _of_run(config: Config, method: Method) -> Iterator[tuple[str, str]]:
    """Yield the keys that are not at their defaults, although what they govern does not happen in this run."""
    rollout, samples = config.rollout, method.needs.rollout.samples
    if not samples and not config.reward:
        for key in _changed(
            config, "rollout", "temperature", "top_k", "top_p", "slots", "cache_tokens", "cache_dtype", "mesh"
        ):
            yield key, f"{method.name} samples nothing"
    if not (rollout.lag or rollout.dtype or rollout.cache_dtype):
        for key in _changed(config, "rollout", "correction"):
            yield key, "without a lag or a narrower dtype, there is nothing to correct"
    if not rollout.sharpen:
        for key in _changed(config, "rollout", "entropy_floor"):
            yield key, "rollout.sharpen is 0"
    if config.data.eval is None:
        for key in _changed(config, "eval"):
            yield key, "data.eval is not set"
    if not config.output:
        for key in (*_changed(config, "checkpoint", "keep", "best"), *_changed(config, "log", "samples")):
            yield key, "output is not set, so nothing is kept"
    if method.step and not method.critic and config.optimizer != Config.optimizer:
        yield "optimizer", f"{method.name} takes its own steps"


def _changed(config: Config, section: str, *names: str) -> list[str]:
    """Return the keys of a section that are not at their defaults, among `names` if there are any."""
    values = getattr(config, section)
    fields = (field for field in dataclasses.fields(values) if not names or field.name in names)
    return [f"{section}.{field.name}" for field in fields if getattr(values, field.name) != field.default]
