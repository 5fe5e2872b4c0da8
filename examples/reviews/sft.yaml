model: distilbert/distilgpt2
output_dir: runs/reviews/sft
steps: 44
data: {path: ../../runs/reviews/data/demonstrations.jsonl}
optimizer: {learning_rate: 1e-4, warmup_steps: 4, schedule: linear, decay_steps: 44}
eval: {holdout: 64}
