# GRPO from the base model, with rewards for accuracy and format.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
model: toy
output: runs/r1_zero-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

grpo:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: questions}
  rollout: {group_size: 4}
  reward: exact_match
  method: {resets: {every: 10, optimizer: false}}
  steps: 30
