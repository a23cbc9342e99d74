# SelfCodeAlign on CodeQwen1.5-7B. The tuning is that of the authors' StarCoder2-Instruct.
# This config has never been run. It has only been validated, with placeholders for its models and data.
# Numbers are the authors' unless marked "our choice".
model: Qwen/CodeQwen1.5-7B
output: runs/selfcodealign

tasks:
  data: {train: bigcode/python-stack-v1-functions-filtered-sc2, prompt: content, max_prompt_tokens: 2048}
  rollout: {max_new_tokens: 384, temperature: 0.7}  # our choice
solutions:
  samples: 10  # our choice
  rollout: {max_new_tokens: 1024, temperature: 0.7}  # our choice
  tests: {timeout: 4}
sft:
  data: {max_tokens: 1280}
  optimizer:
    name: adafactor
    multiply_by_parameter_scale: false
    learning_rate: {name: linear_onecycle_schedule, peak_value: 1e-5, pct_start: 0.05, pct_final: 0.99, div_factor: 100}
  batch_size: 64
  epochs: 4
