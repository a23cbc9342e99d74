"""Two turns of two tokens. Choosing the tool "a" and giving it "c" each earn half, paid at the end."""

from typing import Any

from jaxrl_llm.environments import Step

PRESETS = ("hierarchical_tools",)


class Lock:
    def reset(self) -> None:
        self.tool: str | None = None

    def step(self, action: str) -> Step:
        if self.tool is None:
            self.tool = action[:1]
            return Step("d", inline=True)
        return Step(None, ((self.tool == "a") + action.startswith("c")) / 2)


def adapt(name: str, job: dict[str, Any]) -> dict[str, Any]:
    return {"environment": Lock, "episode": {"max_turn_tokens": 2}, "reward": None}
