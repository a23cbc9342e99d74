"""How compilation grows with the layers: one small GRPO step at SmolLM2-135M's width, with random weights."""

import collections
import sys
from typing import Any

import jax
import workload

import jaxrl_llm as jr
from jaxrl_llm.doctor.model_checks import random_model
from jaxrl_llm.models.sharding import MeshShape

SIZES = {"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "tie_word_embeddings": True}
SIZES |= {"model_type": "llama", "num_attention_heads": 9, "num_key_value_heads": 3}
PROGRAMS = {"feed": "feed", "decode": "decode", "gradient": "gradient"}


def main(depths: list[int]) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    seconds: dict[str, float] = collections.Counter()

    def record(event: str, duration: float, fun_name: str = "", **_: Any) -> None:
        name = fun_name.removeprefix("jit(").removesuffix(")")
        if name in PROGRAMS or not event.endswith("jaxpr_trace_duration"):  # traces nest
            seconds[PROGRAMS.get(name, "the rest")] += duration

    jax.monitoring.register_event_duration_secs_listener(record)
    names = [*PROGRAMS.values(), "the rest"]
    print(f"| Layers | {' | '.join(names)} |\n{'|---' * (1 + len(names))}|")
    for layers in depths:
        model = random_model(SIZES | {"num_hidden_layers": layers}, MeshShape().build())
        jax.clear_caches()
        seconds.clear()
        jr.train(
            model=model,
            data=[{"prompt": "1 2 3"}, {"prompt": "4 5"}],
            reward=workload.checksum_reward,
            method={"name": "grpo", "beta": 0.0},
            rollout={"group_size": 8, "max_new_tokens": 8},
            steps=1,
            log={"quiet": True},
        )
        print(f"| {layers} | {' | '.join(f'{seconds[name]:.1f} s' for name in names)} |", flush=True)


if __name__ == "__main__":
    main([int(layers) for layers in sys.argv[1:]] or [30, 80])
