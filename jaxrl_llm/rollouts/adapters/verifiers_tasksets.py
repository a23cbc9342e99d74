"""This module plays the tasksets of verifiers 0.4, on this machine only.

By default verifiers calls a hosted model, and gives it a shell in a remote sandbox that is reached through a tunnel.
Here the model is the policy, the runtime is this machine, and the harness is a chat loop that runs no code.
"""

import contextlib
import copy
import importlib
import inspect
import itertools
import statistics
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pydantic

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.parts import spec_of
from jaxrl_llm.rollouts.adapters.services import Service

# verifiers imports a harness by an id that must be the name of a top-level module.
_CHAT_HARNESS = "jaxrl_llm_chat"
_USE_A_CONTAINER = "Set environment.args.{}.runtime.type to docker"


class TasksetEnvironment:
    """A taskset and its environment, with at most `limit` tasks. The policy plays the one agent without a `client`."""

    def __init__(self, package: str, args: dict[str, Any], limit: int | None) -> None:
        import verifiers.v1 as vf

        sys.modules[_CHAT_HARNESS] = importlib.import_module("jaxrl_llm.rollouts.adapters.verifiers_harness")
        config = _local_config(package, args)
        self._policy = _policy_agent(config)
        self._environment = vf.load_environment(config)
        taskset = self._environment.taskset
        if limit is None and not taskset.bounded:
            raise ConfigError(f"The taskset {package!r} is endless. Set environment.tasks to the number to use.")
        self._tasks = list(itertools.islice(taskset, limit))
        _check_runtimes(config, args, self._tasks)
        self._episodes: dict[str, tuple[str, str]] = {}  # This maps a trace's id to its episode's URL and key.
        self._service = Service(self._serving)

    def prompts_and_answers(self, split: str) -> list[tuple[Prompt | None, object]]:
        """Return the prompt and the answer of each task."""
        if split != "train":
            raise ConfigError("A taskset has no evaluation split. Set data.eval to a share of its tasks, such as 0.1.")
        return [(_prompt(task.data), getattr(task.data, "answer", None)) for task in self._tasks]

    async def play(self, split: str, index: int, base_url: str, api_key: str, model: str) -> float:
        """Play one task against the policy's endpoint. The reward is the mean over the runs of the policy's agent."""
        import verifiers.v1 as vf

        context = vf.ModelContext(model, await self._service.get())
        trace_ids = []

        def admit(trace: Any) -> None:
            trace_ids.append(trace.id)
            self._episodes[trace.id] = (base_url, api_key)

        try:
            episode = await self._environment.run_episode(self._tasks[index], context, on_trace=admit)
        finally:
            for trace_id in trace_ids:
                del self._episodes[trace_id]
        if not self._environment.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        return statistics.fmean(trace.reward for trace in episode.traces if trace.agent.name == self._policy)

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[Any]:
        """Start the environment's shared servers, and yield the config of the one client that every episode uses.

        verifiers reads a client's key from an environment variable, and keeps each client until it stops serving. So
        in place of a client for each episode, a relay on loopback adds the key of the episode that a request is from.
        """
        import aiohttp.web
        import verifiers.v1 as vf

        async def relay(request: aiohttp.web.Request) -> aiohttp.web.Response:
            episode = self._episodes.get(request.headers.get("X-Session-ID", ""))
            if episode is None:
                raise aiohttp.web.HTTPUnauthorized
            base_url, api_key = episode
            url = f"{base_url.rstrip('/')}/{request.match_info['path']}"
            headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
            async with session.post(url, data=await request.read(), headers=headers) as reply:
                body = await reply.read()
                return aiohttp.web.Response(body=body, status=reply.status, content_type=reply.content_type)

        app = aiohttp.web.Application(client_max_size=0)  # The endpoint has the limit.
        app.router.add_post("/v1/{path:chat/completions|responses}", relay)
        runner = aiohttp.web.AppRunner(app, access_log=None, handler_cancellation=True)
        async with contextlib.AsyncExitStack() as stack:
            session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
            await stack.enter_async_context(session)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await aiohttp.web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
            await stack.enter_async_context(self._environment.serving())
            url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            yield vf.EvalClientConfig(base_url=url, api_key_var="JAXRL_LLM_UNUSED_API_KEY")


def _prompt(data: Any) -> Prompt:
    """Return a task's prompt as a row holds it, which is blank if the environment opens the conversation itself."""
    text = data.prompt_text.strip()
    if text and data.system_prompt:
        return [{"role": "system", "content": data.system_prompt}, {"role": "user", "content": text}]
    return text


def _local_config(package: str, args: dict[str, Any]) -> Any:
    """Return the environment's config, with local defaults for what `args` leaves unset. Refuse hosted services."""
    import verifiers.v1 as vf
    from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
    from verifiers.v1.runtimes import runtime_is_local

    settings = copy.deepcopy(args)
    settings["taskset"] = settings.get("taskset", {}) | {"id": package}
    try:
        declared = vf.resolve_env_config(copy.deepcopy(settings))
        for name, harness in declared.agent_harnesses().items():
            agent = getattr(declared, name)
            given = settings.setdefault(name, {})
            if "runtime" not in given and not runtime_is_local(agent.runtime):
                given["runtime"] = {"type": "subprocess"}
            is_on_host = given.get("runtime", {}).get("type", agent.runtime.type) == "subprocess"
            # The harness `null` is a chat loop too, but it downloads packages and starts a process for each turn.
            if is_on_host and (harness.id == "null" or (agent.harness is None and harness.id == "bash")):
                given["harness"] = {"id": _CHAT_HARNESS}
        config = vf.resolve_env_config(settings)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split()) if isinstance(error, pydantic.ValidationError) else summary(error)
        raise ConfigError(
            f"The verifiers environment {package!r} could not be loaded ({reason}). Install its package and check "
            "environment.args. A package with load_environment needs: pip install 'jaxrl-llm[verifiers-classic]'"
        ) from error
    for path, section in _sections(config, "environment.args"):
        if path.endswith(".runtime") and not runtime_is_local(section):
            raise ConfigError(
                f"{path}.type is {section.type}, a hosted sandbox, which would need a public tunnel to this machine. "
                "Set it to docker."
            )
        is_hosted = isinstance(section, vf.BaseClientConfig) and PRIME_INFERENCE_HOST in section.base_url
        if is_hosted and section.base_url not in str(args):
            raise ConfigError(
                f"{path} would call the hosted service at {section.base_url} by default. Set {path}.base_url and "
                f"{path}.api_key_var to the endpoint that you want."
            )
    return config


def _sections(value: object, path: str) -> Iterator[tuple[str, Any]]:
    """Yield a config and each config inside it, with its path."""
    if isinstance(value, pydantic.BaseModel):
        yield path, value
    if isinstance(value, pydantic.BaseModel | dict | list):
        for name, child in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _sections(child, f"{path}.{name}")


def _policy_agent(config: Any) -> str:
    """Return the name of the agent that the policy plays."""
    names = [name for name in config.agent_harnesses() if getattr(config, name).client is None]
    if len(names) != 1:
        raise ConfigError(
            f"The policy plays the one agent that has no client, but the verifiers environment has {len(names)} such "
            f"agents among {', '.join(config.agent_harnesses())}. Set environment.args.NAME.client and "
            "environment.args.NAME.model for all but one of them."
        )
    return names[0]


def _check_runtimes(config: Any, args: dict[str, Any], tasks: list[Any]) -> None:
    """Raise `ConfigError` if an agent has no container, and its harness or its tasks need one."""
    import verifiers.v1 as vf

    for name, harness_config in config.agent_harnesses().items():
        if getattr(config, name).runtime.type != "subprocess":
            continue
        fix = _USE_A_CONTAINER.format(name)
        if vf.load_harness(harness_config).EXECUTES_CODE:
            raise ConfigError(
                f"The harness {harness_config.id!r} runs commands that the policy writes, and would run them on this "
                f"machine without a sandbox. {fix}."
            )
        if any(task.NEEDS_CONTAINER or task.data.image for task in tasks):
            raise ConfigError(f"The taskset's tasks need a container. {fix}.")
        if "runtime" not in args.get(name, {}) and any(map(_uses_runtime, {type(task) for task in tasks})):
            raise ConfigError(
                f"The taskset's tasks run programs in their runtime, which may be code that the policy wrote. {fix}, "
                "or to subprocess if those programs are safe to run on this machine."
            )


def _uses_runtime(task_class: type) -> bool:
    """Return whether a task has a hook of its own, such as a reward, that takes the runtime."""
    import verifiers.v1 as vf

    methods = inspect.getmembers(task_class, inspect.isfunction)
    own = (method for name, method in methods if method is not getattr(vf.Task, name, None))
    return any("runtime" in spec_of(method).parameters for method in own)
