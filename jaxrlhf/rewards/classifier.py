"""A Hugging Face sequence classifier as a reward."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import jax
import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.conversations import Conversation
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import Classifier
from jaxrlhf.models.layout import Inputs, pack
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.rewards.inputs import Encoded, InputEncoder
from jaxrlhf.sharding import constrain, on_mesh_of, shard_count

_MIN_ROW_TOKENS = 256


@functools.partial(jax.jit, static_argnames="architecture")
def _classify(params: PyTree, inputs: Inputs, architecture: Architecture) -> Array:
    with on_mesh_of(params):
        return constrain(Classifier(architecture).apply({"params": params}, constrain(inputs, "batch")))


class ClassifierReward:
    """Building one checks it against the longest prompts. `load` then reads its weights."""

    def __init__(
        self, model: Pretrained, config: RewardConfig, name: str, dataset: Dataset, max_new_tokens: int
    ) -> None:
        self.model, self.config, self.name = model, config, name
        self.label = label_index(model, config.label)
        self.encoder = InputEncoder(model, config.input)
        self.warnings: dict[str, str] = {}
        """For each part of some prompt that the model does not read, a line that says so."""
        self.width = 0
        self.admit(dataset, max_new_tokens)

    def admit(self, dataset: Dataset, max_new_tokens: int) -> None:
        context, longest = self.model.architecture.context, 0
        for row in dataset.samples:
            size = len(self._encode_whole(dataset, row, "", finished=True).ids)
            self._note_omissions(dataset, row)
            if self.config.truncate is None and size + max_new_tokens > context:
                raise InputError(
                    f"reward {self.name}, {dataset.table.where(row)}: {size} prompt tokens and {max_new_tokens} new "
                    f"ones exceed its context of {context}; shorten them, or set its `truncate` to start or end"
                )
            longest = max(longest, size)
        # Texts are packed into rows of one width, with room for another tokenizer to need twice the tokens.
        self.width = max(self.width, self._width_for(2 * (longest + max_new_tokens)))

    def _note_omissions(self, dataset: Dataset, row: int) -> None:
        """The policy learns from the whole prompt all the same, so this is no reason to refuse the run."""
        prompt = dataset.inputs[row]
        try:
            if isinstance(prompt, Conversation):
                self.encoder.check_omissions(dataclasses.replace(prompt.with_reply("x"), arguments=None))
        except InputError as error:
            line = f"The reward model {self.name} does not read all of {dataset.table.where(row)}: {error}."
            self.warnings.setdefault(re.sub(r"\d", "", str(error)), line)

    def load(self, mesh: Mesh, dtype: str, pass_tokens: int, responses: int) -> None:
        self.params = self.model.load_params(mesh, dtype)
        shards = shard_count("batch", mesh)
        # A row holds two texts or more, so a step has about four passes and the last one wastes little.
        self.rows_per_pass = shards * max(1, min(pass_tokens // self.width, responses // shards // 8))

    def __call__(self, batch: Completions) -> list[float]:
        """Each host tokenises its own responses, and the mesh then scores all of them."""
        whole = [
            self._encode_whole(batch, row, *pair)
            for row, pair in enumerate(zip(batch.texts, batch.finished, strict=True))
        ]
        too_long = [float(len(encoded.ids) > self.model.architecture.context) for encoded in whole]
        batch.metrics[f"reward/{self.name}/truncated"] = too_long
        own = [self._cut(encoded) for encoded in whole]
        logits = self.logits([Encoded(*encoded) for encoded in hosts.concatenate(own)])[batch.rows]
        independent = logits.shape[1] == 1 or self.model.hf_config.problem_type == "multi_label_classification"
        probabilities = scipy.special.expit(logits) if independent else scipy.special.softmax(logits, -1)
        if logits.shape[1] > 1:
            batch.metrics[f"reward/{self.name}/probability"] = probabilities[:, self.label].tolist()
        return (logits if self.config.output == "logit" else probabilities)[:, self.label].tolist()

    def example(self, batch: Completions) -> str:
        ids = self.encode(batch, 0, batch.texts[0], batch.finished[0]).ids
        return f"The reward model {self.name} reads, for example: {self.model.tokenizer.decode(ids)!r}"

    def encode(self, source: Dataset | Completions, row: int, completion: str, finished: bool) -> Encoded:
        """The model's input."""
        return self._cut(self._encode_whole(source, row, completion, finished))

    def _encode_whole(self, source: Dataset | Completions, row: int, completion: str, finished: bool) -> Encoded:
        ended = finished or self.config.append_eos
        try:
            encoded = self.encoder.encode(source.inputs[row], completion, ended)
            if not encoded.ids or max(encoded.ids) >= self.model.architecture.vocab_size:
                raise InputError("its tokenizer gives no tokens, or one with no embedding")
        except InputError as error:
            raise InputError(f"reward {self.name}, {source.table.where(row)}: {error}") from error
        return encoded

    def _cut(self, encoded: Encoded) -> Encoded:
        """Every prompt left room for a response, but this tokenizer may need more tokens for one than the policy's.

        That is the policy's doing, and must not end the run. It is counted, and the run says so.
        """
        return self.encoder.truncate(encoded, self.config.truncate or "start")

    def logits(self, texts: Sequence[Encoded]) -> np.ndarray:
        """[texts, labels]. Passes have one shape, and there are as many as the tokens need."""
        sequences, shape = [text.ids for text in texts], self.model.architecture
        self.width = max(self.width, self._width_for(max(map(len, sequences))))
        inputs, starts = pack(sequences, self.width, self.rows_per_pass)
        if shape.token_types > 1:
            inputs = inputs._replace(
                types=pack([text.types for text in texts], self.width, self.rows_per_pass)[0].tokens
            )
        spans = [slice(start, start + self.rows_per_pass) for start in range(0, len(inputs.tokens), self.rows_per_pass)]
        outputs = [_classify(self.params, jax.tree.map(lambda x, span=span: x[span], inputs), shape) for span in spans]
        flat = np.concatenate(outputs).reshape(-1, len(shape.labels))
        return flat[starts + [pooled_at(self.model, ids) for ids in sequences]]

    def _width_for(self, tokens: int) -> int:
        return min(self.model.architecture.context, max(_MIN_ROW_TOKENS, 1 << (tokens - 1).bit_length()))


def pooled_at(model: Pretrained, ids: Sequence[int]) -> int:
    """As in transformers: an encoder's first token, or a decoder's last that is not its config's padding id."""
    if not model.architecture.causal:
        return 0
    padding = model.hf_config.pad_token_id
    return next((index for index in reversed(range(len(ids))) if ids[index] != padding), 0)


def label_index(model: Pretrained, label: int | str | None) -> int:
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
