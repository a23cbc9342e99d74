"""The config keys that the training loop reads as they are: the top-level keys, `eval`, `checkpoint`, `log` and `moe`.

The `Attributes:` sections below generate the config reference.
"""

import dataclasses
import importlib.metadata
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

from jaxrl_llm.errors import ConfigError, at_least, suggest
from jaxrl_llm.models.transfers import PARTS
from jaxrl_llm.rewards.specification import Reward

MAX_BATCH_SIZE = 1_000_000  # The most prompts in one step.


@dataclasses.dataclass(frozen=True)
class Evaluating:
    """How `data.eval` is evaluated, in a run and by `jaxrl-llm eval`.

    Attributes:
        every: The number of steps between evaluations. A run also evaluates before its first step and after its last.
        limit: Evaluate only the first so many rows of each set. By default all rows are evaluated.
        batch_size: The number of responses that are decoded at once, or of rows in a batch of held-out loss.
        temperature: The sampling temperature of the responses. 0 is greedy.
        samples: The number of responses to each row. More than 1 adds pass@k and the majority vote, and needs a
            `temperature`.
        correct: The rewards that say whether a response is right, for pass@k, the vote and `pick`. By default it is
            the one reward that has a weight. Several are summed without weights, which suits rewards that each score
            their own rows.
        pick: The reward that chooses the best of a row's `samples`.
        against: A baseline model that answers each row too, for a win rate. It takes `model`'s keys except those
            for training, and its own `chat`, `system` and `template_args` in place of those of `data`.
        results: Whether to keep each row's result. A run writes `evaluations.jsonl`, and the command writes a file in
            `evals/`.
        generations: How many of each set's prompts a run that trains on given responses, such as SFT or DPO,
            [answers and shows](evaluation.md#read-a-few-generations) at each evaluation. 0 turns this off.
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
    generations: int = 2

    def __post_init__(self) -> None:
        at_least(self, every=1, limit=1, batch_size=1, temperature=0, samples=1, generations=0)
        if self.samples > 1 and self.temperature == 0:
            raise ConfigError(
                f"samples is {self.samples}, but greedy responses are all the same. Set eval.temperature."
            )
        if self.pick is not None and self.samples == 1:
            raise ConfigError("pick is set, but there is only one response to pick from. Raise eval.samples.")

    def verifiers(self, rewards: Sequence[Reward]) -> list[str]:
        """Return the names of the rewards that may say whether a response is right.

        If `correct` is not set and there are several names, it is not known which of them decides.
        """
        return list(self.correct) or [reward.name for reward in rewards if reward.weight and reward.name != self.pick]

    @property
    def tries(self) -> list[int]:
        """Return each k of pass@k: the powers of two up to `samples`, and `samples` itself."""
        return sorted({2**power for power in range(self.samples.bit_length())} | {self.samples})

    @property
    def choices(self) -> list[str]:
        """Return the names of the metrics that several samples add: pass@k, majority@n and, with `pick`, best@n."""
        if self.samples == 1:
            return []
        names = [f"pass@{k}" for k in self.tries]
        names.append(f"majority@{self.samples}")
        if self.pick is not None:
            names.append(f"best@{self.samples}")
        return names


@dataclasses.dataclass(frozen=True)
class Checkpointing:
    """When the run's state is saved.

    Attributes:
        every: The number of steps between checkpoints. The last step is always saved.
        keep: How many of the newest checkpoints are kept. With 1, there is none to [fall back](failures.md) on if it
            is damaged.
        best: Also keep the step with the highest value of this metric, such as `eval/reward`. A minus sign, as in
            `-loss`, keeps the lowest.
        export: Whether to write `model/` when the run ends.
    """

    every: int | None = 50
    keep: int = 2
    best: str | None = None
    export: bool = True

    def __post_init__(self) -> None:
        at_least(self, every=1, keep=1)


@dataclasses.dataclass(frozen=True)
class Logging:
    """What a run shows and records, in addition to metrics.jsonl.

    Attributes:
        samples: The number of groups written to `samples.jsonl` at each step. Unless it is 0, any other group in
            which an episode failed is written too.
        show_every: The number of steps between sample completions on the screen.
        quiet: Print nothing except [warnings](metrics.md#warnings).
        peak_tflops: The peak TFLOP/s of one device, for `time/mfu`. By default its maker's figure, if that is known.
        peak_gbps: The memory bandwidth of one device, for `time/mbu`. By default its maker's figure, if that is known.
        tensorboard: Copy the metrics to the run's `tensorboard/`, for [TensorBoard](metrics.md#tensorboard).
        wandb: Copy the metrics to this project of [Weights & Biases](metrics.md#weights--biases), written as
            `PROJECT` or `TEAM/PROJECT`.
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
        """Raise `ConfigError` if a run that is about to train cannot use a tracker that is set."""
        if (self.tensorboard or self.wandb) and not output:
            key = "tensorboard" if self.tensorboard else "wandb"
            raise ConfigError(f"log.{key} is set, but there is no run folder whose metrics it could copy. Set output.")
        # An import is no test, because a `wandb/` folder of logs would import as a namespace package.
        if self.wandb and not any(importlib.metadata.distributions(name="wandb")):
            raise ConfigError("log.wandb is set, but wandb is not installed. Add the extra: pip install '.[wandb]'.")


@dataclasses.dataclass(frozen=True)
class Routing:
    """How routing is trained in a mixture of [experts](models.md#experts).

    Attributes:
        replay: Train through the experts that the sampler chose. It is on by default if the model has experts.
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
        batch_size: The number of prompts or rows in a step, over all devices.
        passes: The number of passes over each batch. By default the method's.
        minibatches: The number of updates in a pass, which must divide `batch_size`. Advantages and old log-probs are
            fixed before the first update. By default the [method's](kernels.md#updates-a-batch), cut to a number that
            divides `batch_size`.
        microbatch_tokens: The tokens per device in one microbatch of gradient accumulation. By default as many as
            fit. It changes memory use and rounding, not the result. It never goes below 128, or below a device's share
            of the longest sequence.
        offload: What to hold in [host memory](scale.md#host-memory) between uses: `optimizer`, `reference` or both.
        steps: The number of training steps. Each step trains on one batch.
        epochs: The number of [passes over the data](data.md#epochs), such as 3 or 0.5, in place of `steps`.
        seed: The random seed, which decides the data order and the samples.
        moe: The settings for a mixture-of-experts model.
        checkpoint: When the run is saved.
        eval: How the run is [evaluated](evaluation.md).
        log: What the run shows and records.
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
    epochs: float | None = None

    def __post_init__(self) -> None:
        at_least(self, batch_size=1, passes=1, minibatches=1, microbatch_tokens=1, steps=1, seed=0)
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise ConfigError(f"epochs is {self.epochs:g}. Set it to a finite number above 0, or use steps.")
        if self.batch_size > MAX_BATCH_SIZE:
            raise ConfigError(
                f"batch_size is {self.batch_size:,}, but it counts the prompts of one step, and can be at most "
                f"{MAX_BATCH_SIZE:,}. Lower it, and raise steps."
            )
        for part in self.offload:
            if part not in PARTS:
                raise ConfigError(f"offload has {part!r}, which cannot be held in host memory. {suggest(part, PARTS)}")
        if self.seed >= 2**32:
            raise ConfigError(f"seed is {self.seed}. It must be below 2**32.")
        if self.minibatches and self.batch_size % self.minibatches:
            raise ConfigError(
                f"minibatches is {self.minibatches}, but each takes whole groups, so it must divide batch_size, "
                f"which is {self.batch_size}. Change minibatches or batch_size."
            )

    def steps_per_epoch(self, examples: int) -> int:
        """Return the number of steps in one pass over so many examples. The last of them may have a short batch."""
        return math.ceil(examples / self.batch_size)

    def steps_over(self, examples: int) -> int:
        """Return the number of steps in a run on so many examples, whether `steps` or `epochs` sets its length."""
        if self.epochs is None:
            return self.steps
        steps = round(self.epochs * self.steps_per_epoch(examples), 6)  # Unrounded, 1.1 * 50 would come to 56.
        return max(math.ceil(steps), 1)
