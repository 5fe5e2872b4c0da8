"""One job through TRL's PPO trainer. It runs in the peer's own environment."""

import tempfile

import datasets
import torch
import transformers
from trl.experimental import ppo

from benchmarks.trl_common import SETTINGS, Timer, job, on_gpu, watch


def load(kind, name, trained):
    """As in jaxrlhf, trained weights are float32 and frozen ones are in the compute dtype."""
    dtype = torch.bfloat16 if on_gpu and not trained else torch.float32
    return kind.from_pretrained(f"{job['inputs']}/{name}", dtype=dtype)


tokenizer = transformers.AutoTokenizer.from_pretrained(f"{job['inputs']}/policy", padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
writer, scorer = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
with tempfile.TemporaryDirectory() as output_dir:
    rows = datasets.Dataset.from_json(f"{job['inputs']}/prompts.jsonl", cache_dir=output_dir)
    rows = rows.map(lambda row: {"input_ids": tokenizer(row["prompt"]).input_ids}, remove_columns="prompt")
    settings = ppo.PPOConfig(
        output_dir=output_dir,
        total_episodes=len(rows) * job["steps"],
        num_train_epochs=job["steps"],
        response_length=job["new_tokens"],
        num_ppo_epochs=1,
        num_sample_generations=0,
        **SETTINGS,
    )
    ppo.PPOTrainer(
        args=settings,
        processing_class=tokenizer,
        model=load(writer, "policy", trained=True),
        ref_model=load(writer, "policy", trained=False),
        value_model=load(scorer, "reward", trained=True),
        reward_model=load(scorer, "reward", trained=False),
        train_dataset=rows,
        eval_dataset=rows,
        callbacks=[Timer()],
    ).train()
watch.finish()
