# RLEIF on counting: rewritten problems, two reward models and PPO on their product.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# The writer and the judge are scripted functions.
model: toy
output: runs/rleif-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

problems:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: counts}
  writer: "jaxrl_llm.recipes.scripted:writer"
solutions:
  writer: "jaxrl_llm.recipes.scripted:writer"
sft: {steps: 40}
rankings:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: counts}
  writer: "jaxrl_llm.recipes.scripted:writer"
  judge: "jaxrl_llm.recipes.scripted:judge"
instruction_model: {}
step_labels:
  rollout: {group_size: 4}
  judge: "jaxrl_llm.recipes.scripted:judge"
process_model: {steps: 30}
ppo:
  rollout: {group_size: 4}
