import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from observing import change, observed

import jaxrl_llm as jr
from jaxrl_llm.models import experts, routing
from jaxrl_llm.models.packing import Routes
from jaxrl_llm.models.sharding import MeshShape

pytestmark = pytest.mark.slow

METHOD = jr.methods.grpo(beta=0)


@pytest.fixture
def job(job, tmp_path):
    return job | {"model": tiny.write_family(tmp_path / "moe", "qwen3_moe", **tiny.EXPERTS)}


@pytest.mark.parametrize("length", [6, 100], ids=["ragged", "tiled"])
def test_no_token_is_dropped_when_all_choose_the_experts_of_one_device(length):
    shapes = [(4, length, 8), (8, 5, 8), (8, 5, 8), (8, 8, 5), (4, length, 2)]
    inputs, mesh = (
        [np.random.default_rng(0).normal(size=s).astype(np.float32) for s in shapes],
        MeshShape(2, 1, 4).build(),
    )

    def ours(x, gate, up, down, gates):
        weights = tuple(experts.Linear(matrix.mT) for matrix in (gate, up, down))
        return experts.mix(x, np.broadcast_to([3, 2], gates.shape), gates, weights, tiny.swiglu, mesh)

    def plain(x, gate, up, down, gates):
        return sum(
            gates[..., [a]] * ((jax.nn.silu(x @ gate[e].T) * (x @ up[e].T)) @ down[e].T) for a, e in enumerate([3, 2])
        )

    def with_gradients(mix):
        return jax.jit(jax.value_and_grad(lambda inputs: jnp.square(mix(*inputs)).sum()))(inputs)

    for found, expected in zip(*map(jax.tree.leaves, map(with_gradients, (ours, plain))), strict=True):
        tiny.assert_close(found, expected)


@pytest.mark.parametrize(
    ("normalise", "gates"), [(False, [[0.4, 0.3], [0.1, 0.4]]), (True, [[4 / 7, 3 / 7], [0.2, 0.8]])]
)
def test_replay_fixes_the_choices_and_leaves_the_gates_to_the_router(normalise, gates):
    logits, replay = jnp.log(jnp.array([[0.1, 0.2, 0.3, 0.4]] * 2)), jnp.array([[experts.UNROUTED] * 2, [0, 3]])
    router = routing.Router(normalise)
    chosen, found, _ = router.route(logits, 2, None, replay)
    assert chosen.tolist() == [[3, 2], [0, 3]]
    np.testing.assert_allclose(found, gates, rtol=1e-6)
    slope = jax.grad(lambda z: router.route(z, 2, None, replay)[1][1, 0])(logits)[1]
    np.testing.assert_allclose(slope, [0.16, 0, 0, -0.16] if normalise else [0.09, -0.02, -0.03, -0.04], atol=1e-6)


def test_the_learner_replays_the_samplers_experts_unless_told_not_to(job):
    def forced(actor, examples):
        """As if the sampler had always chosen experts 5 and 6."""
        batch = METHOD.rollout(actor, examples)
        if batch.routes is None:
            return batch
        prompts = [np.broadcast_to(np.int8([5, 6]), chosen.shape) for chosen in batch.routes.prompts]
        return batch.replace(routes=Routes(prompts, np.broadcast_to(np.int8([5, 6]), batch.routes.responses.shape)))

    start = jr.load(job["model"], mesh={"fsdp": 1})
    (replayed, _), (free, _) = (
        observed(job, METHOD.replace(rollout=forced), moe={"replay": on}) for on in (None, False)
    )
    for run, moved in ((replayed, [5, 6]), (free, range(8))):
        trained = np.asarray(run.params["layers"]["expert_down"] != start.params["layers"]["expert_down"])
        assert np.flatnonzero(trained.any((0, 2, 3))).tolist() == list(moved)
    assert replayed.metrics[0]["sampler_gap"] > 0.01

    faithful, (batch,) = observed(job, METHOD)  # on-policy and in float32, the router would choose the same anyway
    assert (batch.routes.responses[batch.mask] >= 0).all()
    tiny.assert_close(change(start, faithful), change(start, free))
    assert "balance" not in faithful.metrics[0]


def test_the_balance_loss_evens_the_load(job):
    job |= {"reward": lambda responses: [0] * 8, "moe": {"balance": 1.0}, "steps": 8, "method": "grpo"}
    start = jr.load(job["model"], mesh={"fsdp": 1})
    layers = start.params["layers"] | {"router": 4 * start.params["layers"]["router"]}
    metrics = jr.train(**job | {"model": start.replace(params=start.params | {"layers": layers})}).metrics
    assert metrics[-1]["balance"] - 1 < (metrics[0]["balance"] - 1) / 2  # an even load gives 1
