"""Prefill and prefix caching when the tokens of an image attend to each other both ways, as in Gemma 3."""

import dataclasses

import gemma_vision_models as gemma
import jax
import numpy as np
import pytest
from pictures import picture
from sampler import test_schedule as stub

import jaxrl_llm as jr
from jaxrl_llm.models import tuning
from jaxrl_llm.models.vision.image_inputs import TokenSpan, image_inputs
from jaxrl_llm.models.vision.images import IMAGE_TOKEN, read_image
from jaxrl_llm.sampler.batch_scheduler import BatchScheduler
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand, Sizes

SIZE = 6  # An image has more tokens than a page, and nearly as many as a prefill call.


class Device(stub.Device):
    """This stub sees images by their own ids, and fails if a prefill call ends inside one."""

    resumed_inside = 0

    def feed(self, tokens, batch, spans):
        tokens = tokens.astype(int)
        for row, own in zip(tokens, spans, strict=True):
            ids = [token for sequence, start, stop in own for token in sequence.ids[start:stop]]
            assert row[: len(ids)].tolist() == [max(token, IMAGE_TOKEN) for token in ids]
            row[: len(ids)] = ids
            for sequence, start, stop in own:
                is_image = np.array(sequence.ids) < 0
                assert start < stop
                assert is_image[:stop].sum() % SIZE == 0
                self.resumed_inside += is_image[:start].sum() % SIZE > 0
        return super().feed(tokens, batch, spans)


def scheduled(prompts, pages, states=0):
    """Return the stub's device, after checking three responses to each prompt."""
    sizes = Sizes(1, stub.PAGE, pages, 14, (5, 2), stub.CHUNK, 7, 3, states, two_way_tokens=SIZE)
    device = Device(sizes)
    shape = (len(prompts), 3)
    keys = np.arange(2 * np.prod(shape), dtype=np.uint32).reshape(*shape, 2)
    given = (np.zeros((*shape, 0), int), np.zeros(shape, int))
    samples = BatchScheduler(prompts, sizes, device).sample(*given, keys, np.full(shape, 20), 20, device.decode)
    for (p, g), length in np.ndenumerate(samples.lengths):
        assert samples.tokens[p, g, :length].tolist() == stub.continuation(prompts[p], int(keys[p, g, 0]), 20)
    return device


@pytest.mark.parametrize(("pages", "states"), [(16, 0), (200, 0), (16, 3), (200, 60)])
def test_no_prefill_call_ends_inside_an_image_under_preemption_and_eviction(pages, states):
    random = np.random.default_rng(0)
    pieces = [[1], [2, 1, 1], [-5] * SIZE, [-6] * SIZE]
    resumed_inside = 0
    for _ in range(20):
        prompts = [[token for n in random.integers(0, 4, 4) for token in pieces[n]] + [1, 2] for _ in range(6)]
        resumed_inside += scheduled(prompts, pages, states).resumed_inside
    assert bool(resumed_inside) == (not states)  # Shared pages may end inside an image, but no snapshot does.


def test_a_prompt_that_ends_with_an_image_token_is_refused():
    with pytest.raises(jr.ConfigError, match="ends with an image's token"):
        scheduled([[1] + [-5] * SIZE], 200)


@jax.jit
def row_log_probs(model, tokens, images):
    positions = np.arange(tokens.shape[1])[None]
    end = np.full_like(positions, tokens.shape[1])
    hidden = model.decoder.hidden(model.weights, tokens, positions, end, images=images).hidden
    return jax.nn.log_softmax(model.decoder.logits(model.decoder.head(model.weights), hidden))[0]


def learners_log_probs(model, ids):
    """Return the log-probs [32, V] after each token of a sequence that has a row to itself."""
    padded = np.pad(ids, (0, 32 - len(ids)))
    images = image_inputs(model.decoder, [[TokenSpan.of_sequence(padded, 0, 32)]], 32)
    return np.asarray(row_log_probs(model, np.maximum(padded, IMAGE_TOKEN)[None], images))


@pytest.mark.parametrize("has_rings", [False, True])
def test_the_sampler_agrees_with_the_learner_when_it_reuses_part_of_an_image(has_rings, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_CPU", dataclasses.replace(tuning._CPU, feed=4, page=4, chunk=4))
    model = jr.load(gemma.write(tmp_path), mesh={"fsdp": 1})
    images = [read_image(picture(seed)) for seed in range(2)]
    a, b = ([image.id] * gemma.IMAGE_TOKENS for image in images)
    # The second prompt shares two pages with the first, and the second of those pages ends inside an image.
    prompts = [[1, 7, *a, 8, *b, 9], [1, 7, *a, 9, *a, 9], [1, *b, *b, 9], [1, 8, 9]]
    demand = Demand(1, 2, 24, 80 if has_rings else 8)
    sampler = Sampler(model, Sampling(8, slots=2, cache_tokens=40), demand)
    assert (sampler.sizes().feed_tokens, sampler.sizes().ring_pages > 0) == (gemma.IMAGE_TOKENS, has_rings)
    samples = sampler.generate(prompts, jax.random.split(jax.random.key(0), (4, 2)))
    for (p, g), length in np.ndenumerate(samples.lengths):
        response = samples.tokens[p, g, :length].tolist()
        expected = learners_log_probs(model, prompts[p] + response)[len(prompts[p]) - 1 + np.arange(length), response]
        np.testing.assert_allclose(samples.logp[p, g, :length], expected, atol=1e-5)
