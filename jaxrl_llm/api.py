"""The functions that `jaxrl_llm` exports."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from jaxrl_llm.config.build_evaluation import assess
from jaxrl_llm.config.build_job import build_job, describe_models
from jaxrl_llm.config.code_digests import code_digests
from jaxrl_llm.config.data_config import is_mix
from jaxrl_llm.config.episode_config import check_template, offering, open_episodes
from jaxrl_llm.config.format_1 import accept_rows_of_format_1, as_recorded
from jaxrl_llm.config.model_config import merge_models
from jaxrl_llm.config.resume import (
    Outset,
    check_finished_code,
    check_foundations,
    check_hosts,
    check_resume,
    check_shared,
    record,
)
from jaxrl_llm.config.schema import Config, ModelConfig, parse
from jaxrl_llm.config.values import build, convert
from jaxrl_llm.data.chat_templates import Chat, Renderer, is_prompt
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.decoder import Compute
from jaxrl_llm.models.families import USERS_OWN
from jaxrl_llm.models.files import MODEL_FILES, ModelFiles, load_tokenizer, small_files
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.redaction import hidden_keys, hidden_notice, redacted, remember
from jaxrl_llm.rewards.reward_model import RewardModel, trained_prompting
from jaxrl_llm.rollouts.environment_pool import Limits
from jaxrl_llm.runs import commits, folder, model_pinning, run
from jaxrl_llm.runs.model_source import open_model
from jaxrl_llm.runs.run import Run
from jaxrl_llm.runtime import hosts, process_settings
from jaxrl_llm.runtime.process_settings import reused_heap
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.storage import locate, publish
from jaxrl_llm.storage.compilation_cache import kept_programs, kept_with_run


@reused_heap()
def train(**keys: Any) -> Run:
    """Train a model. The keywords are the config's keys (docs/reference/config-keys.md), and may hold Python objects.

    With `output`, the run is logged, checkpointed and exported there, and the same call resumes it. Without, it
    starts fresh and writes nothing.
    """
    return _train(joined_config(keys), keys)


@kept_programs()
def _train(stated: Config, keys: Mapping[str, Any]) -> Run:
    output = locate(stated.output) if stated.output else None
    stored = hosts.agreed(lambda: folder.saved_config(output) if output and folder.is_used(output) else None)
    config, saved = hosts.agreed(lambda: as_recorded(stated, keys, stored))
    outset = Outset.of(config, saved)
    resumes = hosts.agreed(lambda: bool(output and folder.saved_steps(output)))
    opened = model_pinning.Origins(saved["record"].get("models", {}) if saved and resumes else None, config.model)
    with model_pinning.noting(opened):
        job, description = hosts.agreed(lambda: build_job(config, outset))
    code = code_digests(keys) if output else {}
    from jaxrl_llm.training.loop import run_job  # Orbax takes seconds to import, which an error should not wait for

    if output is not None or jax.process_count() > 1:
        mixes = [name for name, source in config.data.eval_sources().items() if is_mix(source)]
        recorded = record(outset, job, opened.record(), code, mixes)
        description = redacted(describe_models(config, job) | description | {"record": recorded})
        check_hosts(description)
    if output is None:
        return run_job(job, None, code)
    if notice := hidden_notice(description):
        hosts.warn("%s", notice)

    def prepare() -> None:
        held.enter_context(folder.claim(output))
        commits.check_drafts(output)
        if saved:
            if outset.format == 1:
                accept_rows_of_format_1(config, job, saved["record"], description["record"])
            check_resume(output, saved, description)
            check_foundations(output, saved, description, job)
            check_finished_code(output, config.steps, code)
        folder.write_config(output, description)
        if not folder.saved_steps(output):
            files = job.task.model.files.with_stops(stop for stop in job.task.inference.stop if isinstance(stop, str))
            publish(output / "tokenizer", [files.save], MODEL_FILES)

    with contextlib.ExitStack() as held:
        hosts.lead(prepare)
        check_shared(output, outset)
        held.enter_context(kept_with_run(output))
        return run_job(job, output, code)


def evaluate(*, into: str | os.PathLike[str] | None = None, **keys: Any) -> dict[str, float]:
    """Score `model` on `data.eval`, and return the `eval/...` metrics with their intervals (docs/how-to/evaluation.md).

    Without a `reward` they are the method's loss and accuracy. A run folder's own reference is then the default.

    Args:
        into: A new `.jsonl` file for each row's result. Without it nothing is written.
        **keys: Those of `train`.
    """
    return assess(joined_config(keys), into).metrics


@kept_programs()
def load(
    name: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    revision: str | None = None,
    checkpoint: int | str | None = None,
    mesh: Mapping[str, int] | None = None,
    lora: Mapping[str, Any] | None = None,
    like: Model | None = None,
) -> Model:
    """Load a hub model, a Hugging Face folder, a PEFT adapter, or a run folder.

    Args:
        name: The hub name or folder.
        dtype: Of computation: float32, or bfloat16, which accelerators default to. Weights are held in float32.
        revision: A hub model's branch, tag or commit.
        checkpoint: A run folder's step, or "best". By default the newest.
        mesh: Sizes of its axes, as in the config. By default the weights are split over all devices.
        lora: Adds a new adapter, with the settings of `model.lora`.
        like: For the folders of a Flax NNX module: what `from_nnx` returns for a module built the same way.
    """
    process_settings.configure()
    keys = {"name": name, "dtype": dtype, "revision": revision, "checkpoint": checkpoint, "lora": lora}
    model = build(ModelConfig, keys, "model")
    return model.open(build(MeshShape, mesh, "mesh").build(), like=None if like is None else _model(like)).model()


@kept_programs()
def from_nnx(
    module: Any, tokenizer: Any, *, context: int, dtype: str | None = None, mesh: Mapping[str, int] | None = None
) -> Model:
    """A Flax NNX module of your own as a model, with a copy of its parameters. docs/reference/models.md has the contract.

    Args:
        module: Has `__call__(tokens, positions, attend)`, which returns hidden states, and `logits(hidden)`.
        tokenizer: One of transformers', or the hub name or folder of one.
        context: The most tokens that a prompt and its response may have.
        dtype: Of attention, and of the matrices that the module is given.
        mesh: As for `load`.
    """
    from jaxrl_llm.models.nnx import Blueprint, Wrapped

    process_settings.configure()
    compute, placed = build(Compute, {"dtype": dtype}, ""), build(MeshShape, mesh, "mesh").build()
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(tokenizer), small_files(os.fspath(tokenizer), None))
    blueprint, params = Blueprint.of(module)
    dimensions = blueprint.measure(params, convert(context, int, "context"))
    files = ModelFiles(type(module).__name__, {"model_type": USERS_OWN}, {}, None, dimensions).with_tokenizer(tokenizer)
    network = Wrapped(blueprint=blueprint, **compute.settings(dimensions, placed) | {"remat": "light"})
    return open_model(Model(params, network, files), compute, placed).model()


@kept_programs()
def to_nnx(model: Model | Run) -> Any:
    """The module that `from_nnx` was given, anew, with the model's present parameters."""
    model = _model(model)
    if not hasattr(model.decoder, "blueprint"):
        raise ConfigError(f"{model.files.name} did not come from jr.from_nnx. Its weights are in `params`.")
    return model.decoder.blueprint.build(jax.tree.map(jax.numpy.copy, model.params))


@kept_programs()
def generate(
    model: Model | Run,
    prompt: Any,
    *,
    chat: bool = True,
    system: str | None = None,
    template_args: dict[str, Any] | None = None,
    seed: int = 0,
    tools: Any = (),
    environment: Any = None,
    episode: Mapping[str, Any] | None = None,
    columns: Mapping[str, Any] | None = None,
    episodes: bool = False,
    **sampling: Any,
) -> Any:
    """Answer a prompt (text or messages), or a list of them. Greedy unless `temperature` is given.

    It also takes `max_new_tokens`, `top_k`, `top_p`, `stop`, `sharpen`, `entropy_floor` and, for a model with Q heads,
    `steer`. `tools`, `environment` and `episode` are the config's keys; `columns` and `episodes` are as for a run.
    By default `stop` is that of the run that trained the model.
    """
    settings = build(Sampling, {"temperature": 0.0, "stop": _model(model).files.stops} | sampling, "")
    played = open_episodes(convert(tools, tuple[Any, ...], "tools"), environment, build(Limits, episode, "episode"))
    loaded, rendering = _model(model), offering(Chat(chat, system, template_args or {}), played)
    if played:
        check_template(played, Renderer(loaded.tokenizer, rendering, loaded.files.stop_ids))
    return run.generate(loaded, prompt, rendering, settings, seed, played, columns, episodes)


@kept_programs()
def logprobs(
    model: Model | Run,
    prompts: Sequence[Any],
    responses: Sequence[Any],
    *,
    temperature: float = 1.0,
    add_eos: bool = False,
    chat: bool = True,
    system: str | None = None,
    template_args: dict[str, Any] | None = None,
) -> tuple[Array, Array]:
    """Log-probs of response tokens, as a method's `loss` takes them. `jax.grad` works with respect to the model.

    Args:
        model: From `load`, or a run.
        prompts: P prompts, each text, messages or token ids.
        responses: For each prompt a response or a list of up to G, each text or token ids.
        temperature: Divides the logits.
        add_eos: Whether to score an end token after each response.
        chat: Whether a text prompt becomes a user turn.
        system: A system prompt.
        template_args: Variables for the chat template.

    Returns:
        `logp` and `mask`, both [P, G, T]. Where the mask is false, `logp` is 0.
    """
    settings = Chat(chat, system, template_args or {})
    return run.logprobs(_model(model), prompts, responses, settings, temperature, add_eos)


@kept_programs()
def score(
    model: Model | Run,
    prompts: Sequence[Any],
    responses: Sequence[Any],
    *,
    chat: bool | None = None,
    system: str | None = None,
    template_args: dict[str, Any] | None = None,
    step_separator: str | None = None,
    steps: str = "min",
) -> list[Any]:
    """A reward model's score of each prompt's one response, or None if they are too long for it.

    A process model splits a response at `step_separator`, and gives the `min`, `product` or `last` of its steps'
    chances of being right; or for `each` step, twice that chance less 1. By default it is prompted as it was trained.
    """
    loaded = _model(model)
    prompting = trained_prompting(loaded.files).overridden(
        chat=chat, system=system, template_args=template_args, step_separator=step_separator
    )
    separator = "\n" if prompting.step_separator is None else prompting.step_separator
    reward = RewardModel(loaded.files, lambda: loaded, prompting.as_chat(), separator, steps)
    if isinstance(prompts, str) or isinstance(responses, str) or len(prompts) != len(responses):
        raise ConfigError("prompts and responses must be lists of one length, with one response for each prompt.")
    if not all(map(is_prompt, prompts)) or not all(isinstance(r, str) or is_prompt(r) for r in responses):
        raise ConfigError("Each prompt and each response must be text or messages, and no prompt blank.")
    return list(reward(prompts, responses))


@kept_programs()
def merge(
    models: Sequence[Any],
    *,
    base: Any = None,
    density: float | None = None,
    scale: float = 1.0,
    weights: Sequence[float] | None = None,
) -> Model:
    """Merge models that were trained apart from one base, by TIES. PAFT merges an SFT adapter and a DPO one so.

    Args:
        models: Runs, loaded models, or what `load` takes.
        base: The model that they started from. Adapters bring their own.
        density: The share of each tensor's changes, the largest, that each model keeps. By default 0.2.
        scale: Of the merged change.
        weights: One for each model, summing to 1, for their plain average in place of TIES: a rewarded soup.
    """
    process_settings.configure()
    return merge_models(models, base, density, scale, weights)


def joined_config(keys: Mapping[str, Any]) -> Config:
    """Only here, and only if it is asked for, does a run look for other processes."""
    process_settings.configure()
    remember(keys)
    config = parse(keys)
    if hidden := hidden_keys(keys):
        raise ConfigError(f"{hidden[0]} has a placeholder, since a run records no secret. Set it to the real value.")
    if config.distributed:
        config.distributed.join()
    elif not jax.distributed.is_initialized() and jax.process_count() > 1:
        raise ConfigError(f"These devices span {jax.process_count()} hosts. Set distributed=true on each of them.")
    return config


def _model(model: Any) -> Model:
    if not isinstance(model, Model | Run):
        raise ConfigError(f"model is {model!r}. Pass a run, or what jr.load returns.")
    return model.model if isinstance(model, Run) else model
