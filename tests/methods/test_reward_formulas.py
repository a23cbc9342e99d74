"""The presets that are defined by their rewards against their formulas, stated again as float64 loops."""

import collections
import functools
import itertools
import math

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_llm as jr
from jaxrl_llm import kernels
from jaxrl_llm.methods import selection_and_shaping
from jaxrl_llm.methods.derived import derive_arrays
from jaxrl_llm.methods.loss import loss_of

pytestmark = [pytest.mark.quick, pytest.mark.slow]
P, G, T = SHAPE = (6, 6, 10)
LIMIT, PROGRESS, EVERY = 12, 0.3, list(np.ndindex(P, G))
rng = np.random.default_rng(0)

M = np.arange(T) < rng.integers(4, T + 1, (P, G, 1))
M[0, 0, 1:], M[1, 1, 2], M[2, 3, 0] = False, False, False  # a lone token, and two tools' outputs
L = M.sum(-1)
C = np.array([list(map(int, group)) for group in ("100100", "011110", "000100", "111111", "000000", "110111")])
STYLE, COST = rng.integers(0, 3, (P, G)) / 8, rng.normal(0.3, 1, (P, G))
SAID = ["aab-cb", "abbaab", "abcdef", "aaaaaa", "------", "-abcc-"]  # final answers; a dash for none
CLUSTERS = np.array([[-1 if x == "-" else group.index(x) for x in group] for group in SAID])
BUDGETS = np.array([2, 5, 7, 12, 9, 4])
ENDS = M & ((rng.random(SHAPE) < 0.3) | (M.cumsum(-1) == L[..., None]))
STEPS = ENDS * rng.uniform(-0.5, 0.5, SHAPE)
OLD = -0.5 - rng.exponential(1.2, SHAPE)
GEN, REF, V_OLD = OLD + rng.normal(0, 0.2, (3, *SHAPE))
OUTPUTS = {
    "logp": OLD + rng.normal(0, 0.2, SHAPE),
    "values": V_OLD + rng.normal(0, 0.25, SHAPE),
    "entropy": rng.uniform(0, 2, SHAPE),
    "mean_logit": -rng.uniform(4, 9, SHAPE),
}
GIVEN = {"mask": M, "old_logp": OLD, "sampler_logp": GEN, "ref_logp": REF, "old_values": V_OLD, "clusters": CLUSTERS}
GIVEN |= {"budgets": BUDGETS, "max_length": LIMIT, "progress": PROGRESS}
MISSING, DROPPED = np.zeros((2, P, G), bool)
MISSING[0, 3], MISSING[1, 0], MISSING[5, 2], MISSING[2, 4:], MISSING[4, 1:] = (True,) * 5
DROPPED[0, 1], DROPPED[1, 2], DROPPED[3, 0], DROPPED[5, 1] = (True,) * 4


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def each(function):
    return np.array([function(*i) for i in EVERY], float).reshape(P, G, -1).squeeze()


def standard(x, among):
    return (x - np.mean(among)) / (np.std(among, ddof=1) + 1e-6) if len(among) > 1 else 0.0


def zscore(r):
    return each(lambda p, g: standard(r[p, g], r[p][~np.isnan(r[p])]))


def others(x, p, g):
    return [x[p, j] for j in range(G) if j != g and not np.isnan(x[p, j])]


def loo(r):
    return each(lambda p, g: r[p, g] - np.mean(others(r, p, g) or r[p, g]))


def of_others(x, live):
    return each(lambda p, g: np.mean(others(np.where(live, x, np.nan), p, g) or 0))[..., None]


def to_come(x):
    return each(lambda p, g: [M[p, g, t] * x[p, g, t:] @ M[p, g, t:] for t in range(T)])


def passing(r):
    return np.array([C[p][~np.isnan(r[p])].mean() for p in range(P)])


def length_z(r):
    return each(lambda p, g: standard(L[p, g], L[p][(C[p] == 1) & ~np.isnan(r[p])]))


# A loss is a function of the outputs, with all else held.
def summed(token, tokens, live, mean="response"):
    """`tokens` are the responses whose tokens count, and `live` those that are counted in the denominator."""
    share = {"response": 1 / live.sum() / L, "sum": np.full((P, G), 1 / live.sum()), "token": 0 * L + 1 / L[live].sum()}
    return sum(share[mean][i] * token[i][M[i]].sum() for i in EVERY if tokens[i])


def clipped(a, r, keep, beta=0.0, mean="response"):
    def loss(logp, **_):
        ratio = np.exp(logp - OLD)
        surrogate = -np.minimum(ratio * a, np.clip(ratio, 0.8, 1.2) * a)
        k3 = np.exp(REF - logp) - 1 - (REF - logp)
        return summed(surrogate, keep & ~np.isnan(r), keep, mean) + beta * summed(k3, keep, keep, mean)

    return loss


Expected = collections.namedtuple("Expected", "rewards keep advantage loss")


def grpo(r, keep, beta=0.0, a=None):
    a = zscore(r)[..., None] if a is None else a
    return Expected(r, keep, a, clipped(a, r, keep, beta))


def grpo_lambda(r, keep):
    easy = sorted(range(P), key=lambda p: -passing(r)[p])[: math.ceil(0.2 * P)]
    z = length_z(r)
    return grpo(r - C + each(lambda p, g: C[p, g] * (1 - 0.2 * sigmoid(z[p, g]) * (p in easy))), keep)


def grpo_lead(r, keep):
    shaped, rate = r - C + np.where(C, np.exp(-0.05 * length_z(r)), -1), passing(r)[:, None]
    a = zscore(shaped)
    weight = 0.4 + 1.1 / (1 + np.exp(10 * (np.where(a > 0, rate, 1 - rate) - 0.75)))
    return grpo(shaped, keep, a=(a * weight)[..., None])


def ada_grpo(r, keep):
    alike = each(lambda p, g: 1 if SAID[p][g] == "-" else SAID[p].count(SAID[p][g]))
    return grpo(r - C + C * (1 + (G / alike - 1) * (1 + math.cos(math.pi * PROGRESS)) / 2), keep, 0.001)


def cot_ro(r, keep):
    """A dropped response's steps are hidden with its tokens, so here and in PURE it is in no baseline."""
    live, scores = keep & ~np.isnan(r), STEPS + (r - STEPS.sum(-1))[..., None] * M * (M.cumsum(-1) == L[..., None])
    z = each(lambda p, g: ENDS[p, g] * standard(scores[p, g], scores[p][ENDS[p] & live[p, :, None]]))
    return grpo(r, keep, 0.04, to_come(np.nan_to_num(z)))


def pure(r, keep):
    live, shares = keep & ~np.isnan(r), ENDS * np.exp(-STEPS / 0.1)
    gains = to_come(STEPS * shares / shares.sum(-1, keepdims=True))
    outcome = loo(np.where(live, r - STEPS.sum(-1), np.nan))[..., None]
    return grpo(r, keep, 0.001, gains - of_others(gains.sum(-1) / LIMIT, live) + outcome)


def prime(r, keep):
    keep = keep & ((passing(r) >= 0.2) & (passing(r) <= 0.8))[:, None]
    live, u = keep & ~np.isnan(r), 0.05 * (V_OLD - REF)
    a = to_come(u - of_others((u * M).sum(-1) / L, live)) + loo(r)[..., None]

    def loss(logp, values, **_):
        belief = sigmoid(0.05 * ((values - REF) * M).sum(-1))
        return clipped(a, r, keep, mean="token")(logp) - np.log(np.where(C, belief, 1 - belief))[live].mean()

    return Expected(r, keep, a, loss)


def gae(r, beta, lam):
    result = np.zeros(SHAPE)
    for i in EVERY:
        a, after, reward = 0.0, 0.0, r[i]
        for t in np.flatnonzero(M[i])[::-1]:
            a = result[i][t] = reward - beta * (OLD - REF)[i][t] + after - V_OLD[i][t] + lam * a
            after, reward = V_OLD[i][t], 0.0
    return result


def rlaif(r, keep):
    a, live = gae(r, 0.05, 1.0), keep & ~np.isnan(r)

    def loss(logp, values, **_):
        return summed(-a * logp, live, keep, "sum") + summed((values - a - V_OLD) ** 2 / 2, live, live, "token")

    return Expected(r, keep, a, loss)


def safe_rlhf(r, keep):
    k = math.exp(0.1 * COST[~np.isnan(r)].mean())
    shaped, live = (r - k * COST) / (1 + k), keep & ~np.isnan(r)
    raw = gae(shaped, 0.01, 0.95)
    a = (raw - raw[M & live[..., None]].mean()) / raw[M & live[..., None]].std(ddof=1)

    def loss(logp, values, **_):
        errors = np.stack([values, np.clip(values, V_OLD - 0.2, V_OLD + 0.2)]) - raw - V_OLD
        return clipped(a, r, keep, mean="token")(logp) + summed((errors**2).max(0) / 2, live, live, "token")

    return Expected(shaped, keep, a, loss)


def ttrl(r, keep):
    winners = [max(group.replace("-", "") or "?", key=group.count) for group in SAID]
    keep = keep & (np.arange(G) < G / 2)
    return grpo(np.where(keep, 0 * r + each(lambda p, g: SAID[p][g] == winners[p]), np.nan), keep, 0.001)


def empo(r, keep):
    """A response with no answer, or no score, is a cluster by itself."""

    def entropy(p):
        sizes = collections.Counter(g if SAID[p][g] == "-" else SAID[p][g] for g in range(G))
        return -sum(n / G * math.log(n / G) for n in sizes.values())

    shares = each(lambda p, g: SAID[p].count(SAID[p][g]) / G * (SAID[p][g] != "-"))
    return grpo(0 * r + shares, keep & np.array([[1e-9 < entropy(p) < math.log(G) - 1e-9] for p in range(P)]))


def seed_grpo(r, keep):
    def factor(p):
        mass = collections.Counter()
        for g in np.flatnonzero(keep[p] & ~np.isnan(r[p])):
            mass[g if SAID[p][g] == "-" else SAID[p][g]] += math.exp(GEN[p, g][M[p, g]].mean())
        shares = np.array(list(mass.values())) / mass.total()
        return 1 + 0.5 * shares @ np.log(shares) / math.log(G)

    a = each(lambda p, g: (r[p, g] - np.nanmean(r[p])) * factor(p))[..., None]
    return Expected(r, keep, a, lambda logp, **_: clipped(a, r, keep, mean="sum")(logp) / LIMIT)


def intuitor(r, keep):
    """A dropped response's tokens are hidden, so it has its bare reward."""
    return grpo(r, keep, 0.005, zscore(r - keep * (OUTPUTS["mean_logit"] * M).sum(-1) / L)[..., None])


def em_rl(r, keep, cost=OUTPUTS["entropy"]):
    a = loo(r - keep * ((cost + 0.001 * (OLD - REF)) * M).sum(-1))[..., None]
    return Expected(r, keep, a, lambda logp, **_: summed(-a * logp, keep & ~np.isnan(r), keep, "sum"))


def em_ft(r, keep):
    live = keep & ~np.isnan(r)
    return Expected(r, keep, None, lambda entropy, **_: summed(entropy, live, live, "sum"))


def case(name, **settings):
    return name, tuple(settings.items())


FORMULAS = {case(f.__name__): f for f in (grpo_lambda, grpo_lead, ada_grpo, cot_ro, pure, prime, rlaif, safe_rlhf)}
FORMULAS |= {case(f.__name__): f for f in (ttrl, empo, intuitor, em_rl, em_ft)} | {
    case("lcpo", alpha=0.1): lambda r, keep: grpo(r - 0.1 * abs(BUDGETS[:, None] - L), keep, 0.001),
    case("lcpo", alpha=0.2, goal="max"): lambda r, keep: grpo(
        r - C + C * np.clip(0.2 * (BUDGETS[:, None] - L) + 0.5, 0, 1), keep, 0.001
    ),
    case("rlmt"): functools.partial(grpo, beta=0.001),
    case("co_optimized"): functools.partial(grpo, beta=0.001),
    case("seed_grpo", alpha=0.5): seed_grpo,
    case("em_rl", level="sequence"): functools.partial(em_rl, cost=-GEN),
}


def scored(name, method, missing):
    """The arrays that scoring gives this preset."""
    arrays, rewards = {}, C + STYLE
    if name in ("ttrl", "empo"):
        texts = [x.replace("-", "").replace("a", "y") for group in SAID for x in group]  # "a" is an article
        rewards = np.reshape(method.reward(texts, [p for p, _ in EVERY], [False] * len(EVERY)), (P, G))
    if name in ("cot_ro", "pure"):
        arrays, rewards = {"step_rewards": STEPS, "step_ends": ENDS}, rewards + STEPS.sum(-1)
    rewards = np.where(missing, np.nan, rewards)
    if name == "safe_rlhf":
        arrays = {"components": np.stack([rewards, 0 * rewards + COST], -1), "component_weights": np.array([1.0, 0.0])}
    return arrays | {"rewards": rewards}


def step(method, outputs, arrays):
    arrays = GIVEN | arrays | {"state": method.init()}
    arrays |= selection_and_shaping.select_responses(method, arrays)
    arrays |= selection_and_shaping.shape_rewards(method, arrays)
    loss, gradients = jax.value_and_grad(lambda outputs: loss_of(method, outputs | arrays)[0])(outputs)
    advantage = derive_arrays(method, outputs | arrays).get("advantage")
    return Expected(arrays["rewards"], arrays["keep"], advantage, loss), gradients


@pytest.mark.parametrize(("name", "settings"), FORMULAS, ids=lambda x: x if isinstance(x, str) else str(dict(x)))
def test_a_preset_has_the_rewards_selection_advantage_value_and_gradients_of_its_formula(name, settings):
    method = jr.methods.PRESETS[name](**dict(settings))
    compiled = jax.jit(functools.partial(step, method))
    for missing, dropped in itertools.product((MISSING & False, MISSING), (DROPPED & False, DROPPED)):
        missing = missing & ((CLUSTERS < 0) | (name != "empo"))  # what times out is in no cluster
        arrays = scored(name, method, missing)
        expected = FORMULAS[name, settings](arrays["rewards"], ~dropped)
        found, gradients = jax.device_get(compiled(OUTPUTS, arrays | {"keep": ~dropped}))

        assert_allclose(found.rewards, expected.rewards, atol=2e-6)
        assert_array_equal(found.keep, expected.keep)
        if method.advantage:
            live = M & (expected.keep & ~np.isnan(expected.rewards))[..., None]
            assert_allclose(M * found.advantage, np.where(live, expected.advantage, 0), atol=2e-5)
        assert_allclose(found.loss, expected.loss(**OUTPUTS), rtol=1e-5, atol=2e-6)
        for output, direction in itertools.product(OUTPUTS, np.random.default_rng(1).normal(size=(2, *SHAPE))):
            up, down = (expected.loss(**OUTPUTS | {output: OUTPUTS[output] + h * direction}) for h in (1e-7, -1e-7))
            assert_allclose((gradients[output] * direction).sum(), (up - down) / 2e-7, rtol=1e-4, atol=2e-6)


def lengths(*each):
    return np.arange(max(each)) < np.array([each])[..., None]


def test_the_length_rewards_give_their_worked_examples():
    yes, no, five = [[True]], [[False]], np.array([5])
    assert kernels.soft_overlong([[0]], lengths(90), 100) == pytest.approx(-0.5)
    assert kernels.exact_length([[1]], five, lengths(5)) == 1
    assert kernels.within_length([[1]], yes, five, lengths(5)) == 0.5
    lone = [[1, 0], [0, 0]]
    assert_allclose(kernels.shorter_when_easy(lone, lone, np.ones((2, 2, 3))), [[0.9, 0], [0, 0]])
    assert kernels.shorter_is_better([[0, 1]], [[0, 1]], lengths(1, 5))[0, 0] == 0
    rate = [[1, 1, 1, 0]]
    assert kernels.by_difficulty(np.ones((1, 4, 1)), rate, rate)[0, 0] == pytest.approx(0.95)
    for progress, expected in ((0, [[4 / 3, 4 / 3, 0, 4]]), (1, [[1, 1, 0, 1]])):
        assert_allclose(kernels.rarer_is_better(*[[[1, 1, 0, 1]]] * 2, [[0, 0, 0, 1]], progress), expected, 1e-6)
    ramp = (1 + math.cos(math.pi / 3)) / 2
    for correct, cut, expected in ((yes, no, 1 + ramp), (no, no, -10 * ramp), (yes, yes, -10)):
        assert kernels.cosine_length(correct, correct, lengths(4), cut, 12) == pytest.approx(expected)


def test_step_and_token_rewards_reduce_to_their_outcome_methods():
    r, same = C + STYLE, {"values": REF, "ref_logp": REF}
    one_step = {"step_rewards": kernels.on_last_token(r, M), "step_ends": M & (M.cumsum(-1) == L[..., None])}
    for method, arrays, expected in ((jr.methods.cot_ro(), one_step, zscore(r)), (jr.methods.prime(), same, loo(r))):
        found = jax.jit(method.advantages)(mask=M, rewards=r, **arrays)
        assert_allclose(found, M * expected[..., None], atol=1e-5)


def test_a_cold_softmax_leaves_only_the_worst_step():
    steps, ones = np.array([[0.9, -0.5, 0.3], [0, 0, 0]]), np.ones((2, 3), bool)
    found = jax.jit(functools.partial(kernels.worst_step_credit, temperature=1e-4))(steps.sum(-1), steps, ones, ones, 3)
    assert_allclose(found[0], [-0.5, -0.5, 0], atol=1e-6)


def test_semantic_entropy_scales_from_one_cluster_to_all_apart():
    ones, clusters = np.ones((2, 4, 1)), np.array([[0, 0, 0, 0], [0, 1, 2, 3]])
    assert_allclose(jax.jit(kernels.less_when_unsure)(ones, clusters, -ones, ones)[:, 0, 0], [1, 0.98], 1e-6)


def test_the_multiplier_follows_a_window_of_costs_that_overflows():
    method = jr.methods.safe_rlhf().replace(shaping=kernels.Lagrangian(threshold=0.5, rate=0.4, cap=2.0, window=7))
    shape, state, k, seen, moves = (
        jax.jit(functools.partial(selection_and_shaping.shape_rewards, method)),
        method.init(),
        1.0,
        [],
        [],
    )
    random = np.random.default_rng(2)
    for level, present in [(0, 0), (2, 3), (2, 2), (2, 4), (3, 10), (-1, 0), (-1, 3), (-2, 10), (-2, 5), (3, 6)]:
        rewards, costs = random.normal(0, 1, 10), random.normal(level, 0.5, 10)
        costs[random.permutation(10)[present:]] = np.nan
        seen += costs[~np.isnan(costs)].tolist()
        excess, before = np.mean(seen[-7:] or 0.5) - 0.5, k
        k = min(k * math.exp(0.4 * k * excess), 2.0)
        arrays = {"components": np.stack([rewards, costs], -1).reshape(2, 5, 2), "component_weights": np.array([2, -1])}
        found = shape(arrays | {"mask": np.ones((2, 5, 1), bool), "keep": np.ones((2, 5), bool), "state": state})
        state = found["state"]
        assert state["Lagrangian"]["multiplier"] == pytest.approx(k, rel=1e-5)
        assert_allclose(found["rewards"].ravel(), (2 * rewards - k * np.nan_to_num(costs)) / (1 + k), atol=1e-5)
        moves.append(np.sign(k - before) if k < 2 else "capped")
    assert set(moves) == {0, 1, -1, "capped"}
    assert method.update(mask=M, state=state, rewards=C, values=V_OLD, logp=OLD, ref_logp=REF) == state


@pytest.mark.parametrize(("name", "weight"), [("bilevel_rlhf", 0.7), ("bilevel_rlhf", 0), ("self_rewarding", 0)])
def test_a_pair_is_pushed_as_by_dpo_and_by_its_loss_times_its_log_probs(name, weight):
    method = jr.methods.PRESETS[name](**{"weight": weight} if name == "bilevel_rlhf" else {})
    mask, logp, ref, keep = M[:, :2], OUTPUTS["logp"][:, :2], REF[:, :2], np.arange(P)[:, None] != [3, 3]
    z = 0.1 * ((logp - ref) * mask).sum(-1) @ [1, -1]
    losses = -np.log(sigmoid(z))
    slopes = 0.1 * sigmoid(-z)[:, None] * [-1, 1] + weight * (losses[:, None] - np.log(2))
    loss = jax.jit(jax.value_and_grad(lambda logp: method.loss(logp, mask=mask, ref_logp=ref, keep=keep)[0]))
    value, gradient = loss(logp)
    assert_allclose(value, losses[keep[:, 0]].mean(), 1e-5)
    assert_allclose(gradient, mask * (keep * slopes)[..., None] / (P - 1), atol=1e-6)


def test_the_mean_bilevel_gradient_is_the_gradient_of_the_mean_loss():
    """Over every pair of one-token responses and both its labels. A response drawn twice is a pair here."""
    logits, ref, merit = np.array([0.3, -0.8, 1.1]), np.log([0.5, 0.2, 0.3]), np.array([1.0, 2.0, -0.5])
    pairs, method = np.array(list(np.ndindex(3, 3))), jr.methods.bilevel_rlhf(beta=0.7)

    def chances_and_losses(logits):
        logp = logits - np.log(np.exp(logits).sum())
        chances = 2 * np.exp(logp[pairs].sum(-1)) * sigmoid(merit[pairs] @ [1, -1])
        return chances, -np.log(sigmoid(0.7 * (logp - ref)[pairs] @ [1, -1]))

    def loss(logits, pair):
        logp = jax.nn.log_softmax(logits)[pair].reshape(1, 2, 1)
        return method.loss(logp, mask=np.ones((1, 2, 1)), ref_logp=jax.numpy.asarray(ref)[pair].reshape(1, 2, 1))[0]

    found = chances_and_losses(logits)[0] @ jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(logits, pairs)
    moved = [[np.dot(*chances_and_losses(logits + h * axis)) for h in (1e-6, -1e-6)] for axis in np.eye(3)]
    assert_allclose(found, np.array(moved) @ [1, -1] / 2e-6, atol=1e-6)


@pytest.mark.parametrize("loss", ["soft", "signed"])
def test_a_reward_model_starts_at_the_loss_of_its_scores(loss, offline, tmp_path):
    folder, chances = tiny.write_reward_model(tmp_path / "start"), np.array([0.9, 0.5, 0.2, 1.0])
    signs = np.array([[1, -1], [1, 1], [-1, -1], [2, 0]])
    rows = [{"prompt": f"say {n}?", "chosen": "yes " * n + "so", "rejected": "no"} for n in range(4)]
    for row, chance, (first, second) in zip(rows, chances.tolist(), signs.tolist(), strict=True):
        row |= {"chance": chance} if loss == "soft" else {"score_chosen": first, "score_rejected": second}
    keys = {"model": folder, "method": {"name": "reward_model", "loss": loss}, "data": rows}
    (metrics,) = jr.train(**offline | keys).metrics

    model, prompts = jr.load(folder, mesh={"fsdp": 1}), [row["prompt"] for row in rows]
    scores = np.array([jr.score(model, prompts, [row[side] for row in rows]) for side in ("chosen", "rejected")]).T
    wins = sigmoid(scores @ [1, -1])
    expected = {
        "soft": -chances * np.log(wins) - (1 - chances) * np.log(1 - wins),
        "signed": -np.log(wins) - np.log(sigmoid(np.where(signs > 0, scores, -scores))).sum(-1),
    }
    assert metrics["loss"] == pytest.approx(expected[loss].mean(), rel=1e-5)
    assert metrics["grad_norm"] > 0
