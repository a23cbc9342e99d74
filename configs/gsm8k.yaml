# GRPO on GSM8K, sized for a CPU. For local copies: data.train=train.jsonl data.eval=test.jsonl
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  eval: {name: openai/gsm8k, subset: main, split: test}
  prompt: question
reward: math_answer
method: {name: grpo, beta: 0.0}
rollout: {group_size: 8, max_new_tokens: 256, temperature: 1.0}
optimizer: {name: adamw, learning_rate: 1e-6, max_grad_norm: 1.0}
batch_size: 2
steps: 100
checkpoint: {every: 10, keep: 2}
eval: {every: 50, limit: 64}  # of 1,319 rows; null for all
output: runs/gsm8k
