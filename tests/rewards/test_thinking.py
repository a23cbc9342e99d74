"""Thinking that the prompt opened is no answer until the response closes it."""

import jax
import numpy as np
import pytest
from chats import byte_tokenizer
from transformers import AutoTokenizer

from jaxrl_llm.data.examples import Example
from jaxrl_llm.kernels import Origin
from jaxrl_llm.rewards import math_answer
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.actor import Actor, opens_thinking, reopened
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sampling import Sampling

RESPONSES = ["maybe 4", "hm</think>so 4"]
PREFILLED = [{"role": "user", "content": "sum?"}, {"role": "assistant", "content": "<think>well"}]


def scores(model, folder, rewards, prompt, rendered, special=False):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tags = ["<think>", "</think>"]
    tokenizer.add_special_tokens({"extra_special_tokens": tags}) if special else tokenizer.add_tokens(tags)
    files = type(model.files)(**vars(model.files) | {"tokenizer": tokenizer})
    example = Example(0, prompt, tokenizer.encode(rendered), {"prompt": prompt, "answer": "4"}, "")
    tokens, origin = np.zeros((2, 1, 2, 16), np.int32)
    for g, text in enumerate(RESPONSES):
        ids = tokenizer.encode(text, add_special_tokens=False)
        tokens[0, g, : len(ids)], origin[0, g, : len(ids)] = ids, Origin.SAMPLED
    texts = [[tokenizer.decode(row[row > 0], skip_special_tokens=True) for row in tokens[0]]]
    fields = {"sampler_logp": None, "sampler_entropy": None, "truncated": np.array([[True, False]])}
    batch = Batch.sampled([example], tokens, 0, origin=origin, responses=texts, **fields)
    sampler = Sampler(model.replace(files=files), Sampling(16))
    actor = Actor(sampler, Scorer(rewards, [[example]], "prompt", True), 2, jax.random.key(0), TrainerState(0, 1, 0))
    return {name: found[0].tolist() for name, found in actor.score(batch).scores.items()}


@pytest.mark.parametrize(
    ("prompt", "rendered", "special", "expected"),
    [
        ("sum?", "<user>sum?<bot><think>\n", False, [0, 1]),
        ("sum?", "<user>sum?<bot><think>\n", True, [0, 1]),
        (PREFILLED, "<user>sum?<bot><think>well", False, [0, 1]),
        ("sum?", "<user>sum?<bot><think>\n</think>\n", False, [1, 1]),
        ("use <think>", "<user>use <think><bot>", False, [1, 1]),
    ],
)
def test_the_right_number_inside_unfinished_thinking_earns_nothing(model, folder, prompt, rendered, special, expected):
    assert scores(model, folder, [Reward("right", math_answer)], prompt, rendered, special) == {"right": expected}


def test_each_way_to_read_a_response_knows_that_it_is_still_thinking(model, folder):
    def length(responses):
        return list(map(len, responses))

    def as_sampled(completions):
        return [a == b for a, b in zip(completions, RESPONSES, strict=True)]

    def longer(responses, rivals):
        return [len(ours) > len(theirs) for ours, theirs in zip(responses, rivals, strict=True)]

    rewards = [Reward(part, length, reads=part) for part in ("answer", "thinking")]
    rewards += [Reward("trl", as_sampled), Reward("longer", longer, reads="answer")]
    found = scores(model, folder, rewards, "sum?", "<user>sum?<bot><think>")
    assert found == {"answer": [0, 4], "thinking": [7, 2], "trl": [1, 1], "longer": [0.25, 0.75]}


HARMONY = "<|channel|>analysis<|message|>maybe 3"


@pytest.mark.parametrize(
    ("rendered", "written", "expected"),
    [
        ("?", "[THINK]maybe 3[/THINK]4<eos>", "<think>maybe 3</think>4"),
        ("?", "[THINK]maybe 3", "<think>maybe 3"),
        ("?", "<|channel>thought\nmaybe 3<channel|>4<eos>", "<think>\nmaybe 3</think>4"),
        ("<|channel>thought\n", "maybe 3<channel|>4", "maybe 3</think>4"),
        ("<|channel>thought\n", "maybe 3", "<think>maybe 3"),
        ("<|channel>thought\n<channel|>", "4", "4"),
        ("?", HARMONY + "<|end|><|start|>assistant<|channel|>final<|message|>4<eos>", "<think>maybe 3</think>4"),
        ("?", HARMONY + "<|end|><|start|>assistant<|channel|>fin", "<think>maybe 3</think>"),
        ("?", HARMONY, "<think>maybe 3"),
    ],
)
def test_rewards_read_a_familys_own_thinking_between_think_tags(rendered, written, expected):
    families = (["[THINK]", "[/THINK]"], ["<|channel>", "<channel|>"], ["<|channel|>", "<|message|>", "<|start|>"])
    specials = next(tokens for tokens in families if tokens[0] in rendered + written)
    tokenizer = byte_tokenizer(specials=[*specials, "<|end|>"])
    example = Example(0, "?", tokenizer.encode(rendered), {}, "")
    ids = tokenizer.encode(written)
    response = tokenizer.decode(ids, skip_special_tokens=True)
    assert reopened(tokenizer, response, ids, opens_thinking(tokenizer, example)) == expected
