"""How long a run's sequences can be, how long they typically are, and whether the longest fits a device."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models import costs
from jaxrl_llm.models.bin_packing import Lengths, row_for
from jaxrl_llm.models.network import Network

_TYPICAL = 64  # Minibatches by which the lengths of rows are chosen.
_FILLS = 8  # Guesses, for each of those, at the share of their limit that sampled responses come to.
_USUAL_RESPONSE = 160  # Tokens. A limit well under this often cuts every response.


class Responses(NamedTuple):
    """What a rollout adds to each example."""

    sampled: int  # The sampled responses that are trained on. It is 0 if they all come from the data.
    tokens: int  # The most in each.
    prompt_tokens: int  # The most that it adds to the prompt.


def expected_lengths(examples: Sequence[Example], responses: Responses, batch_size: int, minibatches: int) -> Lengths:
    """Return the lengths of a run's minibatches. They depend on no seed and no step, so a resumed run packs alike."""
    size = batch_size // minibatches
    prompts = np.array([len(example.ids) for example in examples]) + responses.prompt_tokens
    given = np.array([[sum(len(r.ids) for r in e.given), e.length - len(e.ids)] for e in examples])
    drawn = np.random.default_rng(0).integers(len(examples), size=(_TYPICAL, size))
    columns = zip(*(examples[number].ids for number in np.unique(drawn).tolist()), strict=False)
    trunk = sum(1 for _ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns))
    return _lengths(prompts, given, drawn, trunk, responses, batch_size)


def uniform_lengths(prompt_tokens: int, responses: Responses, batch_size: int, minibatches: int) -> Lengths:
    """Return the same for a run whose data is not at hand, as if every prompt had `prompt_tokens`."""
    drawn = np.zeros((_TYPICAL, batch_size // minibatches), int)
    return _lengths(np.array([prompt_tokens]), np.zeros((1, 2), int), drawn, 0, responses, batch_size)


def _lengths(
    prompts: np.ndarray, given: np.ndarray, drawn: np.ndarray, trunk: int, responses: Responses, batch_size: int
) -> Lengths:
    """`given` [examples, 2] has the sum and the largest of the data's responses, and `drawn` numbers some examples."""
    sampled = responses.sampled * responses.tokens
    sequences = prompts + np.maximum(given[:, 1], responses.tokens * (responses.sampled > 0))
    groups = prompts + given[:, 0] + sampled
    most = max(responses.tokens, _USUAL_RESPONSE) / responses.tokens
    fills = np.random.default_rng(0).uniform(0.1, most, (_FILLS, len(drawn), 1)).clip(max=1)
    typical = (groups[drawn] - (1 - fills) * sampled).astype(int)
    repeats = (prompts.mean() - trunk) / 2 * (responses.sampled > 1)
    return Lengths(
        sequence=int(sequences.max()),
        known=int(np.quantile((prompts + given[:, 1])[drawn].max(-1), 0.9)),
        group=int(groups.max()),
        minibatch=int(groups.max()) * drawn.shape[1],
        targets=int(given[:, 0].max() + sampled) * batch_size,
        trunk=trunk,
        split=int(repeats + (sequences - prompts).mean() / 8),
        totals=tuple((typical - trunk).sum(-1).ravel().tolist()),
        longest=tuple(np.tile(sequences[drawn].max(-1), len(fills)).tolist()),
        largest=tuple(typical.max(-1).ravel().tolist()),
    )


def check_longest_fits(network: Network, optimizer_bytes: int, lengths: Lengths, samples: bool) -> None:
    """Refuse a run whose longest sequence cannot fit a device, however little the backward pass keeps."""
    parts = network.mesh.shape["sequence"]
    most = costs.most_tokens(network, optimizer_bytes)
    if most is None or row_for(lengths.sequence, network.mesh) <= most * parts:
        return
    shorter = "rollout.max_new_tokens or data.max_prompt_tokens" if samples else "data.max_tokens"
    remat = ", or leave model.remat out" if network.remat == "light" else ""
    raise ConfigError(
        f"The longest sequence of this run has {lengths.sequence} tokens, but beside the weights and the optimizer "
        f"the update has room for {most * parts}. Raise mesh.sequence (now {parts}) to split it over more devices, "
        f"or lower {shorter}{remat}. `jaxrl-llm plan` shows what takes the memory."
    )
