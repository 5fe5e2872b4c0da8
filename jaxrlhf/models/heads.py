"""Heads on a trunk: the vocabulary, or a classifier's labels."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import ACTIVATIONS, INITIALIZER, dense
from jaxrlhf.models.layout import Inputs
from jaxrlhf.models.transformer import Decoder, Encoder
from jaxrlhf.ops.head import HeadInput
from jaxrlhf.sharding import constrain


def output_table(params: PyTree) -> Float[Array, "vocab embed"]:
    """A language model's output head. A tied one is the embedding table itself, so it trains as one parameter."""
    return params.get("unembed", params["trunk"]["tokens"])["embedding"]


def head_input(params: PyTree, hidden: Array, architecture: Architecture) -> HeadInput:
    """The table is gathered across `fsdp` here, once, and not for each chunk."""
    return HeadInput(hidden, constrain(output_table(params), "vocab"), architecture.logit_softcap)


class LanguageModel(nn.Module):
    """All logits at once, for inspection. Training never builds them: it uses the trunk and `token_statistics`."""

    architecture: Architecture

    @nn.compact
    def __call__(self, inputs: Inputs) -> Float[Array, "batch time vocab"]:
        shape = self.architecture
        hidden, _ = Decoder(shape, name="trunk")(inputs)
        if not shape.tied:
            nn.Embed(shape.table_size, shape.hidden_size, embedding_init=INITIALIZER, name="unembed").attend(hidden)
        return HeadInput(hidden, output_table(self.variables["params"]), shape.logit_softcap).logits()[
            ..., : shape.vocab_size
        ]


class Classifier(nn.Module):
    """Label logits at every position. The caller picks the one that stands for each sequence."""

    architecture: Architecture
    remat: bool = False

    @nn.compact
    def __call__(self, inputs: Inputs) -> Float[Array, "batch time labels"]:
        shape = self.architecture
        if shape.causal:
            hidden, _ = Decoder(shape, self.remat, name="trunk")(inputs)
        else:
            pooled = dense(Encoder(shape, name="trunk")(inputs), shape.hidden_size, True, "pooler")
            hidden = ACTIVATIONS[shape.pooler_activation](pooled)
        return dense(hidden.astype(jnp.float32), len(shape.labels), not shape.causal, "score")


def random_params(architecture: Architecture, key: PRNGKeyArray) -> PyTree:
    """Fresh weights: a classifier's if the architecture has labels, otherwise a language model's."""
    model = Classifier(architecture) if architecture.labels else LanguageModel(architecture)
    token = jnp.zeros((1, 1), jnp.int32)
    return model.init(key, Inputs(token, token, token))["params"]


@functools.cache
def param_shapes(architecture: Architecture) -> PyTree:
    """The shapes of `random_params`, with nothing allocated."""
    first = dataclasses.replace(architecture, layers=1)  # All layers' weights are alike, and tracing each is slow.
    shapes = jax.eval_shape(lambda: random_params(first, jax.random.key(0)))
    shapes["trunk"] |= {f"layer_{index}": shapes["trunk"]["layer_0"] for index in range(architecture.layers)}
    return shapes


def param_count(architecture: Architecture) -> int:
    return sum(x.size for x in jax.tree.leaves(param_shapes(architecture)))
