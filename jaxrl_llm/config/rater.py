"""A reward model that a method trains beside the policy."""

import copy
import dataclasses

from jaxrl_llm import methods
from jaxrl_llm.config.optimizer import build_optimizer
from jaxrl_llm.config.reward import model_sources
from jaxrl_llm.config.schema import Config
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.memory import COPIES
from jaxrl_llm.models.sharding import device_bytes
from jaxrl_llm.rewards.entries import waves
from jaxrl_llm.train.job import Task
from jaxrl_llm.train.minibatches import Updates
from jaxrl_llm.train.rater import RaterJob


def build_rater(config: Config, method: methods.Method, task: Task, steps: int, updates: Updates) -> RaterJob | None:
    """`updates` are the policy's, and `steps` what a schedule spans."""
    if method.rater is None:
        return None
    rules, rewards = copy.copy(task.training), task.training.rewards
    rules.rewards = [reward for reward in rewards if not reward.model]
    models = [reward for reward in rewards if reward.model]
    if len(models) != 1 or models[0].model.stepwise or not rules.rewards or any(r.pairwise for r in rules.rewards):
        raise ConfigError(
            f"{method.name} trains a reward model on what a rule accepts. List one model that rates whole responses, "
            "and a rule that scores each alone, as in reward: [runs/rm, {name: math_answer, weight: 0}]."
        )
    if any(rule.gate and models[0].name in rule.gate.needs for rule in rules.rewards):
        raise ConfigError(
            "A rule checks the pairs that the reward model learns from, so it cannot be gated on that model."
        )
    rules.waves = waves(rules.rewards)
    (source,) = model_sources(config, task.model.decoder.mesh, with_tokenizer=True)
    source = dataclasses.replace(source, files=models[0].model.files)  # They record how it is prompted.
    optimizer = build_optimizer(config.optimizer, steps, source.decoder.abstract_params())[0]
    optimizer = dataclasses.replace(optimizer, scale=method.rater.learning_rate_scale)
    policy, itself = (COPIES * device_bytes(each.decoder.abstract_params()) for each in (task.model, source))
    beside = updates.reserved - itself + policy + device_bytes(task.model.decoder.abstract_frozen())
    own = Updates(microbatch_tokens=updates.microbatch_tokens, reserved=beside)
    tokens = config.rollout.max_new_tokens
    return RaterJob(models[0], source, methods.reward_model(), optimizer, own, rules, task.judge, tokens)
