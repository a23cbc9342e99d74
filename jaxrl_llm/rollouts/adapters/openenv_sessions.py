"""This module holds one session of an OpenEnv environment, which is either on a server or in this process.

Both kinds take actions and give results in the JSON of OpenEnv's own protocol, so the adapter treats them alike.
"""

import asyncio
import importlib
import inspect
import json
import typing
import urllib.request
from collections.abc import Iterable
from typing import Any, NamedTuple

import pydantic_core

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.parts import call
from jaxrl_llm.rollouts.adapters.extras import import_extra
from jaxrl_llm.rollouts.tool_calls import awaited

type Json = dict[str, Any]

_SCHEMA_TIMEOUT = 30.0
_CAPACITY_TRIES = 20  # A server frees a session a moment after its client has closed it, so a full server is retried.
_CAPACITY_WAIT = 0.25


class Outcome(NamedTuple):
    """The result of a reset or a step."""

    observation: Json
    reward: float | None
    done: bool


class ServerSession:
    """A WebSocket session on an OpenEnv server.

    Attributes:
        action_schema: The JSON schema of the environment's actions.
    """

    def __init__(self, url: str) -> None:
        client = import_extra("openenv.core.generic_client", "openenv").GenericEnvClient
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"environment.url is {url!r}. It must start with http:// or https://.")
        try:
            with urllib.request.urlopen(f"{url.rstrip('/')}/schema", timeout=_SCHEMA_TIMEOUT) as response:
                self.action_schema: Json = json.load(response)["action"]
        except (OSError, ValueError, KeyError) as error:
            raise ConnectionError(f"no OpenEnv server answers at environment.url: {summary(error)}") from None
        self.wrapped = client(base_url=url, message_timeout_s=None)  # `episode.timeout` is the limit.

    def reset(self, arguments: Json) -> Outcome:
        """Start an episode."""
        return awaited(self._send("reset", **arguments))

    def step(self, action: Json) -> Outcome:
        """Take an action."""
        return awaited(self._send("step", action))

    async def close(self) -> None:
        """End the session, which frees its place on the server."""
        await self.wrapped.close()

    async def _send(self, method: str, /, *args: object, **kwargs: object) -> Outcome:
        for _ in range(_CAPACITY_TRIES):
            try:
                result = await getattr(self.wrapped, method)(*args, **kwargs)
                return Outcome(result.observation, result.reward, result.done)
            except RuntimeError as error:
                if "CAPACITY_REACHED" not in str(error):
                    raise
            await self.wrapped.disconnect()
            await asyncio.sleep(_CAPACITY_WAIT)
        raise ConfigError(
            "The OpenEnv server has no free session, and each episode of a batch needs its own. Raise "
            "max_concurrent_envs in the server's create_app, or lower batch_size or rollout.group_size."
        )


class LocalSession:
    """An instance of a subclass of OpenEnv's `Environment`, in this process.

    Attributes:
        action_schema: The JSON schema of the environment's actions.
    """

    def __init__(self, environment: Any) -> None:
        self._core = import_extra("openenv.core.env_server", "openenv")
        if not isinstance(environment, self._core.Environment):
            raise ConfigError(
                f"environment.make made {environment!r}, which is not an OpenEnv Environment. Name the class in the "
                "package's server folder. To use a client's server, set environment.url."
            )
        self.wrapped = environment
        is_mcp = isinstance(environment, self._core.MCPEnvironment)
        self._action = self._core.CallToolAction if is_mcp else _action_class(environment, self._core.Action)
        self.action_schema: Json = self._action.model_json_schema()

    def reset(self, arguments: Json) -> Outcome:
        """Start an episode. The environment receives those of the arguments that it takes."""
        return self._outcome(call(self._method("reset"), arguments))

    def step(self, action: Json) -> Outcome:
        """Take an action."""
        return self._outcome(self._method("step")(self._core.deserialize_action(action, self._action)))

    def close(self) -> object:
        """Close the environment."""
        return self.wrapped.close()

    def _method(self, name: str) -> Any:
        """Return the method's async form if the class overrides that form, which is how OpenEnv's server chooses."""
        is_overridden = getattr(type(self.wrapped), f"{name}_async") is not getattr(
            self._core.Environment, f"{name}_async"
        )
        return getattr(self.wrapped, f"{name}_async" if is_overridden else name)

    def _outcome(self, returned: object) -> Outcome:
        result = self._core.serialize_observation(awaited(returned))
        observation = pydantic_core.to_jsonable_python(result["observation"], fallback=str)
        return Outcome(observation, result["reward"], result["done"])


def installed_class(package: str) -> type:
    """Return the environment's class from an installed package that is laid out as `openenv init` lays one out."""
    base = import_extra("openenv.core.env_server", "openenv").Environment
    name = f"{package.replace('-', '_')}.server.app"
    try:
        app = importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(
            f"environment.id is {package!r}, but {name} cannot be imported ({summary(error)}). Install the "
            "environment's package, or start its server and set environment.url."
        ) from None
    classes = _subclasses(vars(app).values(), base)
    if len(classes) != 1:
        raise ConfigError(
            f"{name} names {len(classes)} environment classes. Choose one, as environment.make: package.module:Class."
        )
    return classes[0]


def _action_class(environment: Any, base: type) -> Any:
    """Return the class of an environment's actions: the type that `step` declares, or the one in the class's module."""
    declared = typing.get_type_hints(environment.step).get("action")
    classes = _subclasses([declared], base) or _subclasses(vars(inspect.getmodule(type(environment))).values(), base)
    if len(classes) != 1:
        raise ConfigError(
            f"The action class of {type(environment).__name__} is not known. Give its step's parameter `action` that "
            "type, or start its server and set environment.url."
        )
    return classes[0]


def _subclasses(values: Iterable[object], base: type) -> list[type]:
    """Return the subclasses of `base` among the values, leaving out OpenEnv's own."""
    classes = (value for value in values if isinstance(value, type) and issubclass(value, base))
    return [kind for kind in classes if not kind.__module__.startswith("openenv.")]
