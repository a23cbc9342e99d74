# The shipped config `calculator`, with an agent in place of `tools`. Train `calculator_sft` first.
model: {name: runs/calculator_sft/model, dtype: float32}
data:
  train: {name: "jaxrl_llm.data.arithmetic:big_numbers", split: train}
  eval: {name: "jaxrl_llm.data.arithmetic:big_numbers", split: test}
agent: "examples/calculator_agent.py:solve"
episode: {max_turn_tokens: 80}
reward: math_answer
method: {name: grpo, beta: 0.0}
rollout: {group_size: 4, max_new_tokens: 288}  # This also covers the agent's list of tools, and the question after it.
optimizer: {name: adamw, learning_rate: 1e-5}
batch_size: 4
steps: 20
output: runs/calculator_agent
