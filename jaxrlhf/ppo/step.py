"""One PPO step as one compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import Array, Float

from jaxrlhf.learning.accumulate import Metrics
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layout import Sequences
from jaxrlhf.ppo.advantages import AdvantageFn, estimate_advantages
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.loss import LossFn, ppo_loss
from jaxrlhf.ppo.rollout import rollout
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.ppo.update import update
from jaxrlhf.sharding import on_mesh_of
from jaxrlhf.supervised import Packed


def make_ppo_step(
    architecture: Architecture,
    config: PPOConfig,
    reward_fn: Callable[..., Float[Array, " batch"]],
    *,
    loss_fn: LossFn = ppo_loss,
    advantage_fn: AdvantageFn = estimate_advantages,
    optimizer: optax.GradientTransformation | None = None,
    donate: bool = True,
) -> jax.stages.Wrapped:
    """Compiles `step(state, prompts, *reward_args) -> (state, metrics)`, sharded as the state is.

    `reward_fn(rollout, *reward_args)` is a pure JAX function that gives a score for each response or token. Pass a
    reward model's weights in `reward_args`: closed over, they would be compiled into the program.

    The step donates `state`, so use only the one that it returns. In a notebook, whose cells run again on old
    states, turn `donate` off: two states then exist at once.
    """

    def ppo_step(
        state: PPOState, prompts: Sequences, *reward_args: Any, pretraining: Packed | None = None
    ) -> tuple[PPOState, Metrics]:
        with jax.named_scope("rollout"):
            experience = rollout(state, prompts, architecture, config)
        with jax.named_scope("reward"), on_mesh_of(state):
            scores = reward_fn(experience, *reward_args)
        with jax.named_scope("update"):
            return update(
                state,
                experience,
                scores,
                architecture,
                config,
                pretraining=pretraining,
                loss_fn=loss_fn,
                advantage_fn=advantage_fn,
                optimizer=optimizer,
            )

    return jax.jit(ppo_step, donate_argnums=0 if donate else ())
