import chex
import jax
import pytest

import jaxrlhf
from tests import tiny


def test_the_base_is_the_reference_and_is_held_once():
    config = tiny.config(lora={"rank": 2}, critic={"kind": "separate"})
    state = tiny.state(config, tiny.LLAMA)
    names = {
        path[-1].key for tree in (state.policy, state.critic["trunk"]) for path, _ in jax.tree.leaves_with_path(tree)
    }
    assert names == {"lora_a", "lora_b"}
    step, history = jaxrlhf.make_ppo_step(tiny.LLAMA, config, lambda rollout: rollout.mask.sum(-1)), []
    for _ in range(3):
        state, metrics = step(state, tiny.prompts())
        history.append(metrics)
    assert history[0]["kl/sequence"] < 1e-5 < 1e-2 < history[2]["kl/sequence"]
    assert max(metrics["policy/logprob_gap"] for metrics in history) < 1e-5
    assert all(x.any() for x in jax.tree.leaves(state.trainable))
    chex.assert_trees_all_equal(state.reference, tiny.params(tiny.LLAMA))


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("llama", ["query", "value", "gate", "down"]),
        ("gpt2", ["query", "value", "output", "down"]),
        ("gpt_neox", ["key", "value", "up"]),
    ],
)
def test_peft_and_the_merged_model_give_our_logits(kind, targets, tmp_path):
    import peft

    from tests import oracle

    source = oracle.write_checkpoint(tmp_path / "base", tiny.hf_config(kind, num_attention_heads=2))
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    config = tiny.config(lora={"rank": 2, "alpha": 3, "targets": targets})
    adapters = tiny.adapters(model.architecture, config.lora)
    adapted = jaxrlhf.adapt(params, adapters, config.lora)
    jaxrlhf.save_adapter(tmp_path / "adapter", model, adapters, config.lora)
    jaxrlhf.save_pretrained(tmp_path / "merged", model, adapted)
    for theirs in (
        peft.PeftModel.from_pretrained(oracle.load(source), tmp_path / "adapter"),
        oracle.load(tmp_path / "merged"),
    ):
        oracle.assert_same_logits(theirs, model.architecture, adapted, tiny.PROMPTS, 1e-4)
    assert abs(oracle.logits(theirs, [5, 6]) - oracle.logits(oracle.load(source), [5, 6])).max() > 0.05
