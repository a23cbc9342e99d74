# Qwen3's four stages, and both kinds of distillation.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# The judge is a scripted function.
model: toy
output: runs/qwen3-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

cold_start:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: traces}
reasoning:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: questions}
  rollout: {group_size: 4}
  reward: exact_match
rejection:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: questions}
  rollout: {group_size: 4}
  reward: exact_match
chat:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: chats}
fusion: {steps: 30}
prompts:
  data:
    train:
      - {name: "jaxrl_llm.recipes.toy:rows", kind: questions}
      - {name: "jaxrl_llm.recipes.toy:rows", kind: requests}
general:
  rollout: {group_size: 4}
  reward: [exact_match, rating]
  judge: "jaxrl_llm.recipes.scripted:judge"
teacher_samples:
  rollout: {group_size: 4}
off_policy: {}  # without a student, this stage starts from the base model
on_policy:
  rollout: {group_size: 4}
