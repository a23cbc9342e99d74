"""What a method may need beside the policy and its prompts: a reference, a critic's network, and plain text.

A reward model that a method trains beside the policy.

The key `eval.against`: a model with a tokenizer and a template of its own, to answer the held-out rows.

Opening and checking the models that are to be merged.
"""

import copy
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm import methods
from jaxrl_llm.config.episode_config import check_template, offering
from jaxrl_llm.config.names import describe
from jaxrl_llm.config.optimizer_config import build_optimizer
from jaxrl_llm.config.reward_config import model_sources
from jaxrl_llm.config.schema import Config, ModelConfig
from jaxrl_llm.config.values import build, convert
from jaxrl_llm.data import readers
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import tokenise
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.evaluation.task import Rival, Task
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.methods import Method
from jaxrl_llm.models.costs import COPIES
from jaxrl_llm.models.merging import merge
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import MeshShape, device_bytes
from jaxrl_llm.models.weights import fingerprint
from jaxrl_llm.parts import name_of, traits_of
from jaxrl_llm.rewards.specification import waves
from jaxrl_llm.runs.model_source import ModelSource
from jaxrl_llm.training.minibatches import Updates
from jaxrl_llm.training.reward_model_training import RewardModelJob


def open_reference(config: Config, method: Method, policy: ModelSource) -> ModelSource | None:
    if not method.needs.reference:
        if config.reference:
            fix = "Set method.beta above 0" if method.advantage else "Leave it out"
            raise ConfigError(f"reference is set, but {method.name} would not read it. {fix}.")
        return None
    if config.reference is None:
        if traits_of(method.surrogate).needs_teacher:
            raise ConfigError(f"{method.name} would copy the model that it starts from. Set reference to the teacher.")
        return policy
    if config.reference.lora or config.reference.remat:
        raise ConfigError("reference has lora or remat, but a reference is never trained. Leave them out.")
    reference = _open_beside(policy, config.reference, "reference")
    if reference.decoder.classifies:
        raise ConfigError(f"reference {reference.files.name} is a reward model, with no log-probs. Name it as reward.")
    if method.needs.rollout.blends_reference and reference.decoder.architecture != policy.decoder.architecture:
        raise ConfigError(f"{method.name} decodes the model and the reference together. Give both one architecture.")
    return reference


def open_critic(config: Config, method: Method, policy: ModelSource) -> ModelSource | None:
    """Only a critic with its own network has one."""
    if (critic := method.critic) and critic.warmup >= config.steps:
        message = "The critic's warmup is %d steps, and steps is %d, so the policy will not change. Lower the first."
        logging.getLogger(__name__).warning(message, critic.warmup, config.steps)
    if critic is None or critic.network != "own":
        return None
    if critic.model is None:
        return policy
    own = _open_beside(policy, ModelConfig(name=critic.model, remat=config.model.remat), "method.critic.model")
    if critic.reads == "logp" and own.decoder.classifies:
        raise ConfigError(f"method.critic reads logp, which the reward model {critic.model} lacks. Name another model.")
    return own


def _open_beside(policy: ModelSource, model: ModelConfig, key: str) -> ModelSource:
    """Another model that reads the policy's tokens."""
    inherited = {name: getattr(model, name) or getattr(policy.decoder, name) for name in ("dtype", "attention")}
    compared = policy.files.tokenizer is not None
    other = dataclasses.replace(model, **inherited).open(policy.decoder.mesh, with_tokenizer=compared)
    if compared and other.files.tokenizer.get_vocab() != policy.files.tokenizer.get_vocab():
        raise ConfigError(
            f"{key} {other.files.name} and model {policy.files.name} have different vocabularies, so one cannot read "
            "the other's tokens. Choose one with the same tokenizer."
        )
    return other


def read_corpus(config: Config, method: Method, policy: ModelSource) -> np.ndarray | None:
    data, key = config.data, "data.pretraining"
    if method.pretraining is None:
        if data.pretraining is not None:
            raise ConfigError(f"{key} is set, but {method.name} would not read it. Set method.pretraining.weight.")
        return None
    if data.pretraining is None:
        logging.getLogger(__name__).warning("%s is not set, so %s trains without plain text.", key, method.name)
        return None
    length, context = method.pretraining.length or config.rollout.max_new_tokens, policy.decoder.architecture.context
    if length >= context:
        raise ConfigError(f"method.pretraining.length is {length}, but the model's context is {context}. Lower it.")
    rows = data.rows(data.pretraining, key, "train")
    return readers.cut(rows, key, policy.files.tokenizer, policy.files.stop_ids[:1], length)


def build_rater(
    config: Config, method: methods.Method, task: Task, steps: int, updates: Updates
) -> RewardModelJob | None:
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
    return RewardModelJob(models[0], source, methods.reward_model(), optimizer, own, rules, task.judge, tokens)


_KEY = "eval.against"


@dataclasses.dataclass(frozen=True)
class _Against(ModelConfig):
    """The three are by default the run's own, from `data`."""

    chat: bool | None = None
    system: str | None = None
    template_args: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora or self.remat:
            raise ConfigError(f"{'lora' if self.lora else 'remat'} is set, but a rival is not trained. Leave it out.")
        if not isinstance(self.template_args, dict | None):
            raise ConfigError(f"template_args is {self.template_args!r}. It must be a mapping, such as {{a: b}}.")


def open_rival(config: Config, task: Task, replaced: str | None) -> Rival:
    """`replaced` is the policy's template before `data.template`, which a rival with that or with none gets too."""
    settings = build(_Against, config.eval.against, _KEY)
    if not task.scorer.rewards:
        raise ConfigError(f"{_KEY} is set, but there is no reward to decide who wins. Set one, or leave it out.")
    if not traits_of(task.rollout).plain_sampling and task.episodes is None:
        raise ConfigError(
            f"{_KEY} is set, but the rollout {name_of(task.rollout)} evaluates in a way of its own. Leave it out."
        )
    try:
        return _opened(settings, config, task, replaced)
    except ConfigError as error:
        raise ConfigError(f"For {_KEY}: {error}") from None


def describe_evaluation(config: Config) -> dict[str, Any]:
    """The key `eval` as plain data."""
    keys = dict(vars(config.eval))
    if keys["against"] is not None:
        own = {key: x for key, x in vars(build(_Against, keys["against"], _KEY)).items() if x is not None}
        keys["against"] = own | ({"name": "<model in memory>"} if isinstance(own["name"], Model) else {})
    return describe(keys)


def _opened(settings: _Against, config: Config, task: Task, replaced: str | None) -> Rival:
    policy, data = task.model, config.data
    inherited = {name: getattr(settings, name) or getattr(policy.decoder, name) for name in ("dtype", "attention")}
    model = dataclasses.replace(settings, **inherited).open(policy.decoder.mesh)
    if model.decoder.classifies:
        raise ConfigError(f"{model.files.name} is a reward model, which cannot write. Name it as reward.")
    if data.template and model.files.tokenizer.chat_template in (None, replaced):
        model = model.with_template(policy.files.tokenizer.chat_template)

    episodes = task.episodes
    wraps = data.chat if settings.chat is None else settings.chat
    system = (data.system if wraps else None) if settings.system is None else settings.system
    arguments = data.template_args if settings.template_args is None else settings.template_args
    chat = offering(Chat(wraps, system, arguments, task.chat.now), episodes)
    render = Renderer(model.files.tokenizer, chat, model.files.stop_ids)
    check_template(episodes, render)

    same_ids = model.files.tokenizer.get_vocab() == policy.files.tokenizer.get_vocab()
    stop = tuple(each for each in task.sampling.stop if same_ids or isinstance(each, str))
    sampling = dataclasses.replace(task.sampling, stop=stop, steer=None)
    encoder, context = Encoder(render, "prompts", data.prompt), model.decoder.architecture.context
    sets = {name: _encoded(examples, encoder) for name, examples in task.eval_sets.items()}
    longest = max((example for examples in sets.values() for example in examples), key=lambda e: len(e.ids))
    if len(longest.ids) + sampling.max_new_tokens > context:
        raise ConfigError(
            f"{longest.where} has {len(longest.ids)} tokens and rollout.max_new_tokens is {sampling.max_new_tokens}, "
            f"but the context of {model.files.name} is {context}. Lower that setting, or data.max_prompt_tokens."
        )
    return Rival(model, chat, sampling, sets)


def _encoded(examples: list[Example], encoder: Encoder) -> list[Example]:
    """Only the ids change, so that rewards see the same prompts."""
    sequences = tokenise(encoder.render, [encoder.draft(example.row).passages[0] for example in examples])
    return [dataclasses.replace(example, ids=each.ids) for example, each in zip(examples, sequences, strict=True)]


def merge_models(names: Sequence[Any], base: Any, density: float | None, scale: float, weights: Any) -> Model:
    if weights is not None and density is not None:
        raise ConfigError("density is for TIES, and weights for a plain average. Leave one out.")
    density, scale = convert(0.2 if density is None else density, float, "density"), convert(scale, float, "scale")
    check_settings("merge", {"density": density, "scale": scale}, ConfigError)
    if not isinstance(names, list | tuple) or len(names) < 2:
        raise ConfigError("Merging takes a list of two models or more.")
    if weights is not None:
        weights = convert(weights, tuple[float, ...], "weights")
        if len(weights) != len(names) or abs(sum(weights) - 1) > 1e-6:
            raise ConfigError(
                f"weights is {list(weights)}. Give one for each of the {len(names)} models, summing to 1."
            )
    configs = [build(ModelConfig, name, "model") for name in (*names, *[base] * (base is not None))]
    mesh = next((c.name.decoder.mesh for c in configs if isinstance(c.name, Model)), None) or MeshShape().build()
    sources = [config.open(mesh) for config in configs]
    for source in sources:
        if source.decoder.table() != sources[0].decoder.table():
            raise ConfigError(
                f"{source.files.name} and {sources[0].files.name} differ in shape. Merge models of one base."
            )
        if base is None and weights is None and (not source.decoder.lora or source.decoder.heads):
            raise ConfigError(
                f"{source.files.name} is not an adapter alone. Name the model that it started from as base."
            )
    if base is not None:
        *models, start = (source.model() for source in sources)
        return merge(models, start, density, scale, weights)
    if not all(source.decoder.lora and not source.decoder.heads for source in sources):
        if scale != 1:
            raise ConfigError(
                "scale multiplies the change from the base. Name the model that they started from as base."
            )
        return merge(models := [source.model() for source in sources], models[0], density, scale, weights)
    shared = sources[0].read_base()
    for source in sources[1:]:
        if fingerprint(source.read_base(), "bfloat16") != fingerprint(shared, "bfloat16"):
            raise ConfigError(f"{source.files.name} is an adapter of another base than the first. Name one as base.")
    return merge([source.model(base=shared) for source in sources], None, density, scale, weights)
