"""The scheduler alone, over stub programs."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from jaxrl_llm.sampler.batch_scheduler import BatchScheduler
from jaxrl_llm.sampler.programs import Samples
from jaxrl_llm.sampler.sizes import Sizes
from jaxrl_llm.sampler.stop_strings import STOPPED

PAGE, CHUNK, LIMIT = 4, 3, 30


def digest(before, token):
    return (31 * before + int(token) + 1) % 1_000_003


def digests(ids):
    found = [0]
    for token in ids:
        found.append(digest(found[-1], token))
    return found[1:]


def next_token(state, key):
    """Mostly the same for all keys, so that responses share long prefixes. Token 0 stops."""
    return 0 if (state + key) % 23 == 0 else 1 + (state + key * (state % 5 == 0)) % 3


class Device:
    """A place in a page holds a digest of its token and all before it, which it reads through the page table.

    If there are states, each holds its sequence's latest digest, and must agree with the pages.
    """

    def __init__(self, sizes):
        self.pool = np.zeros((sizes.replicas, sizes.pages, PAGE), int)
        self.states = np.full((sizes.replicas, sizes.states), -1)
        self.fed = self.drawn = 0

    def write(self, d, row, batch, position, token):
        table = batch.table[d, row]
        held = self.pool[d, table].ravel()[:position].tolist()
        state = digest(held[-1] if held else 0, token)
        if batch.state_numbers is not None:
            number = batch.state_numbers[d, row]
            assert number != 0
            assert not held or self.states[d, number] == held[-1]
            self.states[d, number] = state
        assert table[position // PAGE] != 0
        self.pool[d, table[position // PAGE], position % PAGE] = state
        return state, sum(held) + state

    def copy(self, sources, targets):
        for pool, own_sources, own_targets in zip(self.pool, sources, targets, strict=True):
            pool[own_targets] = pool[own_sources]

    def copy_states(self, sources, targets):
        for states, own_sources, own_targets in zip(self.states, sources, targets, strict=True):
            assert not (set(own_sources) & set(own_targets)) - {0}  # The engine may split a call's copies anywhere.
            states[own_targets] = states[own_sources]

    def feed(self, tokens, batch, spans):
        routes = np.zeros((*tokens.shape, 1, 1), int)
        for d, s in reversed(np.argwhere(batch.lengths).tolist()):  # No sequence may rely on another in one feed.
            start, stop = batch.starts[d, s : s + 2]
            for t in range(start, stop):
                routes[d, t] = self.write(d, s, batch, batch.lengths[d, s] - stop + t, tokens[d, t])[0]
            self.fed += stop - start
        return routes

    def decode(self, slots):
        tokens, routes = np.zeros((2, *slots.budgets.shape, CHUNK), int)
        lengths, states = np.zeros((2, *slots.budgets.shape), int)
        for (d, w), budget in np.ndenumerate(slots.budgets):
            token = slots.tokens[d, w]
            for step in range(budget):
                routes[d, w, step], total = self.write(d, w, slots, slots.cached[d, w] + step, token)
                token = tokens[d, w, step] = next_token(total, int(slots.keys[d, w, 0]))
                lengths[d, w] += 1
                if not token:
                    states[d, w] = STOPPED
                    break
        self.drawn += lengths.sum()
        return Samples(tokens, tokens, tokens, lengths, states == STOPPED, routes[..., None, None]), states


def continuation(ids, key, budget):
    ids, start = list(ids), len(ids)
    while len(ids) - start < budget and (len(ids) == start or ids[-1]):
        ids.append(next_token(sum(digests(ids)), key))
    return ids[start:]


def scheduler_of(prompts, pages, replicas=1, slots=5, states=0):
    sizes = Sizes(replicas, PAGE, pages, 12, (slots, 2), CHUNK, feed_tokens=7, feed_sequences=3, states=states)
    device = Device(sizes)
    return BatchScheduler(prompts, sizes, device, np.full((1, 1), -1)), device


@pytest.mark.quick
@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_forks_insertions_and_evictions_always_read_the_right_tokens(seed, has_states):
    random = np.random.default_rng(seed)
    prompts = [[1] * 5 * (seed % 2) + random.integers(1, 3, random.integers(1, 13)).tolist() for _ in range(4)]
    states = random.choice([3, 5, 8, 60]) if has_states else 0
    scheduler, device = scheduler_of(prompts, random.choice([14, 20, 200]), replicas=1 + seed % 3, states=states)
    tokens, lengths, kept = np.zeros((4, 3, LIMIT), int), np.zeros((4, 3), int), 0
    for _ in range(4):
        keys = random.integers(0, 99, (4, 3, 2)).astype(np.uint32)
        budgets = random.integers(0, LIMIT - lengths + 1)
        samples = scheduler.sample(tokens, lengths, keys, budgets, LIMIT, device.decode)
        for (p, g), length in np.ndenumerate(lengths):
            before = prompts[p] + tokens[p, g, :length].tolist()
            new = continuation(before, int(keys[p, g, 0]), budgets[p, g])
            assert samples.tokens[p, g, : samples.lengths[p, g]].tolist() == new
            assert samples.routes[p, g, : len(new), 0, 0].tolist() == digests(before + new)[len(before) - 1 : -1]
            if new:
                assert samples.prompt_routes[p, : len(prompts[p]) - 1, 0, 0].tolist() == digests(prompts[p][:-1])
                assert samples.given_routes[p, g, :length, 0, 0].tolist() == digests(before)[len(prompts[p]) - 1 : -1]
            tokens[p, g, length : length + len(new)] = new
        kept += samples.lengths.sum()
        at = np.arange(4)[:, None], random.integers(0, 3, (4, 3))
        tokens, lengths = tokens[at], random.integers(0, (lengths + samples.lengths)[at] + 1)
        inserted = (np.arange(LIMIT) >= lengths[..., None]) & (random.random((4, 3, 1)) < 0.5)
        tokens = np.where(inserted, 2, tokens)
        lengths = np.minimum(lengths + 5 * inserted.any(-1), LIMIT)
    assert device.drawn == kept
    assert all(replica.cache.available == scheduler.sizes.pages - 1 for replica in scheduler.replicas)
    assert all(replica.states.available() == max(states - 1, 0) for replica in scheduler.replicas)


@pytest.mark.parametrize("states", [0, 1 + 2 + 6, 50])
def test_a_prompt_is_prefilled_once_for_its_group_and_a_later_turn_prefills_only_what_is_new(states):
    scheduler, device = scheduler_of([[1, 2] * 5, [2] * 7], 200, slots=4, states=states)
    keys, tokens = np.arange(12, dtype=np.uint32).reshape(2, 3, 2), np.zeros((2, 3, LIMIT), int)
    first = scheduler.sample(tokens, np.zeros((2, 3), int), keys, np.full((2, 3), 6), LIMIT, device.decode)
    assert device.fed == 9 + 6  # A prompt's last token goes in with the first step of decoding.
    told = np.where(np.arange(LIMIT) < first.lengths[..., None], first.tokens, 7 + np.arange(3)[:, None])
    scheduler.sample(told, first.lengths + 5, keys, np.full((2, 3), 6), LIMIT, device.decode)
    assert device.fed == 9 + 6 + 6 * 5


def test_with_states_a_trees_trunk_and_each_of_its_branches_are_prefilled_once():
    scheduler, device = scheduler_of([[1] * 6], 200, states=20)
    tokens = np.array([[[2] * 4 + [branch] * 3 + [leaf] * 2 for branch in (3, 4) for leaf in (5, 6)]])
    scheduler.sample(tokens, np.full((1, 4), 9), np.zeros((1, 4, 2), np.uint32), np.ones((1, 4), int), 1, device.decode)
    assert device.fed == 6 + 4 + 2 * 3 + 4 * 1


def test_a_later_prompt_finds_the_full_pages_that_an_earlier_one_left():
    scheduler, device = scheduler_of([[1] * 9 + [2, 2], [1] * 9 + [3, 3]], 200, slots=2)
    keys = np.zeros((2, 2, 2), np.uint32)
    scheduler.sample(np.zeros((2, 2, 0), int), np.zeros((2, 2), int), keys, np.ones((2, 2), int), LIMIT, device.decode)
    assert device.fed == 10 + (10 - 2 * PAGE)


@pytest.mark.parametrize("case", range(5))
def test_at_an_accelerators_sizes_little_more_is_read_than_is_live_and_nothing_is_drawn_twice(case, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("scheduler")
    figures = benchmark.measure(benchmark.CASES[case])
    assert 1 <= figures["Cache read / live"] <= 1.15
    assert figures["Tokens drawn / kept"] == 1
    assert figures["Decode programs"] <= 2
