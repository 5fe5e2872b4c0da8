"""The passes over given responses that the rollout and the update share. They work on packed tokens."""

from jaxtyping import Array, Bool, Float, PyTree

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layout import Sequences
from jaxrlhf.models.packing import Pass, PassShape, pack_passes, pass_shape, take
from jaxrlhf.models.placement import cast_weights
from jaxrlhf.models.transformer import run_decoder
from jaxrlhf.ops.head import HeadInput, TokenStatistics, token_statistics
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.state import PPOState

Hidden = Float[Array, "shards slots embed"]


def compute_weights(state: PPOState, config: PPOConfig) -> PyTree:
    """`state.trainable` in the compute dtype, but for the value head."""
    weights = cast_weights(state.trainable, config.dtype)
    if state.critic:
        weights["critic"]["head"] = state.critic["head"]
    return weights


def shape_for(
    architecture: Architecture, config: PPOConfig, rows: int, prompt_width: int, response_width: int
) -> PassShape:
    """For `rows` of a step's responses: a minibatch has only its share of each prompt's samples."""
    siblings = min(-(-config.batch.samples_per_prompt * rows // config.batch.rows), config.batch.samples_per_prompt)
    return pass_shape(architecture, rows, prompt_width, response_width, siblings, config.microbatch_tokens)


def pack_responses(
    prompts: Sequences,
    responses: Sequences,
    mask: Bool[Array, "batch response"],
    architecture: Architecture,
    config: PPOConfig,
) -> tuple[Pass, Array | int]:
    shape = shape_for(architecture, config, len(mask), prompts.tokens.shape[1], mask.shape[1])
    return pack_passes(prompts, responses, mask.any(-1), shape)


def response_states(params: PyTree, part: Pass, architecture: Architecture, config: PPOConfig) -> Hidden:
    """For each response token of the pass, the final hidden state that predicts it."""
    hidden, _ = run_decoder(params, architecture, part.inputs, remat=config.remat)
    return take(hidden, part.predictors)


def response_statistics(
    policy: HeadInput,
    reference: HeadInput | None,
    part: Pass,
    tokens: Array,
    kept_ids: Array | None,
    architecture: Architecture,
    config: PPOConfig,
) -> TokenStatistics:
    """Log-probs, entropy and KL of the very distribution that `config.sampling` draws from."""
    return token_statistics(
        policy,
        take(tokens, part.sources),
        reference=reference,
        temperature=config.sampling.temperature,
        bans=config.sampling.bans(architecture),
        steps=part.sources % tokens.shape[1],
        kept_ids=None if kept_ids is None else take(kept_ids, part.sources),
        chunk=config.logit_tokens,
        used=part.used,
    )
