"""This module runs the classes that TRL's `GRPOTrainer` takes as its `environment_factory`.

Such a class has `reset`, and perhaps `get_reward`. Each of its other public methods is a tool.
"""

import asyncio
import contextlib
import inspect
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.conversations import continued
from jaxrl_llm.data.transcripts import Observation, Step
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.parts import Part, call, spec_of, traits
from jaxrl_llm.rollouts.adapters.own_prompts import OwnPrompts, is_placeholder, opening
from jaxrl_llm.rollouts.observations import content_parts, read_observation, tool_result
from jaxrl_llm.rollouts.tool_calls import DescribedTool, ToolCalls, awaited

_GLOBAL_RANDOMNESS = threading.Lock()
_draws_nothing: set[type] = set()  # These classes' first `reset` left the global random generators alone.


@traits(parses_tool_calls=True)
class TRL(OwnPrompts):
    """An environment that was written for TRL. `make` is its class or factory, and `tools` are offered beside its own.

    Attributes:
        wrapped: The instance that `make` returned, which rewards receive in `environments`.
    """

    rewarded = False  # As in TRL, `get_reward` is one of the run's rewards, and is called when the episode is over.

    def __init__(self, make: Callable[[], Any], tools: Sequence[Part] = ()) -> None:
        self.wrapped = make()
        methods = [_method_tool(getattr(self.wrapped, name), name) for name in _tool_names(self.wrapped)]
        self._calls = ToolCalls([*tools, *methods])
        self.tools = self._calls.tools
        self.columns = [name for name in spec_of(self.wrapped.reset).required if name not in ("prompt", "seed")]

    def reset(self, prompt: Prompt, seed: int, **row: object) -> Prompt:
        """Reset the instance with the row's columns, and append its text or images to the last message."""
        offered = row | {"seed": seed} | ({} if is_placeholder(prompt) else {"prompt": prompt})
        with _seeded(type(self.wrapped), seed):
            observation = awaited(call(self.wrapped.reset, offered))
        shown = _first_observation(observation)
        if is_placeholder(prompt):
            return opening(prompt, shown)
        if isinstance(prompt, str) and isinstance(shown, str):
            return prompt + shown
        *before, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return [*before, continued(last, {"content": shown} if isinstance(shown, str) else shown[0])]

    def step(self, action: str) -> Step:
        """Run the turn's calls. A turn without a call ends the episode."""
        return self._calls.step(action)


async def get_reward(environments: Sequence[Any]) -> list[float | None]:
    """Return what each episode's environment says that the episode earned."""

    async def reward(environment: Any) -> float | None:
        if spec_of(environment.get_reward).is_async:
            return await environment.get_reward()
        return await asyncio.to_thread(environment.get_reward)

    return await asyncio.gather(*map(reward, environments))


def follows_trl(instance: object) -> bool:
    """Return whether an object has `reset` and lacks our `step`. A `step` that returns `str` is a tool of that name."""
    if not callable(getattr(instance, "reset", None)):
        return False
    return not hasattr(instance, "step") or getattr(instance.step, "__annotations__", {}).get("return") in (str, "str")


def _tool_names(instance: object) -> list[str]:
    # The class is listed, because listing the instance would evaluate its properties.
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
    return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]


def _method_tool(method: Part, name: str) -> DescribedTool:
    """Return a method as a tool, with the schema that TRL would show for it, and its result as TRL would write it."""
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        function = get_json_schema(method)["function"]
    except Exception as error:  # Evaluating an annotation may raise anything.
        raise ConfigError(
            f"The environment has no step that returns a Step, so its public methods are tools, as in TRL. But {name} "
            f"cannot be described to the model ({summary(error)}). Give it a docstring, and each argument a type and "
            "a line under `Args:`, or start its name with an underscore."
        ) from None

    def run(**arguments: object) -> str:
        result = awaited(method(**arguments))
        shown = tool_result(result)
        if shown is not None:
            return shown
        return "".join(block["text"] for block in result) if _is_text_blocks(result) else str(result)

    return DescribedTool(name, function["description"], function["parameters"], run, function.get("return"))


def _is_text_blocks(value: object) -> bool:
    """Return whether a value is a list of content blocks that all hold text, whatever other fields they have."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and item.get("type") == "text" for item in value)


def _first_observation(value: Any) -> Observation:
    """Return what `reset` returned as text or, if it has images, as one message."""
    if value is None or isinstance(value, str):
        return value or ""
    if _is_text_blocks(value):
        return "".join(block["text"] for block in value)
    if content_parts(value):
        return read_observation(value)
    raise ConfigError(
        f"The environment's reset returned a {type(value).__name__}. Have it return text, an image or content blocks. "
        "For a class with Gymnasium's reset and step, set environment to {name: Gymnasium, make: file.py:Class}."
    )


@contextlib.contextmanager
def _seeded(kind: type, seed: object) -> Iterator[None]:
    """Seed `random` and `numpy.random` for the block, so that a group's episodes draw the same task.

    TRL passes no seed, so its environments use these global generators. Such resets must run one at a time.
    """
    if kind in _draws_nothing:
        yield
        return
    with _GLOBAL_RANDOMNESS:
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        number = random.Random(str(seed)).getrandbits(32)  # A column `seed` may hold anything.
        random.seed(number)
        np.random.seed(number)
        try:
            yield
            python_unused = random.random() == random.Random(number).random()
            if python_unused and np.random.random() == np.random.RandomState(number).random():
                _draws_nothing.add(kind)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
