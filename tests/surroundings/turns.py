from jaxrl_llm.environments import Step

PRESETS = ["hierarchical_tools"]


class Echo:
    def reset(self):
        pass

    def step(self, action):
        return Step("e", len(set(action) & set("abcdefghijkl")) / 4, inline=True)


def shared(name, job):
    return {"environment": Echo, "episode": {"max_turns": 3, "max_turn_tokens": 3}}
