"""A tool and an environment that return pictures."""

import json

from pictures import picture

from jaxrl_llm.environments import ToolCalls


def look(seed: int):
    """Look at a picture.

    Args:
        seed: Which picture.
    """
    image = picture(seed, 10 + 15 * (seed % 3), 17)
    return [{"type": "text", "text": "see"}, {"type": "image", "image": image}]


class Looking:
    """An environment that calls `look` after every turn, for a picture that depends on what the policy wrote."""

    rewarded = False

    def reset(self):
        self.calls = ToolCalls([look])

    def step(self, action):
        return self.calls.step(json.dumps({"name": "look", "arguments": {"seed": sum(map(ord, action))}}))
