"""The passes over given responses that the rollout and the update share."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import ValueHead
from jaxrlhf.models.layout import Sequences, align_to_response, join
from jaxrlhf.models.lora import adapt
from jaxrlhf.models.placement import cast_weights
from jaxrlhf.models.transformer import run_decoder
from jaxrlhf.ops.head import HeadInput, TokenStatistics, token_statistics
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.sharding import constrain, microbatch_count

Hidden = Float[Array, "batch response embed"]


def compute_weights(state: PPOState, config: PPOConfig) -> PyTree:
    """`state.trainable` in the compute dtype, but for the value head."""
    weights = cast_weights(state.trainable, config.dtype)
    if state.critic:
        weights["critic"]["head"] = state.critic["head"]
    return weights


def count_microbatches(prompts: Sequences, responses: Sequences, config: PPOConfig) -> int:
    row_tokens = prompts.tokens.shape[1] + responses.tokens.shape[1]
    return microbatch_count(len(prompts.tokens), row_tokens, config.microbatch_tokens)


def response_states(
    params: PyTree, prompts: Sequences, responses: Sequences, architecture: Architecture, config: PPOConfig
) -> Hidden:
    """For each response token, the final hidden state that predicts it."""
    hidden, _ = run_decoder(params, architecture, join(prompts, responses), remat=config.remat)
    return constrain(align_to_response(hidden, prompts.lengths, responses.tokens.shape[1]), "batch")


def predict_values(
    critic: PyTree,
    state: PPOState,
    policy_hidden: Hidden,
    prompts: Sequences,
    responses: Sequences,
    architecture: Architecture,
    config: PPOConfig,
) -> Float[Array, "batch response"]:
    """Each token's baseline, which has not seen that token. Of `state` it takes only what is frozen."""
    shape, hidden = responses.tokens.shape, policy_hidden
    if not critic:
        return jnp.zeros(shape)
    if config.critic.per == "prompt":  # The state that predicts the first token has seen the prompt alone.
        hidden = hidden[:, :1]
        responses = Sequences(responses.tokens[:, :1], jnp.minimum(responses.lengths, 1))
    if config.critic.kind == "separate":
        params = adapt(state.reference, critic, None if state.critic_architecture else config.lora)
        hidden = response_states(params, prompts, responses, state.critic_architecture or architecture, config)
    return jnp.broadcast_to(jnp.asarray(ValueHead().apply({"params": critic["head"]}, hidden)), shape)


def response_statistics(
    policy: HeadInput,
    reference: HeadInput | None,
    tokens: Array,
    kept_ids: Array | None,
    architecture: Architecture,
    config: PPOConfig,
) -> TokenStatistics:
    """Log-probs, entropy and KL of the very distribution that `config.sampling` draws from."""
    return token_statistics(
        policy,
        tokens,
        reference=reference,
        temperature=config.sampling.temperature,
        bans=config.sampling.bans(architecture),
        kept_ids=kept_ids,
        chunk=config.logit_chunk(len(tokens)),
    )
