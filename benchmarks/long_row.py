"""Memory against length: the gradient of one sequence through a small model with 32,768 token ids."""

import resource
import tempfile
from pathlib import Path

import jax
import numpy as np
from shapes import SHAPES, write_config

from jaxrl_llm.models.decoder import Compute
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.packing import pack
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.models.token_outputs import token_outputs

SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 32_768}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        files = ModelFiles.open(write_config(Path(folder), SHAPES["Qwen3-0.6B"] | SMALL | HEADS), with_tokenizer=False)
    decoder = Compute().decoder(files.architecture, MeshShape(fsdp=1).build())
    params = jax.tree.map(
        lambda leaf: 0.1 * jax.random.normal(jax.random.key(0), leaf.shape), decoder.abstract_params()
    )
    backward = jax.jit(jax.grad(lambda p, rows: token_outputs(decoder, p, rows, ("logp",), 1.0)["logp"].sum()))
    for length in (8192, 16_384, 32_768):
        tokens = np.random.default_rng(0).integers(1, 32_768, (1, 1, length - 1))
        (microbatch,) = pack([[1]], tokens, tokens > 0, decoder.mesh, length)
        program = backward.lower(params, microbatch).compile()
        print(f"{length} tokens: {program.memory_analysis().temp_size_in_bytes / 2**20:.0f} MiB of temporaries")
    finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(program(params, microbatch)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Ran the last; finite: {finite}. Peak RSS: {peak:.2f} GiB")
