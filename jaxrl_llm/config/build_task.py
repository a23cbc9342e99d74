"""From a parsed config to a model, its examples and how responses are scored: all that evaluation needs."""

import dataclasses
import logging
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxrl_llm.config.data_checks import check_samples, glance, open_sets, read_held_out, warn_of_overlap
from jaxrl_llm.config.data_config import DataConfig
from jaxrl_llm.config.episode_config import check_rows, check_template, in_episodes, offering
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.config.model_config import open_rival
from jaxrl_llm.config.resume import Outset
from jaxrl_llm.config.reward_config import BUILT_IN, build_rewards
from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example, Share
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.evaluation.task import Task
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.decoder import check_mesh
from jaxrl_llm.models.network import Network
from jaxrl_llm.parts import spec_of, unbind
from jaxrl_llm.rewards.reward_model import Prompting
from jaxrl_llm.rewards.scoring import Scorer
from jaxrl_llm.rewards.specification import IF_NAMED
from jaxrl_llm.rollouts import independent
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.runs.model_source import ModelSource


class Built(NamedTuple):
    task: Task
    examples: list[Example]
    shares: tuple[Share, ...]


def build_task(
    config: Config,
    outset: Outset,
    training: bool,
    mesh: Mesh | None = None,
    method: Method | None = None,
    episodes: Episodes | None = None,
    apart: Mesh | None = None,
) -> Built:
    """The task and, if `training`, its training examples. Reward models and judges go `apart`, if that is given."""
    method, data = method or in_episodes(build_method(config.method)[0], episodes), config.data
    declared, mesh = method.needs.rollout, mesh or config.mesh.build()
    _check_rewards(config, method)
    chat = offering(Chat(data.chat, data.system, data.template_args, outset.started), episodes)
    listed, its_own, judge = build_rewards(config, method, chat, apart or mesh)
    scoring, every = listed or its_own, (*listed, *its_own)
    read = [name for reward in every for name in reward.spec.parameters if name not in IF_NAMED]
    golds = [reward.model.gold for reward in every if reward.model and reward.model.gold]
    columns = unbind(method.rollout)[1].get("column"), getattr(method.prompts, "column", None)
    wanted = (*read, *golds, *filter(None, columns), *(episodes.takes if episodes else ()))
    train_sets, held_out = open_sets(data, wanted, training)
    check_samples(config, scoring)
    glance(config, method.form, every, train_sets, held_out.values())
    model = open_policy(config, method, mesh, training or not scoring)
    decoding = None if config.rollout.devices else chosen_layout(config, model.decoder)
    replaced = model.files.tokenizer.chat_template
    if template := data.template_text():
        model = model.with_template(template)
    if training and model.decoder.classifies:
        prompting = Prompting(data.chat, data.system, data.template_args, data.step_separator)
        model = dataclasses.replace(model, files=prompting.recorded_in(model.files))

    context, render = model.decoder.architecture.context, Renderer(model.files.tokenizer, chat, model.files.stop_ids)
    check_template(episodes, render)
    _warn_of_unread_variables(data.template_args, render)
    room = prompt_room(config, model, method) if declared.samples or scoring else context
    own = training_encoder(data, method, model, render)
    if data.max_tokens and method.form == "prompts":
        raise ConfigError(f"data.max_tokens is set, but {method.name} reads only prompts. Set data.max_prompt_tokens.")
    examples, shares = data.examples(train_sets, own, room if declared.samples else context)
    judged = Encoder(render, "prompts", data.prompt) if scoring else own
    counted = {name: read_held_out(config, sets, judged, room) for name, sets in held_out.items()}
    eval_sets = {name: each for name, (each, _) in counted.items()}
    warn_of_overlap(examples, eval_sets)
    both = bool(listed and its_own)
    scored = [examples if declared.scores and not both else [], *eval_sets.values()]
    check_rows(episodes, every, [examples if declared.scores else [], *(eval_sets.values() if scoring else ())])
    scorer = Scorer(scoring, scored, data.prompt, render.wraps)
    if config.eval.against is None:
        scorer.check_rivals(eval_sets.values())
    trainer = Scorer(its_own, [examples], data.prompt, render.wraps) if both else scorer
    rollout = episodes or (method.rollout if declared.evaluates else independent)
    task = Task(
        config,
        model,
        chat,
        config.rollout.sampling(),
        scorer,
        trainer,
        judge,
        rollout,
        eval_sets,
        decoding,
        data.max_prompt_tokens,
        {name: census for name, (_, census) in counted.items()},
    )
    if eval_sets and config.eval.against is not None:
        task = dataclasses.replace(task, rival=open_rival(config, task, replaced))
    return Built(task, examples, shares)


def open_policy(config: Config, method: Method, mesh: Mesh, training: bool, with_tokenizer: bool = True) -> ModelSource:
    """With the method's heads, if `training` or its loss is wanted, and else with its own."""
    model = config.model.open(mesh, config.seed, with_tokenizer=with_tokenizer)
    if training:
        model = model.with_heads(method.heads, config.seed)
    if model.decoder.classifies and (config.reward or method.needs.rollout.samples):
        raise ConfigError(
            f"A reward model writes nothing, so it cannot be sampled from or scored. Leave reward out, or name "
            f"{model.files.name} as the reward of another model."
        )
    if method.sparsity and not model.decoder.lora:
        raise ConfigError("method.sparsity is a penalty on an adapter. Set model.lora, or leave it out.")
    config.rollout.check_steer(model.decoder)
    return model


def chosen_layout(config: Config, decoder: Network) -> Mesh | None:
    """The user's mesh for decoding."""
    if config.rollout.mesh is None:
        return None
    mesh = config.rollout.mesh.build(decoder.mesh)
    check_mesh(decoder.architecture, mesh, "rollout.mesh")
    return mesh


def _warn_of_unread_variables(variables: dict[str, Any], render: Renderer) -> None:
    templates = str(render.tokenizer.chat_template)
    for name in sorted(variables.keys() - {"tools"}):
        if name not in templates:
            message = "data.template_args.%s has no effect, since the chat template has no such variable. Leave it out."
            logging.getLogger(__name__).warning(message, name)


def _check_rewards(config: Config, method: Method) -> None:
    scores = method.needs.rollout.scores
    if (method.reward or method.rater) and not scores:
        raise ConfigError(f"{method.name}'s rollout scores nothing. Leave method.reward and method.rater out.")
    if (
        method.reward
        and not config.reward
        and config.data.eval is not None
        and "group_ids" in spec_of(method.reward).parameters
    ):
        raise ConfigError(
            f"{method.name}'s own reward compares a group's responses, but evaluation draws one. Set reward, which "
            "then only evaluates, or leave data.eval out."
        )
    if scores and not config.reward and not method.reward:
        raise ConfigError(
            f"reward is not set, and {method.name} needs one. Name file.py:function, a reward model, or one of: "
            f"{', '.join(BUILT_IN)}."
        )
    if (method.reward or not scores) and config.reward and config.data.eval is None:
        raise ConfigError(
            f"reward is set, but {method.name} reads one only to evaluate. Set data.eval, or leave it out."
        )


def training_encoder(data: DataConfig, method: Method, model: ModelSource, render: Renderer) -> Encoder:
    """Return what reads rows in the method's form."""
    context = model.decoder.architecture.context
    limit = min(data.max_tokens or context, context)
    pad = model.files.config.get("pad_token_id")
    return Encoder(render, method.form, data.prompt, limit, data.step_separator, model.decoder.classifies, pad)


def prompt_room(config: Config, model: ModelSource, method: Method) -> int:
    """Return the most tokens that a prompt to sample from may have, before the method's rollout adds to it."""
    added = method.needs.rollout.added_prompt_tokens
    architecture, new_tokens = model.decoder.architecture, config.rollout.max_new_tokens
    if new_tokens + added >= architecture.context:
        raise ConfigError(
            f"rollout.max_new_tokens is {new_tokens}, which leaves no room for a prompt in the model's context "
            f"of {architecture.context}{f', of which the method keeps {added} free' * bool(added)}. Lower it."
        )
    if wrong := [stop for stop in config.rollout.stop if isinstance(stop, int) and not 0 <= stop < architecture.vocab]:
        raise ConfigError(f"rollout.stop has {wrong[0]}, which is not a token id. Put quotes around a stop string.")
    return architecture.context - new_tokens - added
