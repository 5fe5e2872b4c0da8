# Qwen2.5-0.5B-Instruct on GSM8K, rewarded for the exact final number.
# Not run at full size: the tests run it on a small stand-in model and a few rows in GSM8K's layout.
model: Qwen/Qwen2.5-0.5B-Instruct
output_dir: runs/gsm8k
steps: 435  # 15 epochs
data:
  dataset: openai/gsm8k
  subset: main
  template: "{question}\nThink step by step, then give the final number after ####."
  chat: true
  max_prompt_tokens: 512
rewards:
  - {builtin: numeric_answer}
sampling: {max_new_tokens: 256}
batch: {prompts: 256, minibatches: 4}
critic: {kind: separate, coef: 1.0, learning_rate: 1e-5}
kl: {coef: 0.001}
optimizer: {learning_rate: 1e-6}
eval:
  every: 29
  data:
    dataset: openai/gsm8k
    subset: main
    split: test
  sampling: {greedy: true}
