"""What `jaxrl-llm data` prints: examples as the model will see them, and how long all the examples are."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.episode_config import in_episodes, with_episodes
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.examples import Example, Response
from jaxrl_llm.data.image_tokens import readable
from jaxrl_llm.data.streaming import StreamSample
from jaxrl_llm.models.sharding import MeshShape

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PERCENTILES = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}
_LONGEST_BAR = 40  # In characters.
_PLACE_IN_SOURCE = re.compile(r"(, (line|item|row) \d+)+$")  # Without this ending, `where` names the source.
_SINGLE_TEXT_FORMS = ("text", "demonstrations", "answers", "steps")


def preview(config: Config, show: int) -> str:
    """Return the first `show` examples of each source with their trained tokens marked, and tables of lengths."""
    config = dataclasses.replace(config, rollout=dataclasses.replace(config.rollout, mesh=None))
    config, episodes = with_episodes(config)
    method = in_episodes(build_method(config.method)[0], episodes)
    task, examples, shares = build_task(config, RunStart.of(config), True, MeshShape().build(), method, episodes)

    heading = f"{method.name} takes {method.form}."
    if method.form != "prompts":
        use = "read at" if task.model.decoder.classifies else "trained on"
        heading += f" The tokens that are {use} stand between ⟦ and ⟧."
    lines = [heading]
    for _, of_source in itertools.groupby(examples, lambda example: _PLACE_IN_SOURCE.sub("", example.where)):
        for example in itertools.islice(of_source, max(show, 0)):
            lines += _example_lines(task.model.files.tokenizer, example, method.form)

    name = "The first rows of data.train" if isinstance(examples, StreamSample) else "data.train"
    lines += ["", *_length_table(name, examples)]
    total_weight = sum(share.weight for share in shares)
    for number, share in enumerate(shares):
        drawn = share.weight / total_weight
        lines.append(f"  data.train[{number}]: {share.size:,} examples, and {drawn:.1%} of those drawn")
    for name, held_out in task.eval_sets.items():
        key = f"data.eval.{name}" if len(task.eval_sets) > 1 else "data.eval"
        lines += ["", *_length_table(key, held_out)]
    return "\n".join(lines)


def _example_lines(tokenizer: "PreTrainedTokenizerBase", example: Example, form: str) -> list[str]:
    heading = ["", f"── {example.where}"]
    prompt = readable(tokenizer, example.ids)
    if len(example.given) == 1 and form in _SINGLE_TEXT_FORMS:
        return [*heading, prompt + _marked(tokenizer, example, example.given[0])]
    lines = [*heading, prompt]
    for number, response in enumerate(example.given, 1):
        lines += [f"─ response {number}, reward {response.reward:g}", _marked(tokenizer, example, response)]
    return lines


def _marked(tokenizer: "PreTrainedTokenizerBase", example: Example, response: Response) -> str:
    """Return a response with its trained tokens in brackets, and a line before each further branch of it."""
    labels = iter(() if response.labels is None else response.labels.tolist())
    pieces = []
    for start, stop in itertools.pairwise([0, *response.forks, len(response.ids)]):
        if start and response.positions is not None:
            shared = len(example.ids) + response.positions[start]
            pieces.append(f"\n─ the next turn's prompt differs from that, so it branches off after {shared} tokens\n")
        for is_trained, places in itertools.groupby(range(start, stop), lambda place: response.trained[place]):
            ids = response.ids[list(places)]
            text = readable(tokenizer, ids)
            if is_trained:
                marks = "".join(f" label {label:g}" for label in itertools.islice(labels, len(ids)))
                text = f"⟦{text}{marks}⟧"
            pieces.append(text)
    return "".join(pieces)


def _length_table(key: str, examples: Sequence[Example]) -> list[str]:
    """Return percentiles of the lengths, and a histogram by powers of two of each example's longest sequence."""
    rows: dict[str, list[int]] = {"prompt": [], "response": [], "trained": [], "longest": []}
    for example in examples:
        rows["prompt"].append(len(example.ids))
        rows["response"] += [len(response.ids) for response in example.given]
        rows["trained"] += [int(response.trained.sum()) for response in example.given]
        rows["longest"].append(example.length)
    counts = np.bincount([(length - 1).bit_length() for length in rows["longest"]])
    if not rows["response"]:
        rows = {"prompt": rows["prompt"]}

    headings = "".join(f"{name:>9}" for name in _PERCENTILES)
    lines = [f"{key}: {len(examples):,} examples", f"  {'tokens':<10}{headings}{'all':>14}"]
    for name, lengths in rows.items():
        percentiles = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
        cells = "".join(f"{int(length):>9,}" for length in percentiles)
        lines.append(f"  {name:<10}{cells}{sum(lengths):>14,}")

    for power in range(np.flatnonzero(counts)[0], len(counts)):
        bar = "█" * math.ceil(_LONGEST_BAR * counts[power] / counts.max())
        lines.append(f"  up to {2**power:>7,} {counts[power]:>10,} {bar}".rstrip())
    return lines
