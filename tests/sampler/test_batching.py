"""Continuous batching, with pages and chunks of a few tokens so that a tiny model meets many of each."""

import dataclasses
import weakref

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_llm as jr
from jaxrl_llm.models import tuning
from jaxrl_llm.runtime.compilation import counting_compilations
from jaxrl_llm.sampler.engine import Engine
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(5, 40, length).tolist() for length in (9, 1, 17, 30, 2, 8)]
BUDGETS = np.array([[24, 2, 5], [1, 0, 9], [3, 24, 4], [0, 0, 0], [17, 8, 24], [6, 13, 2]])
KEYS = sample_keys(jax.random.key(1), np.arange(6), 3)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(tuning, "_CPU", dataclasses.replace(tuning._CPU, page=8, chunk=4))


@pytest.fixture
def chunks(monkeypatch):
    """Record for each decode chunk: each replica's busy slots, all slots, the pool's pages and the tokens drawn."""
    seen, decode = [], Engine.decode

    def watched(self, slots, **settings):
        samples, states = decode(self, slots, **settings)
        pages = len(self.pool[0][0]) // self.layout.mesh.size
        seen.append(((slots.budgets > 0).sum(-1).tolist(), slots.budgets.shape[1], pages, samples.lengths.sum()))
        return samples, states

    monkeypatch.setattr(Engine, "decode", watched)
    return seen


def endless(model, **settings):
    sampler = Sampler(model, Sampling(max_new_tokens=24, **settings))
    sampler.stops = np.zeros_like(sampler.stops)
    return sampler


def assert_the_models_own(samples, folder, lengths=None):
    assert_array_equal(samples.lengths if lengths is None else lengths, BUDGETS)
    for (p, g), length in np.ndenumerate(BUDGETS):
        expected = tiny.logp(tiny.read(folder), PROMPTS[p], samples.tokens[p, g, :length].tolist()) if length else []
        assert_allclose(samples.logp[p, g], np.pad(expected, (0, 24 - length)), atol=2e-5)


@pytest.mark.quick
def test_a_finished_slot_takes_the_next_sample_which_draws_what_it_would_have_in_any_other(model, folder, chunks):
    few = endless(model, slots=4).generate(PROMPTS, KEYS, BUDGETS)
    assert_the_models_own(few, folder)
    # By hand, in chunks: 6 1 2 1 3 1 6 1 5 2 6 2 4 1 go to the first of four slots that is free.
    assert [busy for [busy], *_ in chunks] == [4] * 8 + [3, 2, 2, 2]
    assert_array_equal(endless(model).generate(PROMPTS, KEYS, BUDGETS).tokens, few.tokens)


def test_samples_that_lose_their_pages_are_prefilled_again_and_draw_nothing_twice(model, folder, chunks, fed):
    prompts, budgets = [prompt[:3] for prompt in PROMPTS], np.full((6, 3), 24)
    tight = endless(model, slots=8, cache_tokens=96).generate(prompts, KEYS, budgets)
    assert {pages for *_, pages, _ in chunks} == {96 // 8 + 1}
    assert sum(drawn for *_, drawn in chunks) == budgets.sum()
    assert sum(fed) > sum(len(prompt) - 1 for prompt in prompts)
    roomy = endless(model, slots=8).generate(prompts, KEYS, budgets)
    assert_array_equal(roomy.tokens, tight.tokens)
    assert_allclose(roomy.logp, tight.logp, atol=2e-5)


def test_the_tail_takes_a_quarter_of_the_slots_and_a_group_shares_its_prompt(model, chunks, fed, monkeypatch):
    monkeypatch.setattr(tuning, "_CPU", dataclasses.replace(tuning._CPU, fewest_slots=1))
    endless(model).generate([PROMPTS[0]], sample_keys(jax.random.key(0), np.arange(1), 8), np.array([[16] * 7 + [24]]))
    assert [slots for _, slots, *_ in chunks] == [8] * 4 + [2] * 2
    assert fed == [len(PROMPTS[0]) - 1]


def test_other_prompts_settings_and_stops_compile_nothing(model):
    def generate(prompts, **settings):
        sampler = Sampler(model, Sampling(24, **settings), Demand(2, 3, 40, 24))
        return sampler.generate(prompts, sample_keys(jax.random.key(1), np.arange(len(prompts)), 3))

    generate(PROMPTS[2:4])
    with counting_compilations() as compilations:
        generate(PROMPTS, temperature=0.0)
        generate(PROMPTS[3:4], temperature=0.7, top_k=5, top_p=0.8, stop=("ab", "</answer>", 7))
    assert compilations() == 0


def test_an_8_bit_cache_takes_a_quarter_of_float32s_bytes_and_stays_close(model, folder):
    exact, narrow = endless(model), endless(model, cache_dtype="float8")
    assert (exact.layout.token_bytes, narrow.layout.token_bytes) == (2 * 2 * 16 * 4, 2 * 2 * 16)
    samples = narrow.generate(PROMPTS[:1], KEYS[:1])
    expected = tiny.logp(tiny.read(folder), PROMPTS[0], samples.tokens[0, 0].tolist())
    assert 1e-4 < np.abs(samples.logp[0, 0] - expected).mean() < 0.1


def test_stops_and_stop_strings_hold_across_chunks(model):
    free = endless(model, slots=4).generate(PROMPTS, KEYS, BUDGETS)
    tokens = next(ids for ids in free.tokens[BUDGETS > 8] if ids[:6].min() > 4)
    stop = model.tokenizer.decode(tokens[3:5])
    sampler = Sampler(model, Sampling(max_new_tokens=24, stop=stop, slots=4))
    samples = sampler.generate(PROMPTS, KEYS, BUDGETS)
    for (p, g), budget in np.ndenumerate(BUDGETS):
        ids = free.tokens[p, g, :budget].tolist()
        ends = [n for n in range(1, budget + 1) if ids[n - 1] == tiny.EOS or stop in model.tokenizer.decode(ids[:n])]
        assert (samples.lengths[p, g], samples.stopped[p, g]) == (min(ends, default=budget), bool(ends))


def test_each_group_goes_to_the_least_busy_replica_of_the_model(model, folder, chunks):
    spread = jr.load(folder, mesh={"fsdp": 2, "tensor": 2})
    sampler = Sampler(spread, Sampling(max_new_tokens=24, slots=4), mesh=spread.decoder.mesh)
    sampler.stops = np.zeros_like(sampler.stops)
    samples = sampler.generate(PROMPTS, KEYS, BUDGETS)
    assert chunks[0][0] == [4, 4]
    assert_the_models_own(samples, folder)
    assert_array_equal(samples.tokens, endless(model, slots=4).generate(PROMPTS, KEYS, BUDGETS).tokens)


def test_forks_and_insertions_cross_pages_with_fewer_slots_than_responses(model, folder):
    sampler, budgets = endless(model, slots=4), BUDGETS // 2
    paths = sampler.paths(PROMPTS).fork(np.zeros((6, 3), int))
    paths.grow(KEYS, budgets)
    parents, cuts = np.array([[0, 0, 1]] * 6), np.array([[12, 9, 8]] * 6)
    forks = paths.fork(parents, cuts)
    forks.insert(RANDOM.integers(5, 40, (6, 3, 7)), np.array([[7, 0, 3]] * 6))
    forks.grow(KEYS[::-1], 5)
    paths.grow(KEYS, BUDGETS - budgets)
    assert_array_equal(paths.trail.tokens, sampler.generate(PROMPTS, KEYS, BUDGETS).tokens)
    for (p, g), length in np.ndenumerate(forks.lengths):
        expected = tiny.logp(tiny.read(folder), PROMPTS[p], forks.trail.tokens[p, g, :length].tolist())
        assert_allclose(forks.trail.logp[p, g, :length], expected * forks.trail.drawn[p, g, :length], atol=2e-5)


def test_a_tree_keeps_to_the_caches_limit(model, folder, chunks):
    paths = endless(model, cache_tokens=96).paths(PROMPTS).fork(np.zeros((6, 3), int))
    paths.grow(KEYS, BUDGETS // 2)
    paths.grow(KEYS, BUDGETS - BUDGETS // 2)
    assert {pages for *_, pages, _ in chunks} == {96 // 8 + 1}
    assert_the_models_own(paths.trail, folder, paths.lengths)


def test_releasing_the_sampler_frees_a_trees_pool_and_its_paths_can_still_grow(model, folder):
    sampler = endless(model)
    paths = sampler.paths(PROMPTS).fork(np.zeros((6, 3), int))
    paths.grow(KEYS, BUDGETS // 2)
    engine = weakref.ref(paths.cache.scheduler.loader)
    sampler.release()
    assert engine() is None
    paths.grow(KEYS, BUDGETS - BUDGETS // 2)
    assert_the_models_own(paths.trail, folder, paths.lengths)


def test_a_prompt_longer_than_was_expected_gets_a_wider_table(model, folder):
    prompt = RANDOM.integers(5, 40, 200).tolist()
    samples = Sampler(model, Sampling(4), Demand(1, 3, 10, 4)).generate([prompt], KEYS[:1])
    ids = samples.tokens[0, 0, : samples.lengths[0, 0]].tolist()
    assert_allclose(samples.logp[0, 0, : len(ids)], tiny.logp(tiny.read(folder), prompt, ids), atol=2e-5)


@pytest.mark.parametrize("name", ["slots", "cache_tokens"])
def test_a_limit_of_nothing_is_refused(name):
    with pytest.raises(jr.ConfigError, match=f"{name} is 0"):
        Sampling(**{name: 0})
