"""Small checkpoints that transformers wrote: the same logits, with the cache and after export too."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from tests import oracle, tiny

pytestmark = pytest.mark.oracle

MODELS = {
    "gpt2": ("gpt2", {}),
    "gpt2, untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu"}),
    "llama": ("llama", {"head_dim": 6, "attention_bias": True, "mlp_bias": True}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 50.0}}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_sampling_and_export(name, tmp_path):
    kind, fields = MODELS[name]
    source = oracle.write_checkpoint(
        tmp_path / "source", tiny.hf_config(kind, **fields), "bfloat16", max_shard_size="3KB"
    )
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    theirs, architecture = oracle.load(source), model.architecture
    rows = [*tiny.PROMPTS, list(range(3, 23))]
    oracle.assert_same_logits(theirs, architecture, params, rows, 1e-4)

    samples = jaxrlhf.sample(
        params, tiny.prompts(), jax.random.key(0), architecture, jaxrlhf.SamplingConfig(max_new_tokens=12)
    )
    assert samples.responses.lengths.max() == 12
    oracle.assert_same_logprobs(theirs, tiny.prompts(), samples.responses, samples.logprobs, 1e-4)

    changed = tiny.params(architecture)
    jaxrlhf.save_pretrained(tmp_path / "export", model, changed, shard_bytes=4000)
    exported = oracle.load(tmp_path / "export")
    oracle.assert_same_logits(exported, architecture, changed, rows, 1e-4)
    assert (exported.get_input_embeddings().weight is exported.get_output_embeddings().weight) == architecture.tied
    assert tiny.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").dtype == oracle.torch.float32


def test_the_policy_gradient_is_pytorchs(tmp_path):
    import optax

    source = oracle.write_checkpoint(tmp_path, tiny.hf_config("gpt2"))
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    config, sgd, scores = tiny.config(algorithm={"lam": 1}), optax.sgd(1.0), np.linspace(-1, 1, 8)
    state = jaxrlhf.init_state(params, model.architecture, config, optimizer=sgd)
    rollout = jaxrlhf.rollout(state, tiny.prompts(), model.architecture, config)
    state, _ = jaxrlhf.update(state, rollout, scores, model.architecture, config, optimizer=sgd)

    # At the first step values and KL are zero, so PPO is REINFORCE on the scores, whitened over tokens.
    torch, theirs = oracle.torch, oracle.load(source).requires_grad_()
    per_token = np.repeat(scores, rollout.responses.lengths)
    for prompt, response, score in zip(tiny.PROMPTS, rollout.responses.to_lists(), scores, strict=True):
        logits = theirs(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="sum")
        (loss * (score - per_token.mean()) / per_token.std() / len(per_token)).backward()
    jaxrlhf.save_pretrained(tmp_path / "after", model, state.policy)
    for before, after in zip(theirs.parameters(), oracle.load(tmp_path / "after").parameters(), strict=True):
        assert_allclose((before - after).detach(), before.grad, atol=2e-5)
