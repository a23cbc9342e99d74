# SFT, DPO on pairs that a judge ranks, and PPO on verifiable rewards.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# The judge is a scripted function.
model: toy
output: runs/tulu3-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

sft:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: chats}
pairs:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: helpful_pairs}
  rollout: {group_size: 4}
  judge: "jaxrl_llm.recipes.scripted:judge"
dpo: {steps: 4}
reward_model: {}
rlvr:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: questions}
  rollout: {group_size: 4}
  reward: exact_match
