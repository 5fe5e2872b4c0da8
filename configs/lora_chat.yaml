# Teaches SmolLM2-135M-Instruct to use short words, with LoRA and a Python reward. It runs on a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/lora_chat
steps: 20
data: {path: questions.txt, system: You are a helpful assistant.}
rewards:
  - {function: rewards.py:plain_words}
sampling: {max_new_tokens: 20}
batch: {prompts: 16}
lora: {rank: 8, alpha: 16}
kl: {coef: 0.005}
optimizer: {learning_rate: 1e-3}
eval: {holdout: 48}
