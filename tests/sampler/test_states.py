"""Sampling with states in place of pages: those of recurrent layers, and the rings of sliding layers.

The expected log-probs come from the learner, on each sequence alone. The parity tests hold that to transformers.
"""

import dataclasses

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_llm as jr
from jaxrl_llm.models import tuning
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(5, 40, length).tolist() for length in (9, 1, 41, 2)]
LONGEST = 96
BUDGETS = np.array([[96, 2, 50], [1, 0, 70], [30, 96, 4], [17, 8, 61]])
KEYS = sample_keys(jax.random.key(1), np.arange(4), 3)
FAMILIES = {
    "recurrent": ("qwen3_5_text", tiny.TWO_LAYER_HYBRID),
    "sliding and full": ("gpt_oss", tiny.GPT_OSS),
    "only sliding": ("mistral", {"sliding_window": 10}),
}


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(tuning, "_CPU", dataclasses.replace(tuning._CPU, page=4, chunk=8, feed=16))


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    family, settings = FAMILIES[request.param]
    return jr.load(tiny.write_family(tmp_path_factory.mktemp("model"), family, **settings), mesh={"fsdp": 1})


@jax.jit
def all_log_probs(model, ids):
    hidden = tiny.run_alone(model, ids).hidden
    return jax.nn.log_softmax(model.decoder.logits(model.decoder.head(model.weights), hidden)[0])


def assert_the_models_own(model, paths):
    for (p, g), length in np.ndenumerate(paths.lengths):
        response = paths.trail.tokens[p, g, :length]
        ids = np.concatenate([PROMPTS[p], response])
        log_probs = np.asarray(all_log_probs(model, np.pad(ids, (0, 160 - len(ids)))))
        expected = log_probs[len(PROMPTS[p]) - 1 + np.arange(length), response]
        assert_allclose(paths.trail.logp[p, g, :length], expected * paths.trail.drawn[p, g, :length], atol=5e-5)


def started(model, **settings):
    sampler = Sampler(model, Sampling(max_new_tokens=LONGEST, slots=4, **settings))
    sampler.stops = np.zeros_like(sampler.stops)
    return sampler.paths(PROMPTS).fork(np.zeros((4, 3), int))


def test_a_prompt_is_read_once_for_its_group_and_a_paused_response_goes_on_from_its_state(model, fed):
    paths = started(model)
    paths.grow(KEYS, BUDGETS // 2)
    paths.grow(KEYS, BUDGETS - BUDGETS // 2)
    assert paths.cache.scheduler.loader.sizes.states > 0
    assert sum(fed) == sum(len(prompt) - 1 for prompt in PROMPTS)
    assert_array_equal(paths.lengths, BUDGETS)
    assert_the_models_own(model, paths)


def test_forks_from_earlier_tokens_and_insertions_get_the_right_states(model):
    paths = started(model)
    paths.grow(KEYS, BUDGETS // 2)
    forks = paths.fork(np.array([[0, 0, 2]] * 4), np.array([[48, 9, 21]] * 4))
    forks.insert(RANDOM.integers(5, 40, (4, 3, 19)), np.array([[19, 0, 3]] * 4))
    forks.grow(KEYS[::-1], 12)
    paths.grow(KEYS, BUDGETS - BUDGETS // 2)
    assert_the_models_own(model, forks)
    assert_the_models_own(model, paths)


def test_a_cache_with_room_for_few_states_gives_the_same_tokens(model):
    tight = started(model, cache_tokens=64)
    roomy = started(model)
    for paths in (tight, roomy):
        paths.grow(KEYS, BUDGETS // 2)
        paths.grow(KEYS, BUDGETS - BUDGETS // 2)
    assert tight.cache.scheduler.loader.sizes.states < roomy.cache.scheduler.loader.sizes.states
    assert_array_equal(tight.trail.tokens, roomy.trail.tokens)
    assert_the_models_own(model, tight)
