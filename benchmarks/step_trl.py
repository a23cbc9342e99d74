"""TRL's side of the step benchmark: step_trl.py GSM8K_TRAIN.jsonl STEPS VARIANT. Started by step.py."""

import functools
import sys
import tempfile
import time
from typing import Any

import workload

VARIANTS: dict[str, dict[str, Any]] = {
    "micro2": {"microbatch": 2},
    "micro4": {},
    "micro8": {"microbatch": 8},
    "static_cache": {"cache_implementation": "static"},
    "compile": {"torch_compile": True},
    "compiled_decode": {"cache_implementation": "static", "compile_decode": True},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 96, "block_size": 32, "max_batch_tokens": 512},
    },
}


def main(path: str, steps: int, variant: str) -> None:
    import datasets
    import torch
    import transformers
    import trl

    options = dict(VARIANTS[variant])
    microbatch, compile_decode = options.pop("microbatch", 4), options.pop("compile_decode", False)
    records: list[dict[str, float]] = []

    class Trainer(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            start = time.time()
            batch = super()._generate_and_score_completions(inputs)
            length = batch["completion_mask"].sum(1).float().mean().item()
            records.append({"start": start, "generate": time.time() - start, "length": length})
            return batch

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            record = records[-1]
            record["end"] = time.time()
            record["step"] = record["end"] - record.pop("start")
            record["update"] = record["step"] - record["generate"]

    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=steps,
            num_generations=workload.GROUP,
            max_completion_length=workload.NEW_TOKENS,
            learning_rate=workload.LEARNING_RATE,
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=workload.PROMPTS * workload.GROUP // microbatch,
            model_init_kwargs={"dtype": "float32"},
            optim="adamw_torch_fused",
            activation_checkpointing=False,
            beta=0.0,
            bf16=False,
            disable_tqdm=True,
            report_to="none",
            save_strategy="no",
            shuffle_dataset=False,
            top_k=0,
            use_cpu=True,
            **options,
        )
        data = datasets.Dataset.from_list(workload.rows(path, steps))
        trainer = Trainer(workload.MODEL, workload.checksum_reward, config, data, callbacks=[Stopwatch()])
        if compile_decode:  # TRL turns transformers' compiled decoding off, and has no setting for it
            eager, compiled = trainer.model.forward, torch.compile(trainer.model.forward, dynamic=True)

            def forward(*args: Any, **kwargs: Any) -> Any:
                decoding = kwargs.get("input_ids") is not None and kwargs["input_ids"].shape[1] == 1
                return (compiled if decoding else eager)(*args, **kwargs)

            trainer.model.forward = functools.wraps(eager)(forward)
        trainer.train()
    workload.report(records)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
