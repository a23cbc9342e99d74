"""Each tree rollout beside the same leaves sampled apart: trees.py GSM8K.jsonl [CASE...].

The other side draws as many tokens for each leaf, with stops off, through the same sampler at the same width:
- treepo: independent responses after a shared prompt, which is what any other method's rollout does;
- vineppo and s_grpo: the same first responses, and then each distinct prefix as a new prompt, prefilled once.
Both sides are compiled first, and then take turns.
"""

import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
import workload

import jaxrl_llm as jr
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.examples import Example
from jaxrl_llm.kernels import Origin
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.sampler.engine import Engine
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand

PROMPTS, LIMIT, REPEATS = 2, 84, 2
CASES = {  # the rollout and the group size
    "treepo": (jr.bind(jr.rollouts.branching, least=5, most=5), 16),  # the mean of its draw, from 2 to 8
    "treepo_shallow": (jr.bind(jr.rollouts.branching, depth=4, most=2), 16),
    "vineppo": (jr.bind(jr.rollouts.with_prefix_values, width=9), 1),
    "s_grpo": (jr.rollouts.with_early_exits, 9),
}


class Metered(Sampler):
    """It counts the tokens that go through the model: those that are needed, and with the padding and idle slots."""

    def extend(self, *given: Any) -> Any:
        samples = super().extend(*given)
        self.calls.append(samples.lengths)
        return samples

    def measure(self, action: Callable[[], Any]) -> tuple[Any, np.ndarray]:
        counts, feed, decode = np.zeros(2), Engine.feed, Engine.decode

        def feeding(engine: Engine, tokens: np.ndarray, batch: Any, spans: Any) -> Any:
            counts[:] += batch.starts[:, -1].sum(), tokens.size
            return feed(engine, tokens, batch, spans)

        def decoding(engine: Engine, slots: Any, **settings: Any) -> Any:
            samples, states = decode(engine, slots, **settings)
            counts[:] += samples.lengths.sum(), samples.lengths.size * samples.lengths.max()
            return samples, states

        self.calls, start = [], time.perf_counter()
        with mock.patch.multiple(Engine, feed=feeding, decode=decoding):
            return action(), np.append(counts, time.perf_counter() - start)


def apart(name: str, batch: Batch, calls: list[np.ndarray]) -> list[tuple[list[list[int]], np.ndarray]]:
    """The other side's calls of the sampler, each as its prompts and budgets. `calls` holds the tree's own lengths."""
    prompts = [list(example.ids) for example in batch.examples]
    if name.startswith("treepo"):
        return [(prompts, batch.lengths)]
    if name == "s_grpo":
        cuts = (batch.origin == Origin.INSERTED).cumsum(-1).argmax(-1)[:, :-1] + 1
        prefixes = [prompts[p] + batch.tokens[p, g, :cut].tolist() for (p, g), cut in np.ndenumerate(cuts)]
        return [(prompts, calls[0]), (prefixes, calls[1].reshape(-1, 1))]
    starts = [[0, *np.flatnonzero(ends[0])[:-1] + 1] for ends in batch.extras["step_ends"]]
    later = [
        ([prompts[p] + batch.tokens[p, 0, : own[n] if n < len(own) else 0].tolist() for p, own in enumerate(starts)], x)
        for n, x in enumerate(calls[1:])
    ]
    return [(prompts, calls[0]), *later]


def compare(name: str, model: jr.Model, examples: list[Example]) -> str:
    (rollout, size), scorer = CASES[name], Scorer([Reward("checksum", workload.checksum_reward)], [], "prompt", True)
    demand = Demand(PROMPTS, size, max(len(example.ids) for example in examples), LIMIT)
    sampler, endless = Metered(model, Sampling(LIMIT), demand), Metered(model, Sampling(LIMIT))
    endless.weights, endless.stops = sampler.weights, np.zeros_like(sampler.stops)
    endless.calls = []

    def tree() -> Batch:
        return rollout(Actor(sampler, scorer, size, jax.random.key(0), TrainerState(0, 1, 0.0)), examples)

    def others() -> None:
        for prompts, budgets in calls:
            keys = sample_keys(jax.random.key(0), np.arange(len(prompts)), budgets.shape[1])
            endless.generate(prompts, keys, budgets)

    calls = apart(name, sampler.measure(tree)[0], sampler.calls)
    others()
    runs = [np.stack([sampler.measure(tree)[1], endless.measure(others)[1]]) for _ in range(REPEATS)]
    (ours, theirs), times = np.median(runs, 0), [run[0, 2] / run[1, 2] for run in runs]
    cells = [f"{ours[n]:,.0f} / {theirs[n]:,.0f} = {ours[n] / theirs[n]:.2f}" for n in range(2)]
    spread = ", ".join(f"{ratio:.2f}" for ratio in times)
    return f"| {name} | {' | '.join(cells)} | {ours[2]:.1f} / {theirs[2]:.1f} | {spread} |"


def main(path: str, names: list[str]) -> None:
    model = jr.load(workload.MODEL, dtype="float32")
    render, rows = Renderer(model.tokenizer, Chat()), workload.rows(path, PROMPTS)[:PROMPTS]
    examples = [
        Example(n, row["prompt"], model.tokenizer.encode(render.text(row["prompt"]), add_special_tokens=False), row, "")
        for n, row in enumerate(rows)
    ]
    print(f"| Tree / apart | Tokens | With padding and idle slots | Seconds | Ratio of times |\n{'|---' * 5}|")
    for name in CASES:
        if not names or name in names:
            print(compare(name, model, examples), flush=True)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # it is installed for TRL only, and transformers would load it
    main(sys.argv[1], sys.argv[2:])
