"""TRL's side of the step benchmark: step_trl.py WORKLOAD [SETTING ...]. Started by step.py."""

import functools
import sys
import tempfile
import time
from typing import Any

import workload

# What TRL's config offers.
OPTIONS: dict[str, dict[str, Any]] = {
    **{f"micro{n}": {"per_device_train_batch_size": n} for n in (1, 2, 4, 8, 16)},
    "static_cache": {"cache_implementation": "static"},
    "compile": {"torch_compile": True},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 512, "block_size": 32, "max_batch_tokens": 512},
    },
}


def response_logits(_: Any) -> None:
    """TRL skips the logits of prompts and padding only where Triton runs."""
    import trl.trainer.utils

    trl.trainer.utils._use_triton = lambda _: True


def onednn(_: Any) -> None:
    """For a few rows, oneDNN's float32 product is faster than MKL's."""
    import torch

    stock = torch.nn.Linear.forward

    def forward(self: Any, x: Any) -> Any:
        if torch.is_grad_enabled() or x.numel() > 64 * x.shape[-1]:
            return stock(self, x)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")

    torch.nn.Linear.forward = forward


def compiled_decode(model: Any) -> None:
    """TRL turns transformers' compiled decoding off. It goes with `static_cache`."""
    import torch

    eager, compiled = model.forward, torch.compile(model.forward, dynamic=True)

    def forward(*args: Any, **kwargs: Any) -> Any:
        decoding = kwargs.get("input_ids") is not None and kwargs["input_ids"].shape[1] == 1
        return (compiled if decoding else eager)(*args, **kwargs)

    model.forward = functools.wraps(eager)(forward)


def frozen_tower(model: Any) -> None:
    """We train only the language model, so TRL is spared the vision tower's gradient too."""
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)


# What it has no setting for.
PATCHES = {patch.__name__: patch for patch in (response_logits, onednn, compiled_decode, frozen_tower)}


def grpo_config(folder: str, samples: int, settings: list[str], **more: Any) -> Any:
    """For steps of so many `samples`, on the rows in their order."""
    import trl

    options = {key: value for name in ("micro4", *settings) for key, value in OPTIONS.get(name, {}).items()}
    return trl.GRPOConfig(
        folder,
        num_generations=workload.GROUP,
        gradient_accumulation_steps=samples // options["per_device_train_batch_size"],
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
        **more,
    )


def main(work: workload.Workload, settings: list[str]) -> None:
    import datasets
    import transformers
    import trl

    records: list[dict[str, Any]] = []

    class Trainer(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            start = time.time()
            batch = super()._generate_and_score_completions(inputs)
            lengths = batch["completion_mask"].sum(1).tolist()
            records.append({"start": start, "generate": time.time() - start, "lengths": lengths})
            return batch

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            record = records[-1]
            record["end"] = time.time()
            record["step"] = record["end"] - record.pop("start")
            record["update"] = record["step"] - record["generate"]

    with tempfile.TemporaryDirectory() as folder:
        config = grpo_config(
            folder,
            work.prompts * workload.GROUP,
            settings,
            max_steps=work.steps,
            max_completion_length=work.new_tokens,
            learning_rate=workload.LEARNING_RATE,
        )
        data = datasets.Dataset.from_list(workload.rows(work.data, work.steps, work.prompts))
        trainer = Trainer(work.model, workload.checksum_reward, config, data, callbacks=[Stopwatch()])
        for name in filter(PATCHES.__contains__, settings):
            PATCHES[name](trainer.model)
        trainer.train()
    workload.report(records)


if __name__ == "__main__":
    main(workload.Workload.parse(sys.argv[1]), sys.argv[2:])
