"""Requests with settings of their own, decoded together."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest
import tiny

from jaxrl_llm.sampler.request_queue import RequestQueue
from jaxrl_llm.sampler.requests import OverLimit, Overloaded, Request
from jaxrl_llm.sampler.sampling import Sampling

PROMPT = [1, 9, 12, 15]


@pytest.fixture(scope="module")
def policy(model):
    policy = RequestQueue(model, Sampling(slots=4), max_tokens=64, max_waiting=4)
    policy.warm_up()
    thread = threading.Thread(target=policy.run)
    thread.start()
    yield policy
    policy.stop()
    thread.join()


async def complete(policy, request):
    parts = [draws async for draws in policy.generate(request)]
    return (
        [token for part in parts for token in part.tokens],
        [x for part in parts for x in part.logp],
        parts[-1].finish,
    )


def together(policy, *requests):
    async def gather():
        return await asyncio.gather(*(complete(policy, request) for request in requests), return_exceptions=True)

    return asyncio.run(gather())


def test_each_slot_has_its_own_settings(policy, folder):
    settings = [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"seed": 1}, {"seed": 2}, {"seed": 1}]
    greedy, top_k, top_p, first, second, again = together(policy, *(Request(PROMPT, 12, **each) for each in settings))
    assert greedy[0] == top_k[0] == top_p[0]
    assert top_k[1] == top_p[1] == [0] * len(greedy[0])
    assert again[0] == first[0] != second[0]
    for tokens, logp, _ in (greedy, first, second):
        np.testing.assert_allclose(logp, tiny.logp(tiny.read(folder), PROMPT, tokens), atol=1e-4)


def test_a_stop_string_cuts_the_same_draws_short(policy, model):
    whole = next(tokens for tokens, _, _ in together(policy, *(Request(PROMPT, 30, seed=3),)) if len(tokens) > 12)
    stop = model.tokenizer.decode(whole[7:10])
    count = next(n for n in range(1, 11) if stop in model.tokenizer.decode(whole[:n]))
    ((tokens, _, finish),) = together(policy, Request(PROMPT, 30, (stop,), seed=3))
    assert (tokens, finish) == (whole[:count], "stop")


def test_limits_are_refused_and_a_caller_that_leaves_frees_its_slot(policy):
    (error,) = together(policy, Request([1] * 64))
    assert isinstance(error, OverLimit)
    results = together(policy, *[Request([1] * 62, temperature=0)] * 9)
    assert [isinstance(result, Overloaded) for result in results] == [False] * 8 + [True]
    assert len(results[0][0]) <= 2

    async def leave():
        async with contextlib.aclosing(policy.generate(Request(PROMPT, seed=3))) as stream:
            await anext(stream)
        await complete(policy, Request(PROMPT, 1))

    asyncio.run(leave())
    assert not len(policy.scheduler)
    assert policy.scheduler.replicas[0].cache.available == policy.scheduler.sizes.pages - 1
