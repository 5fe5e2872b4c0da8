"""Loading a Hugging Face model, without PyTorch, pickles or remote code."""

import contextlib
import copy
import dataclasses
import datetime
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import transformers
from jax.sharding import Mesh
from jaxtyping import DTypeLike, PyTree

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.io.disk import require_space
from jaxrlhf.io.families import Family, architecture_of, check_sizes, family_of
from jaxrlhf.io.hub import Source, locate
from jaxrlhf.io.templates import default_stop_ids, encode_prompts, set_template
from jaxrlhf.io.tensors import check_tensors, read_params
from jaxrlhf.io.text import Codec, Prompt
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import param_count
from jaxrlhf.models.layout import Sequences
from jaxrlhf.sharding import make_mesh


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """All of a Hugging Face model but its weights."""

    architecture: Architecture
    codec: Codec = dataclasses.field(repr=False)
    hf_config: Any = dataclasses.field(repr=False)
    family: Family = dataclasses.field(repr=False)
    source: Source
    tokenizer_source: Source = dataclasses.field(repr=False)

    @property
    def tokenizer(self) -> Any:
        return self.codec.tokenizer

    def encode(self, prompts: Sequence[Prompt], width: int | None = None) -> Sequences:
        """Texts, or chats with the assistant's turn open, as `train` tokenises them. `width` is that of the padding."""
        return Sequences.from_lists(encode_prompts(self.codec, prompts, self.architecture.vocab_size), width)

    def decode(self, responses: Sequences, after: Sequences | None = None) -> list[str]:
        """The text of each response, less its stop token. Only `after` its text prompt does it keep a leading space."""
        rows, stop_ids = responses.to_lists(), self.architecture.stop_ids
        contexts = [[]] * len(rows) if after is None else after.to_lists()
        # A stop token ends the text and is not part of it, even if the tokenizer does not count it as special.
        return [
            self.codec.decode_continuation(
                contexts[index * len(contexts) // len(rows)], row[: -1 if row[-1] in stop_ids else None]
            )
            for index, row in enumerate(rows)
        ]

    @property
    def stored_bytes(self) -> int:
        return param_count(self.architecture) * jnp.dtype(self.hf_config.to_dict()["dtype"] or "float32").itemsize

    def fingerprint(self) -> str:
        own = self.source.fingerprint()
        return (
            own if self.tokenizer_source is self.source else f"{own} {self.tokenizer_source.fingerprint(weights=False)}"
        )

    def checked_files(self) -> list[Path]:
        """The weights' files, downloaded if need be."""
        files = self.source.weight_files()
        with _about(self.source):
            check_tensors(files, self.family, self.architecture)
        return files

    def load_params(self, mesh: Mesh | None = None, dtype: DTypeLike = "float32") -> PyTree:
        return read_params(self.checked_files(), self.family, self.architecture, mesh or make_mesh(), dtype)


def load_pretrained(
    name: str | Path, *, mesh: Mesh | None = None, dtype: DTypeLike = "float32", **options: Any
) -> tuple[Pretrained, PyTree]:
    """A language model or sequence classifier from a folder or hub id, and its weights, sharded over `mesh`.

    `options` are those of `open_pretrained`.
    """
    pretrained = open_pretrained(name, **options)
    return pretrained, pretrained.load_params(mesh, dtype)


def fetch_weights(models: Sequence[Pretrained]) -> None:
    """Fails now if any weights may not be read, would not fit the hub's cache, or do not match their config."""
    needed = sum(source.bytes_to_download() for source in {model.source for model in models})
    require_space(huggingface_hub.constants.HF_HUB_CACHE, needed, "the models' weights")
    for model in models:
        model.checked_files()


def open_pretrained(
    name: str | Path | Source,
    *,
    revision: str | None = None,
    tokenizer: str | Path | Source | None = None,
    chat_template: str | None = None,
    chat_template_arguments: Mapping[str, Any] | None = None,
    stop_ids: Sequence[int] | None = None,
    date: datetime.datetime | None = None,
    fused_attention: bool = True,
) -> Pretrained:
    """Reads and checks the config and the tokenizer, and touches no weights. The options are the run's settings."""
    source = locate(name, revision)
    tokenizer_source = locate(tokenizer) if tokenizer else source
    stated = [source.read_json(file) for file in ("generation_config.json", "config.json")]
    if not stated[1]:
        raise InputError(f"{source.name} has no config.json, so it is not a whole Hugging Face model")
    with _about(source):
        check_sizes(stated[1])
        family = family_of(stated[1])
        hf_config = _text_part(_from_pretrained(transformers.AutoConfig, source, "config"))
        try:
            architecture = architecture_of(hf_config.to_dict())
        except (ArithmeticError, AttributeError, KeyError, TypeError) as error:
            raise InputError(f"config.json does not describe a model: {first_line(error)}") from error
        stated_stop_ids = _stated_stop_ids(stated)
    with _about(tokenizer_source):
        codec = Codec(
            _from_pretrained(transformers.AutoTokenizer, tokenizer_source, "tokenizer"), date or datetime.datetime.now()
        )
        known = set(codec.tokenizer.get_vocab().values())
        if known <= set(codec.tokenizer.all_special_ids):  # What transformers builds when it finds no files.
            raise InputError("it has no tokenizer files")
        set_template(codec.tokenizer, chat_template, chat_template_arguments or {})
    architecture = dataclasses.replace(
        architecture,
        stop_ids=tuple(default_stop_ids(stated_stop_ids, codec, architecture) if stop_ids is None else stop_ids),
        unused_ids=tuple(sorted(set(range(architecture.vocab_size)) - known)),
        fused_attention=fused_attention,
    )
    if unknown := [token for token in stop_ids or () if token not in known or token >= architecture.vocab_size]:
        raise InputError(f"stop_ids: {source.name} has no token {unknown[0]}")
    return Pretrained(architecture, codec, hf_config, family, source, tokenizer_source)


@contextlib.contextmanager
def _about(source: Source) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from error


def _from_pretrained(loader: Any, source: Source, what: str) -> Any:
    try:
        return loader.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise InputError(f"its {what} does not load: {first_line(error)}") from error


def _text_part(config: Any) -> Any:
    """Of a multimodal Gemma 3, the language model as a model of its own."""
    if config.model_type != "gemma3":
        return config
    text, is_classifier = config.text_config, "Classification" in str(config.architectures)
    text.architectures = ["Gemma3TextForSequenceClassification" if is_classifier else "Gemma3ForCausalLM"]
    text.id2label, text.label2id, text.dtype = config.id2label, config.label2id, config.dtype
    return text


def _stated_stop_ids(files: Sequence[dict[str, Any]]) -> list[int] | None:
    """What transformers would stop at, if the first of these files that says so does."""
    stated = next((file["eos_token_id"] for file in files if file.get("eos_token_id") is not None), None)
    if stated is None:
        return None
    ids = stated if isinstance(stated, list) else [stated]
    if not all(isinstance(token, int) for token in ids):
        raise InputError("its eos_token_id must be an id or a list of ids")
    return ids


def as_reward_model(base: Pretrained) -> Pretrained:
    """A language model with a score head of one output in place of its own; a reward model stays as it is."""
    if len(base.architecture.labels) > 1:
        raise InputError(f"{base.source.name} has {len(base.architecture.labels)} outputs, and a reward model has one")
    if base.architecture.labels:
        return base
    config = copy.deepcopy(base.hf_config)
    config.id2label, config.label2id = {0: "score"}, {"score": 0}
    config.architectures = [type(config).__name__.replace("Config", "ForSequenceClassification")]
    return dataclasses.replace(
        base, architecture=dataclasses.replace(base.architecture, labels=("score",)), hf_config=config
    )
