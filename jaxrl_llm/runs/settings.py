"""The keys under `eval`.

The config's keys that the loop reads as they are.
"""

import dataclasses
import importlib.metadata
import re
from collections.abc import Sequence
from typing import Annotated, Any

from jaxrl_llm.errors import ConfigError, at_least, suggest
from jaxrl_llm.models.transfers import PARTS
from jaxrl_llm.rewards.specification import Reward


@dataclasses.dataclass(frozen=True)
class Evaluating:
    """How `data.eval` is evaluated, in a run and by `jaxrl-llm eval`.

    Attributes:
        every: Steps between a run's evaluations. It also evaluates before the first step and after the last.
        limit: Take only so many rows of each set, the first. By default all.
        batch_size: The responses that are decoded at once, or the rows in a batch of held-out loss.
        temperature: Of the responses. 0 is greedy.
        samples: Responses to each row. More than 1 adds pass@k and the majority vote, and needs a `temperature`.
        correct: The rewards that say whether a response is right, for pass@k, the vote and `pick`. By default the one
            that has a weight. Several are summed, unweighted, as where each scores its own rows.
        pick: The reward that chooses the best of a row's `samples`.
        against: Another model that answers each row too, for a win rate. It takes `model`'s keys but for `lora` and
            `remat`, and its own `chat`, `system` and `template_args` in place of those of `data`.
        results: Whether to keep each row's result: in a run's `evaluations.jsonl`, and by the command in `evals/`.
    """

    every: int | None = 50
    limit: int | None = None
    batch_size: int = 32
    temperature: float = 0.0
    samples: int = 1
    correct: tuple[str, ...] = ()
    pick: str | None = None
    against: Annotated[Any, "name"] = None
    results: bool = True

    def __post_init__(self) -> None:
        at_least(self, every=1, limit=1, batch_size=1, temperature=0, samples=1)
        if self.samples > 1 and self.temperature == 0:
            raise ConfigError(
                f"samples is {self.samples}, but greedy responses are all the same. Set eval.temperature."
            )
        if self.pick is not None and self.samples == 1:
            raise ConfigError("pick is set, but there is only one response to pick from. Raise eval.samples.")

    def verifiers(self, rewards: Sequence[Reward]) -> list[str]:
        """The rewards that might say whether a response is right. Without `correct`, several leave that open."""
        return list(self.correct) or [each.name for each in rewards if each.weight and each.name != self.pick]

    @property
    def tries(self) -> list[int]:
        """Each k of pass@k: the powers of two, and `samples`."""
        return sorted({2**power for power in range(self.samples.bit_length())} | {self.samples})

    @property
    def choices(self) -> list[str]:
        """The metrics that several samples add."""
        chosen = [f"{way}@{self.samples}" for way in ("majority", "best")[: 1 + (self.pick is not None)]]
        return [*(f"pass@{k}" for k in self.tries), *chosen] if self.samples > 1 else []


MOST_PROMPTS = 1_000_000  # in one step


@dataclasses.dataclass(frozen=True)
class Checkpointing:
    """When the run's state is saved.

    Attributes:
        every: Steps between checkpoints. The last step is always saved.
        keep: How many of the newest are kept. With 1, a damaged one has none to [fall back](failures.md) on.
        best: Also keep the step with the highest value of this metric, such as `eval/reward`; `-loss` for the lowest.
        export: Write `model/` when the run ends.
    """

    every: int | None = 50
    keep: int = 2
    best: str | None = None
    export: bool = True

    def __post_init__(self) -> None:
        at_least(self, every=1, keep=1)


@dataclasses.dataclass(frozen=True)
class Logging:
    """What a run shows and records, beside metrics.jsonl.

    Attributes:
        samples: Groups written to `samples.jsonl` each step.
        show_every: Steps between completions on the screen.
        quiet: No output but [warnings](metrics.md#warnings).
        peak_tflops: Of one device, for `time/mfu`. By default its maker's figure, if that is known.
        peak_gbps: The memory bandwidth of one device, for `time/mbu`. By default its maker's figure too.
        tensorboard: Copy the metrics to the run's `tensorboard/`, for [TensorBoard](metrics.md#tensorboard).
        wandb: Copy them to this project of [Weights & Biases](metrics.md#weights--biases): `PROJECT` or `TEAM/PROJECT`.
    """

    samples: int = 2
    show_every: int | None = 10
    quiet: bool = False
    peak_tflops: float | None = None
    peak_gbps: float | None = None
    tensorboard: bool = False
    wandb: str | None = None

    def __post_init__(self) -> None:
        at_least(self, samples=0, show_every=1)
        for name, peak in (("peak_tflops", self.peak_tflops), ("peak_gbps", self.peak_gbps)):
            if peak is not None and peak <= 0:
                raise ConfigError(f"{name} is {peak}. It must be above 0.")
        if self.wandb is not None and not re.fullmatch(r"([^/]+/)?[^/\\#?%:]{1,128}", self.wandb):
            raise ConfigError(f"wandb is {self.wandb!r}. Write PROJECT or TEAM/PROJECT, with none of \\ # ? % or :.")

    def check(self, output: str | None) -> None:
        """For a run that is about to train."""
        if (self.tensorboard or self.wandb) and not output:
            key = "tensorboard" if self.tensorboard else "wandb"
            raise ConfigError(f"log.{key} is set, but there is no run folder whose metrics it could copy. Set output.")
        if self.wandb and not any(importlib.metadata.distributions(name="wandb")):  # a folder of its logs would import
            raise ConfigError("log.wandb is set, but wandb is not installed. Add the extra: pip install '.[wandb]'.")


@dataclasses.dataclass(frozen=True)
class Routing:
    """For a mixture of [experts](models.md#experts).

    Attributes:
        replay: Train through the experts that the sampler chose. By default on, for a model that has experts.
        balance: The weight of the experts' balance loss.
    """

    replay: bool | None = None
    balance: float = 0.0

    def __post_init__(self) -> None:
        at_least(self, balance=0)


@dataclasses.dataclass(frozen=True)
class Settings:
    """How long a run is, how it uses each batch, and what it keeps.

    Attributes:
        batch_size: Prompts or rows per step, over all devices.
        passes: Over each batch. By default the method's.
        minibatches: Updates per pass; must divide `batch_size`. Advantages and old log-probs are fixed beforehand.
            By default the [method's](kernels.md#updates-a-batch), cut to a number that divides `batch_size`.
        microbatch_tokens: Per device; by default what fits. Changes memory and rounding, not the result. It never goes
            below 128, or a device's share of the longest sequence.
        offload: What to hold in [host memory](scale.md#host-memory) between uses: `optimizer`, `reference` or both.
        steps: Batches.
        seed: Decides the data order and the samples.
        moe: For a model with experts.
        checkpoint: When the run is saved.
        eval: How it is [evaluated](evaluation.md).
        log: What it shows and records.
        profile: Write a [trace](async-rollouts.md#profiling) of three steps for XProf. It needs `output`.
        output: The [run folder](runs.md). Without it nothing is kept.
    """

    batch_size: int = 2
    passes: int | None = None
    minibatches: int | None = None
    microbatch_tokens: int | None = None
    offload: tuple[str, ...] = ()
    steps: int = 100
    seed: int = 0
    moe: Routing = dataclasses.field(default_factory=Routing)
    checkpoint: Checkpointing = dataclasses.field(default_factory=Checkpointing)
    eval: Evaluating = dataclasses.field(default_factory=Evaluating)
    log: Logging = dataclasses.field(default_factory=Logging)
    profile: bool = False
    output: str | None = None

    def __post_init__(self) -> None:
        at_least(self, batch_size=1, passes=1, minibatches=1, microbatch_tokens=1, steps=1, seed=0)
        if self.batch_size > MOST_PROMPTS:
            raise ConfigError(
                f"batch_size is {self.batch_size:,}, but it counts the prompts of one step, and can be at most "
                f"{MOST_PROMPTS:,}. Lower it, and raise steps."
            )
        for part in self.offload:
            if part not in PARTS:
                raise ConfigError(f"offload has {part!r}, which cannot be held in host memory. {suggest(part, PARTS)}")
        if self.seed >= 2**32:
            raise ConfigError(f"seed is {self.seed}. It must be below 2**32.")
        if self.minibatches and self.batch_size % self.minibatches:
            raise ConfigError(
                f"minibatches is {self.minibatches}, but each takes whole groups, so it must divide batch_size, "
                f"which is {self.batch_size}. Change either."
            )
