model: ../../runs/reviews/sft/model
output_dir: runs/reviews/reward
steps: 30
data: {path: ../../runs/reviews/data/preferences.jsonl}
batch: {size: 8}
optimizer: {learning_rate: 1e-4, warmup_steps: 4}
eval: {holdout: 64}
