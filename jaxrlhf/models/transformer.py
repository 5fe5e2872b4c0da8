"""The one decoder and the one encoder. Both map `Inputs` to hidden states."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float, PyTree

from jaxrlhf.models.architecture import Architecture, LayerKind
from jaxrlhf.models.attention import KeyValues, Prefix
from jaxrlhf.models.layers import MLP, PRODUCT, Attention, add_residual, embed, norm
from jaxrlhf.models.layout import Inputs
from jaxrlhf.sharding import platform


class DecoderLayer(nn.Module):
    architecture: Architecture
    kind: LayerKind

    @nn.compact
    def __call__(self, x: Array, inputs: Inputs, prefixes: Sequence[Prefix]) -> tuple[Array, KeyValues]:
        shape = self.architecture

        def finish(branch: Array, name: str) -> Array:
            return norm(branch, shape, f"{name}_output_norm") if shape.output_norms else branch

        mixed, key_values = Attention(shape, self.kind, name="attention")(
            norm(x, shape, "attention_norm"), inputs, prefixes
        )
        attended = add_residual(x, finish(mixed, "attention"))
        transformed = MLP(shape, name="mlp")(norm(x if shape.parallel_residual else attended, shape, "mlp_norm"))
        return add_residual(attended, finish(transformed, "mlp")), key_values


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_layer(layer: DecoderLayer, remat: bool, params: PyTree, *arguments: Any) -> Any:
    """Jitted, so that a deep model's layers are traced, differentiated and lowered once for each kind."""
    apply: Callable[..., Any] = layer.apply
    if remat:
        apply = jax.checkpoint(apply)
    elif platform() == "cpu":  # What lies between the products is more than half of the memory, and little work.
        apply = jax.checkpoint(apply, policy=jax.checkpoint_policies.save_only_these_names(PRODUCT))
    with _inlining(True):  # Of JAX's own jitted functions, which would inherit the caller's ban.
        return apply({"params": params}, *arguments)


def _inlining(allowed: bool) -> contextlib.AbstractContextManager[Any]:
    """XLA's CPU backend starts all work as early as it can: inlined, every layer would be recomputed at once."""
    return set_xla_metadata(inlineable=str(allowed).lower()) if platform() == "cpu" else contextlib.nullcontext()


class Decoder(nn.Module):
    architecture: Architecture
    remat: bool = False
    """Whether the backward pass recomputes each layer instead of keeping its activations."""

    @nn.compact
    def __call__(
        self, inputs: Inputs, prefixes: Sequence[Sequence[Prefix]] | None = None
    ) -> tuple[Float[Array, "batch time embed"], list[KeyValues]]:
        """The final hidden states, and each layer's keys and values. `prefixes` has an entry for each layer."""
        shape = self.architecture
        x, key_values = embed(inputs, shape), []
        for index in range(shape.layers):
            kind, name = shape.pattern[index % len(shape.pattern)], f"layer_{index}"
            arguments = (x, inputs, tuple(prefixes[index]) if prefixes else ())
            if self.is_initializing():
                x, own = DecoderLayer(shape, kind, name=name)(*arguments)
            else:
                layer = DecoderLayer(shape, kind, parent=None)
                with _inlining(False):
                    x, own = _apply_layer(layer, self.remat, self.get_variable("params", name), *arguments)
            key_values.append(own)
        return norm(x, shape, "norm"), key_values


def run_decoder(
    params: PyTree,
    architecture: Architecture,
    inputs: Inputs,
    prefixes: Sequence[Sequence[Prefix]] | None = None,
    *,
    remat: bool = False,
) -> tuple[Float[Array, "batch time embed"], list[KeyValues]]:
    """`Decoder` on the trunk of a language model's or a critic's `params`."""
    outputs: Any = Decoder(architecture, remat).apply({"params": params["trunk"]}, inputs, prefixes)
    return outputs


class EncoderLayer(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: Array, inputs: Inputs) -> Array:
        shape = self.architecture
        mixed, _ = Attention(shape, name="attention")(x, inputs)
        x = norm(x + mixed, shape, "attention_norm")
        return norm(x + MLP(shape, name="mlp")(x), shape, "mlp_norm")


class Encoder(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, inputs: Inputs) -> Float[Array, "batch time embed"]:
        shape = self.architecture
        x = norm(embed(inputs, shape), shape, "norm")
        for index in range(shape.layers):
            x = EncoderLayer(shape, name=f"layer_{index}")(x, inputs)
        return x
