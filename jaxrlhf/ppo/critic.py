"""The critic's values, and refitting its head by least squares.

The head is linear in the final hidden states, and has up to two parts:

    value[t] = prompt(hidden[0]) + value(hidden[t])

`hidden[0]` predicts the response's first token, so it has seen the prompt alone. A language model's later states keep
little of the prompt in a linear form, so without the first part the critic would lose it after a few tokens. A head
that is trained by gradient has only the second part.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.lora import adapt
from jaxrlhf.models.packing import Pass, take
from jaxrlhf.ops.masks import masked
from jaxrlhf.ops.ridge import Moments, Ridge, ridge_moments, ridge_solution, update_ridge
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.forward import Hidden, response_states
from jaxrlhf.ppo.state import PPOState

PerToken = Float[Array, "batch response"]


def critic_states(
    critic: PyTree, state: PPOState, hidden: Hidden, part: Pass, architecture: Architecture, config: PPOConfig
) -> Hidden:
    """What the value head reads: a separate critic's own hidden states, or else the policy's `hidden`."""
    if "trunk" in critic:
        params = adapt(state.reference, critic, None if state.critic_architecture else config.lora)
        return response_states(params, part, state.critic_architecture or architecture, config)
    # Through a head that fits well, the value loss would swamp the policy's own gradient in the shared weights.
    return jax.lax.stop_gradient(hidden) if config.refits_head else hidden


def head_outputs(critic: PyTree, hidden: Hidden) -> dict[str, Float[Array, "shards slots"]]:
    """Each part of the head, applied at every token. Without a critic there are none."""

    def apply(layer: PyTree) -> Array:
        outputs = jnp.matmul(hidden.astype(jnp.float32), layer["kernel"], precision=jax.lax.Precision.HIGHEST)
        return (outputs + layer["bias"])[..., 0]

    return {name: apply(layer) for name, layer in critic.get("head", {}).items()}


def values_from(outputs: dict[str, PerToken], mask: Bool[Array, "batch response"], config: PPOConfig) -> PerToken:
    """Each token's value, which has not seen that token, from the head's `outputs` in rows. Zero off the mask."""
    values = jnp.zeros(mask.shape)
    for name, output in outputs.items():
        from_prompt = name == "prompt" or config.critic.per == "prompt"
        values += output[:, :1] if from_prompt else output
    return masked(values, mask)


def head_moments(
    fits: dict[str, Ridge],
    hidden: Hidden,
    outputs: dict[str, PerToken],
    returns: PerToken,
    mask: Bool[Array, "batch response"],
    part: Pass,
) -> dict[str, Moments]:
    """The regressions' samples in one pass, with every token of equal weight.

    The prompt's part is fitted to each response's mean return, and the token's part to what that leaves.
    """
    tokens = mask.sum(-1, keepdims=True)
    mean_returns = masked(returns, mask).sum(-1, keepdims=True) / jnp.maximum(tokens, 1)
    is_first = jnp.arange(mask.shape[1]) == 0
    samples = {
        "prompt": (jnp.broadcast_to(mean_returns, mask.shape), jnp.where(is_first, tokens, 0)),
        "value": (returns - outputs["prompt"][:, :1], mask),
    }
    moments = {}
    for name, fit in fits.items():
        targets, weights = (take(x.astype(jnp.float32), part.sources) for x in samples[name])
        moments[name] = ridge_moments(fit, hidden, targets, weights)
    return jax.lax.stop_gradient(moments)


def refit_head(state: PPOState, moments: dict[str, Moments]) -> PPOState:
    """The state with a value head that has learnt from a step's `moments`."""
    if not moments:
        return state
    fits, head = {}, {}
    for name, old in state.head_fits.items():
        fits[name] = update_ridge(old, moments[name])
        slope, intercept = ridge_solution(fits[name])
        if name == "value":  # The prompt's part holds the mean return, which would otherwise count twice.
            intercept -= fits[name].mean_y
        head[name] = {"kernel": slope[:, None], "bias": intercept[None]}
    return state.replace(critic=state.critic | {"head": head}, opt_state=state.opt_state | {"value_head": fits})
