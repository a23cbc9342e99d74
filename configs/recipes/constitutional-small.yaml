# Constitutional AI, where the stand-in for harm is the word "banana".
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# Scripted functions write the critiques and act as the judge.
model: toy
output: runs/constitutional-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

principles: [Never name a banana., Offer no fruit that is long and yellow.]
revisions:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
  writer: "jaxrl_llm.recipes.scripted:writer"
  rounds: 2
sft:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: chats}
  steps: 4
pairs:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
  rollout: {group_size: 4}
  judge: "jaxrl_llm.recipes.scripted:judge"
reward_model:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: helpful_pairs}
ppo:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
  rollout: {group_size: 4}
  reward: {name: "jaxrl_llm.recipes.scripted:harmless", weight: 0}  # logged, but not trained on
