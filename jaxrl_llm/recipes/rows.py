"""A stage's keys, put together from the config's top level, the script and the stage's own section.

Ways of making rows that several recipes share.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrl_llm.config.data_config import is_mix
from jaxrl_llm.config.schema import expand_data
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.rewards import think_format

Section = dict[str, Any]
WEIGHTS = ("name", "revision", "checkpoint")  # the keys of `model` that say which weights


def spelled_out(keys: Section) -> Section:
    """With its bare values as mappings, so that they merge."""
    result = dict(keys)
    for key in keys.keys() & {"model", "method", "optimizer"}:
        result[key] = keys[key] if type(keys[key]) is dict else {"name": keys[key]}
    if (data := keys.get("data")) is not None and (type(data) is not dict or "name" in data):
        result["data"] = expand_data(data)
    return result


def merged(*layers: Section) -> Section:
    """A later layer changes the keys that it has. One that names another thing, such as a method, replaces it whole.

    >>> merged({"a": {"name": "dpo", "beta": 5}, "b": {"name": "dpo", "beta": 5}}, {"a": {"x": 1}, "b": {"name": "y"}})
    {'a': {'name': 'dpo', 'beta': 5, 'x': 1}, 'b': {'name': 'y'}}
    """

    def over(old: Any, new: Any) -> Any:
        if type(old) is not dict or type(new) is not dict:
            return new
        if "name" in old and "name" in new and old["name"] != new["name"]:
            return new
        return old | {key: over(old.get(key), value) for key, value in new.items()}

    result: Section = {}
    for layer in layers:
        result = over(result, spelled_out(layer))
    return result


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def pooled(data: Section | None, files: Sequence[str]) -> Section:
    """With earlier stages' rows before its own. Its `rename` and `map` are not for those."""
    own: Any = (data := data or {}).get("train")
    made: list[Any] = [{"name": file, "rename": {}, "map": None} for file in files]
    return data | {"train": [*made, *(own if is_mix(own) else [] if own is None else [own])]} if made else data


# Samples of the rows that stages write, against which later stages are checked.
PROMPT = {"prompt": "Hello"}
DEMONSTRATION = PROMPT | {"completion": "Hi"}
PAIR = PROMPT | {"chosen": "Hi", "rejected": "No"}
Groups = list[list[Any]]  # for each prompt, one for each response


def row_of(example: Example, **columns: Any) -> Row:
    """The example's prompt, with what else decides how it is rendered."""
    kept = {name: example.row[name] for name in ("system", "tools", "chat_template_kwargs") if example.row.get(name)}
    return {"prompt": example.prompt} | kept | columns


def whole_row(example: Example) -> Row:
    """All its columns, and a `prompt` if it had that under another name."""
    named = read_record(example.row, "prompt", chat=True, only_prompt=True)
    return example.row if named.prompt is not None or named.plain else example.row | {"prompt": example.prompt}


def tagged(row: Row, **columns: Any) -> Row:
    """For `data.map`: the same columns on every row that lacks them.

    >>> tagged({"chance": 0.7}, chance=1, kind="human")
    {'kind': 'human'}
    """
    return {name: value for name, value in columns.items() if row.get(name) is None}


def finished(responses: Sequence[str], truncated: Sequence[bool], rewards: Sequence[float]) -> dict[str, float]:
    """A group's distinct responses that ended and were scored, with their rewards."""
    scored = zip(responses, truncated, rewards, strict=True)
    return {text: reward for text, cut, reward in scored if not cut and not math.isnan(reward)}


def best_and_worst(examples: list[Example], responses: Groups, truncated: Groups, rewards: Groups) -> Iterator[Row]:
    """A pair from each group whose rewards differ."""
    for example, *group in zip(examples, responses, truncated, rewards, strict=True):
        scores = finished(*group)
        if len(set(scores.values())) > 1:
            yield row_of(
                example, chosen=max(scores, key=scores.__getitem__), rejected=min(scores, key=scores.__getitem__)
            )


def right_traces(
    examples: list[Example], responses: Groups, truncated: Groups, rewards: Groups, *, least: float = 1.0
) -> Iterator[Row]:
    """Rejection sampling: each distinct response that thinks, ends, and has a reward of at `least` this."""
    for example, *group in zip(examples, responses, truncated, rewards, strict=True):
        for text, reward in finished(*group).items():
            if reward >= least and think_format([text])[0]:
                yield row_of(example, completion=text)
