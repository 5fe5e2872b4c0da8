# Tunes distilgpt2 to continue the openings of reviews in a positive way. Run it with `jaxrlhf train`.
model: distilbert/distilgpt2
output_dir: runs/sentiment
seed: 0
steps: 40
data: {path: sentiment_prompts.jsonl}
rewards:
  - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, name: sentiment}
sampling: {max_new_tokens: 12}
batch: {prompts: 16}
kl: {coef: 0.2}
optimizer: {learning_rate: 5e-5}
