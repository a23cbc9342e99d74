"""This module runs an environment of the verifiers library as an agent, with the environment's own tasks and rubric.

verifiers has two interfaces. `verifiers_tasksets` serves the current one, and `verifiers_classic` the one up to 0.3.
"""

import dataclasses
from typing import Any

from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rollouts.adapters.extras import import_extra
from jaxrl_llm.rollouts.adapters.own_prompts import placeholder
from jaxrl_llm.rollouts.adapters.verifiers_classic import ClassicEnvironment
from jaxrl_llm.rollouts.adapters.verifiers_tasksets import TasksetEnvironment


@dataclasses.dataclass(kw_only=True)
class Verifiers:
    """An installed verifiers environment. It supplies the run's data, plays each episode and scores it.

    Attributes:
        id: The environment's package, such as `gsm8k`. A hub id, `owner/name`, names the same installed package.
        args: For a taskset, the `env` section of verifiers' own config. For a classic environment, the arguments of
            its `load_environment`.
        tasks: How many of the environment's first tasks to use. The default is all of them.
    """

    id: str
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    tasks: int | None = None

    def __post_init__(self) -> None:
        if self.tasks is not None and self.tasks < 1:
            raise ConfigError(f"environment.tasks is {self.tasks}. It must be at least 1.")
        version = import_extra("verifiers", "verifiers").__version__
        is_classic = tuple(map(int, version.split(".")[:2])) < (0, 4)
        package = self.id.rpartition("/")[2].partition("@")[0]
        kind = ClassicEnvironment if is_classic else TasksetEnvironment
        self._environment = kind(package, self.args, self.tasks)

    def rows(self, split: str, column: str) -> list[Row]:
        """Return a row for each task of the split `train` or `eval`, with the task's prompt in `column`."""
        rows = []
        for index, (prompt, answer) in enumerate(self._environment.prompts_and_answers(split)):
            row = {column: prompt or placeholder(index), "task_split": split, "task_index": index}
            rows.append(row if answer is None else row | {"answer": answer})
        return rows

    async def __call__(
        self, base_url: str, api_key: str, model: str, task_index: int, task_split: str = "train"
    ) -> float:
        """Play one task against the policy, and return the environment's reward."""
        return await self._environment.play(task_split, task_index, base_url, api_key, model)
