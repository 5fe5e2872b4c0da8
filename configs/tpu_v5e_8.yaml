# Qwen/Qwen2.5-1.5B-Instruct on GSM8K, sized for a TPU v5e-8. Not run on that hardware: check it with
#   jaxrlhf plan configs/tpu_v5e_8.yaml --on v5e-8
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/gsm8k-1.5b  # On a spot VM, use gs://BUCKET/PATH.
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
checkpoint: {every_minutes: 5}
