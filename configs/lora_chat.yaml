# Teaches SmolLM2-135M-Instruct to open with "Imagine", with LoRA and a Python reward. It runs on a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/lora_chat
steps: 16
data: {path: questions.txt, system: You are a helpful assistant.}
rewards:
  - {function: rewards.py:opens_with_a_picture}
sampling: {max_new_tokens: 8}
batch: {prompts: 16}
lora: {rank: 8, alpha: 16}
kl: {coef: 0.02}
optimizer: {learning_rate: 5e-4}
eval: {holdout: 48}
