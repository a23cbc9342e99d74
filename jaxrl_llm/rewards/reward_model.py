"""How a reward model was prompted in training, so that it can be prompted in the same way when it scores.

A reward model as a reward. It runs on the mesh, so every host calls it together, with all the responses.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.chat_templates import Chat, Prompt, Renderer, with_note
from jaxrl_llm.data.encoding import Draft, Encoder
from jaxrl_llm.data.examples import Example, Response
from jaxrl_llm.data.limits import NotYaml, read_yaml
from jaxrl_llm.data.passages import step_passage, tokenise
from jaxrl_llm.data.row_formats import Answer, Record, Unusable
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.heads import read_heads
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.passes import read
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.response_text import split_steps
from jaxrl_llm.storage import locate

_KEY = "jaxrl_llm_prompting"  # in the model's config.json


@dataclasses.dataclass(frozen=True)
class Prompting:
    """The keys of `data` that shape a reward model's input. The defaults suit one that was trained elsewhere."""

    chat: bool = True
    system: str | None = None
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    step_separator: str | None = None  # None if it is not known

    def overridden(
        self,
        chat: bool | None = None,
        system: str | None = None,
        template_args: dict[str, Any] | None = None,
        step_separator: str | None = None,
    ) -> "Prompting":
        """Return a copy with the settings that are not None. A `system` of "" means no system turn."""
        if system is None and chat is not False:
            system = self.system
        return Prompting(
            self.chat if chat is None else chat,
            system or None,
            self.template_args if template_args is None else template_args,
            self.step_separator if step_separator is None else step_separator,
        )

    def as_chat(self) -> Chat:
        return Chat(self.chat, self.system, self.template_args)

    def recorded_in(self, files: ModelFiles) -> ModelFiles:
        """Return the files with this in their config, which run folders and exports then carry."""
        return dataclasses.replace(files, config=files.config | {_KEY: dataclasses.asdict(self)})


def trained_prompting(files: ModelFiles) -> Prompting:
    """Return what the model's own config records, or else the config of the run folder that it is in."""
    recorded = files.config.get(_KEY) or _data_settings_of_run(files.name)
    if not isinstance(recorded, dict):
        raise ConfigError(f"{_KEY} in the config.json of {files.name} is not a mapping. Export the model again.")
    names = [field.name for field in dataclasses.fields(Prompting)]
    return Prompting(**{name: recorded[name] for name in names if recorded.get(name) is not None})


def _data_settings_of_run(folder: str) -> Any:
    """Return the `data` section of the run that wrote `folder` as its model, or nothing if no run did."""
    run, _, last = folder.rstrip("/").rpartition("/")
    if last not in ("model", "adapter", "tokenizer"):
        return {}
    path = locate(run or ".") / "config.yaml"
    if not path.is_file():
        return {}
    try:
        config = read_yaml(path.read_bytes(), str(path))
    except NotYaml:
        return {}
    return config.get("data", {}) if isinstance(config, dict) and "record" in config else {}


_STEPS: dict[str, Callable[[np.ndarray], Any]] = {
    "min": lambda chances: float(chances.min()),
    "product": lambda chances: float(chances.prod()),
    "last": lambda chances: float(chances[-1]),
    "each": lambda chances: (2 * chances - 1).tolist(),
}
Encoded = tuple[np.ndarray, tuple[Response, ...]]


class RewardModel:
    """It reads text, with its own tokenizer and template. Its weights are loaded when it is first called.

    A process model splits a response at `separator`, and gives the `min`, `product` or `last` of its steps' chances;
    or for `each` step, the chance that it is right less the chance that it is wrong. The model is shown the row's
    column `gold`, if one is named, after the prompt.
    """

    def __init__(
        self,
        files: ModelFiles,
        load: Callable[[], Model],
        chat: Chat,
        separator: str = "\n",
        steps: str = "min",
        gold: str | None = None,
    ) -> None:
        if (heads := read_heads(files.config)) is None or not heads.classifies:
            raise ConfigError(f"{files.name} is not a reward model. Train one with method reward_model.")
        if steps not in _STEPS or not separator:
            raise ConfigError(f"A process reward needs a step_separator, and steps as one of: {', '.join(_STEPS)}.")
        if steps == "each" and heads.rates != "step":
            raise ConfigError(f"steps is each, but {files.name} rates whole responses. Name a process reward model.")
        self.files = files
        self.model: Callable[[], Model] = functools.cache(load)
        self.combine, self.stepwise, self.gold = _STEPS[steps], heads.rates == "step", gold
        self.function = self._of_steps if steps == "each" else self._of_responses
        self.encoder = Encoder(
            Renderer(files.tokenizer, chat, files.stop_ids),
            "steps" if self.stepwise else "rewards",
            limit=files.architecture.context,
            separator=separator,
            classifier=True,
            pad=files.config.get("pad_token_id"),
        )

    def __call__(self, prompts: Sequence[Prompt | Record], responses: Sequence[Prompt]) -> Noted:
        """None for a response that is too long for the model's context."""
        drafts = [self._draft(prompt, [response]) for prompt, response in zip(prompts, responses, strict=True)]
        encoded = {number: each for number, each in enumerate(self._encoded(drafts)) if each}
        longest = max((len(response.ids) for _, (response,) in encoded.values()), default=1)
        tokens = np.zeros((bucket(len(drafts), 8), 1, bucket(longest, 64)), np.int32)
        mask, starts = np.zeros(tokens.shape, bool), [np.zeros(1, np.int32)] * len(tokens)
        for number, (starts[number], (response,)) in encoded.items():
            tokens[number, 0, : len(response.ids)], mask[number, 0, : len(response.ids)] = response[:2]
        found = read(self.model(), "values", starts, tokens, mask)
        values = np.asarray(jax.nn.sigmoid(found) if self.stepwise else found)
        return Noted(
            (self.combine(values[n][mask[n]]), "") if n in encoded else (None, "too_long") for n in range(len(drafts))
        )

    def pairs(self, rows: Sequence[tuple[Record, str, str]]) -> list[Example]:
        """To train it on, from prompts with a chosen and a rejected response. What it cannot read is left out."""
        drafts = [self._draft(record, both) for record, *both in rows]
        return [Example(n, "", each[0], {}, "", each[1]) for n, each in enumerate(self._encoded(drafts)) if each]

    def _of_responses(self, _records: list[Record], responses: list[str]) -> Noted:
        return self(_records, responses)

    def _of_steps(self, _records: list[Record], responses: list[str], response_steps: list[list[str]]) -> Noted:
        """Two steps that end in one of the model's tokens have one chance between them, which cannot be placed."""
        found: Any = self(_records, responses)
        return Noted(
            (None, "merged_steps") if scores is not None and len(scores) != len(steps) else (scores, note)
            for scores, note, steps in zip(found, found.notes, response_steps, strict=True)
        )

    def _encoded(self, drafts: list[Draft]) -> list[Encoded | None]:
        sequences = tokenise(self.encoder.render, [passage for draft in drafts for passage in draft.passages])

        def encoded(draft: Draft) -> Encoded | None:
            try:
                ((ids, responses),) = self.encoder.encode(draft, [next(sequences) for _ in draft.passages])
            except Unusable:
                return None
            return (ids, responses) if all(len(ids) + len(r.ids) <= self.encoder.limit for r in responses) else None

        return list(map(encoded, drafts))

    def _draft(self, prompt: Prompt | Record, responses: Sequence[Prompt]) -> Draft:
        """Several responses come best first."""
        record, encoder = prompt if isinstance(prompt, Record) else Record({}, prompt), self.encoder
        if self.gold and record.prompt and (gold := record.row.get(self.gold)) is not None:
            record = dataclasses.replace(record, prompt=with_note(record.prompt, f"Reference answer: {gold}"))
        if not self.stepwise:
            answers = [Answer(response, float(not place)) for place, response in enumerate(responses)]
            return Draft(record, answers, [encoder.passage(record, response) for response in responses])
        text = responses[0] if isinstance(responses[0], str) else str(responses[0][-1]["content"])
        steps = split_steps(text, encoder.separator)
        passage = step_passage(encoder.render, record, steps, encoder.separator)
        return Draft(record, [Answer(step, 1.0) for step in steps], [passage])
