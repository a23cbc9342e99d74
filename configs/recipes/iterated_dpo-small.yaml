# Two rounds of labelled pairs and DPO, towards polite replies.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# A scripted function labels the pairs.
model: toy
output: runs/iterated_dpo-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

rounds: 2
pairs:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
  rollout: {group_size: 4}
  reward: "jaxrl_llm.recipes.scripted:polite"
dpo: {steps: 4}
