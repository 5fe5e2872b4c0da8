"""transformers and PyTorch as the judge of our models."""

import functools

import jax
import numpy as np
import pytest

from jaxrlhf import Inputs, LanguageModel, Sequences
from tests import tiny

torch = pytest.importorskip("torch")
transformers = tiny.transformers


def nudge(weights):
    with torch.no_grad():
        for weight in weights:
            weight += 0.2 * torch.randn_like(weight)


def write_checkpoint(folder, config, dtype="float32", **options):
    """A small random model, written by transformers itself."""
    torch.manual_seed(0)
    kind = (
        transformers.AutoModelForSequenceClassification if config.architectures else transformers.AutoModelForCausalLM
    )
    model = kind.from_config(config)
    nudge(model.parameters())
    model.to(getattr(torch, dtype)).save_pretrained(folder, **options)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def load(name, classifier=False):
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval().requires_grad_(False)


def logits(model, ids):
    """Of one sequence, with no padding."""
    return model(torch.tensor([ids])).logits[0].numpy()


@functools.partial(jax.jit, static_argnums=0)
def _our_logits(architecture, params, inputs):
    return LanguageModel(architecture).apply({"params": params}, inputs)


def our_logits(architecture, params, rows):
    """Of each row. They come from one padded batch."""
    padded = np.asarray(_our_logits(architecture, params, Inputs.from_sequences(Sequences.from_lists(rows))))
    return [row[: len(ids)] for row, ids in zip(padded, rows, strict=True)]


def assert_same_logits(model, architecture, params, rows, tolerance):
    for ours, ids in zip(our_logits(architecture, params, rows), rows, strict=True):
        np.testing.assert_allclose(ours, logits(model, ids), atol=tolerance, rtol=0)


def assert_same_logprobs(model, prompts, responses, logprobs, tolerance):
    for prompt, response, ours in zip(prompts.to_lists(), responses.to_lists(), np.asarray(logprobs), strict=True):
        theirs = torch.tensor(logits(model, prompt + response)).log_softmax(-1)[len(prompt) - 1 :]
        np.testing.assert_allclose(ours[: len(response)], theirs[range(len(response)), response], atol=tolerance)
