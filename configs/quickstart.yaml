# Teaches a small model to say which of two people lives where. A narrow skill, learned in minutes on a CPU.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data:
  train: {name: "jaxrl_llm.data.tasks:who_lives_where", split: train}
  eval: {name: "jaxrl_llm.data.tasks:who_lives_where", split: test}
reward: "jaxrl_llm.data.tasks:right_city"
method: {name: grpo, beta: 0.0}
rollout: {group_size: 8, max_new_tokens: 10}
optimizer: {name: adamw, learning_rate: 1e-5}  # at 2e-5 with 2 prompts a step, some seeds collapse to one position
batch_size: 4
steps: 24
output: runs/quickstart
