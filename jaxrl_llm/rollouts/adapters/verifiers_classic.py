"""This module plays the classic environments of verifiers 0.3, whose packages have a function `load_environment`."""

import functools
import signal
from collections.abc import Iterator
from typing import Any

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, summary

# Environments of these classes rent remote sandboxes or browsers, and some open a public tunnel to the policy.
_HOSTED = {"SandboxEnv", "SandboxMixin", "OpenEnvEnv", "BrowserEnv"}
# These errors are the policy's own doing, so the episode keeps the reward that the rubric gave it.
_POLICY_ERRORS = ("EmptyModelResponseError", "ToolError", "ToolParseError", "ToolCallError")


class ClassicEnvironment:
    """A classic environment, with at most `limit` tasks of each split."""

    def __init__(self, package: str, args: dict[str, Any], limit: int | None) -> None:
        import verifiers

        # An environment installs handlers that would keep a run from saving a checkpoint when it is told to stop.
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            self._environment = verifiers.load_environment(package, **args)
        except (ValueError, RuntimeError) as error:
            raise ConfigError(
                f"The verifiers environment {package!r} could not be loaded ({summary(error.__cause__ or error)}). "
                "Install its package and check environment.args. A package without load_environment is a taskset, "
                "which needs: pip install 'jaxrl-llm[verifiers]'"
            ) from error
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if hosted := _HOSTED.intersection(_class_names(self._environment)):
            raise ConfigError(
                f"The verifiers environment {package!r} is a {min(hosted)}, which runs on a hosted service. Choose an "
                "environment that runs on this machine."
            )
        if self._environment.requires_group_rollouts:
            raise ConfigError(
                f"The rubric of the verifiers environment {package!r} scores whole groups, but each episode is scored "
                "alone. Choose an environment whose reward functions take one completion."
            )
        self._limit = limit or -1
        self._rows: dict[str, list[Row]] = {}

    def prompts_and_answers(self, split: str) -> list[tuple[Prompt | None, object]]:
        """Return the prompt and the answer of each task of a split."""
        return [(row["prompt"], row.get("answer")) for row in self._split(split)]

    async def play(self, split: str, index: int, base_url: str, api_key: str, model: str) -> float:
        """Play one task against the policy's endpoint, and return the rubric's reward."""
        import openai

        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0, timeout=None) as client:
            output = await self._environment.run_rollout(self._split(split)[index], _client_class()(client), model, {})
        error = output.get("error")
        if error and error["error"] not in _POLICY_ERRORS:
            raise RuntimeError(error["error_chain_repr"])
        return output["reward"]

    def _split(self, split: str) -> list[Row]:
        if split not in self._rows:
            environment = self._environment
            is_training = split == "train"
            if (environment.build_dataset() if is_training else environment.build_eval_dataset()) is None:
                fix = "Evaluate on it, with data.eval: environment" if is_training else "Set data.eval to a share"
                raise ConfigError(f"The verifiers environment has no {split} dataset. {fix}.")
            read = environment.get_dataset if is_training else environment.get_eval_dataset
            self._rows[split] = read(self._limit).to_list()
        return self._rows[split]


@functools.cache
def _client_class() -> type:
    """Return a client class by which an episode that runs out of tokens or turns ends, and is scored as it stands."""
    import openai
    import verifiers
    from verifiers.clients import OpenAIChatCompletionsClient

    class PolicyClient(OpenAIChatCompletionsClient):
        async def get_native_response(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return await super().get_native_response(*args, **kwargs)
            except openai.BadRequestError as error:  # verifiers looks for certain phrases, and not for this code.
                if error.code == "context_length_exceeded":
                    raise verifiers.OverlongPromptError from error
                raise

    return PolicyClient


def _class_names(environment: Any) -> Iterator[str]:
    """Yield the names of verifiers' own classes that an environment, or a member of an `EnvGroup`, derives from."""
    import verifiers

    yield from (kind.__name__ for kind in type(environment).__mro__ if kind.__module__.startswith("verifiers."))
    if isinstance(environment, verifiers.EnvGroup):
        for member in environment.envs:
            yield from _class_names(member)
