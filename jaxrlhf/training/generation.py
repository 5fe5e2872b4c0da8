"""`jaxrlhf generate`: trying a model on a few prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import open_pretrained
from jaxrlhf.io.text import Prompt
from jaxrlhf.learning.config import LearningConfig
from jaxrlhf.runtime import prepare_process
from jaxrlhf.sampling.config import SamplingConfig
from jaxrlhf.sampling.sample import check_context, check_step_size, sample
from jaxrlhf.sharding import make_mesh
from jaxrlhf.training.reading import read_config


def generate(
    model: str | Path,
    prompts: Sequence[Prompt],
    *,
    chat: bool | None = None,
    samples: int = 1,
    seed: int = 0,
    **sampling: Any,
) -> list[str]:
    """The responses of a hub model, a model's folder or a run's folder: `samples` in a row for each prompt.

    With `chat`, a text prompt is the user's message: by default, if the model has a chat template. `sampling` is the
    settings of `SamplingConfig`.
    """
    prepare_process()
    config = read_config(SamplingConfig, sampling)
    opened = open_pretrained(Path(model, "model") if Path(model, "run.json").exists() else model)
    if opened.architecture.labels:
        raise InputError(f"{model} is a classifier, and writes no text")
    if isinstance(prompts, str) or not all(prompts):
        raise InputError("give a list of prompts, none of them empty")
    if bool(opened.tokenizer.chat_template) if chat is None else chat:
        prompts = [[{"role": "user", "content": x}] if isinstance(x, str) else x for x in prompts]
    encoded = opened.encode(prompts)
    check_context(encoded.tokens.shape[1], config.max_new_tokens, opened.architecture)
    check_step_size(len(prompts) * samples, encoded.tokens.shape[1] + config.max_new_tokens)
    mesh = make_mesh(1, 1, devices=jax.local_devices())  # Decoding shards the weights along `tensor` alone.
    params = opened.load_params(mesh, LearningConfig().dtype)
    drawn = sample(params, encoded, jax.random.key(seed), opened.architecture, config, samples_per_prompt=samples)
    return opened.decode(drawn.responses, encoded if isinstance(prompts[0], str) else None)
