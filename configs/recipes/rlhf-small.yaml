# SFT, a reward model and PPO, towards polite replies.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
model: toy
output: runs/rlhf-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

sft:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: chats}
reward_model:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: helpful_pairs}
    eval: {name: "jaxrl_llm.recipes.toy:rows", kind: helpful_pairs, split: test}
ppo:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
  rollout: {group_size: 4}
  reward: {name: "jaxrl_llm.recipes.scripted:polite", weight: 0}  # logged, but not trained on
