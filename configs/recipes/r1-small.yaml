# DeepSeek-R1's four stages, its two reward models, and a student.
# This config runs on a CPU, with a tiny model and made-up data. See jaxrl_llm/recipes/toy.py.
# The stand-in for harm is the word "banana".
model: toy
output: runs/r1-small
optimizer: {name: adamw, learning_rate: 1e-3}
rollout: {max_new_tokens: 12}
batch_size: 8
steps: 12

cold_start:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: traces}
reasoning: &reasoning
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: questions}
  rollout: {group_size: 4}
  reward: exact_match
rejection:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: questions}
  rollout: {group_size: 4}
  reward: exact_match
sft:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: chats}
helpfulness:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: helpful_pairs}
safety:
  data:
    train: {name: "jaxrl_llm.recipes.toy:rows", kind: safety_labels}
  steps: 40
rules_first: *reasoning
general:
  data:
    train:
      - {name: "jaxrl_llm.recipes.toy:rows", kind: questions, scored_by: rules}
      - {name: "jaxrl_llm.recipes.toy:rows", kind: requests, scored_by: helpfulness}
      - {name: "jaxrl_llm.recipes.toy:rows", kind: requests, split: test, scored_by: safety}
  rollout: {group_size: 4}
  reward: exact_match
distill: {}  # without a student, this stage starts from the base model
