import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_llm as jr
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.programs import draw, truncated
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.stop_strings import STOPPED, stop_table

pytestmark = pytest.mark.slow

PROMPTS = [[1, 9, 10, 11, 12, 13, 14], [1]]
KEYS = sample_keys(jax.random.key(0), np.arange(2), 4)


def spoken(samples, p, g):
    return samples.tokens[p, g, : samples.lengths[p, g]].tolist()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.6}, [0.625, 0.375, 0]),
        ({"top_p": 0.85}, [0.5, 0.3, 0.2]),
        ({"top_p": 1e-9}, [1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0]),  # top-p judges what top-k left
        ({"top_k": 5000}, [0.5, 0.3, 0.2]),
    ],
)
def test_draws_follow_the_truncated_distribution(settings, expected):
    ids = np.array([699, 0, 256])  # in three blocks, the last of them short
    log_probs = jnp.full(700, -jnp.inf).at[ids].set(np.log([0.5, 0.3, 0.2]))
    cut = truncated(log_probs, settings.get("top_k", 0), settings.get("top_p", 1.0))
    assert_allclose(np.exp(cut[ids]), expected, atol=1e-6)
    tokens = jax.jit(jax.vmap(lambda key: draw(key, cut)))(jax.random.split(jax.random.key(0), 20_000))
    shares = (np.asarray(tokens)[:, None] == ids).mean(0)
    assert_allclose(shares, expected, atol=0.015)
    assert np.isin(tokens, ids[np.nonzero(expected)]).all()


@pytest.mark.quick
@pytest.mark.parametrize("settings", [{"temperature": 0.5}, {"top_k": 3, "top_p": 0.9}, {"temperature": 0.0}])
def test_log_probs_are_the_models_own_at_the_temperature(model, folder, settings):
    samples = Sampler(model, Sampling(max_new_tokens=8, **settings)).generate(PROMPTS, KEYS)
    for p, g in np.ndindex(2, 4):
        tokens = spoken(samples, p, g)
        full = tiny.distributions(tiny.read(folder), PROMPTS[p], tokens, settings.get("temperature") or 1)
        chosen = full[np.arange(len(tokens)), tokens]
        drawn_from = tiny.truncated(full, settings.get("top_k"), settings.get("top_p", 1.0))
        assert_allclose(samples.logp[p, g, : len(tokens)], drawn_from[np.arange(len(tokens)), tokens], atol=2e-5)
        assert_allclose(samples.entropy[p, g, : len(tokens)], -(np.exp(full) * full).sum(-1), atol=2e-5)
        rank = (full > chosen[:, None]).sum(-1).max()
        assert rank < (1 if settings.get("temperature") == 0 else settings.get("top_k", 48))


def test_samples_are_independent_and_depend_on_their_key_alone(model):
    sampler = Sampler(model, Sampling(max_new_tokens=8))
    twice = sampler.generate([PROMPTS[0]] * 2, KEYS)
    assert len({tuple(row) for row in twice.tokens.reshape(8, -1)}) == 8
    beside_a_long_prompt = sampler.generate([[1] * 100, PROMPTS[0]], KEYS[::-1, ::-1])
    assert_array_equal(beside_a_long_prompt.tokens[1, ::-1], twice.tokens[0])
    assert_allclose(beside_a_long_prompt.logp[1, ::-1], twice.logp[0], atol=1e-5)


def follow(successor, embed, logits, hidden):
    """A hook that makes each token the `successor` of the one that the hidden state is nearest to."""
    return jnp.where(jnp.arange(48) == successor[(hidden @ embed.T).argmax(-1, keepdims=True)], 0.0, -jnp.inf)


def scripted(folder, script, **sampling):
    """Samples from a model whose layers do nothing, steered to say `script` after BOS."""
    model = jr.load(folder, mesh={"fsdp": 1})
    embed = model.params["embed"] / jnp.linalg.norm(model.params["embed"], axis=-1, keepdims=True)
    model = model.replace(params=model.params | {"layers": jax.tree.map(jnp.zeros_like, model.params["layers"])})
    successor = np.zeros(48, int)
    successor[[1, *script[:-1]]] = script
    sampler = Sampler(model, Sampling(max_new_tokens=8, **sampling))
    samples = sampler.generate([[1], [1]], KEYS, hook=Partial(follow, successor, embed))
    return spoken(samples, 0, 0), bool(samples.stopped[0, 0]), sampler.texts(samples.tokens, samples.lengths)[0][0]


def test_any_end_token_of_the_model_stops_a_response_and_is_part_of_it(tmp_path):
    folder = tiny.write_model(tmp_path, generation={"eos_token_id": [2, 9], "top_k": 1, "do_sample": True})
    assert scripted(folder, [5, 6, 2, 7]) == ([5, 6, 2], True, "ab")  # the pad token is this end token too
    assert scripted(folder, [5, 9, 7]) == ([5, 9], True, "a")
    assert scripted(folder, [5, 6, 7], stop=[6]) == ([5, 6], True, "a")
    assert scripted(folder, [*range(10, 17), 2]) == ([*range(10, 17), 2], True, "fghijkl")  # on the last token
    assert scripted(folder, list(range(10, 19))) == (list(range(10, 18)), False, "fghijklm")
    samples = Sampler(jr.load(folder, mesh={"fsdp": 1}), Sampling(max_new_tokens=8)).generate(PROMPTS, KEYS)
    assert len(set(samples.tokens[0, :, 0])) > 1  # the checkpoint's top_k of 1 is not inherited


def test_a_stop_string_is_found_across_and_inside_tokens(folder):
    script = [tiny.VOCAB.index(token) for token in ["x", "c", "ab", "d", "th", "e"]]
    assert scripted(folder, script, stop=["ca"])[1:] == (True, "xcab")
    assert scripted(folder, script, stop=["ce", "bdt"])[1:] == (True, "xcabdth")


def test_the_stop_automaton_agrees_with_a_search_of_the_text():
    tokenizer = ModelFiles.open(tiny.SMOL).tokenizer
    strings = ("aab", "\n\nQ:", "語🙂", " the end", "</answer>")
    table = stop_table(tokenizer, len(tokenizer), (), strings)
    pieces = ["a", "b", "aa", "\n", "Q", ":", "語", "🙂", " the", " end", "ing", "</", "answer", ">", ">.", *strings]
    random = np.random.default_rng(0)
    for _ in range(300):
        ids, state = tokenizer.encode("".join(random.choice(pieces, 5))), 0
        for count, token in enumerate(ids, 1):
            state = table[state, token]
            assert (state == STOPPED) == any(string in tokenizer.decode(ids[:count]) for string in strings)
            if state == STOPPED:
                break


def test_decoding_ends_as_soon_as_every_slot_has(model):
    steps = []

    def count(logits, hidden):
        jax.debug.callback(lambda: steps.append(1))
        return logits.at[..., tiny.EOS].set(-jnp.inf)

    budgets = np.array([[3, 0, 1, 2]] * 2)
    samples = Sampler(model, Sampling(max_new_tokens=200)).generate(PROMPTS, KEYS, budgets, Partial(count))
    jax.effects_barrier()
    assert_array_equal(samples.lengths, budgets)
    assert len(steps) == 3


@pytest.mark.parametrize("seed", range(3))
def test_top_k_keeps_exactly_the_likeliest_and_their_ties(seed):
    logits = np.random.default_rng(seed).normal(size=600) * 0.1
    order = np.argsort(-logits)
    logits[order[7]] = logits[order[6]]
    keys, log_probs = jax.random.split(jax.random.key(0), 2000), jax.nn.log_softmax(logits)
    sample = jax.jit(jax.vmap(draw, (0, None)))
    for top_k, kept in ((1, 1), (6, 6), (7, 8), (40, 40)):
        assert set(sample(keys, truncated(log_probs, top_k, 1.0)).tolist()) == set(order[:kept].tolist())


def test_a_samples_key_is_folded_from_its_prompts_number_and_its_place():
    keys = sample_keys(jax.random.key(3), np.arange(5, 405), 3)
    assert keys[399, 2] == jax.random.fold_in(jax.random.fold_in(jax.random.key(3), 404), 2)
