"""One job through Tunix's PPO learner, with random weights in the policy's shape, in the peer's own environment.

It uses Tunix's Qwen2 model, since its PPO fails on its Llama model. It has no hook at a step's end, so the reward
function marks the steps.
"""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.models.qwen2 import model as qwen2
from tunix.rl import rl_cluster
from tunix.rl.ppo.ppo_learner import PPOConfig, PPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig
from tunix.rl.utils import create_critic_model

from benchmarks.stopwatch import Stopwatch

watch = Stopwatch()
job, folder = watch.job, Path(watch.job["inputs"])
assert jax.default_backend() == job["device"], f"JAX runs on {jax.default_backend()}"


def reward(completions, **_):
    watch.step_ended((jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))
    return watch.reward(completions)


config = json.loads((folder / "policy/config.json").read_text())
names = {
    "num_layers": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "embed_dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
}
precision = {"dtype": jax.numpy.bfloat16} if job["device"] == "gpu" else {}
shape = qwen2.ModelConfig(**{theirs: config[key] for theirs, key in names.items()}, rope_theta=10_000, **precision)
prompts = np.array([json.loads(line)["prompt"] for line in (folder / "prompts.jsonl").read_text().splitlines()])
width = max(job["prompt_lengths"]) + 2
mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
settings = rl_cluster.ClusterConfig(
    role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
    rollout_engine="vanilla",
    rollout_config=RolloutConfig(
        max_prompt_length=width,
        max_tokens_to_generate=job["new_tokens"],
        kv_cache_size=width + job["new_tokens"] + 1,
        temperature=1.0,
        top_p=1.0,
    ),
    training_config=rl_cluster.RLTrainingConfig(
        max_steps=job["steps"],
        eval_every_n_steps=job["steps"] + 1,
        actor_optimizer=optax.adam(3e-6),
        critic_optimizer=optax.adam(3e-6),
    ),
    offload_to_cpu=False,
)
with mesh:  # It fails under jax.set_mesh.
    actor, reference = qwen2.Qwen2(shape, rngs=nnx.Rngs(0)), qwen2.Qwen2(shape, rngs=nnx.Rngs(0))
    critic = create_critic_model(actor)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "policy")
cluster = rl_cluster.RLCluster(
    actor=actor, critic=critic, reference=reference, tokenizer=tokenizer, cluster_config=settings
)
with mesh:
    PPOLearner(cluster, PPOConfig(num_iterations=1), reward_fns=reward).train([{"prompts": prompts}] * job["steps"])
watch.finish()
