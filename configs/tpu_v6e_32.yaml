# meta-llama/Llama-3.1-8B-Instruct on GSM8K, sized for a TPU v6e-32. Not run on that hardware: check it with
#   jaxrlhf plan configs/tpu_v6e_32.yaml --on v6e-32
model: meta-llama/Llama-3.1-8B-Instruct
output_dir: gs://YOUR-BUCKET/gsm8k-8b  # All hosts must reach it.
steps: 500
data:
  dataset: openai/gsm8k
  subset: main
  template: "{question}\nThink step by step, then give the final number after ####."
  chat: true
rewards:
  - {builtin: numeric_answer}
sampling: {max_new_tokens: 512}
batch: {prompts: 128, samples_per_prompt: 4, minibatches: 4}
kl: {coef: 0.01}
optimizer: {learning_rate: 1e-6, warmup_steps: 10}
checkpoint: {every_minutes: 10}
