"""Functions that build dataset rows, shared by the data generation stages of several recipes.

Axes are `P` prompts and `G` responses per prompt.
"""

import math
from collections.abc import Iterator, Sequence

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.rewards import think_format

type Groups[T] = list[list[T]]  # [P, G] A value for each response to each prompt.

# The dry run checks later stages against these sample rows, in place of data that has yet to be generated.
PROMPT = {"prompt": "Hello"}
DEMONSTRATION = PROMPT | {"completion": "Hi"}
PAIR = PROMPT | {"chosen": "Hi", "rejected": "No"}

_RENDERING_COLUMNS = ("system", "tools", "chat_template_kwargs")


def row_of(example: Example, **columns: object) -> Row:
    """Return a row with the example's prompt, the columns that affect how the prompt is rendered, and `columns`."""
    rendering = {name: example.row[name] for name in _RENDERING_COLUMNS if example.row.get(name)}
    return {"prompt": example.prompt} | rendering | columns


def whole_row(example: Example) -> Row:
    """Return all of the example's columns, adding `prompt` if the prompt came from a column with another name."""
    record = read_record(example.row, "prompt", chat=True, only_prompt=True)
    if record.prompt is not None or record.plain:
        return example.row
    return example.row | {"prompt": example.prompt}


def tagged(row: Row, **columns: object) -> Row:
    """Return those of `columns` that the row lacks. As a dataset's `map`, this gives the columns default values.

    >>> tagged({"chance": 0.7}, chance=1, kind="human")
    {'kind': 'human'}
    """
    return {name: value for name, value in columns.items() if row.get(name) is None}


def complete_responses(responses: Sequence[str], truncated: Sequence[bool]) -> list[str]:
    """Return the distinct responses of one group that were not truncated, in order."""
    return list(dict.fromkeys(text for text, is_cut in zip(responses, truncated, strict=True) if not is_cut))


def best_and_worst(
    examples: list[Example], responses: Groups[str], truncated: Groups[bool], rewards: Groups[float]
) -> Iterator[Row]:
    """Yield a preference pair of the best and the worst response from each group whose rewards differ."""
    for example, texts, cuts, group_rewards in zip(examples, responses, truncated, rewards, strict=True):
        scores = _rewards_by_response(texts, cuts, group_rewards)
        if len(set(scores.values())) > 1:
            best = max(scores, key=scores.__getitem__)
            worst = min(scores, key=scores.__getitem__)
            yield row_of(example, chosen=best, rejected=worst)


def right_traces(
    examples: list[Example],
    responses: Groups[str],
    truncated: Groups[bool],
    rewards: Groups[float],
    *,
    least: float = 1.0,
) -> Iterator[Row]:
    """Do rejection sampling: yield each distinct, complete response with a think block and a reward >= `least`."""
    for example, texts, cuts, group_rewards in zip(examples, responses, truncated, rewards, strict=True):
        for text, reward in _rewards_by_response(texts, cuts, group_rewards).items():
            if reward >= least and think_format([text])[0]:
                yield row_of(example, completion=text)


def _rewards_by_response(texts: Sequence[str], truncated: Sequence[bool], rewards: Sequence[float]) -> dict[str, float]:
    """Map each distinct response of one group to its reward, leaving out truncated and unscored responses."""
    scored = zip(texts, truncated, rewards, strict=True)
    return {text: reward for text, is_cut, reward in scored if not is_cut and not math.isnan(reward)}
