"""Trying a method on shapes alone, so that a part which the loop cannot serve fails before weights load."""

import logging
from collections.abc import Sequence

import jax

from jaxrl_llm import rollouts
from jaxrl_llm.config.names import exports
from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.kernels import token_ratio
from jaxrl_llm.kernels.checks import check_settings
from jaxrl_llm.kernels.protocol import POLICY_OUTPUTS, Q_OUTPUTS
from jaxrl_llm.kernels.statistics import check_group
from jaxrl_llm.methods import Method, demands, trust_region
from jaxrl_llm.methods.loss import loss_of, next_state
from jaxrl_llm.parts import call, name_of, parameters, required, unbind
from jaxrl_llm.prompts import Failing, Levels, Uncertain
from jaxrl_llm.rewards.entries import Reward
from jaxrl_llm.rollouts import independent
from jaxrl_llm.train.abstract import OF_STEPS, model_outputs, scored_arrays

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
            advice = (
                "Set rollout.group_size to 2 or more." if demands.declared(method).samples else "Change method.form."
            )
        raise ConfigError(
            f"Method {method.name} cannot train on minibatches of {prompts} prompt(s) with rollout.group_size {group}. "
            f"{reason.rstrip('.')}. {advice}"
        ) from error
    _check_read(method)
    return ["loss", *metrics]


def _check_supplied(method: Method, prompts: int) -> None:
    """What the parts need of one another, beyond the arrays that a trace would miss."""
    heads, declared = method.heads, demands.declared(method)
    named = demands.named(part for part in method.kernels if part is not token_ratio)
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
        "takes responses from the data. Set method.form": not given and (not declared.samples or declared.extra),
        f"samples, and would not read the data's {method.form}. Set method.rollout to given, or form to prompts": (
            given and unbind(method.rollout)[0] is independent
        ),
        "has adjustments, but no advantage. Leave them out": method.advantage is None and method.adjustments,
    }
    for problem in filter(problems.get, problems):
        raise ConfigError(f"Method {method.name} {problem}.")


def _check_read(method: Method) -> None:
    """A part whose result nothing reads would do nothing, in silence."""
    credit = demands.named(filter(None, (method.advantage, *method.adjustments)))
    loss = demands.named(part for part in demands.loss_parts(method) if part is not method.ratio)
    unread = {
        "costs": method.costs and not (credit if method.advantage else loss) & _REWARDS,
        "score": method.score and "score" not in loss,
        "shaping": method.shaping and not (credit | loss) & _REWARDS,
        "critic": method.critic and not (credit | loss) & demands.VALUES,
        "ratio": method.ratio is not token_ratio and "log_ratio" not in loss,
    }
    if demands.reads_anything(method):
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
    if demands.named(method.kernels) & OF_STEPS - set(demands.declared(method).gives) and not any(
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
    if not (resets.optimizer and not method.step) and not (resets.reference and demands.needs_reference(method)):
        raise ConfigError(f"method.resets is set, but {method.name} has nothing that it would reset. Leave it out.")
    if resets.patience and not evaluated:
        message = "method.resets.patience counts evaluations, but data.eval, eval.every or reward is not set"
        if not resets.every:
            raise ConfigError(f"{message}. Set them, or method.resets.every.")
        logging.getLogger(__name__).warning("%s, so resets come only every %d steps.", message, resets.every)


def check_host_parts(method: Method, examples: list[Example], weighted: bool, max_new_tokens: int) -> None:
    """The parts that cannot be traced. `weighted` says whether the data is a mix with weights."""
    if weighted and isinstance(method.prompts, Failing | Uncertain):
        raise ConfigError(f"data.train has weights, but {name_of(method.prompts)} draws by its own. Leave them out.")
    if check := getattr(method.prompts, "check", None):
        check(examples)
    if isinstance(method.prompts, Levels) and method.rollout is independent:
        raise ConfigError(
            "method.prompts is Levels, but nothing makes problems at them. Set method.rollout to generated."
        )
    for field, supplied in (("rollout", 2), ("step", 1)):
        if (part := getattr(method, field)) is None:
            continue
        function, bound = unbind(part)
        if wrong := [
            name for name in required(part)[supplied:] if field == "step" or name not in ("reference", "memory")
        ]:
            raise ConfigError(
                f"method.{field} takes {wrong[0]!r}, which the loop does not supply. Set it, or use bind."
            )
        if any(function is ours for ours in (trust_region, *exports(rollouts).values())):
            check_settings(f"method.{field}", bound, ConfigError)
        if field == "rollout" and (check := demands.declared(method).check):
            defaults = {name: p.default for name, p in parameters(part).items()}
            call(check, defaults | bound | {"examples": examples, "max_new_tokens": max_new_tokens})
