# English to French with a chrF reward, at temperature 0.7 and with the model's own end of turn.
# translation.csv combines six subjects with eight predicates, written by a language model.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/translation
steps: 20
data: {path: translation.csv, template: "Translate into French: {english}", system: You are a translator.}
rewards:
  - {builtin: chrf, arguments: {column: french}}
sampling: {max_new_tokens: 20, temperature: 0.7}
batch: {prompts: 4, samples_per_prompt: 4}
kl: {coef: 0.01}
optimizer: {learning_rate: 1e-5}
