"""Everything that carries over from one step to the next."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from jaxrlhf.display import summarize
from jaxrlhf.errors import InputError
from jaxrlhf.learning.optimizer import make_optimizer, with_schedule_of
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import param_shapes
from jaxrlhf.models.lora import init_adapters
from jaxrlhf.models.placement import weight_shardings
from jaxrlhf.ops.ridge import Ridge, init_ridge
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.sharding import make_mesh

_KEY_KIND = "threefry2x32"  # The one whose numbers do not depend on the mesh.


class Origin(NamedTuple):
    """The settings that a state's arrays were made from, by name, so that a change in the config can be noticed."""

    numbers: tuple[tuple[str, Any], ...]
    """Those that the state holds a copy of."""
    layout: tuple[tuple[str, Any], ...]
    """Those that decide which arrays it has."""


class PPOState(struct.PyTreeNode):
    """Arrays only. `replace` gives a changed copy."""

    policy: PyTree
    """In float32. With LoRA, the adapters alone: `adapt(state.reference, state.policy, config.lora)` is the model."""
    critic: PyTree
    """A value `head`, and for a separate critic its own `trunk`; in float32. Empty for GRPO and RLOO."""
    reference: PyTree
    """The starting policy, frozen, in the compute dtype."""
    opt_state: dict[str, optax.OptState]
    """Of the `policy`, of what the `critic` learns by gradient, and of a `value_head` that is refitted."""
    kl_coef: Float[Array, ""]
    key: UInt32[Array, " 2"]
    step: Int[Array, ""]
    """The steps taken so far."""
    skipped_in_a_row: Int[Array, ""]
    """How many of the latest updates were skipped for not being finite."""
    critic_architecture: Architecture | None = struct.field(pytree_node=False, default=None)
    """The shape of a critic that started from a reward model. It is part of the tree's structure, not a leaf."""
    origin: Origin | None = struct.field(pytree_node=False, default=None, repr=False)

    __repr__ = summarize

    @property
    def trainable(self) -> PyTree:
        return {"policy": self.policy, "critic": self.critic}

    @property
    def head_fits(self) -> dict[str, Ridge]:
        """The regression behind each part of a value head that learns by least squares."""
        return self.opt_state.get("value_head", {})

    def step_keys(self) -> tuple[PRNGKeyArray, PRNGKeyArray]:
        """This step's keys for sampling and for shuffling."""
        sampling, shuffling = jax.random.split(
            jax.random.fold_in(jax.random.wrap_key_data(self.key, impl=_KEY_KIND), self.step)
        )
        return sampling, shuffling


def optimizers(
    config: PPOConfig, custom: optax.GradientTransformation | None
) -> dict[str, optax.GradientTransformation]:
    settings = {"policy": config.optimizer}
    if config.has_critic and (config.critic.kind == "separate" or not config.refits_head):
        rate = config.critic.learning_rate
        settings["critic"] = config.optimizer.model_copy(update={} if rate is None else {"learning_rate": rate})
    return {name: custom or make_optimizer(own, config.batch.updates) for name, own in settings.items()}


def for_critic(config: PPOConfig, critic: Architecture | None) -> PPOConfig:
    """The config of a state whose `critic` started from a reward model, whether or not `critic.model` names that."""
    if critic is None or config.critic.fit:
        return config
    return config.model_copy(update={"critic": config.critic.model_copy(update={"fit": "gradient"})})


def head_parts(config: PPOConfig) -> tuple[str, ...]:
    """The linear layers of the value head, which `critic.py` describes."""
    if not config.refits_head:
        return ("value",)
    return ("prompt",) if config.critic.per == "prompt" else ("prompt", "value")


def learnt_by_gradient(weights: PyTree, config: PPOConfig) -> PyTree:
    """Of the `policy` and `critic` in `weights`, what their optimisers change."""
    critic = {name: x for name, x in weights["critic"].items() if name != "head" or not config.refits_head}
    return {"policy": weights["policy"], "critic": critic}


def _origin(config: PPOConfig, optimizer: optax.GradientTransformation | None) -> Origin:
    numbers = {"kl": config.kl.coef, "optimizer": (config.optimizer, config.critic.learning_rate)}
    layout = {
        "lora": config.lora and config.lora.model_copy(update={"merge": True}),
        "optimizer": "the default" if optimizer is None else "your own",
        "critic.kind": config.critic.kind if config.has_critic else None,
        "critic.fit": config.critic_fit if config.has_critic else None,
        "critic.per": config.critic.per if config.refits_head else None,
    }
    return Origin(tuple(numbers.items()), tuple(layout.items()))


def follow_config(state: PPOState, config: PPOConfig, optimizer: optax.GradientTransformation | None) -> PPOState:
    """The state with the config's KL coefficient and learning rates, where those have changed since it last saw them.

    While they have not, the state's own copies hold, which the KL controller or the user may have moved. A config that
    needs other arrays than the state has is an error.
    """
    old, new = state.origin, _origin(config, optimizer)
    if old is None or old == new:
        return state
    for (name, before), (_, now) in zip(old.layout, new.layout, strict=True):
        if before != now and (config.has_critic or not name.startswith("critic")):
            raise InputError(f"{name} was {before} when this state was made, and is now {now}; call init_state again")
    changed = {name for name, _ in set(new.numbers) - set(old.numbers)}
    if "kl" in changed:
        state = state.replace(kl_coef=jnp.float32(config.kl.coef))
    if "optimizer" in changed and optimizer is None:
        rates = {name: with_schedule_of(own, state.opt_state[name]) for name, own in optimizers(config, None).items()}
        state = state.replace(opt_state=state.opt_state | rates)
    return state.replace(origin=Origin(new.numbers, old.layout))


def frozen_state(params: PyTree, reference: PyTree, seed: int = 0) -> PPOState:
    """A state that `rollout` takes and `update` does not. It copies nothing, and has no critic and no optimiser."""
    everywhere = NamedSharding(jax.tree.leaves(params)[0].sharding.mesh, PartitionSpec())
    key, zero = jax.device_get(jax.random.key_data(jax.random.key(seed, impl=_KEY_KIND))), np.int32(0)
    return PPOState(params, {}, reference, {}, *jax.device_put((np.float32(0), key, zero, zero), everywhere))


def init_state(
    params: PyTree,
    architecture: Architecture,
    config: PPOConfig,
    *,
    seed: int = 0,
    mesh: Mesh | None = None,
    optimizer: optax.GradientTransformation | None = None,
    critic: tuple[Architecture, PyTree] | None = None,
) -> PPOState:
    """The state before the first step, sharded over `mesh`: by default the one that holds `params`, or all devices.

    Every leaf owns its buffer, so donating the state harms neither the reference nor `params`. An `optimizer` of your
    own must be passed to `update` or `make_ppo_step` too. `critic` is the architecture and weights of a reward model,
    for a separate critic to start from.
    """
    if (critic is None and config.critic.model) or (critic and config.critic.kind != "separate"):
        raise InputError("to start from a reward model, set critic.kind to separate and pass the model as `critic`")
    mesh = mesh or getattr(getattr(jax.tree.leaves(params)[0], "sharding", None), "mesh", None) or make_mesh()
    critic_architecture, critic_params = critic or (None, None)
    abstract = abstract_state(architecture, config, mesh, optimizer=optimizer, critic=critic_architecture)
    build = functools.partial(_build, architecture, critic_architecture, config, optimizer, seed)
    weights = jax.device_put((params, critic_params), weight_shardings((params, critic_params), mesh))
    return jax.jit(build, out_shardings=jax.tree.map(lambda x: x.sharding, abstract))(*weights)


def abstract_state(
    architecture: Architecture,
    config: PPOConfig,
    mesh: Mesh | AbstractMesh,
    *,
    optimizer: optax.GradientTransformation | None = None,
    critic: Architecture | None = None,
) -> PPOState:
    """The shapes, dtypes and shardings of `init_state`'s result, with nothing allocated."""
    build = functools.partial(_build, architecture, critic, config, optimizer, 0)
    shapes = jax.eval_shape(build, param_shapes(architecture), critic and param_shapes(critic))
    shardings = weight_shardings(shapes, mesh)
    return jax.tree.map(lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), shapes, shardings)


def _build(
    architecture: Architecture,
    critic_architecture: Architecture | None,
    config: PPOConfig,
    optimizer: optax.GradientTransformation | None,
    seed: int,
    params: PyTree,
    critic_params: PyTree,
) -> PPOState:
    def copy(tree: PyTree, dtype: str = "float32") -> PyTree:
        return jax.tree.map(lambda x: jnp.array(x, dtype, copy=True), tree)

    config = for_critic(config, critic_architecture)
    key = jax.random.key(seed, impl=_KEY_KIND)
    policy = init_adapters(params, config.lora, jax.random.fold_in(key, 2**31)) if config.lora else copy(params)
    critic, width = {}, (critic_architecture or architecture).hidden_size
    if config.has_critic:
        critic["head"] = {name: {"kernel": jnp.zeros((width, 1)), "bias": jnp.zeros(1)} for name in head_parts(config)}
    if config.critic.kind == "separate":
        critic["trunk"] = copy((critic_params or policy)["trunk"])
    if critic_params and not config.refits_head:
        critic["head"]["value"]["kernel"] = copy(critic_params["score"]["kernel"])
    weights = learnt_by_gradient({"policy": policy, "critic": critic}, config)
    opt_state = {name: own.init(weights[name]) for name, own in optimizers(config, optimizer).items()}
    if config.refits_head:
        opt_state["value_head"] = {name: init_ridge(width) for name in critic["head"]}
    return PPOState(
        policy=policy,
        critic=critic,
        reference=copy(params, config.dtype),
        opt_state=opt_state,
        kl_coef=jnp.float32(config.kl.coef),
        key=jax.random.key_data(key),
        step=jnp.int32(0),
        skipped_in_a_row=jnp.int32(0),
        critic_architecture=critic_architecture,
        origin=_origin(config, optimizer),
    )
