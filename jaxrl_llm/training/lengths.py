"""How long a run's sequences can be, how long they typically are, and whether the longest fits a device."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.dataset_summary import summary_of
from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models import costs
from jaxrl_llm.models.bin_packing import LengthStatistics, row_for
from jaxrl_llm.models.network import Network

_SIMULATED_MINIBATCHES = 64  # The lengths of rows are chosen to suit this many random minibatches.
_GUESSES = 8  # For each of those, this many guesses are made at how much of their limit sampled responses use.
_USUAL_RESPONSE = 160  # In tokens. A limit well under this often cuts off every response.


class Responses(NamedTuple):
    """What a rollout adds to each example."""

    sampled: int  # The number of sampled responses that are trained on. It is 0 if they all come from the data.
    tokens: int  # The most tokens in each.
    prompt_tokens: int  # The most tokens that the rollout adds to the prompt.


class _DataLengths(NamedTuple):
    """The lengths in tokens of N examples."""

    prompts: np.ndarray  # [N]
    responses_total: np.ndarray  # [N] of all the responses that the data gives.
    responses_longest: np.ndarray  # [N] of the longest of them.
    common_prefix: int  # The number of tokens with which every prompt begins, such as a system prompt.


def expected_lengths(
    examples: Sequence[Example], responses: Responses, batch_size: int, minibatches: int
) -> LengthStatistics:
    """Return the lengths of a run's minibatches. They depend on no seed and no step, so a resumed run packs alike."""
    drawn = np.random.default_rng(0).integers(len(examples), size=(_SIMULATED_MINIBATCHES, batch_size // minibatches))
    by_position = zip(*(examples[number].ids for number in np.unique(drawn).tolist()), strict=False)
    lengths = summary_of(examples).lengths
    data = _DataLengths(
        prompts=lengths.prompt.astype(int) + responses.prompt_tokens,
        responses_total=lengths.responses,
        responses_longest=lengths.longest_branch,
        common_prefix=sum(1 for _ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, by_position)),
    )
    return _simulated_lengths(data, drawn, responses, batch_size)


def uniform_lengths(prompt_tokens: int, responses: Responses, batch_size: int, minibatches: int) -> LengthStatistics:
    """Return the lengths of a run whose data is not at hand, as if every prompt had `prompt_tokens` tokens."""
    drawn = np.zeros((_SIMULATED_MINIBATCHES, batch_size // minibatches), int)
    data = _DataLengths(np.array([prompt_tokens]), np.zeros(1, int), np.zeros(1, int), common_prefix=0)
    return _simulated_lengths(data, drawn, responses, batch_size)


def _simulated_lengths(
    data: _DataLengths, drawn: np.ndarray, responses: Responses, batch_size: int
) -> LengthStatistics:
    """Return the bounds on any minibatch, and the lengths of those that `drawn` [minibatches, prompts] numbers."""
    sampled_tokens = responses.sampled * responses.tokens
    longest_sampled = responses.tokens if responses.sampled else 0
    sequences = data.prompts + np.maximum(data.responses_longest, longest_sampled)  # [N] at most
    groups = data.prompts + data.responses_total + sampled_tokens  # [N] at most

    highest_fill = max(responses.tokens, _USUAL_RESPONSE) / responses.tokens
    fills = np.random.default_rng(0).uniform(0.1, highest_fill, (_GUESSES, len(drawn), 1)).clip(max=1)
    typical_groups = (groups[drawn] - (1 - fills) * sampled_tokens).astype(int)  # [guesses, minibatches, prompts]
    # A group that is split over two rows repeats its prompt. Half of a prompt is allowed for that.
    repeated_tokens = (data.prompts.mean() - data.common_prefix) / 2 if responses.sampled > 1 else 0.0
    return LengthStatistics(
        sequence=int(sequences.max()),
        known=int(np.quantile((data.prompts + data.responses_longest)[drawn].max(-1), 0.9)),
        group=int(groups.max()),
        minibatch=int(groups.max()) * drawn.shape[1],
        targets=(int(data.responses_total.max()) + sampled_tokens) * batch_size,
        trunk=data.common_prefix,
        split=int(repeated_tokens + (sequences - data.prompts).mean() / 8),
        totals=tuple((typical_groups - data.common_prefix).sum(-1).ravel().tolist()),
        longest=tuple(np.tile(sequences[drawn].max(-1), len(fills)).tolist()),
        largest=tuple(typical_groups.max(-1).ravel().tolist()),
    )


def check_longest_fits(network: Network, optimizer_bytes: int, lengths: LengthStatistics, samples: bool) -> None:
    """Raise `ConfigError` if the longest sequence cannot fit a device, however little the backward pass keeps."""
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
