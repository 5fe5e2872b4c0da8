"""An estimate of each device's memory in a step, from shapes alone."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jaxtyping import PyTree

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import param_shapes
from jaxrlhf.models.lora import init_adapters
from jaxrlhf.models.placement import weight_shardings
from jaxrlhf.ops.draw import TOP_P_CAP
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.forward import shape_for
from jaxrlhf.ppo.state import head_parts
from jaxrlhf.sharding import DECODING, TRAINING, Rules, shard_count


class Memory(NamedTuple):
    """Bytes on each device, by what they hold. The rollout's and the update's are never needed at once."""

    held: dict[str, float]
    rollout: dict[str, float]
    update: dict[str, float]

    @property
    def peak(self) -> float:
        return sum(self.held.values()) + max(sum(self.rollout.values()), sum(self.update.values()))


def numbers_per_device(weights: PyTree, mesh: AbstractMesh, rules: Rules = TRAINING) -> int:
    shardings = weight_shardings(weights, mesh, rules)
    return sum(
        jax.tree.leaves(jax.tree.map(lambda x, where: math.prod(where.shard_shape(x.shape)), weights, shardings))
    )


def estimate_memory(
    shape: Architecture, config: PPOConfig, prompt_width: int, mesh: AbstractMesh, critic: Architecture | None = None
) -> Memory:
    """For a resolved `config`, with the default optimiser. What is held is exact; the rest counts the big arrays."""
    size, weights, lora = jnp.dtype(config.dtype).itemsize, param_shapes(shape), config.lora
    trunks = [shape, critic or shape] if config.critic.kind == "separate" else [shape]
    own = jax.eval_shape(lambda x: init_adapters(x, lora, jax.random.key(0)), weights) if lora else weights
    critic_trunk = (param_shapes(critic) if critic else own)["trunk"] if len(trunks) == 2 else {}
    trained = numbers_per_device([own, critic_trunk], mesh)
    covariances = 4 * len(head_parts(config)) * trunks[-1].hidden_size ** 2 if config.refits_head else 0

    response, sampling, shards = config.sampling.max_new_tokens, config.sampling, shard_count("batch", mesh)
    rows = config.batch.rows / shards
    with jax.sharding.use_abstract_mesh(mesh):
        passes = shape_for(shape, config, config.batch.rows // config.batch.minibatches, prompt_width, response)
    pass_rows, length = passes.rows, passes.width
    vocab = shape.table_size / shard_count("vocab", mesh)
    table, logits = vocab * shape.hidden_size, 4 * vocab * min(pass_rows * length, config.logit_tokens)
    cached = prompt_width * config.batch.prompts / math.gcd(config.batch.prompts, shards) + response * rows
    kept_ids = 4 * rows * response * (sampling.top_k or (TOP_P_CAP if sampling.top_p else 0))

    gathers = mesh.shape["fsdp"] > 1
    gathered = gathers * 2 * size * numbers_per_device(weights["trunk"]["layer_0"], mesh, DECODING)
    per_layer = [_kept_by_a_layer(trunk, size, length, mesh) for trunk in trunks]
    stored = (
        [size * _products(trunk, mesh) for trunk in trunks] if mesh.abstract_device.platform == "cpu" else per_layer
    )
    stored = [size * trunk.hidden_size for trunk in trunks] if config.remat else stored
    per_token = max(per_layer) + sum(trunk.layers * x for trunk, x in zip(trunks, stored, strict=True))
    copied_for_decoding = gathers or (size == 2 and not lora)
    return Memory(
        held={
            "weights": 4 * trained,
            "optimiser": 8 * trained + covariances,
            "reference": size * numbers_per_device(weights, mesh),
        },
        rollout={
            "weights for decoding": copied_for_decoding * size * numbers_per_device(weights, mesh, DECODING),
            "cache": 2 * size * shape.layers * _local(shape.kv_heads, mesh) * shape.head_size * cached,
            "responses": size * rows * response * shape.hidden_size + kept_ids + 12 * rows * vocab,
            "reference pass": pass_rows * length * max(per_layer) + 4 * logits + gathers * 2 * size * table + gathered,
        },
        update={
            "gradients": 4 * trained + gathered + 2 * covariances,
            "weights for computing": (size == 2) * size * trained + gathered,
            "activations": pass_rows * length * per_token,
            "output head": 3 * logits + ((not lora) + gathers) * size * table + kept_ids,
        },
    )


def _local(heads: int, mesh: AbstractMesh) -> int:
    parts = shard_count("heads", mesh)
    return heads if heads % parts else heads // parts


def _kept_by_a_layer(shape: Architecture, size: int, length: int, mesh: AbstractMesh) -> float:
    """The bytes of one token that the backward pass needs: norms' inputs and outputs, attention's and the MLP's."""
    heads, kv_heads = _local(shape.heads, mesh), _local(shape.kv_heads, mesh)
    fused = shape.fused_attention and size == 2 and mesh.abstract_device.platform != "cpu" and length > 128
    wide = (5 if shape.gated_mlp else 4) * shape.mlp_size / shard_count("mlp", mesh)
    scores = 0 if fused and shape.attention_softcap is None else 2 * 4 * heads * length
    return size * (4 * shape.hidden_size + 2 * (heads + kv_heads) * shape.head_size + wide) + scores


def _products(shape: Architecture, mesh: AbstractMesh) -> float:
    """The numbers of one token that a layer keeps on CPU: its input, and its products but the last."""
    attention = (_local(shape.heads, mesh) + 2 * _local(shape.kv_heads, mesh)) * shape.head_size
    return 2 * shape.hidden_size + attention + (1 + shape.gated_mlp) * shape.mlp_size / shard_count("mlp", mesh)
