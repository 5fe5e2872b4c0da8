# Teaches SmolLM2-135M-Instruct to answer briefly and then stop, with LoRA and a Python reward. It runs on a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/lora_chat
steps: 30
data: {path: questions.txt, system: You are a helpful assistant.}
rewards:
  - {function: rewards.py:brevity}
sampling: {max_new_tokens: 24, min_new_tokens: 4}
batch: {prompts: 16}
lora: {rank: 8, alpha: 16}
kl: {coef: 0.02}
optimizer: {learning_rate: 5e-4}
eval: {holdout: 32, every: 30}
