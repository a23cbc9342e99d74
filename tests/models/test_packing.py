"""Sequence packing: what the rows hold and how much padding they have. No model runs."""

import numpy as np
import pytest

from jaxrl_llm.data.examples import Example
from jaxrl_llm.models import packing
from jaxrl_llm.models.bin_packing import RowShapes
from jaxrl_llm.models.packing import Routes, pack
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.training.lengths import Responses, expected_lengths


def devices(shards, sequence=1):
    """Return a mesh of one CPU if `shards` is 0, and otherwise a mesh of accelerators."""
    cpu, sizes = MeshShape(fsdp=1).build(), {"fsdp": shards, "sequence": sequence}
    return Hardware.named(f"h100-{shards * sequence}").abstract_mesh(MeshShape(**sizes)) if shards else cpu


def lay_out(prompts, tokens, wanted, mesh, limit, routes=None, together=False):
    """Pack into rows that may have any multiple of 128 tokens per device."""
    parts = mesh.shape["sequence"]
    shapes = RowShapes(tuple(range(128 * parts, limit * parts + 1, 128 * parts)))
    return packing.lay_out(prompts, tokens, wanted, mesh, shapes, routes, together)


def index_of(placement, shape):
    """Return each token's index among a microbatch's targets, or -1."""
    index = np.full(shape, -1)
    index.put(*placement)
    return index


def unlike(lengths, prompt, system=0):
    """Return a batch of these lengths [P, G]. Responses share only their prompt, and prompts a system prompt."""
    lengths = np.asarray(lengths)
    tokens = np.broadcast_to(np.arange(lengths.shape[1])[:, None], (*lengths.shape, lengths.max()))
    prompts = [[0] * system + [1 + p] * prompt for p in range(len(lengths))]
    return prompts, tokens, np.arange(lengths.max()) < lengths[..., None]


def uneven(seed, shape, median):
    """Return lengths that vary about tenfold, by prompt and by response."""
    random = np.random.default_rng(seed)
    return (median * random.lognormal(0, 0.3, (shape[0], 1)) * random.lognormal(0, 0.35, shape)).astype(int) + 1


def loads(microbatches):
    """Return the real tokens and the visible pairs, each [microbatches, rows]. Only padding is a childless root."""
    places = [np.arange(m.rows.end.shape[1]) for m in microbatches]
    spans = [m.rows.end - place for m, place in zip(microbatches, places, strict=True)]
    real = [(span > 1) | (m.rows.positions > 0) for m, span in zip(microbatches, spans, strict=True)]
    return np.array([r.sum(1) for r in real]), np.array([(r * s).sum(1) for r, s in zip(real, spans, strict=True)])


def room(microbatches):
    return sum(m.rows.tokens.size for m in microbatches)


@pytest.mark.parametrize(("shards", "sequence"), [(0, 1), (3, 1), (8, 2)])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_every_wanted_token_stands_once_below_its_own_ancestors(seed, together, shards, sequence):
    random = np.random.default_rng(seed)
    prompts = [[7] * 5 * (seed % 2) + random.integers(0, 2, random.integers(1, 40)).tolist() for _ in range(9)]
    tokens = random.integers(0, 2, (9, 5, 80))  # two ids, so forks abound
    prompts[1], prompts[2] = prompts[0], prompts[0] + tokens[0, 0, :9].tolist()  # a prompt inside a response
    tokens[3, 1], tokens[1, 2], tokens[4, 1:, :50] = tokens[3, 0], tokens[0, 2], tokens[4, 0, :50]
    wanted = (np.arange(80) < random.integers(0, 81, (9, 5, 1))) & (random.random(tokens.shape) < 0.8)

    def code(ids):
        """Return a stand-in for the experts chosen after these ids."""
        return np.cumsum(np.arange(1, len(ids) + 1) * ids)[:, None, None] % 101

    chosen = np.array([[code(np.append(p, t))[len(p) - 1 : -1] for t in tokens[i]] for i, p in enumerate(prompts)])
    routes = Routes([code(prompt)[:-1] for prompt in prompts], chosen)
    microbatches = lay_out(prompts, tokens, wanted, devices(shards, sequence), 256, routes, together)
    indices = [index_of(placement, wanted.shape) for placement in microbatches.placements]
    np.testing.assert_array_equal(sum(index >= 0 for index in indices), wanted)
    for (rows, *_), gather in zip(microbatches, indices, strict=True):
        (count, length), place = rows.tokens.shape, np.arange(rows.tokens.shape[1])
        assert (count, length % (128 * sequence if shards else 64)) == (shards or 1, 0)
        assert length <= 256 * sequence
        assert len(np.unique(gather[gather >= 0])) == rows.counts.sum()
        for p, g, t in np.argwhere(gather >= 0):
            row, target = divmod(gather[p, g, t], rows.labels.shape[1])
            query, ids = rows.places[row, target], np.append(prompts[p], tokens[p, g, : t + 1])
            seen = np.flatnonzero((place <= query) & (query < rows.end[row]))
            assert rows.tokens[row, seen].tolist() == ids.tolist()
            assert rows.positions[row, seen].tolist() == list(range(len(ids)))
            assert (rows.sources[row, target], rows.labels[row, target]) == (seen[-2], ids[-1])
            assert (rows.routes[row, seen[:-1]] == code(ids)[:-1]).all()


def test_rows_are_subsets_and_not_only_runs():
    """In order, these take four rows; as 200 + 56, 156 + 100 and 128 + 128 they fill three."""
    microbatches = lay_out(*unlike([[199], [155], [127], [99], [127], [55]], 1), devices(0), 256)
    assert loads(microbatches)[0].tolist() == [[256]] * 3


@pytest.mark.parametrize(
    ("shards", "limit", "shape", "median", "steps", "repeats"),
    [(0, 1400, (4, 8), 110, 10, 0.06), (8, 4096, (16, 8), 400, 4, 0.06), (64, 16_384, (64, 8), 1000, 2, 0.04)],
)
def test_uneven_lengths_leave_under_5_percent_padding_on_even_devices(shards, limit, shape, median, steps, repeats):
    totals = np.zeros(4)
    for seed in range(steps):
        lengths = uneven(seed, shape, median)
        microbatches = lay_out(*unlike(lengths, 50, system=20), devices(shards), limit)
        tokens = loads(microbatches)[0]
        assert tokens.min() > 0
        totals += room(microbatches), tokens.sum(), 20 + 50 * shape[0] + lengths.sum(), tokens.max(1).sum()
    padded, real, distinct, busiest = totals
    assert real > 0.95 * padded
    assert distinct <= real < (1 + repeats) * distinct
    assert busiest * (shards or 1) < 1.05 * real


def test_long_and_short_answers_are_mixed_so_that_attention_is_even():
    """A row for each group would have even tokens, and 8 times the attention in half of the rows."""
    lengths = np.array([[2000] * 4 + [0] * 28] * 4 + [[250] * 32] * 4)
    tokens, pairs = loads(lay_out(*unlike(lengths, 20), devices(8), 16_384))
    assert tokens.shape == (1, 8)
    assert pairs.max() < 1.1 * pairs.mean()


def test_one_long_answer_lengthens_only_its_own_microbatch():
    lengths = np.array([[4000]] + [[99]] * 160)
    assert [m.rows.tokens.shape for m in lay_out(*unlike(lengths, 1), devices(4), 4096)] == [(4, 4096), (4, 1024)]


def test_few_groups_are_spread_over_many_devices():
    (microbatch,) = lay_out(*unlike(np.full((2, 8), 100), 50), devices(8), 16_384)
    assert (microbatch.rows.tokens.shape, loads([microbatch])[0].tolist()) == ((8, 256), [[250] * 8])


def test_long_prefixes_of_different_groups_stay_shared():
    prompts, tokens, wanted = unlike(np.full((40, 1), 20), 4)
    prompts = [[p % 2] * 500 + prompt for p, prompt in enumerate(prompts)]
    assert loads(lay_out(prompts, tokens, wanted, devices(0), 1024))[0].tolist() == [[500 + 20 * 24]] * 2


def test_groups_stay_together_where_they_fit():
    batch = unlike(np.full((4, 2), 80), 2)  # two groups overfill a row, and three responses do not
    apart, together = (lay_out(*batch, devices(0), 256, together=together) for together in (False, True))
    assert (len(apart), apart.has_whole_groups(), len(together), together.has_whole_groups()) == (3, False, 4, True)
    assert not lay_out(*unlike([[200, 200]], 2), devices(0), 256, together=True).has_whole_groups()


def settled(prompt, group, limit, batch, mesh, tokens):
    examples = [Example(n, "", np.array([n] * prompt), {}, "") for n in range(8)]
    return RowShapes.settled(expected_lengths(examples, Responses(group, limit, 0), batch, 1), tokens, mesh, False)


def test_a_batch_is_always_arranged_alike_and_a_run_has_two_shapes_with_little_padding():
    mesh = devices(8)
    shapes = settled(50, 8, 4096, 64, mesh, 8192)
    steps = [packing.lay_out(*unlike(uneven(n, (64, 8), 900).clip(max=4096), 50), mesh, shapes) for n in (0, 0, 1, 2)]
    np.testing.assert_array_equal(steps[0].placements[0].entries, steps[1].placements[0].entries)
    assert len({(m.rows.tokens.shape, m.rows.labels.shape) for step in steps for m in step}) <= 2
    assert sum(step.tokens for step in steps) > 0.9 * sum(step.room for step in steps)


def test_a_row_is_no_longer_than_the_longest_sequence_needs():
    assert settled(512, 8, 16_384, 64, devices(8), 8192).lengths[-1] == 512 + 16_384


def test_only_a_batch_that_needs_a_row_beyond_the_limit_gets_one():
    shapes = settled(100, 8, 8192, 8, devices(0), 1024)
    short, long = (packing.lay_out(*unlike([[200] * 7 + [n]] * 8, 100), devices(0), shapes) for n in (200, 2000))
    assert {m.rows.tokens.shape[1] for m in short} == {1024}
    assert max(m.rows.tokens.shape[1] for m in long) == 8320


def test_a_sequence_longer_than_was_foreseen_gets_a_row_of_its_own_length():
    packed = packing.lay_out(*unlike([[600], [50]], 10), devices(0), RowShapes((128, 256)))
    assert sorted(m.rows.tokens.shape[1] for m in packed)[-1] == 640


def test_several_short_rows_are_taken_where_they_cost_less_than_a_long_one():
    packed = packing.lay_out(*unlike(np.full((3, 1), 200), 10), devices(0), RowShapes((256, 1024)))
    assert [m.rows.tokens.shape[1] for m in packed] == [256] * 3


def test_the_tally_counts_shared_tokens_once():
    tokens = np.array([[[7, 8], [7, 9]], [[6, 0], [0, 0]]])
    packed = pack([[1, 5], [3]], tokens, tokens > 0, devices(0), 128)
    assert (packed.tokens, packed.room, packed.targets, packed.pairs) == (7, 128, 4, (1 + 2 + 3 + 4 + 4) + (1 + 2))
