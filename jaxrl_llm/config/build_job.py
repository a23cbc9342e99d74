"""From a parsed config to a checked job. Everything that can be wrong is found here, before any weights load."""

import dataclasses
import functools
import math
from typing import Any

from jaxrl_llm.config.build_task import build_task, chosen_layout
from jaxrl_llm.config.device_config import check_offload, check_rollout, corrected, split_devices
from jaxrl_llm.config.episode_config import in_episodes, with_episodes
from jaxrl_llm.config.judge_config import describe_judge
from jaxrl_llm.config.method_checks import (
    check_host_parts,
    check_method,
    check_resets,
    check_steps,
    warn_of_idle_settings,
)
from jaxrl_llm.config.method_config import build_method, update_counts, warn_if_uncorrected
from jaxrl_llm.config.model_config import build_rater, describe_evaluation, open_critic, open_reference, read_corpus
from jaxrl_llm.config.names import describe, resolve_part
from jaxrl_llm.config.optimizer_config import (
    build_optimizer,
    check_reaches_the_end,
    must_stretch,
    warn_of_stretching,
    with_default_rate,
)
from jaxrl_llm.config.resume import Outset
from jaxrl_llm.config.reward_config import count_rewards, describe_reward, reward_model_bytes
from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.row_formats import FORMS
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.evaluation.held_out_rewards import evaluation_demand
from jaxrl_llm.methods import PRESETS
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.bin_packing import Lengths
from jaxrl_llm.models.costs import COPIES, beside_trained
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import device_bytes
from jaxrl_llm.models.transfers import freed_bytes
from jaxrl_llm.parts import name_of, spec_of
from jaxrl_llm.rollouts.batch import room_for
from jaxrl_llm.runs.model_source import ModelSource
from jaxrl_llm.sampler.sizes import Demand, decoding_mesh
from jaxrl_llm.training.critic import abstract_critic
from jaxrl_llm.training.job import Job, Rollouts
from jaxrl_llm.training.learner import extra_gradients
from jaxrl_llm.training.lengths import Responses, check_longest_fits, expected_lengths
from jaxrl_llm.training.metrics import metric_names
from jaxrl_llm.training.minibatches import Updates
from jaxrl_llm.training.optimizer import Optimizers
from jaxrl_llm.training.reference import abstract_snapshot
from jaxrl_llm.training.reward_model_training import RewardModelLearner


def build_job(config: Config, outset: Outset) -> tuple[Job, dict[str, Any]]:
    """The job, and the config but for its models, as plain data with every default filled in."""
    (config, episodes), (method, method_description) = with_episodes(config), build_method(config.method)
    method = in_episodes(method, episodes)
    group_size, of_loss = checked_group_size(config, method)
    check_rollout(config, method)
    if config.profile and not config.output:
        raise ConfigError("profile is set, but there is no run folder to write the trace in. Set output.")
    config.log.check(config.output)
    counts = update_counts(config, method)
    steps = outset.horizon // counts.total
    if (resets := method.resets) and resets.rounds and not resets.every:
        method = method.replace(resets={"every": math.ceil(steps / resets.rounds)})
    callbacks = tuple(resolve_part(callback, "callbacks", {}) for callback in config.callbacks)
    for callback in callbacks:
        if len(spec_of(callback).required) > 2:
            raise ConfigError(f"Callback {name_of(callback)} must take (metrics) or (metrics, run).")
    mesh, apart = split_devices(config)
    task, examples, shares = build_task(config, outset, True, mesh, method, episodes, apart)
    decoder = task.model.decoder
    method = corrected(config, method, decoder)
    reference = open_reference(config, method, task.model)
    lengths = expected_lengths(
        examples, sampled_responses(config, method, group_size), config.batch_size, counts.minibatches
    )
    updates = build_updates(config, decoder, method, reference, lengths)
    longest = max(len(example.ids) for example in examples)
    check_host_parts(method, examples, bool(shares), config.rollout.max_new_tokens)
    check_steps(method, task.training.rewards)
    check_resets(method, bool(task.eval_sets and config.eval.every and task.scorer.rewards))
    if (
        (declared := method.needs.rollout).scores
        and group_size + declared.extra_responses == 1
        and not declared.blends_reference
    ):
        task.training.check_rivals([examples])
    critic, corpus = open_critic(config, method, task.model), read_corpus(config, method, task.model)
    crowded = beside_trained(decoder, critic.decoder if critic else None, extra_gradients(method), updates.reserved)
    wanted = demand(config, method, group_size, longest)
    decoding = task.decoding or decoding_mesh(crowded, wanted)
    acting = dataclasses.replace(decoder.on(apart or mesh), dtype=config.rollout.dtype or decoder.dtype)
    layout = chosen_layout(config, acting) or decoding_mesh(acting, wanted) if apart else decoding
    optimizers, optimizer_description, scheduled = build_optimizers(
        config, outset, method, decoder, critic.decoder if critic else None
    )
    rated = dataclasses.replace(config, optimizer=with_default_rate(config.optimizer, method, bool(decoder.lora)))
    state = None if method.step else optimizers.policy.abstract_state(decoder.abstract_params(), decoder.mesh)
    check_longest_fits(crowded, device_bytes(state), lengths, declared.samples)
    names = metric_names(method, updates, of_loss, task)
    if (best := config.checkpoint.best) and best.removeprefix("-") not in names:
        raise ConfigError(f"checkpoint.best is {best!r}, which this run does not log. {suggest(best, names)}")
    warn_of_idle_settings(config, method, counts)
    warn_if_uncorrected(method, counts)

    description = {
        "data": config.data.description(),
        "reward": [describe_reward(reward) for reward in config.reward],
        "judge": describe_judge(config.judge),
        "method": method_description,
        "tools": describe(config.tools),
        "environment": describe(config.environment),
        "rollout": describe(dataclasses.asdict(config.rollout) | {"group_size": group_size}),
        "optimizer": optimizer_description,
        **counts._asdict(),
        "eval": describe_evaluation(config),
    }
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in (*description, "model", "reference", "distributed"):  # the last differs between hosts
            description[field.name] = describe(dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value)  # type: ignore[arg-type]
    sampled = [wanted] if declared.samples else []
    if task.eval_sets and task.scorer.rewards:
        sampled.append(evaluation_demand(task, task.eval_sets))
    reserved = sampler_reserve(updates, critic.decoder if critic else None)
    task = dataclasses.replace(task, decoding=decoding, demands=tuple(sampled), reserved=reserved)
    preset = PRESETS.get(method.name)
    reward_training = build_rater(rated, method, task, scheduled, updates)
    job = Job(
        task=task,
        examples=examples,
        shares=shares,
        shuffle=config.data.shuffle,
        method=method,
        method_settings=frozenset(spec_of(preset).parameters if preset else ()),
        group_size=group_size,
        optimizers=optimizers,
        updates=updates,
        reference=reference,
        critic=critic,
        corpus=corpus,
        callbacks=callbacks,
        horizon=steps,
        auxiliary_models=(functools.partial(RewardModelLearner, reward_training),) if reward_training else (),
        rollouts=Rollouts(config.rollout.lag, config.rollout.dtype, apart, layout, wanted),
        minibatch_shape=minibatch_shape(config, method, group_size, room_for(examples)),
        reward_count=count_rewards(config, method),
    )
    return job, description


def describe_models(config: Config, job: Job) -> dict[str, Any]:
    """Apart from the rest, because naming a model in memory takes every host."""
    reference = config.reference.description(job.reference) if config.reference and job.reference else None
    return {"model": config.model.description(job.task.model), "reference": reference}


def checked_group_size(config: Config, method: Method) -> tuple[int, list[str]]:
    """How many responses are sampled for a prompt, and the names of the loss's metrics."""
    declared, group_size = method.needs.rollout, config.rollout.group_size or method.group_size
    if not declared.samples and group_size != method.group_size:
        raise ConfigError(
            f"rollout.group_size is set, but {method.name} takes its responses from the data. Leave it out."
        )
    if declared.samples and group_size > 1 and (config.rollout.temperature == 0 or config.rollout.top_k == 1):
        raise ConfigError(
            "rollout.temperature is 0 or rollout.top_k is 1, so a group's responses would all be the same. "
            "Raise it. Evaluation is greedy already."
        )
    group = group_size + declared.extra_responses if declared.samples else FORMS[method.form].fewest
    shape = config.batch_size // update_counts(config, method).minibatches, group, config.rollout.max_new_tokens
    return group_size, check_method(method, shape, count_rewards(config, method))


def build_optimizers(
    config: Config, outset: Outset, method: Method, decoder: Network, critic: Network | None
) -> tuple[Optimizers, dict[str, Any], int]:
    """Return the optimizers, their description, and the steps that their schedules span.

    Those are the steps that the run began with, unless it has been lengthened to where the rate would be 0. The
    policy's schedule starts, and spans what is left, when the critic's warm-up ends.
    """
    value = with_default_rate(config.optimizer, method, bool(decoder.lora))
    per_step = update_counts(config, method).total
    warmup = method.critic.warmup if method.critic else 0
    first_steps = steps = outset.horizon // per_step

    def policy_updates(steps: int) -> int:
        return max((steps - warmup) * per_step, 1)

    policy, description = build_optimizer(value, policy_updates(steps), decoder.abstract_params())
    stretched = must_stretch(policy.learning_rate, policy_updates(steps), policy_updates(config.steps))
    if stretched:
        steps = config.steps
        policy = build_optimizer(value, policy_updates(steps), decoder.abstract_params())[0]
    began_unchecked = outset.format == 1  # and so it may finish as it began
    if config.steps > first_steps or not began_unchecked:
        check_reaches_the_end(policy.learning_rate, policy_updates(config.steps), per_step)
    if stretched:
        warn_of_stretching(first_steps, steps)
    policy = dataclasses.replace(policy, target_rate=decoder.heads.target_rate if decoder.heads else None)
    check_offload(config, method, decoder, policy)
    policy = dataclasses.replace(policy, offloaded="optimizer" in config.offload)
    if method.critic is None:
        return Optimizers(policy), description, steps
    try:
        own = build_optimizer(value, steps * per_step, abstract_critic(method.critic, decoder, critic))[0]
    except ConfigError as error:
        raise ConfigError(f"For the critic, whose parameters are under 'probe' and 'network': {error}") from error
    own = dataclasses.replace(own, scale=method.critic.learning_rate_scale, offloaded=policy.offloaded)
    return Optimizers(policy, own), description, steps


def build_updates(
    config: Config,
    decoder: Network,
    method: Method,
    reference: ModelSource | None,
    lengths: Lengths | None,
) -> Updates:
    moe, experts = config.moe, decoder.architecture.experts > 0
    if (moe.replay or moe.balance) and not experts:
        raise ConfigError(
            f"moe.{'replay' if moe.replay else 'balance'} is set, but the model has no experts. Leave it out."
        )
    routed = "routes" in method.needs.rollout_arrays
    if (moe.replay or moe.balance) and not routed:
        raise ConfigError(
            f"moe.{'replay' if moe.replay else 'balance'} needs the experts that the sampler chose, which "
            f"{method.name}'s rollout does not keep. Leave it out."
        )
    replay = experts and routed if moe.replay is None else moe.replay
    frozen = [device_bytes(each.abstract_frozen()) for each in (decoder, reference.decoder if reference else decoder)]
    counted = 0 if decoder.lora and config.reference else frozen[0]  # as a reference of the policy's size, or its base
    reserved = max(frozen[1] - counted, 0)
    reserved -= freed_bytes(config.offload, decoder, reference.decoder if reference else None)
    if not config.rollout.devices:  # the actors' models share the learner's devices
        reserved += reward_model_bytes(config, method, decoder.mesh)
        reserved += device_bytes(abstract_snapshot(decoder)) if config.rollout.lag else 0
    temperature = (method.needs.rollout.samples and config.rollout.temperature) or 1.0
    return Updates(
        *update_counts(config, method),
        config.microbatch_tokens,
        temperature,
        replay,
        moe.balance,
        reserved,
        config.rollout.truncation if method.needs.rollout.samples and method.advantage else None,
        lengths,
    )


def sampler_reserve(updates: Updates, critic: Network | None) -> int:
    """Return the bytes of a device that the sampler's cache must leave to the run's other models."""
    return updates.reserved + (COPIES * device_bytes(critic.abstract_params()) if critic else 0)


def sampled_responses(config: Config, method: Method, group_size: int) -> Responses:
    """Return what the method's rollout adds to each example that an update holds."""
    declared = method.needs.rollout
    count = 2 if method.paired else group_size
    return Responses(count * declared.samples, config.rollout.max_new_tokens, declared.added_prompt_tokens)


def minibatch_shape(config: Config, method: Method, group_size: int, given: tuple[int, int]) -> tuple[int, int, int]:
    """Return [P, G, T] of an update. `given` is [G, T] of the responses that the data has."""
    declared = method.needs.rollout
    prompts = config.batch_size // update_counts(config, method).minibatches
    if not declared.samples:
        return prompts, 2 if method.paired else given[0], given[1]
    tokens = max(config.rollout.max_new_tokens, given[1] * bool(declared.extra_responses))
    return prompts, 2 if method.paired else group_size + declared.extra_responses, tokens


def demand(config: Config, method: Method, group_size: int, longest_prompt: int) -> Demand:
    """Return what a step of training decodes."""
    prompt_tokens = longest_prompt + method.needs.rollout.added_prompt_tokens
    return Demand(config.batch_size, group_size, prompt_tokens, config.rollout.max_new_tokens)
