# Teaches a small vision-language model to count the dots in a picture. It takes minutes on a CPU.
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, dtype: float32}
data:
  train: {name: "jaxrl_llm.data.picture_tasks:count_dots", split: train}
  eval: {name: "jaxrl_llm.data.picture_tasks:count_dots", split: test}
  image_processor: {do_image_splitting: false}  # one tile for each picture, in place of 17
reward: object_count
method: {name: grpo, beta: 0.0}
rollout: {group_size: 8, max_new_tokens: 4}
optimizer: {name: adamw, learning_rate: 1e-5}
batch_size: 6
steps: 32
output: runs/counting
