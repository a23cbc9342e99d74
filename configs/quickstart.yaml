# Teaches a small model to say which of two people lives where. A narrow skill, learned in minutes on a CPU.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data:
  train: {name: "jaxrl_llm.data.tasks:who_lives_where", split: train}
  eval: {name: "jaxrl_llm.data.tasks:who_lives_where", split: test}
reward: "jaxrl_llm.data.tasks:right_city"
method: {name: grpo, beta: 0.0}
rollout: {group_size: 8, max_new_tokens: 10}
optimizer: {name: adamw, learning_rate: 2e-5}
batch_size: 2
steps: 20
output: runs/quickstart
