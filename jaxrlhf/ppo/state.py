"""Everything that carries over from one step to the next."""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import ValueHead
from jaxrlhf.models.placement import weight_shardings
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.optimizer import make_optimizer
from jaxrlhf.sharding import make_mesh

_KEY_KIND = "threefry2x32"  # The one whose numbers do not depend on the mesh.


class PPOState(struct.PyTreeNode):
    """Arrays only. `replace` gives a changed copy."""

    policy: PyTree
    """In float32."""
    critic: PyTree
    """A value `head`, and for a separate critic its own `trunk`; in float32."""
    reference: PyTree
    """The starting policy, frozen, in the compute dtype."""
    opt_state: optax.OptState
    kl_coef: Float[Array, ""]
    key: UInt32[Array, " 2"]
    step: Int[Array, ""]
    """The steps taken so far."""
    skipped_in_a_row: Int[Array, ""]
    """How many of the latest updates were skipped for not being finite."""

    @property
    def trainable(self) -> PyTree:
        """The tree that the optimiser sees."""
        return {"policy": self.policy, "critic": self.critic}

    def step_keys(self) -> tuple[PRNGKeyArray, PRNGKeyArray]:
        """This step's keys for sampling and for shuffling."""
        sampling, shuffling = jax.random.split(
            jax.random.fold_in(jax.random.wrap_key_data(self.key, impl=_KEY_KIND), self.step)
        )
        return sampling, shuffling


def init_state(
    params: PyTree,
    architecture: Architecture,
    config: PPOConfig,
    *,
    seed: int = 0,
    mesh: Mesh | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> PPOState:
    """The state before the first step, sharded over `mesh`: by default the one that holds `params`, or all devices.

    Every leaf owns its buffer, so donating the state harms neither the reference nor `params`. An `optimizer` of your
    own must be passed to `update` or `make_ppo_step` too.
    """
    mesh = mesh or getattr(getattr(jax.tree.leaves(params)[0], "sharding", None), "mesh", None) or make_mesh()

    def build(params: PyTree) -> PPOState:
        def copy(tree: PyTree, dtype: str) -> PyTree:
            return jax.tree.map(lambda x: jnp.array(x, dtype, copy=True), tree)

        key = jax.random.key(seed, impl=_KEY_KIND)
        policy = copy(params, "float32")
        critic = {"head": ValueHead().init(key, jnp.zeros(architecture.hidden_size))["params"]}
        if config.critic.kind == "separate":
            critic["trunk"] = copy(params["trunk"], "float32")
        return PPOState(
            policy=policy,
            critic=critic,
            reference=copy(params, config.dtype),
            opt_state=(optimizer or make_optimizer(config)).init({"policy": policy, "critic": critic}),
            kl_coef=jnp.float32(config.kl.coef),
            key=jax.random.key_data(key),
            step=jnp.int32(0),
            skipped_in_a_row=jnp.int32(0),
        )

    params = jax.device_put(params, weight_shardings(params, mesh))
    return jax.jit(build, out_shardings=weight_shardings(jax.eval_shape(build, params), mesh))(params)
