"""`jaxrlhf generate`: trying a model on a few prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrlhf.errors import InputError
from jaxrlhf.io.conversations import Conversation, as_conversation, read_prompts
from jaxrlhf.io.pretrained import open_pretrained
from jaxrlhf.io.showing import show_tokens
from jaxrlhf.io.text import Prompt
from jaxrlhf.learning.config import LearningConfig
from jaxrlhf.models.layout import Sequences
from jaxrlhf.runtime import prepare_process
from jaxrlhf.sampling.config import SamplingConfig
from jaxrlhf.sampling.sample import check_context, check_step_size, sample
from jaxrlhf.sharding import make_mesh
from jaxrlhf.training.progress import Say
from jaxrlhf.training.reading import read_config
from jaxrlhf.training.record import record_of_model, trained_model


def generate(
    model: str | Path,
    prompts: Sequence[Prompt],
    *,
    chat: bool | None = None,
    samples: int = 1,
    seed: int = 0,
    say: Say | None = None,
    **sampling: Any,
) -> list[str]:
    """The responses of a model, an adapter or a run's folder: `samples` in a row for each prompt.

    With `chat`, a text prompt is the user's message. By default a run's model gets its prompts as it did in the run,
    with the run's system message, and any other gets chat if it has a template. `sampling` is the settings of
    `SamplingConfig`. `say` is shown the first prompt as the model reads it.
    """
    prepare_process()
    config = read_config(SamplingConfig, sampling)
    opened = open_pretrained(trained_model(model))
    if opened.architecture.labels:
        raise InputError(f"{model} is a classifier, and writes no text")
    inputs = _as_in_the_run(read_prompts(prompts), model, chat, bool(opened.tokenizer.chat_template))
    ids = opened.renderer.encode_prompts(inputs)
    encoded = Sequences.from_lists(ids)
    check_context(encoded.tokens.shape[1], config.max_new_tokens, opened.architecture)
    check_step_size(len(prompts) * samples, encoded.tokens.shape[1] + config.max_new_tokens)
    if say:
        say(f"The model reads:\n{show_tokens(opened.renderer.controls, ids[0], brief=True)}")
    mesh = make_mesh(1, 1, devices=jax.local_devices())  # Decoding shards the weights along `tensor` alone.
    params = opened.load_params(mesh, LearningConfig().dtype)
    drawn = sample(params, encoded, jax.random.key(seed), opened.architecture, config, samples_per_prompt=samples)
    return opened.decode(drawn.responses, encoded if isinstance(inputs[0], str) else None)


def _as_in_the_run(
    prompts: list[str | Conversation], model: str | Path, chat: bool | None, has_template: bool
) -> list[str | Conversation]:
    record = record_of_model(model)
    identity = record.identity if record else {}
    chat = identity.get("prompts.chat", has_template) if chat is None else chat

    def as_read(prompt: str | Conversation) -> str | Conversation:
        if isinstance(prompt, str) and not chat:
            return prompt + identity.get("prompts.ending", "")
        return as_conversation(prompt).with_default_system(identity.get("prompts.system"))

    return list(map(as_read, prompts))
