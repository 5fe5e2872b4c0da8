"""Loading a Hugging Face model, without PyTorch, pickles or remote code."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import transformers
from jax.sharding import Mesh
from jaxtyping import DTypeLike, PyTree

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.io.conversations import read_prompts
from jaxrlhf.io.disk import require_space
from jaxrlhf.io.families import Family, architecture_of, check_sizes, family_of
from jaxrlhf.io.hub import ADAPTER_CONFIG, CONFIG, Source, about, locate
from jaxrlhf.io.model_config import changes_from_weights, classifier_changes, reward_padding, text_config
from jaxrlhf.io.model_files import GENERATION_CONFIG, TOKENIZER_CONFIG, ModelFiles, has_tokenizer
from jaxrlhf.io.rendering import Renderer
from jaxrlhf.io.stored_adapter import StoredAdapter, locate_base
from jaxrlhf.io.templates import default_stop_ids, set_template
from jaxrlhf.io.text import Codec, Prompt
from jaxrlhf.io.weights import StoredWeights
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
    """Of the language model alone, if the checkpoint is multimodal."""
    family: Family = dataclasses.field(repr=False)
    source: Source
    """The folder or hub model that was asked for. If it is an adapter, `weights.base` is the model under it."""
    tokenizer_source: Source = dataclasses.field(repr=False)
    weights: StoredWeights = dataclasses.field(repr=False)
    files: ModelFiles = dataclasses.field(repr=False)

    @property
    def tokenizer(self) -> Any:
        return self.codec.tokenizer

    @functools.cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.codec, self.architecture)

    def encode(self, prompts: Sequence[Prompt], width: int | None = None) -> Sequences:
        """Texts, or chats with the assistant's turn open, as `train` tokenises them. `width` is that of the padding."""
        return Sequences.from_lists(self.renderer.encode_prompts(read_prompts(prompts)), width)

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
        """Changes whenever the weights, an adapter, the config or the tokenizer does."""
        own = self.weights.fingerprint()
        if self.tokenizer_source is self.source or self.tokenizer_source is self.weights.base:
            return own
        return f"{own} {self.tokenizer_source.fingerprint()}"

    def load_params(self, mesh: Mesh | None = None, dtype: DTypeLike = "float32") -> PyTree:
        """The weights, sharded over `mesh`, with any adapter merged into them."""
        return self.weights.load(self.architecture, mesh or make_mesh(), dtype)


def load_pretrained(
    name: str | Path, *, mesh: Mesh | None = None, dtype: DTypeLike = "float32", **options: Any
) -> tuple[Pretrained, PyTree]:
    """A language model or sequence classifier from a folder or hub id, and its weights, sharded over `mesh`.

    A PEFT adapter gives its base model with the adapter merged in. `options` are those of `open_pretrained`.
    """
    pretrained = open_pretrained(name, **options)
    return pretrained, pretrained.load_params(mesh, dtype)


def fetch_weights(models: Sequence[Pretrained]) -> None:
    """Fails now if any weights may not be read, would not fit the hub's cache, or do not match their config."""
    needed = sum(source.bytes_to_download() for source in {model.weights.base for model in models})
    require_space(huggingface_hub.constants.HF_HUB_CACHE, needed, "the models' weights")
    for model in models:
        model.weights.check(model.architecture)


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
    find_base: Callable[[str, str | None], Source] = locate,
) -> Pretrained:
    """Reads and checks the config, the tokenizer and any adapter, and loads none of the model's own weights.

    The options are the run's settings. `find_base` locates an adapter's base model from its name and revision.
    """
    source = locate(name, revision)
    is_adapter = source.has(ADAPTER_CONFIG)
    base = locate_base(source, find_base) if is_adapter else source
    stated = _read_config(base)
    with about(base):
        check_sizes(stated)
        family = family_of(stated)
        whole_config = _from_pretrained(transformers.AutoConfig, base, "config")
    adapter = StoredAdapter(source, family) if is_adapter else None
    weights = StoredWeights(base, family, adapter, is_tied=bool(getattr(whole_config, "tie_word_embeddings", False)))
    with about(source):
        changes = changes_from_weights(stated, whole_config, weights)
        hf_config = text_config(whole_config, changes)
        try:
            architecture = architecture_of(hf_config.to_dict())
        except (ArithmeticError, AttributeError, KeyError, TypeError) as error:
            raise InputError(f"config.json does not describe a model: {first_line(error)}") from error
        stated_stop_ids = _stated_stop_ids([*(x.read_json(GENERATION_CONFIG) for x in (source, base)), stated])
    tokenizer_source = locate(tokenizer or (source if has_tokenizer(source) else base))
    with about(tokenizer_source):
        codec = Codec(_load_tokenizer(tokenizer_source, whole_config), date or datetime.datetime.now())
        known = set(codec.tokenizer.get_vocab().values())
        if known <= set(codec.tokenizer.all_special_ids):  # What transformers builds when it finds no files.
            raise InputError("it has no tokenizer files")
        files = ModelFiles.read(source, base, tokenizer_source, codec.tokenizer, changes)
        set_template(codec.tokenizer, chat_template, chat_template_arguments or {})
    architecture = dataclasses.replace(
        architecture,
        stop_ids=tuple(default_stop_ids(stated_stop_ids, codec, architecture) if stop_ids is None else stop_ids),
        unused_ids=tuple(sorted(set(range(architecture.vocab_size)) - known)),
        fused_attention=fused_attention,
    )
    if unknown := [token for token in stop_ids or () if token not in known or token >= architecture.vocab_size]:
        raise InputError(f"stop_ids: {source.name} has no token {unknown[0]}")
    return Pretrained(architecture, codec, hf_config, family, source, tokenizer_source, weights, files)


def _read_config(source: Source) -> dict[str, Any]:
    if config := source.read_json(CONFIG):
        return config
    message = f"{source.name} has no config.json, so it is not a whole Hugging Face model"
    inner = sorted(path.parent for file in (CONFIG, ADAPTER_CONFIG) for path in source.folder.glob(f"*/{file}"))
    raise InputError(f"{message}; did you mean {inner[0]}?" if inner else message)


def _load_tokenizer(source: Source, model_config: Any) -> Any:
    """Files that name no tokenizer class, and have no config.json beside them, get the class of the model."""
    names_class = source.has(CONFIG) or "tokenizer_class" in source.read_json(TOKENIZER_CONFIG)
    return _from_pretrained(
        transformers.AutoTokenizer, source, "tokenizer", **{} if names_class else {"config": model_config}
    )


def _from_pretrained(loader: Any, source: Source, what: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(source.folder, trust_remote_code=False, **options)
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise InputError(f"its {what} does not load: {first_line(error)}") from error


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
    """A language model with a score head of one output in place of its own; a reward model keeps its head.

    Either gets a padding token if it has none, without which transformers could not score a batch with the export.
    """
    labels = base.architecture.labels
    if len(labels) > 1:
        raise InputError(f"{base.source.name} has {len(labels)} outputs, and a reward model has one")
    pad_token, changes = reward_padding(base.hf_config, base.tokenizer)
    if not labels:
        labels = ("score",)
        changes |= classifier_changes(base.files.config["model_type"], labels)
    return dataclasses.replace(
        base,
        architecture=dataclasses.replace(base.architecture, labels=labels),
        hf_config=text_config(base.hf_config, changes),
        files=dataclasses.replace(base.files, config_changes=base.files.config_changes | changes, pad_token=pad_token),
    )
