"""Rollouts that branch: what they return is what the model would have written, and nothing shared is computed twice."""

import collections
import itertools

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_llm as jr
from jaxrl_llm.data.examples import Example
from jaxrl_llm.kernels import Origin
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling

EXAMPLES = [Example(n, "a", np.array(ids), {"prompt": "a"}, "") for n, ids in enumerate([[1, 9, 10, 11, 12], [1]])]
KEYS = sample_keys(jax.random.key(0), np.arange(2), 4)


class Counted(Sampler):
    """It counts the tokens drawn for paths, and the sequences that are fed from their start."""

    drawn = fed = 0

    def extend(self, cache, tokens, lengths, *rest):
        samples = super().extend(cache, tokens, lengths, *rest)
        self.drawn += samples.lengths.sum() * (tokens.shape[-1] > 0)
        return samples

    def _scheduler(self, *given):
        scheduler = super()._scheduler(*given)
        feed = scheduler.loader.feed

        def counted(tokens, batch, spans):
            self.fed += ((batch.lengths == np.diff(batch.starts)) & (batch.lengths > 0)).sum()
            return feed(tokens, batch, spans)

        scheduler.loader.feed = counted
        return scheduler


def actor_of(model, reward=tiny.vowels, size=4, seed=0, routes=False, **sampling):
    sampler = Counted(model, Sampling(max_new_tokens=8, **sampling), routes=routes)
    scorer = Scorer([Reward("reward", reward)], [EXAMPLES], "prompt", False)
    return Actor(sampler, scorer, size, jax.random.key(seed), TrainerState(0, 1, 0.0))


def responses(batch):
    return [(p, g, batch.tokens[p, g, :length].tolist()) for (p, g), length in np.ndenumerate(batch.lengths)]


def assert_the_models_own(actor, batch, folder):
    """Against a forward pass that shares no code with the sampler, and against the learner's."""
    for p, g, ids in responses(batch):
        expected = tiny.logp(tiny.read(folder), EXAMPLES[p].ids, ids) * batch.mask[p, g, : len(ids)]
        assert_allclose(batch.sampler_logp[p, g, : len(ids)], expected, atol=2e-5)
    assert_allclose(batch.sampler_logp, actor.logp(EXAMPLES, batch.tokens, batch.mask), atol=2e-5)
    assert actor.sampler.fed == 1  # The other prompt has a single token, which decoding starts with.


def test_a_path_forked_at_any_token_repeats_the_rest_if_given_the_same_key(model):
    sampler = Sampler(model, Sampling(max_new_tokens=8))
    whole = sampler.paths([e.ids for e in EXAMPLES]).fork(np.zeros((2, 4), int))
    whole.grow(KEYS)
    cuts = np.array([[0, 1, 4, 8], [7, 3, 0, 2]])
    again = whole.fork(np.array([[3, 2, 1, 0]] * 2), cuts)
    assert_array_equal(again.lengths, np.minimum(cuts, whole.lengths[:, ::-1]))
    assert not again.trail.tokens[0, 0].any()
    again.grow(KEYS[:, ::-1])
    assert_array_equal(again.trail.tokens, whole.trail.tokens[:, ::-1])
    assert_allclose(again.trail.logp, whole.trail.logp[:, ::-1], atol=1e-5)


@pytest.mark.parametrize("stretch", [1, 3])
def test_a_stop_string_that_spans_two_stretches_ends_the_path_where_it_would_have_ended(model, stretch):
    prompts = [e.ids for e in EXAMPLES]
    free = Sampler(model, Sampling(max_new_tokens=8)).generate(prompts, KEYS)
    stop = next(model.tokenizer.decode(ids[2:4]) for ids in free.tokens.reshape(8, 8) if ids[:4].min() > 4)
    sampler = Sampler(model, Sampling(max_new_tokens=8, stop=stop))
    expected, paths = sampler.generate(prompts, KEYS), sampler.paths(prompts).fork(np.zeros((2, 4), int))
    while not paths.ended.all():
        paths.grow(KEYS, stretch)
    assert (expected.lengths < free.lengths).any()
    assert_array_equal(paths.trail.tokens, expected.tokens)
    assert_array_equal(paths.stopped, expected.stopped)


def test_only_the_paths_with_a_budget_are_decoded_and_the_others_go_on_later_as_they_would_have(model):
    sampler, prompts = Counted(model, Sampling(max_new_tokens=8)), [e.ids for e in EXAMPLES]
    expected, paths = sampler.generate(prompts, KEYS), sampler.paths(prompts).fork(np.zeros((2, 4), int))
    for budgets in ([[0, 0, 3, 0], [0, 2, 0, 0]], [[0, 1, 2, 0], [0, 0, 0, 4]], [[8] * 4] * 2):
        paths.grow(KEYS, np.array(budgets))
    assert sampler.drawn == expected.lengths.sum()
    assert_array_equal(paths.trail.tokens, expected.tokens)
    assert_allclose(paths.trail.logp, expected.logp, atol=1e-5)


def test_a_tree_doubles_after_each_segment_and_draws_each_node_once(model, folder):
    actor = actor_of(model)
    actor.sampler.stops = np.zeros_like(actor.sampler.stops)
    batch = jr.rollouts.branching(actor, EXAMPLES, depth=4, least=1, most=1)
    assert actor.sampler.drawn == 2 * (2 + 2 * 2 + 4 * 4)
    assert_allclose(batch.metrics["shared"], 1 - 22 / 32)
    for nodes, tokens in zip(batch.extras["nodes"], batch.tokens, strict=True):
        assert [len(set(column)) for column in nodes.T] == [1, 1, 2, 2, 4, 4, 4, 4]
        assert len({tuple(own) for own in tokens}) == 4
    assert_the_models_own(actor, batch, folder)


def test_a_tree_whose_paths_end_early_starts_again_at_segments_until_its_group_is_full(model, folder):
    restarts = set()
    for seed in range(4):
        actor = actor_of(model, seed=seed, stop=list(range(5, 30)))
        batch = jr.rollouts.branching(actor, EXAMPLES, depth=8, least=1)
        nodes = batch.extras["nodes"]
        assert (batch.truncated == (batch.lengths == 8)).all()
        assert batch.lengths.min() > 0
        stretches = {(p, nodes[p, g, t], t) for p, g, ids in responses(batch) for t in range(len(ids))}
        assert len(stretches) == actor.sampler.drawn
        for (p, g, ours), (q, h, theirs) in itertools.combinations(responses(batch), 2):
            shared = sum(a == b for a, b in zip(nodes[p, g, : len(ours)], nodes[q, h, : len(theirs)], strict=False))
            if p == q:
                assert ours[:shared] == theirs[:shared]
                assert shared < min(len(ours), len(theirs))
                restarts.add(shared)
        assert not any(token in range(5, 30) for _, _, ids in responses(batch) for token in ids[:-1])
        assert_the_models_own(actor, batch, folder)
    assert {0, 1} <= restarts


def test_a_value_is_the_mean_reward_of_completions_from_the_start_of_its_step(model, folder):
    calls = []

    def reward(completion_ids, prompts):
        calls.append(completion_ids)
        return [None if len(calls) > 1 and ids[-1] % 5 == 0 else sum(ids) / 100 for ids in completion_ids]

    separator = collections.Counter("".join(map("".join, actor_of(model).generate(EXAMPLES).responses))).most_common(1)[
        0
    ][0]
    actor, drawn = actor_of(model, reward), []
    score = actor.score
    actor.score = lambda batch, *rest: (drawn.append(batch), score(batch, *rest))[1]
    batch = jr.rollouts.with_prefix_values(actor, EXAMPLES, samples=3, separator=separator)
    assert batch.tokens.shape == (2, 4, 8)
    assert batch.extras["step_ends"].sum() > 8
    assert_the_models_own(actor, batch, folder)

    completions = [[], []]
    for wave in drawn[1:]:
        for row, _, ids in responses(wave):
            example = wave.examples[row]
            completions[example.index].append(ids)
            assert_allclose(
                wave.sampler_logp[row, 0, : len(ids)], tiny.logp(tiny.read(folder), example.ids, ids), atol=2e-5
            )
    starts = {}
    for p, g, ids in responses(batch):
        cuts = [0, *np.flatnonzero(batch.extras["step_ends"][p, g]) + 1]
        assert cuts[-1] == len(ids)
        assert all(separator in tiny.VOCAB[ids[cut - 1]] for cut in cuts[1:-1])
        for cut, end in itertools.pairwise(cuts):
            starts.setdefault((p, tuple(ids[:cut])), []).extend(batch.extras["prefix_values"][p, g, cut:end])
    for p in range(2):
        own = sorted((prefix for q, prefix in starts if q == p), key=len)
        assert len(completions[p]) == 3 * len(own)
        for prefix, at in zip(own, range(0, len(completions[p]), 3), strict=True):
            three = completions[p][at : at + 3]
            assert all(tuple(ids[: len(prefix)]) == prefix for ids in three)
            if scored := [sum(ids) / 100 for ids in three if ids[-1] % 5]:
                assert_allclose(starts[p, prefix], np.mean(scored), rtol=1e-6)
    kept = 3 * sum(len(prefix) for _, prefix in starts)
    assert batch.metrics["value_tokens"].sum() == sum(map(len, itertools.chain(*completions))) - kept
    assert actor.sampler.drawn == batch.lengths.sum() + batch.metrics["value_tokens"].sum()


def test_a_prefix_with_no_scored_completion_takes_the_value_that_follows(model):
    calls = itertools.count()
    actor = actor_of(model, lambda responses: [None if next(calls) >= 8 else 0.7 for _ in responses])
    batch = jr.rollouts.with_prefix_values(actor, EXAMPLES, samples=1, separator="e")
    assert_allclose(batch.extras["prefix_values"], 0.7 * batch.mask)


@pytest.mark.parametrize("closes", [False, True])
def test_exits_keep_the_start_of_the_thinking_and_answer_after_an_interruption_that_is_not_trained_on(
    model, folder, closes
):
    first = actor_of(model, size=1).generate(EXAMPLES).tokens[0, 0].tolist()
    closing, inserted = model.tokenizer.decode(first[3:5]) if closes else "never", [tiny.VOCAB.index(c) for c in "so:"]
    actor = actor_of(model, size=5)
    batch = jr.rollouts.with_early_exits(actor, EXAMPLES, interruption="so:", closing=closing)
    assert batch.tokens.shape == (2, 5, 11)
    assert batch.tokens[0, -1, :8].tolist() == first
    assert not (batch.origin[:, -1] == Origin.INSERTED).any()
    cuts = (batch.origin[:, :-1] == Origin.INSERTED).argmax(-1)
    assert (np.diff(cuts) >= 0).all()
    assert cuts.min() >= 1
    assert (cuts[0].max() <= 3) == closes
    for (p, g), cut in np.ndenumerate(cuts):
        assert batch.tokens[p, g, : cut + 3].tolist() == batch.tokens[p, -1, :cut].tolist() + inserted
        assert cut < batch.mask[p, g].sum() == batch.lengths[p, g] - 3 <= 8
    assert actor.sampler.drawn == batch.mask.sum() - cuts.sum()
    assert_the_models_own(actor, batch, folder)


@pytest.mark.presets
def test_a_tree_keeps_the_experts_that_each_token_met(tmp_path):
    model = jr.load(tiny.write_family(tmp_path, "qwen3_moe", **tiny.EXPERTS), mesh={"fsdp": 1})
    plain = actor_of(model, routes=True, temperature=0.0).generate(EXAMPLES)
    tree = jr.rollouts.branching(actor_of(model, routes=True, temperature=0.0), EXAMPLES, depth=4)
    jax.tree.map(assert_array_equal, (tree.tokens, tree.routes), (plain.tokens, plain.routes))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"name": "treepo", "branches": 1}, "branches is 1.*2 or more"),
        ({"name": "treepo", "least": 4, "most": 3}, "most is 3.*4 or more"),
        ({"name": "treepo", "depth": 0}, "depth is 0"),
        ({"name": "vineppo", "separator": ""}, "ends a step"),
        ({"name": "vineppo", "width": 0}, "width is 0"),
        ({"name": "s_grpo", "interruption": "a" * 129}, "1 to 128 bytes"),
        ({"name": "s_grpo", "closing": ""}, "ends the model's thinking"),
        ({"name": "treepo", "rollout": "independent"}, "needs 'nodes'"),
    ],
)
def test_bad_settings_are_refused_before_weights_load(job, no_weights, method, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"method": method})
