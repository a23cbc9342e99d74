"""An agent's update against torch."""

import collections

import numpy as np
import pytest
import tiny
from agent_harnesses import forgetful, score

import jaxrl_llm as jr

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch", reason="the parity extra is not installed")


def test_a_rewritten_history_trains_as_torch_does_on_each_call_alone(job, folder, tmp_path):
    import transformers

    calls = []
    job |= {"reward": None, "agent": jr.bind(forgetful, log=calls.append), "episode": {"max_turn_tokens": 3}}
    job |= {"rollout": {"group_size": 4, "max_new_tokens": 48}, "data": tiny.ROWS[3:4], "batch_size": 1, "steps": 1}
    job |= {"method": "dr_grpo", "optimizer": {"name": "sgd", "learning_rate": 1.0, "max_grad_norm": None}}
    jr.train(**job).save(tmp_path)

    episodes = collections.defaultdict(list)
    for key, prompt, tokens in calls:
        episodes[key].append((prompt, tokens))
    rewards = np.array([score("".join(tiny.VOCAB[t] for t in own[-1][1])) for own in episodes.values()])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for own, advantage in zip(episodes.values(), rewards - rewards.mean(), strict=True):
        for prompt, tokens in own:
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            logp = logits.log_softmax(-1)[range(len(tokens)), tokens]
            (-advantage * logp.sum() / (4 * 48)).backward()  # Dr. GRPO divides by the group's size and the limit.
    before, after = tiny.read(folder), tiny.read(tmp_path)
    gradients = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    tiny.assert_close({name: before[name] - after[name] for name in gradients}, gradients, 1e-3)
