"""The `eval.against` key: a baseline model that answers the held-out prompts, with its own tokenizer and template."""

import dataclasses

from jaxrl_llm.config.episode_config import check_template, offering
from jaxrl_llm.config.names import Description, describe
from jaxrl_llm.config.schema import Config, ModelConfig
from jaxrl_llm.config.values import Setting, build
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import tokenise
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.evaluation.task import BaselineModel, Task
from jaxrl_llm.models.model import Model
from jaxrl_llm.parts import name_of, traits_of

_KEY = "eval.against"


@dataclasses.dataclass(frozen=True)
class _Against(ModelConfig):
    """The baseline model's keys. Its chat settings fall back to the run's, which are under `data`.

    The name of this class is written to config.yaml for a baseline that is in memory, so it must not change.
    """

    chat: bool | None = None
    system: str | None = None
    template_args: Setting = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.training_key or self.remat:
            key = self.training_key or "remat"
            raise ConfigError(f"{key} is set, but a baseline model is not trained. Leave it out.")
        if not isinstance(self.template_args, dict | None):
            raise ConfigError(f"template_args is {self.template_args!r}. It must be a mapping, such as {{a: b}}.")


def open_baseline(config: Config, task: Task, original_template: str | None) -> BaselineModel:
    """Open the baseline model, and tokenise the held-out prompts for it.

    `original_template` is the policy's chat template before `data.template` replaced it. A baseline model that has
    the same template, or has none, gets `data.template` too.
    """
    settings = build(_Against, config.eval.against, _KEY)
    if not task.scorer.rewards:
        raise ConfigError(f"{_KEY} is set, but there is no reward to decide who wins. Set reward, or leave {_KEY} out.")
    if not traits_of(task.rollout).plain_sampling and task.episodes is None:
        raise ConfigError(
            f"{_KEY} is set, but the rollout {name_of(task.rollout)} evaluates in a way of its own. Leave {_KEY} out."
        )
    try:
        return _open(settings, config, task, original_template)
    except ConfigError as error:
        raise ConfigError(f"For {_KEY}: {error}") from None


def describe_evaluation(config: Config) -> Description:
    """Return the `eval` key as plain data."""
    keys = dict(vars(config.eval))
    if keys["against"] is not None:
        baseline = build(_Against, keys["against"], _KEY)
        keys["against"] = {key: value for key, value in vars(baseline).items() if value is not None}
        if isinstance(baseline.name, Model):
            keys["against"]["name"] = "<model in memory>"
    return describe(keys)


def _open(settings: _Against, config: Config, task: Task, original_template: str | None) -> BaselineModel:
    policy = task.model
    data = config.data
    model = settings.computing_like(policy).open(policy.decoder.mesh)
    if model.decoder.classifies:
        raise ConfigError(f"{model.files.name} is a reward model, which cannot write. Name it as reward.")
    if data.template and model.files.tokenizer.chat_template in (None, original_template):
        model = model.with_template(policy.files.tokenizer.chat_template)

    uses_chat = data.chat if settings.chat is None else settings.chat
    default_system = data.system if uses_chat else None
    system = default_system if settings.system is None else settings.system
    template_args = data.template_args if settings.template_args is None else settings.template_args
    chat = offering(Chat(uses_chat, system, template_args, task.chat.now), task.episodes)
    vision = None
    if policy.decoder.expects_images and policy.decoder.vision:
        if not model.decoder.vision:
            raise ConfigError(f"The rows have images, but {model.files.name} has no vision tower. Name another model.")
        if type(model.decoder.vision.model) is type(policy.decoder.vision.model):
            model = model.with_image_processor(data.image_processor)
        vision = model.decoder.vision
    render = Renderer(model.files.tokenizer, chat, model.files.stop_ids, vision)
    check_template(task.episodes, render)

    # A stop token's id means nothing in another vocabulary, but a stop string does.
    same_vocabulary = model.files.tokenizer.get_vocab() == policy.files.tokenizer.get_vocab()
    stops = tuple(stop for stop in task.sampling.stop if same_vocabulary or isinstance(stop, str))
    sampling = dataclasses.replace(task.sampling, stop=stops, steer=None)

    encoder = Encoder(render, "prompts", data.prompt)
    sets = {name: _retokenised(examples, encoder) for name, examples in task.eval_sets.items()}
    longest = max((example for examples in sets.values() for example in examples), key=lambda e: len(e.ids))
    context = model.decoder.architecture.context
    if len(longest.ids) + sampling.max_new_tokens > context:
        raise ConfigError(
            f"{longest.where} has {len(longest.ids)} tokens and rollout.max_new_tokens is {sampling.max_new_tokens}, "
            f"but the context of {model.files.name} is {context}. Lower that setting, or data.max_prompt_tokens."
        )
    return BaselineModel(model, chat, sampling, sets)


def _retokenised(examples: list[Example], encoder: Encoder) -> list[Example]:
    """Return the examples with the encoder's token ids. Nothing else changes, so rewards see the same prompts."""
    prompts = tokenise(encoder.render, [encoder.draft(example.row).passages[0] for example in examples])
    return [dataclasses.replace(example, ids=prompt.ids) for example, prompt in zip(examples, prompts, strict=True)]
