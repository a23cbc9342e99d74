"""A look at the rows before the tokenizer loads, which takes seconds. What it refuses would be refused later too.

Keeping held-out rows apart from those that are trained on.

The sets of `data.eval`, with an account of every row, and the checks of `eval` that need the rewards.
"""

import contextlib
import copy
import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Sequence

from jaxrl_llm.config.data_config import DataConfig, Set
from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.dataset import check_first
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.evaluation.task import MOST_COUNTED, Census
from jaxrl_llm.rewards.specification import IF_NAMED, SUPPLIED, Reward, check_columns


def glance(
    config: Config, form: str, rewards: Sequence[Reward], train: list[Set], held_out: Iterable[list[Set]]
) -> None:
    """For columns that the method or a reward needs. It reads on only while one has not been seen."""
    for each in train:
        check_first(copy.copy(each.rows), form, config.data.prompt)
    needed = {name for reward in rewards for name in reward.spec.required} - {*SUPPLIED, *IF_NAMED}
    evaluated = (itertools.islice(copy.copy(each.rows), config.eval.limit) for sets in held_out for each in sets)
    columns: dict[str, None] = {}
    for _, row in itertools.chain(*(copy.copy(each.rows) for each in train), *evaluated):
        columns |= dict.fromkeys(row)
        if needed <= columns.keys():
            return
    if columns:
        check_columns(rewards, list(columns), config.data.prompt)


def open_sets(data: DataConfig, wanted: tuple[str, ...], training: bool) -> tuple[list[Set], dict[str, list[Set]]]:
    """Return the sets to train on, if `training`, and the held-out ones by name.

    `wanted` names the columns that rewards read.
    """
    if data.eval_share and data.train is None:
        raise ConfigError(f"data.eval is {data.eval_share}, which is a share of data.train. Set that too.")
    train = data.sets(data.train, "data.train", "train", wanted) if training or data.eval_share else []
    if not data.eval_share:
        sources = data.eval_sources()
        return train, {name: data.sets(source, "data.eval", "test", wanted) for name, source in sources.items()}
    kept, held_out = _split_off(train, data.eval_share, data.prompt)
    return kept if training else [], {"eval": [held_out]}


def warn_of_overlap(examples: list[Example], eval_sets: dict[str, list[Example]]) -> None:
    """Tell how many rows of each held-out set have a prompt that is also trained on."""
    trained = set(map(_example_key, examples)) if eval_sets else set()
    for name, held_out in eval_sets.items():
        seen = [example for example in held_out if _example_key(example) in trained]
        if seen:
            logging.getLogger(__name__).warning(
                "%d of the %d examples of %s have a prompt that is also in data.train; the first is %s. Their scores "
                "are not held out. Remove them from either, or set data.eval to a share, such as 0.1.",
                len(seen),
                len(held_out),
                "data.eval" + f".{name}" * (len(eval_sets) > 1),
                seen[0].where,
            )


def _split_off(sets: list[Set], share: float, column: str) -> tuple[list[Set], Set]:
    """Hold out a share of the prompts, each with all its rows. The choice depends on neither order nor seed."""
    keyed = [[(_row_key(row, column), (where, row)) for where, row in each.rows] for each in sets]
    prompts = sorted({key for key, _ in itertools.chain(*keyed)})
    count = max(round(share * len(prompts)), 1)
    if count >= len(prompts):
        raise ConfigError(
            f"data.eval is {share}, which leaves none of the {len(prompts)} prompts of data.train to train on. "
            "Lower it, or add rows."
        )
    chosen = set(prompts[:count])
    held_out = sorted((pair for pair in itertools.chain(*keyed) if pair[0] in chosen), key=lambda pair: pair[0])
    kept = [[located for key, located in rows if key not in chosen] for rows in keyed]
    train = [_in_memory(each.key, rows, each.weight) for each, rows in zip(sets, kept, strict=True)]
    return train, _in_memory("data.eval", [located for _, located in held_out], None)


def _in_memory(key: str, rows: list[tuple[str, Row]], weight: float | None) -> Set:
    return Set(key, itertools.tee(rows, 1)[0], weight, iter(()))


def _row_key(row: Row, column: str) -> bytes:
    """Return a hash of a row's prompt, or of the whole row if it has none."""
    try:
        prompt = read_record(row, column, chat=True, only_prompt=True).prompt
    except ConfigError:  # It is reported, with its place, when the row is encoded.
        prompt = None
    return hashlib.sha256(json.dumps(prompt or row.get("text") or sorted(row.items()), default=str).encode()).digest()


def _example_key(example: Example) -> str | bytes:
    """Return what tells one prompt from another. Text and a single turn of the user's are the same prompt."""
    prompt = example.prompt
    if not prompt:
        return b"".join(response.ids.tobytes() for response in example.given)
    turns = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    return "\n".join(turns).strip()


def read_held_out(config: Config, parts: list[Set], encoder: Encoder, room: int) -> tuple[list[Example], Census]:
    """One set, which has several `parts` if it is a mix."""
    taken = [list(itertools.islice(part.rows, config.eval.limit)) for part in parts]
    beyond = sum(map(_left, parts))
    examples, _ = config.data.examples(
        [part._replace(rows=iter(rows)) for part, rows in zip(parts, taken, strict=True)], encoder, room
    )
    # Rows are told apart by identity, since those that data.map makes of one have the same place.
    places = {id(row): (number, where) for number, (where, row) in enumerate(itertools.chain(*taken), 1)}
    used = {id(example.row) for example in examples}
    dropped = dict(place for row, place in places.items() if row not in used)
    return examples, Census([places[id(example.row)][0] for example in examples], dropped, beyond)


def _left(part: Set) -> int:
    """Rows that are only counted are not mapped, and a bad one ends the count and not the run."""
    count = 0
    with contextlib.suppress(ConfigError):
        for _ in itertools.islice(itertools.chain(part.unread, part.rows), MOST_COUNTED):
            count += 1
    return count


def check_samples(config: Config, rewards: Sequence[Reward]) -> None:
    settings, weights = config.eval, {reward.name: reward.weight for reward in rewards}
    if config.data.eval is None:
        return
    for name in settings.correct:
        if name not in weights:
            raise ConfigError(f"eval.correct names {name!r}, which is no reward. {suggest(name, weights)}")
    if settings.samples == 1:
        return
    if not weights:
        raise ConfigError("eval.samples is set, but there is no reward to score them. Set one, or leave it out.")
    if config.rollout.top_k == 1:
        raise ConfigError("eval.samples is set, but with rollout.top_k at 1 they would all be the same. Raise it.")
    if settings.pick is not None and settings.pick not in weights:
        raise ConfigError(f"eval.pick is {settings.pick!r}, which is no reward. {suggest(settings.pick, weights)}")
    if not (verifiers := settings.verifiers(rewards)) and settings.pick is not None:
        raise ConfigError(f"eval.pick is {settings.pick!r}, and no other reward has a weight to score it. Add one.")
    if len(verifiers) > 1 and not settings.correct:
        raise ConfigError(
            "eval.samples is set, and pass@k must know which reward says that a response is right. Set eval.correct "
            f"to one or more of: {', '.join(verifiers)}."
        )
    if settings.against is not None and (relative := [r.name for r in rewards if r.receives((), ["group_ids"])]):
        raise ConfigError(
            f"Reward {relative[0]} compares a prompt's responses, and eval.against gives the rival only one. Set "
            "eval.samples to 1, or leave that reward out."
        )
