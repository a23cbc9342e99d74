"""LoRA's dropout acts in training alone, with masks that depend only on the seed, the step and the tokens."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from observing import change
from pairs import PAIRS

import jaxrl_llm as jr
from jaxrl_llm.config.format_1 import as_recorded
from jaxrl_llm.config.schema import parse
from jaxrl_llm.models.array_ops import MatmulLayout
from jaxrl_llm.models.bin_packing import RowShapes
from jaxrl_llm.models.layers.layer_weights import LayerWeights
from jaxrl_llm.models.lora import Lora, layer_keys
from jaxrl_llm.models.packing import lay_out
from jaxrl_llm.runs.folder import saved_config

pytestmark = pytest.mark.slow

ONE = {"mesh": {"fsdp": 1}}
LORA = {"rank": 4, "alpha": 6, "targets": ["q", "down"]}


@pytest.fixture(scope="module")
def adapted(folder):
    """A model whose adapter is not zero, so that dropout changes its outputs."""
    model = jr.load(folder, lora=LORA | {"dropout": 0.25}, **ONE)
    random = np.random.default_rng(0)
    return model.replace(params=jax.tree.map(lambda x: x + np.float32(random.normal(0, 0.1, x.shape)), model.params))


@pytest.mark.parametrize("tokens", [16, 128])  # A CPU multiplies a few tokens in another layout.
def test_each_input_of_an_adapter_is_dropped_by_itself_and_the_rest_are_scaled_up(model, tokens):
    network = dataclasses.replace(model.decoder, lora=Lora(rank=64, alpha=64, dropout=0.2))
    inputs = jnp.ones((1, tokens, 64))
    layout = MatmulLayout.of(inputs, network.mesh, "float32")
    arrays = {name + part: jnp.eye(64) for name in "qv" for part in ("", "_a", "_b")}
    keys = np.arange(2 * tokens, dtype=np.uint32).reshape(1, tokens, 2)

    def output(layer, name):
        return LayerWeights(network, network.architecture, arrays, layout, layer_keys(keys, layer)).linear(name, inputs)

    outputs = np.array([output(0, "q"), output(0, "v"), output(1, "q")])
    assert set(np.unique(outputs)) == {1, 1 + 1 / 0.8}  # The frozen weight always sees the whole input.
    dropped = outputs == 1
    assert dropped.mean() == pytest.approx(0.2, abs=0.03)
    for axis in (0, 2, 3):  # These are the projections and layers, the tokens and the features.
        assert (dropped & np.roll(dropped, 1, axis)).mean() == pytest.approx(0.2**2, abs=0.015)


def test_a_tokens_key_depends_on_its_own_sequence_and_not_on_what_it_is_packed_with(model):
    mesh = model.decoder.mesh
    tokens = np.random.default_rng(0).integers(5, 8, (3, 4, 9))
    prompts = [[1, 5, 6], [1, 5, 7], [1, 6]]

    def keys(wanted, seed=0):
        packed = lay_out(prompts, tokens, wanted, mesh, RowShapes.up_to(128, mesh)).with_dropout(jax.random.key(seed))
        view = np.zeros(tokens.shape, np.uint32)
        for (rows, *_), placement in zip(packed, packed.placements, strict=True):
            placement.write(view, np.take_along_axis(rows.dropout_keys[..., 0], rows.places, 1))
        return view

    together = keys(tokens > 0)
    responses = np.arange(12).reshape(3, 4, 1) + 0 * tokens
    np.testing.assert_array_equal(sum(keys(responses == number) for number in range(12)), together)
    prefixes = {(p, *tokens[p, g, : t + 1]) for p, g, t in np.ndindex(tokens.shape)}
    assert len(np.unique(together)) == len(prefixes)
    assert (keys(tokens > 0, seed=1) != together).all()


def test_the_gradient_does_not_depend_on_microbatches_passes_or_the_mesh(offline, adapted, request):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"] + " x" * 45} for row in PAIRS[:4]]
    offline |= {"model": adapted, "method": "sft", "data": rows}
    whole = jr.train(**offline)
    request.getfixturevalue("one_pass")
    split = jr.train(**offline | {"microbatch_tokens": 128, "mesh": {"fsdp": 1, "sequence": 2}})
    tiny.assert_close(change(adapted, split), change(adapted, whole), 1e-4)


def test_dropout_alone_never_moves_an_importance_ratio(job, adapted):
    def spied(log_ratio, advantage):
        return -advantage * log_ratio, {"moved": jnp.abs(log_ratio).max()}

    method = jr.methods.grpo(beta=0).replace(surrogate=spied)
    frozen = {"optimizer": {"name": "sgd", "learning_rate": 0.0}, "passes": 2, "minibatches": 2, "steps": 1}
    (metrics,) = jr.train(**job | frozen | {"model": adapted, "method": method}).metrics
    assert metrics["kernel/spied/moved"] == 0 < metrics["grad_norm"]
    assert metrics["sampler_gap"] > 0.01  # The sampler has no dropout.


def test_the_reference_and_evaluation_have_none_and_a_resume_is_exact(offline, adapted, tmp_path):
    adapted.save(tmp_path / "adapter", adapter=True)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["lora_dropout"] == 0.25
    rows = offline["data"]["train"][:4]
    offline |= {"model": tmp_path / "adapter", "data": {"train": rows, "eval": rows}, "eval": {"generations": 0}}
    whole = jr.train(**offline | {"steps": 2})
    assert whole.metrics[0]["eval/loss"] == pytest.approx(np.log(2), abs=1e-6)  # The policy is still the reference.
    assert abs(whole.metrics[1]["loss"] - np.log(2)) > 1e-3
    jr.train(**offline, output=tmp_path / "run")
    assert not change(whole, jr.train(**offline | {"steps": 2}, output=tmp_path / "run")).any()
    assert jr.load(tmp_path / "run", **ONE).decoder.lora.dropout == 0.25
    continued = jr.load(tmp_path / "adapter", lora=LORA, **ONE)  # Only the dropout differs, so nothing is merged.
    assert continued.decoder.lora.dropout == 0
    assert not change(adapted, continued).any()


def test_a_run_of_format_1_goes_on_without_the_dropout_of_the_adapter_that_it_continued():
    saved = saved_config(Path(__file__).parents[1] / "fixtures/format-1/lora")
    keys = {"model": "an/adapter"}
    lora = as_recorded(parse(keys), keys, saved)[0].model.lora
    assert (lora.rank, lora.dropout) == (saved["model"]["lora"]["rank"], 0)


def test_all_linear_is_every_projection_and_experts_take_no_dropout(model, job, tmp_path, no_weights):
    assert Lora(targets=("all-linear",)).resolved(model.decoder.table()).targets == (*"qkvo", "gate", "up", "down")
    with pytest.raises(jr.ConfigError, match=r"model\.lora\.dropout is 1\.0"):
        jr.train(**job | {"model": {"name": job["model"], "lora": {"dropout": 1}}})
    experts = tiny.write_model(tmp_path / "experts", model_type="qwen3_moe", **tiny.EXPERTS)
    with pytest.raises(jr.ConfigError, match="routed experts cannot have dropout"):
        jr.train(**job | {"model": {"name": experts, "lora": {"dropout": 0.1, "targets": ["all-linear", "experts"]}}})
