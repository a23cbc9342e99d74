"""Gymnasium's interface, against the real package."""

import pytest
from adapting import opened, started

import jaxrl_llm as jr
from jaxrl_llm.environments import Step

gymnasium = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.environments


class Spell(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(4)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.word = (options or {}).get("word") or str(self.np_random.integers(10**6))
        return f"say {self.word}", {}

    def step(self, action):
        return "no", self.pay if action == self.word else -0.25, action == self.word, False, {}


gymnasium.register("Spell-v0", Spell, max_episode_steps=2)


def lake():
    """Gymnasium's own FrozenLake, with its position as text."""
    game = gymnasium.make("FrozenLake-v1", is_slippery=False)
    return gymnasium.wrappers.TransformObservation(game, lambda cell: f"cell {cell}", gymnasium.spaces.Text(8))


def test_an_id_is_made_with_its_arguments_seed_and_time_limit():
    episodes = opened({"name": "Gymnasium", "id": "Spell-v0", "args": {"pay": 5.0}})
    environment, prompt = started(episodes, seed=7)
    assert prompt == gymnasium.make("Spell-v0", disable_env_checker=True).reset(seed=7)[0]
    assert environment.step(f"<think>hm</think> {prompt[4:]}\n") == Step(None, 5.0)
    environment, prompt = started(episodes, "Play.", seed=7)
    assert prompt == f"Play.\n\nsay {environment.wrapped.unwrapped.word}"
    assert [environment.step("a"), environment.step("a")] == [Step("no", -0.25), Step(None, -0.25)]


def test_columns_are_the_options_of_reset():
    episodes = opened({"name": "Gymnasium", "make": Spell, "columns": "word"})
    assert (episodes.scored_by, started(episodes, word="cat", answer="b")[1]) == (["word"], "say cat")


def test_a_discrete_action_is_the_last_number_in_the_turn():
    environment, prompt = started(opened(lake))
    assert prompt == "cell 0"
    for wrong in ("down", "4", "-1", "1" * 5000):
        assert environment.step(wrong) == Step("Error: reply with a whole number from 0 to 3.")
    steps = [environment.step(f"Not 0, but {move}.") for move in (1, 1, 2, 1, 2, 2)]  # 1 is down, and 2 is right.
    assert steps == [*(Step(f"cell {cell}", 0.0) for cell in (4, 8, 9, 13, 14)), Step(None, 1.0)]


@pytest.mark.parametrize(
    ("name", "message"),
    [("Spel-v0", "Did you mean: `Spell`"), ("Pendulum-v1", "action space is Box"), ("CartPole-v1", "reads text")],
)
def test_an_environment_that_is_not_text_is_refused(name, message):
    with pytest.raises(jr.ConfigError, match=message):
        started(opened({"name": "Gymnasium", "id": name}))


def test_generate_plays_an_episode_from_the_environments_own_prompt(model):
    keys = {"environment": {"name": "Gymnasium", "id": "Spell-v0"}, "episode": {"max_turn_tokens": 3}}
    episode = jr.generate(model, None, **keys, max_new_tokens=48, episodes=True)
    assert [(turn.observation, turn.reward) for turn in episode.turns] == [("no", -0.25), (None, -0.25)]
