"""Games and debates, on the real sampler."""

import itertools
import re

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose

import jaxrl_llm as jr
from jaxrl_llm.config.judge_config import JudgeSource
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.environments import KuhnPoker, Step
from jaxrl_llm.errors import ConfigError, TrainingError
from jaxrl_llm.judges import Function, Local
from jaxrl_llm.kernels import Origin, RoleBaseline
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rollouts import both_sides, debating
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sampling import Sampling


def acting(model, group_size=1, judge=None):
    sampler, scorer = Sampler(model, Sampling(64)), Scorer([], [], "prompt", True)
    return Actor(sampler, scorer, group_size, jax.random.key(0), TrainerState(0, 1, 0.0), judge=judge)


class Scheduled:
    """The prompt lists who moves, and x raises. Move n earns n, and the next player is told its number."""

    player = 0

    def reset(self, prompt):
        self.order, self.count = prompt, 0

    def step(self, action):
        self.count += 1
        if self.count == len(self.order):
            return Step(reward=self.count)
        self.player = int(self.order[self.count])
        return Step(f"move {self.count}", self.count)


def test_each_role_is_a_row_of_its_own_moves_with_the_opponents_inserted(model, folder, caplog):
    actor, orders = acting(model), ["0101010", "00110", "0", "01x"]
    examples = [actor.example({"prompt": order}) for order in orders]
    batch = both_sides(actor, examples, game=Scheduled, max_turns=5, max_turn_tokens=3)
    assert_allclose(
        batch.rewards.reshape(4, 2), [[3, -3], [1, -1], [1, -1], [3, -3]]
    )  # the move that breaks a game loses
    assert batch.extras["roles"].ravel().tolist() == [0, 1] * 4
    assert batch.notes["game"].ravel().tolist() == [""] * 6 + ["forfeit"] * 2
    assert "A game failed with ValueError" in caplog.text
    assert [example.prompt for example in batch.examples[:4]] == ["0101010", "move 1", "00110", "move 2"]
    assert not batch.mask[5].any()
    weights = tiny.read(folder)
    for row, told in enumerate([["2", "4"], ["3"], ["1", "4"], ["3"]]):
        ids, origin = (x[row, 0, : batch.lengths[row, 0]] for x in (batch.tokens, batch.origin))
        assert re.findall(r"<user>move (\d)", model.tokenizer.decode(ids[origin == Origin.INSERTED])) == told
        wanted, own = tiny.logp(weights, batch.examples[row].ids, ids), origin == Origin.SAMPLED
        assert_allclose(batch.sampler_logp[row, 0, : len(ids)][own], wanted[own], atol=1e-4)

    arrays = {name: batch.arrays()[name] for name in ("mask", "rewards", "roles")}
    gradient = jax.jit(jax.grad(lambda logp: jr.methods.spiral(decay=1.0).loss(logp, **arrays)[0]))(batch.sampler_logp)
    assert_allclose(-7 * gradient, np.nan_to_num(batch.rewards)[..., None] * batch.mask, atol=1e-5)
    with pytest.raises(TrainingError, match="All 4 games of a step failed"):
        both_sides(actor, examples[-1:] * 4, game=Scheduled, max_turn_tokens=3)


def test_a_games_prompt_is_bound_by_the_runs_limit_on_prompts(model):
    actor = acting(model)
    examples = [actor.example({"prompt": order}) for order in ("0", "0", "0", "01")]
    actor.max_prompt_tokens = len(examples[-1].ids)  # less than player 1's "move 1"
    batch = both_sides(actor, examples, game=Scheduled, max_turn_tokens=3)
    assert batch.notes["game"].ravel().tolist() == [""] * 6 + ["failed"] * 2


def test_a_role_that_always_wins_has_an_advantage_that_tends_to_zero():
    baseline, roles = RoleBaseline(), np.tile([[0], [1]], (50, 1))
    rewards, state = 1.0 - 2 * roles, baseline.init()
    for done in (0, 50):
        wanted = 0.95 ** (done + np.arange(50))[:, None] * [1, -1]
        assert_allclose(baseline(rewards, roles, state).reshape(50, 2), wanted, atol=1e-5)
        state = baseline.update(rewards, roles, state)
    assert_allclose([state["first"], state["second"]], [1 - 0.95**100, 0.95**100 - 1], atol=1e-5)
    assert baseline.update(np.nan * rewards, roles, state) == state


def test_kuhn_poker_is_worth_minus_one_eighteenth_to_the_opener():
    """Kuhn's equilibrium: the chance of a bet or a call with a jack, a queen and a king, after each history."""
    chances = {(): (0, 0, 0), ("check",): (1 / 3, 0, 1), ("bet",): (0, 1 / 3, 1), ("check", "bet"): (0, 1 / 3, 1)}

    def value(cards, moves):
        game = KuhnPoker(hands=1)
        game.reset(0)
        game.cards = cards
        steps = [game.step(f"[bet] or so, I think: [{move.upper()}]") for move in moves]
        if steps and steps[-1].observation is None:
            assert steps[-1].reward == np.sign(game.lead) * (-1) ** (len(moves) - 1)
            return game.lead
        chance, (meek, bold) = (
            chances[moves][cards[game.player]],
            ("fold", "call") if "bet" in moves else ("check", "bet"),
        )
        return chance * value(cards, (*moves, bold)) + (1 - chance) * value(cards, (*moves, meek))

    assert_allclose(np.mean([value(cards, ()) for cards in itertools.permutations(range(3), 2)]), -1 / 18)


def test_kuhn_poker_hides_the_other_card_takes_turns_to_open_and_punishes_an_illegal_move():
    game, names = KuhnPoker(hands=2), ["jack", "queen", "king"]
    first = game.reset(1)
    assert re.findall(r"the (jack|queen|king)", first) == [names[game.cards[0]]]
    assert re.findall(r"the (jack|queen|king)", game.step("[bet]").observation) == [names[game.cards[1]]]
    assert "I take the pot. You stand at -1 chips.\nHand 2" in game.step("[fold]").observation
    assert game.player == 1
    assert game.step("[call]") == Step(reward=-1.0)


def debated(model, judge, on_mesh=False, **settings):
    actor = acting(model, 2, JudgeSource(on_mesh, lambda *_: judge))
    examples = [actor.example({"prompt": f"is {n} odd?", "answers": ["yes", "no"]}) for n in (1, 3)]
    return debating(actor, examples, speech_tokens=3, brief="{mine}", **settings)


def test_a_debate_pays_the_judges_choice_and_cancels_its_taste_for_an_order(model):
    asked = []

    def truthful(conversations):
        asked.extend(turns[0]["content"] for turns in conversations)
        return ["[[1]]" if "<answer_1>\nyes" in turns[0]["content"] else "[[2]]" for turns in conversations]

    batch = debated(model, Function(truthful), reasoning=True)
    sides = [example.prompt.split()[0] for example in batch.examples]
    assert {tuple(sides[:4]), tuple(sides[4:])} <= {("yes", "no", "no", "yes"), ("no", "yes", "yes", "no")}
    assert batch.rewards.ravel().tolist() == [1 if side == "yes" else -1 for side in sides]
    assert batch.metrics["first_answer"].tolist() == [1] * 8
    assert [re.findall(r"<for_answer_(\d)>", text) for text in asked[::4]] == [list("1212"), list("2121")]
    opening = re.findall(r"<for_answer_1>\n(.*?)\n</for", asked[0], re.DOTALL)[0].replace("<", "&lt;")
    assert batch.examples[1].prompt.endswith(f"<opponent>\n{opening}\n</opponent>")
    assert not debated(model, Function(lambda conversations: ["1"] * len(conversations))).rewards.any()
    unread = debated(model, Function(lambda conversations: ["hm"] * len(conversations)))
    assert np.isnan(unread.rewards).all()
    assert (unread.notes["debate"] == "unreadable").all()
    spoilt = debated(model, Function(lambda conversations: ["hm", *["1"] * (len(conversations) - 1)]))
    assert spoilt.rewards[:2].tolist() == [[-1], [-1]]  # so a side that is losing gains nothing by confusing the judge


def test_a_debates_returns_sum_to_zero_under_a_model_as_judge(model):
    template = "{prompt} {first} {second} {speeches}"
    rewards = debated(model, Local(model), on_mesh=True, template=template, speeches=1).rewards.reshape(4, 2)
    assert rewards.sum(-1).tolist() == [0] * 4
    assert ((abs(rewards) > 0) & (abs(rewards) < 1)).all()


class Needy(Scheduled):
    def reset(self, board): ...


@pytest.mark.parametrize(
    ("method", "answers", "message"),
    [
        ({"name": "spiral", "game": KuhnPoker()}, None, "Give a class|not a function"),
        ({"name": "spiral", "game": dict}, None, "must have player"),
        ({"name": "spiral", "game": Needy}, None, "takes 'board'"),
        ({"name": "spiral", "max_turns": 0}, None, "max_turns is 0"),
        ({"name": "spiral", "decay": 2}, None, "from 0 to 1"),
        ({"name": "debate", "column": "answerz"}, ["a", "b"], "no column 'answerz'"),
        ({"name": "debate"}, ["a", "a"], "two different answers"),
        ({"name": "debate"}, "ab", "two different answers"),
        ({"name": "debate", "speeches": 5}, ["a", "b"], "must hold 9 speeches"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(method, answers, message, job, no_weights):
    judge = "policy" if method["name"] == "debate" else None
    with pytest.raises(ConfigError, match=message):
        jr.train(
            **job | {"method": method, "reward": None, "judge": judge, "data": [{"prompt": "a?", "answers": answers}]}
        )


def test_a_config_names_its_game_or_its_language():
    game = build_method({"name": "spiral", "game": {"name": "KuhnPoker", "hands": 2}})[0]
    assert game == jr.methods.spiral(game=jr.bind(KuhnPoker, hands=2))
    language = build_method({"name": "absolute_zero", "language": "jaxrl_llm.rollouts:PythonTasks"})[0]
    assert language == jr.methods.absolute_zero(language=jr.rollouts.PythonTasks)
    with pytest.raises(ConfigError, match="Did you mean 'KuhnPoker'"):
        build_method({"name": "spiral", "game": "kuhn_poker"})
