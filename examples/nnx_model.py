"""Train a Flax NNX model of your own: this one starts from noise and learns to write digits.

Run it with `python examples/nnx_model.py`. docs/reference/models.md has the contract that the module keeps.
"""

from collections.abc import Callable

import jax
from flax import nnx
from jax import Array
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import jaxrl_llm as jr

CONTEXT = 128


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.qkv = nnx.LinearGeneral(width, (3, heads, width // heads), rngs=rngs)
        self.out = nnx.LinearGeneral((heads, width // heads), width, axis=(-2, -1), rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: Array, attend: Callable[..., Array]) -> Array:
        normed = self.norm(x)
        q, k, v = jax.numpy.unstack(self.qkv(normed), axis=2)
        return x + self.out(attend(q, k, v)) + self.down(nnx.gelu(self.up(normed)))  # attention and MLP side by side


class Transformer(nnx.Module):
    def __init__(self, vocab: int, rngs: nnx.Rngs, width: int = 32, heads: int = 2, layers: int = 2) -> None:
        self.tokens = nnx.Embed(vocab, width, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, heads, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens: Array, positions: Array, attend: Callable[..., Array]) -> Array:
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, attend)
        return self.norm(x)

    def logits(self, hidden: Array) -> Array:
        return self.tokens.attend(hidden)


def characters() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate("$ :abcdefghijklmnopqrstuvwxyz0123456789")}, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="$")


def digits(responses: list[str]) -> list[float]:
    return [sum(map(str.isdigit, response)) / 8 for response in responses]


def main() -> jr.Run:
    tokenizer = characters()
    run = jr.train(
        model=jr.from_nnx(Transformer(len(tokenizer), nnx.Rngs(0)), tokenizer, context=CONTEXT),
        data=[{"prompt": "count:"}, {"prompt": "a number:"}],
        reward=digits,
        method=jr.methods.grpo(beta=0),
        rollout={"group_size": 8, "max_new_tokens": 8},
        optimizer={"learning_rate": 3e-3},
        steps=20,
    )
    print(run.generate("count:"))
    print(f"jr.to_nnx(run) gives the trained {type(jr.to_nnx(run)).__name__}.")
    return run


if __name__ == "__main__":
    main()
