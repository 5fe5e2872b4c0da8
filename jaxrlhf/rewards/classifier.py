"""A Hugging Face sequence classifier as a reward, with its own tokenizer and template."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.io.text import Prompt, encode, render_chat
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import Classifier
from jaxrlhf.models.layout import Inputs, pack
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.sharding import constrain, on_mesh_of, shard_count

_MIN_ROW_TOKENS = 256


@functools.partial(jax.jit, static_argnames="architecture")
def _classify(params: PyTree, inputs: Inputs, architecture: Architecture) -> Array:
    with on_mesh_of(params):
        return constrain(Classifier(architecture).apply({"params": params}, constrain(inputs, "batch")))


class ClassifierReward:
    """Building one checks it against the data. `load` then reads its weights."""

    def __init__(
        self, model: Pretrained, config: RewardConfig, name: str, dataset: Dataset, max_new_tokens: int
    ) -> None:
        self.model, self.config, self.name = model, config, name
        self.label = _label_index(model, config.label)
        longest = max(
            len(self._fit(self._prompt_ids(dataset, row), max_new_tokens, dataset.where(row)))
            for row in range(len(dataset.prompts))
        )
        # Texts are packed into rows of one width, with room for another tokenizer to need twice the tokens.
        self.width = self._width_for(2 * (longest + max_new_tokens))

    def load(self, mesh: Mesh, dtype: str, pass_tokens: int, responses: int) -> None:
        self.params = self.model.load_params(mesh, dtype)
        shards = shard_count("batch", mesh)
        # About a quarter of the most that a step could need, so that the last pass wastes little.
        self.rows_per_pass = shards * max(1, min(pass_tokens // self.width // 4, responses // shards // 8))

    def __call__(self, batch: Completions) -> Sequence[Any]:
        inputs = map(self.input_ids, batch.prompts, batch.texts, batch.finished)
        logits = self.logits([self._fit(ids, 0, origin) for ids, origin in zip(inputs, batch.origins, strict=True)])
        independent = logits.shape[1] == 1 or self.model.hf_config.problem_type == "multi_label_classification"
        probabilities = (scipy.special.expit(logits) if independent else scipy.special.softmax(logits, -1))[
            :, self.label
        ]
        if logits.shape[1] > 1:
            batch.log_metric(f"reward/{self.name}/probability", probabilities.mean())
        return (logits[:, self.label] if self.config.output == "logit" else probabilities).tolist()

    def input_ids(self, prompt: Prompt, completion: str, finished: bool) -> list[int]:
        """What the model reads: the conversation in its template if it has one, or else the texts in a row."""
        tokenizer, ended = self.model.tokenizer, finished or self.config.append_eos
        if tokenizer.chat_template:
            text = render_chat(tokenizer, _conversation(prompt, completion), continue_final_message=not ended)
            return encode(tokenizer, [text], templated=True)[0]
        if isinstance(prompt, str):
            text = prompt + completion
        else:
            text = "\n\n".join(message["content"] for message in _conversation(prompt, completion))
        ids, eos = encode(tokenizer, [text], templated=False)[0], tokenizer.eos_token_id
        needs_eos = ended and self.model.architecture.causal and eos is not None and ids[-1:] != [eos]
        return [*ids, eos] if needs_eos else ids

    def logits(self, sequences: Sequence[Sequence[int]]) -> np.ndarray:
        """[sequences, labels]. Passes have one shape, and there are as many as the tokens need."""
        self.width = max(self.width, self._width_for(max(map(len, sequences))))
        inputs, starts = pack(sequences, self.width, self.rows_per_pass)
        parts = zip(*(np.split(x, len(x) // self.rows_per_pass) for x in inputs), strict=True)
        outputs = np.concatenate([_classify(self.params, Inputs(*part), self.model.architecture) for part in parts])
        return outputs.reshape(-1, outputs.shape[-1])[starts + [self._pooled_at(ids) for ids in sequences]]

    def _pooled_at(self, ids: Sequence[int]) -> int:
        """As in transformers: an encoder's first token, or a decoder's last that is not its config's padding id."""
        if not self.model.architecture.causal:
            return 0
        return max((index for index, token in enumerate(ids) if token != self.model.hf_config.pad_token_id), default=0)

    def _prompt_ids(self, dataset: Dataset, row: int) -> list[int]:
        try:
            return self.input_ids(dataset.prompts[row], "", finished=True)
        except InputError as error:
            raise InputError(f"reward {self.name}, {dataset.where(row)}: {error}") from error

    def _width_for(self, tokens: int) -> int:
        return min(self.model.architecture.context, max(_MIN_ROW_TOKENS, 1 << (tokens - 1).bit_length()))

    def _fit(self, ids: list[int], to_come: int, origin: str) -> list[int]:
        """`ids`, if they fit the context with `to_come` more, or cut where the config allows it."""
        context = self.model.architecture.context
        if not ids or max(ids) >= self.model.architecture.vocab_size:
            raise InputError(f"reward {self.name}, {origin}: its tokenizer gives no tokens, or one with no embedding")
        if self.config.truncate is None and len(ids) + to_come > context:
            amount = f"{len(ids)} prompt tokens and {to_come} new ones" if to_come else f"{len(ids)} tokens"
            raise InputError(
                f"reward {self.name}, {origin}: {amount} exceed its context of {context}; "
                "shorten them, or set its `truncate` to start or end"
            )
        if len(ids) <= context:
            return ids
        special = self.model.tokenizer.all_special_ids  # Markers such as [CLS] and EOS stay where they are.
        if self.config.truncate == "start":
            head = ids[:1] if ids[0] in special else []
            return head + ids[len(head) - context :]
        tail = ids[-1:] if ids[-1] in special else []
        return ids[: context - len(tail)] + tail


def _conversation(prompt: Prompt, completion: str) -> list[dict[str, Any]]:
    *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if last["role"] == "assistant":  # The policy continued this message.
        return [*earlier, last | {"content": last["content"] + completion}]
    return [*earlier, last, {"role": "assistant", "content": completion}]


def _label_index(model: Pretrained, label: int | str | None) -> int:
    name, labels = model.source.name, model.architecture.labels
    if not labels:
        raise InputError(f"{name} has no classification head, so it cannot be a reward model")
    if label is None and len(labels) == 1:
        return 0
    if str(label) in labels:
        return labels.index(str(label))
    if isinstance(label, int) and 0 <= label < len(labels):
        return label
    problem = "needs a `label`" if label is None else f"has no label {label!r}"
    raise InputError(f"the reward model {name} {problem}; it has {', '.join(labels)}")
