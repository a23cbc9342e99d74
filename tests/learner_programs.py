"""The learner's gradient program for a model that has only a config, and abstract arguments for it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import tiny

from jaxrl_llm.models.decoder import Compute
from jaxrl_llm.models.hf_config import read_architecture, text_config
from jaxrl_llm.models.network import joined
from jaxrl_llm.models.packing import Microbatch, Rows
from jaxrl_llm.models.sharding import row_shards, sharding, shardings_of
from jaxrl_llm.models.token_outputs import token_outputs

VOCAB = 1408  # no other axis has this size, or a share of it
SIZES = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
FAMILIES = {
    "qwen3": {},
    "gemma2": {"sliding_window": 100, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "head_dim": 256},
    "qwen3_moe": tiny.EXPERTS | {"moe_intermediate_size": 128},
}


def network(family, mesh, sizes=None, **fields):
    config = {key: value for key, value in tiny.CONFIG.items() if key != "architectures"}
    config |= SIZES | FAMILIES[family] | {"model_type": family} | (sizes or {})
    return dataclasses.replace(Compute().decoder(read_architecture(text_config(config)), mesh), **fields)


def gradient(decoder, length, names=("logp", "entropy"), probe=None):
    """Return the jitted gradient of the named outputs' sum, and its arguments for one row a shard."""
    mesh, count = decoder.mesh, row_shards(decoder.mesh)

    def integers(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding(mesh, "rows", shape))

    def loss(trained, base, rows):
        params, probe_params = trained
        values = probe and functools.partial(probe, probe_params)
        outputs = token_outputs(decoder, joined(params, base), Microbatch(rows, None), names, 0.7, probe=values)
        assert all(output.dtype == jnp.float32 for output in outputs.values())
        return sum(jnp.square(output).sum() for output in outputs.values())

    rows = Rows(*[integers(count, length)] * 6, integers(count))
    probe_params = probe and jax.eval_shape(lambda: probe.init(decoder.architecture.width, jax.random.key(0)))
    trained, base = (decoder.abstract_params(), probe_params), decoder.abstract_base() if decoder.lora else None
    jitted = jax.jit(jax.grad(loss), out_shardings=(shardings_of(trained[0]), sharding(mesh)))
    return jitted, (trained, base, rows)
