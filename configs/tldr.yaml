# TL;DR summarisation with Pythia-1B, with the PPO settings of "The N+ Implementation Details of RLHF with PPO"
# (Huang et al., 2024). `model` and the reward model are the supervised and reward models trained from
# EleutherAI/pythia-1b-deduped on this task: make them with `jaxrlhf sft` and `jaxrlhf reward`, or convert the paper's.
# Not run at full size: the tests run it on small stand-in models and a few rows in the dataset's layout.
model: ../runs/tldr_sft/model
output_dir: runs/tldr
steps: 1953  # A million responses.
data: {dataset: trl-lib/tldr, max_prompt_tokens: 512, too_long: drop}
rewards:
  - {model: ../runs/tldr_reward/model, name: preference}
sampling: {max_new_tokens: 53, temperature: 0.7}
batch: {prompts: 512, epochs: 4, minibatches: 1}
# A lambda of 0.95 is the paper's. It suits short responses and a critic that starts from the reward model.
algorithm: {gamma: 1.0, lam: 0.95, clip: 0.2}
critic: {kind: separate, model: ../runs/tldr_reward/model, coef: 0.1, clip: 0.2, lam: 0.95}
kl: {coef: 0.05}
unfinished: {score: -1}
optimizer: {learning_rate: 3e-6, eps: 1e-5, schedule: linear, decay_steps: 1953, max_grad_norm: null}
