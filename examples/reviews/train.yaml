model: ../../runs/reviews/sft/model
output_dir: runs/reviews/ppo
steps: 20
data: {path: ../../runs/reviews/data/prompts.jsonl}
rewards:
  - {model: ../../runs/reviews/reward/model, name: preference}
sampling: {max_new_tokens: 18}
unfinished: {score: -3}
kl: {coef: 0.2}
optimizer: {learning_rate: 1e-5}
eval: {data: {path: ../../runs/reviews/data/held_out.jsonl}}
