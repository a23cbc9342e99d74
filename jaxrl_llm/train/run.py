"""What `train` returns, and what callbacks see."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.data.chat import Chat
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Params
from jaxrl_llm.parts import check_names
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.storage.programs import kept_programs
from jaxrl_llm.train import inference


@dataclasses.dataclass
class Run:
    """A policy and its history. While training goes on, each update reuses the parameters' memory: copy to keep.

    Attributes:
        model: The policy.
        metrics: The lines of metrics.jsonl, a dict each.
        step: How many steps it has finished.
    """

    model: Model
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    step: int
    _chat: Chat = dataclasses.field(repr=False)
    _sampling: Sampling = dataclasses.field(repr=False)
    _episodes: Episodes | None = dataclasses.field(default=None, repr=False)

    @property
    def params(self) -> Params:
        """The policy's trained weights; with LoRA, its adapter."""
        return self.model.params

    @kept_programs()
    def generate(
        self,
        prompt: Any,
        *,
        seed: int = 0,
        columns: Mapping[str, Any] | None = None,
        episodes: bool = False,
        **sampling: Any,
    ) -> Any:
        """Answer a prompt, or a list of them, rendered as in training. Greedy unless `temperature` is given.

        It also takes `max_new_tokens`, `top_k`, `top_p` and the other settings of sampling, which default to the run's.
        The run's tools or environment take part, and `reset` gets `columns` for a row. With `episodes`, each answer
        is a whole `Episode`.
        """
        check_names(Sampling, sampling)
        settings = dataclasses.replace(dataclasses.replace(self._sampling, temperature=0.0), **sampling)
        return inference.generate(self.model, prompt, self._chat, settings, seed, self._episodes, columns, episodes)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False, adapter: bool = False) -> None:
        """Export the policy in Hugging Face format, with any LoRA adapter merged; or with `adapter`, that alone."""
        model = self.model.replace(files=self.model.files.with_stops(self._sampling.stop))
        model.save(folder, overwrite=overwrite, adapter=adapter)
