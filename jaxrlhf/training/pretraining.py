"""Plain text whose language-model loss is mixed into PPO's, so that the policy keeps what it knew (PPO-ptx)."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.prompts import rows_for_step
from jaxrlhf.io.tables import about_row, read_table
from jaxrlhf.io.text import check_text_size
from jaxrlhf.limits import MAX_TEXT_BYTES
from jaxrlhf.supervised import Example, Packed, pack_examples
from jaxrlhf.training.config import PretrainingConfig, RunConfig


class PretrainingText:
    def __init__(self, settings: PretrainingConfig, model: Pretrained) -> None:
        self.settings, self.model, table = settings, model, read_table(settings, [settings.column])
        self.texts, self.fingerprint = (
            table.column(settings.column),
            f"{table.fingerprint()}, {settings.rows} x {settings.tokens} of {settings.column}",
        )
        self.width = min(settings.tokens, model.architecture.context)
        for row, text in enumerate(self.texts):
            if not isinstance(text, str):
                raise InputError(f"{table.where(row)}: `{settings.column}` must be text")
            if len(text) > MAX_TEXT_BYTES // 4:  # Anything shorter is within the limit, and is not worth encoding.
                with about_row(table, row):
                    check_text_size(text)

    def batches(self, config: RunConfig, step: int, shards: int) -> Packed:
        """One for each of the step's updates, stacked. A long text gives a window at a random place."""
        size, batches = self.settings.rows, []
        rows_per_pass = shards * max(1, min(config.microbatch_tokens // self.width, size // shards))
        for update in range((step - 1) * config.batch.updates, step * config.batch.updates):
            texts = [self.texts[row] for row in rows_for_step(len(self.texts), config.seed, update, size)]
            generator, examples = np.random.default_rng([config.seed, update]), []
            for ids in self.model.codec.encode(texts, templated=False):
                start = generator.integers(max(len(ids) - self.width, 1))
                window = ids[start : start + self.width + 1]
                examples.append(Example.next_tokens(window, [True] * len(window)))
            batches.append(pack_examples(examples, self.width, rows_per_pass, size))
        return jax.tree.map(lambda *parts: jnp.asarray(np.stack(parts)), *batches)
