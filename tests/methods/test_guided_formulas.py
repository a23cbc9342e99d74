"""The presets that are guided by demonstrations against their formulas, stated again as float64 loops."""

import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_llm as jr
from jaxrl_llm.kernels import Origin
from jaxrl_llm.methods import selection_and_shaping

pytestmark = pytest.mark.quick
P, G, T = SHAPE = (5, 5, 12)
LIMIT, rng = 16, np.random.default_rng(0)

LENGTHS = rng.integers(6, T + 1, (P, G))
R = (
    np.array([list(map(int, group)) for group in ("00001", "01001", "11011", "00000", "00100")])
    + rng.random((P, G)) / 4
)
LOGP = -0.01 - rng.exponential(1.5, SHAPE)
OLD, REF = LOGP + rng.normal(0, 0.3, (2, *SHAPE))
H = 2 * rng.random(SHAPE)


def origins(kind, given):
    """`given` [P, G] tokens of that kind start each response. The fourth prompt has no demonstration."""
    given = np.broadcast_to(given, (P, G)) * (np.arange(P) != 3)[:, None]
    return np.where(np.arange(T) < given[..., None], kind, Origin.SAMPLED) * (np.arange(T) < LENGTHS[..., None])


LAST = np.arange(G) == G - 1
WHOLE, PREFIXED = origins(Origin.DEMONSTRATION, LAST * T), origins(Origin.DEMONSTRATION, LAST * 5)
HINTED, PLAIN = origins(Origin.INSERTED, np.arange(P)[:, None]), origins(Origin.SAMPLED, 0)


def tokens(origin, *kinds):
    return [at for at in np.ndindex(SHAPE) if origin[at] in (kinds or (Origin.SAMPLED, Origin.DEMONSTRATION))]


def centre(p, g):
    return R[p, g] - R[p].mean()


def zscore(p, g):
    return centre(p, g) / (R[p].std(ddof=1) + 1e-6)


# Each token's loss, and its slopes along the log-prob and the entropy.
def ratio(at, a, clip=math.inf):
    r = math.exp(LOGP[at] - OLD[at])
    held = min(max(r, 1 - clip), 1 + clip)
    return np.array([-a * r, -a * r, 0] if a * r <= a * held else [-a * held, 0, 0])


def nll(at):
    return np.array([-LOGP[at], -1, 0])


def k3(at):
    gap = REF[at] - LOGP[at]
    return np.array([math.exp(gap) - gap - 1, 1 - math.exp(gap), 0])


def luffy(beta=0.0, gamma=0.1, clip=math.inf, entropy_weight=0.001):
    for at in tokens(WHOLE):
        a, q = centre(*at[:2]), math.exp(LOGP[at])
        shaped = np.array([-a * q / (q + gamma), -a * gamma * q / (q + gamma) ** 2, 0])
        own = shaped if WHOLE[at] == Origin.DEMONSTRATION else ratio(at, a, clip)
        yield at, (own + beta * k3(at) - entropy_weight * np.array([H[at], 0, 1])) / (P * G * LIMIT)


def srft(nll_weight=0.5, good_weight=0.1):
    shown, sampled = tokens(WHOLE, Origin.DEMONSTRATION), tokens(WHOLE, Origin.SAMPLED)
    for at in shown + sampled:
        h, push = H[at[:2]][: LENGTHS[at[:2]]].mean(), zscore(*at[:2]) * math.exp(LOGP[at])
        if at in shown:
            yield at, (nll_weight * math.exp(-h) * nll(at) - [push, push, 0]) / len(shown)
        else:
            yield at, (good_weight * math.exp(h) if R[at[:2]] > 0.5 else -1) * nll(at) / len(sampled)


def hpt(gate=0.0, nll_weight=1.0):
    own = [R[p] if p == 3 else R[p, :-1] for p in range(P)]
    failing = [p for p in range(P) if p != 3 and (own[p] > 0.5).mean() <= gate]
    shown = [at for at in tokens(WHOLE, Origin.DEMONSTRATION) if at[0] in failing]
    sampled = [at for at in tokens(WHOLE, Origin.SAMPLED) if at[0] not in failing]
    for at in shown:
        yield at, nll_weight * nll(at) / len(shown)
    for at in sampled:
        yield at, ratio(at, R[at[:2]] - own[at[0]].mean(), 0.2) / (len({at[:2] for at in sampled}) * LIMIT)


def prefix_rft(fraction=0.2):
    shown = sorted(tokens(PREFIXED, Origin.DEMONSTRATION), key=lambda at: -H[at])
    for at in tokens(PREFIXED, Origin.SAMPLED) + shown[: round(fraction * len(shown))]:
        yield at, ratio(at, centre(*at[:2]), 0.2) / (P * G * LIMIT)


def grpo(origin, beta):
    for at in tokens(origin):
        length = (origin[at[:2]] == Origin.SAMPLED).sum()
        yield at, (ratio(at, zscore(*at[:2]), 0.2) + beta * k3(at)) / (P * G * length)


CASES = [
    ("luffy", {}, WHOLE, luffy),
    ("luffy", {"beta": 0.1, "gamma": 0.3, "clip": 0.2, "entropy_weight": 0.05}, WHOLE, luffy),
    ("srft", {}, WHOLE, srft),
    ("srft", {"nll_weight": 0.2, "good_weight": 0.7}, WHOLE, srft),
    ("hpt", {}, WHOLE, hpt),
    ("hpt", {"gate": 0.25, "nll_weight": 0.3}, WHOLE, hpt),
    ("prefix_rft", {}, PREFIXED, prefix_rft),
    ("prefix_rft", {"fraction": 0.5}, PREFIXED, prefix_rft),
    ("bread", {}, HINTED, lambda: grpo(HINTED, 0.001)),
    ("ruscarl", {}, PLAIN, lambda: grpo(PLAIN, 0.001)),
]


def differentiated(method, origin, rewards=R, logp=LOGP, entropy=H, old_logp=OLD):
    """After the method's own selection. The sampler's log-probs are nonsense, since nothing may read them."""
    mask, keep = np.isin(origin, (Origin.SAMPLED, Origin.DEMONSTRATION)), np.ones(rewards.shape, bool)
    arrays = {"mask": mask, "origin": origin, "rewards": rewards, "max_length": LIMIT, "keep": keep}
    arrays |= {"old_logp": old_logp, "ref_logp": REF if logp is LOGP else logp, "sampler_logp": logp - 5}

    def loss(logp, entropy):
        return method.loss(
            logp,
            **method.only_read(arrays | selection_and_shaping.select_responses(method, arrays) | {"entropy": entropy}),
        )[0]

    value, slopes = jax.jit(jax.value_and_grad(loss, (0, 1)))(logp, entropy)
    return value, *map(np.asarray, slopes)


@pytest.mark.parametrize(("name", "settings", "origin", "formula"), CASES, ids=[f"{c[0]}{c[1]}" for c in CASES])
def test_a_preset_has_the_value_and_gradients_of_its_formula(name, settings, origin, formula):
    expected = np.zeros((*SHAPE, 3))
    for at, terms in formula(**settings):
        expected[at] = terms
    value, *slopes = differentiated(jr.methods.PRESETS[name](**settings), origin)
    assert_allclose(value, expected[..., 0].sum(), atol=1e-5 * abs(expected[..., 0]).sum())
    assert_allclose(np.stack(slopes, -1), expected[..., 1:], rtol=2e-4, atol=1e-8)


def test_luffy_pushes_a_teachers_token_hardest_at_a_probability_of_a_tenth():
    logp = np.log([[[0.001, 0.1, 0.5]]])
    arrays = {"mask": logp < 0, "origin": np.full(logp.shape, Origin.DEMONSTRATION), "entropy": 0 * logp}
    found = jr.gradient_coefficient(jr.methods.luffy(), logp, advantage=[[2.0]], max_length=3, **arrays)
    assert_allclose(found[0, 0] / 2, [0.0098, 0.25, 0.1389], atol=1e-4)


def test_prefix_rft_gives_two_of_ten_prefix_tokens_a_gradient():
    origin = np.full((1, 2, 12), Origin.SAMPLED)
    origin[0, 1, :10] = Origin.DEMONSTRATION
    entropy, logp = np.broadcast_to([1.0, 2, 9, 3, 4, 5, 6, 8, 7, 0, 0, 20], origin.shape), np.full(origin.shape, -1.0)
    slope = differentiated(jr.methods.prefix_rft(), origin, np.array([[0.0, 1.0]]), logp, entropy, logp)[1]
    assert np.flatnonzero(slope[0, 1]).tolist() == [2, 7, 10, 11]
    assert slope[0, 0].all()


def test_hpt_drops_a_group_at_its_gate_and_keeps_one_just_above():
    origin = np.where(np.arange(9)[:, None] == 8, Origin.DEMONSTRATION, Origin.SAMPLED) * np.ones((3, 1, 1), int)
    rewards = np.array([[1, 1] + [0] * 6 + [1], [1, 1, 1] + [0] * 6, [1, 1] + [0] * 5 + [np.nan, 1]])
    keep = jr.kernels.imitate_if_failing(rewards > 0.5, rewards, origin, gate=2 / 8)
    assert_array_equal(keep, [[0] * 8 + [1], [1] * 8 + [0], [1] * 8 + [0]])
