# Qwen/Qwen2.5-7B-Instruct on GSM8K, sized for 8 GPUs of 80 GB. Not run on that hardware: check it with
#   jaxrlhf plan configs/gpu_8.yaml --on 8xh100
model: Qwen/Qwen2.5-7B-Instruct
output_dir: runs/gsm8k-7b
steps: 500
data:
  dataset: openai/gsm8k
  subset: main
  template: "{question}\nThink step by step, then give the final number after ####."
  chat: true
rewards:
  - {builtin: numeric_answer}
sampling: {max_new_tokens: 512}
batch: {prompts: 64, samples_per_prompt: 4, minibatches: 4}
kl: {coef: 0.01}
optimizer: {learning_rate: 1e-6, warmup_steps: 10}
checkpoint: {every_minutes: 15}
