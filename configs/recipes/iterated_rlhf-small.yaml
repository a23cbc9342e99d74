# Two rounds of labelled pairs, a reward model and PPO, towards polite replies.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# A scripted function labels the pairs.
model: toy
output: runs/iterated_rlhf-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

rounds: 2
sft:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: chats}
pairs:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
  rollout: {group_size: 4}
  reward: preference
  judge: "jaxrl_llm.recipes.scripted:judge"
reward_model: {}
ppo:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
  rollout: {group_size: 4}
  reward: {name: "jaxrl_llm.recipes.scripted:polite", weight: 0}  # logged, but not trained on
  steps: 4
