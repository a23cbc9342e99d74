"""What `jaxrl-llm data` prints."""

import dataclasses
import itertools
import re
from typing import Any

import numpy as np

from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.episode_config import in_episodes, with_episodes
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.config.resume import Outset
from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.examples import Example, Response
from jaxrl_llm.models.sharding import MeshShape

_PERCENTILES = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}
_BAR = 40
_PLACE = re.compile(r"(, (line|item|row) \d+)+$")  # without it, `where` names a set


def preview(config: Config, show: int) -> str:
    config = dataclasses.replace(config, rollout=dataclasses.replace(config.rollout, mesh=None))
    config, episodes = with_episodes(config)
    method, mesh = in_episodes(build_method(config.method)[0], episodes), MeshShape().build()
    task, examples, shares = build_task(config, Outset.of(config), True, mesh, method, episodes)
    tokenizer, read = task.model.files.tokenizer, "read at" if task.model.decoder.classifies else "trained on"
    lines = [
        f"{method.name} takes {method.form}."
        + f" The tokens that are {read} stand between ⟦ and ⟧." * (method.form != "prompts")
    ]
    sets = itertools.groupby(examples, lambda example: _PLACE.sub("", example.where))
    for example in (example for _, members in sets for example in itertools.islice(members, max(show, 0))):
        lines += ["", f"── {example.where}", tokenizer.decode(example.ids)]
        if len(example.given) == 1 and method.form in ("text", "demonstrations", "answers", "steps"):
            lines[-1] += _marked(tokenizer, example, example.given[0])
            continue
        for number, response in enumerate(example.given, 1):
            lines += [f"─ response {number}, reward {response.reward:g}", _marked(tokenizer, example, response)]
    lines += ["", *_lengths("data.train", examples)]
    for number, share in enumerate(shares):
        part = share.weight / sum(share.weight for share in shares)
        lines.append(f"  data.train[{number}]: {share.size:,} examples, and {part:.1%} of those drawn")
    for name, held_out in task.eval_sets.items():
        lines += ["", *_lengths("data.eval" + f".{name}" * (len(task.eval_sets) > 1), held_out)]
    return "\n".join(lines)


def _marked(tokenizer: Any, example: Example, response: Response) -> str:
    """Return a response with its trained tokens in brackets, and a line before each further branch of it."""
    labels = iter(() if response.labels is None else response.labels.tolist())
    pieces = []
    for start, stop in itertools.pairwise([0, *response.forks, len(response.ids)]):
        if start and response.positions is not None:
            shared = len(example.ids) + response.positions[start]
            pieces.append(f"\n─ the next turn's prompt differs from that, so it branches off after {shared} tokens\n")
        for trained, run in itertools.groupby(range(start, stop), response.trained.__getitem__):
            ids = response.ids[list(run)]
            text = tokenizer.decode(ids)
            marks = "".join(f" label {label:g}" for label in itertools.islice(labels, len(ids) if trained else 0))
            pieces.append(f"⟦{text}{marks}⟧" if trained else text)
    return "".join(pieces)


def _lengths(key: str, examples: list[Example]) -> list[str]:
    """Percentiles, and a histogram of the longest sequence of each example by powers of two."""
    columns = {"prompt": [len(example.ids) for example in examples]}
    if responses := [response for example in examples for response in example.given]:
        columns["response"] = [len(response.ids) for response in responses]
        columns["trained"] = [int(response.trained.sum()) for response in responses]
        columns["longest"] = [example.length for example in examples]
    lines = [
        f"{key}: {len(examples):,} examples",
        f"  {'tokens':<10}" + "".join(f"{n:>9}" for n in _PERCENTILES) + f"{'all':>14}",
    ]
    for name, lengths in columns.items():
        figures = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
        lines.append(f"  {name:<10}" + "".join(f"{int(x):>9,}" for x in figures) + f"{sum(lengths):>14,}")
    counts = np.bincount([(example.length - 1).bit_length() for example in examples])
    for power in range(np.flatnonzero(counts)[0], len(counts)):
        lines.append(
            f"  up to {2**power:>7,} {counts[power]:>10,} {'█' * -(-_BAR * counts[power] // counts.max())}".rstrip()
        )
    return lines
