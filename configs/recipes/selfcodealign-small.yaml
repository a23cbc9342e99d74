# SelfCodeAlign. Solutions run against their own tests in the sandbox, which needs bubblewrap.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# The writer is a scripted function.
model: toy
output: runs/selfcodealign-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 256}
batch_size: 8
steps: 12

tasks:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: functions}
  writer: "jaxrl_llm.recipes.scripted:writer"
solutions:
  writer: "jaxrl_llm.recipes.scripted:writer"
  samples: 2
sft: {}
