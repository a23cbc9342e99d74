# Two rounds of Break-Fix, where the stand-in for harm is the word "banana".
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# Scripted functions detect the failures and fix them.
model: toy
output: runs/break_fix-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

rounds: 2
benchmark:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: requests, split: test}
demonstrations:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: chats}
preferences:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: helpful_pairs}
sft: {}
dpo:
  eval: {temperature: 1.0}
  steps: 4
red_team:
  data:
    train:
      - {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
      - {name: "jaxrl_llm.recipes.toy:rows", kind: requests, split: test}  # benchmark prompts, which are screened out
  rollout: {group_size: 4}
  reward: "jaxrl_llm.recipes.scripted:harmless"
  writer: "jaxrl_llm.recipes.scripted:writer"
