"""Loading a Hugging Face model, without PyTorch, pickles or remote code."""

import dataclasses
from pathlib import Path
from typing import Any

import transformers
from jax.sharding import Mesh
from jaxtyping import DTypeLike, PyTree

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.io.families import Family, architecture_of, family_of
from jaxrlhf.io.hub import Source, locate
from jaxrlhf.io.tensors import read_params
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.sharding import make_mesh


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """All of a Hugging Face model but its weights."""

    architecture: Architecture
    tokenizer: Any = dataclasses.field(repr=False)
    hf_config: Any = dataclasses.field(repr=False)
    family: Family = dataclasses.field(repr=False)
    source: Source

    def load_params(self, mesh: Mesh | None = None, dtype: DTypeLike = "float32") -> PyTree:
        files = self.source.weight_files()
        return read_params(files, self.family, self.architecture, mesh or make_mesh(), dtype, self.source.name)


def load_pretrained(
    name: str | Path, *, revision: str | None = None, mesh: Mesh | None = None, dtype: DTypeLike = "float32"
) -> tuple[Pretrained, PyTree]:
    """A language model or sequence classifier from a folder or hub id, and its weights, sharded over `mesh`."""
    pretrained = open_pretrained(name, revision=revision)
    return pretrained, pretrained.load_params(mesh, dtype)


def open_pretrained(name: str | Path, *, revision: str | None = None) -> Pretrained:
    """Reads and checks the config and the tokenizer, and touches no weights."""
    source = locate(name, revision)
    family = family_of(source.read_json("config.json"), source.name)
    hf_config = _from_pretrained(transformers.AutoConfig, source, "config")
    architecture = architecture_of(hf_config.to_dict(), source.name)
    tokenizer = _from_pretrained(transformers.AutoTokenizer, source, "tokenizer")
    known = set(tokenizer.get_vocab().values())
    if known <= set(tokenizer.all_special_ids):  # What transformers builds when it finds no files.
        raise InputError(f"{source.name} has no tokenizer files")
    architecture = dataclasses.replace(
        architecture,
        stop_ids=_stop_ids(source, tokenizer),
        unused_ids=tuple(sorted(set(range(architecture.vocab_size)) - known)),
    )
    return Pretrained(architecture, tokenizer, hf_config, family, source)


def _from_pretrained(loader: Any, source: Source, what: str) -> Any:
    try:
        return loader.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise InputError(f"{source.name}: its {what} does not load: {first_line(error)}") from error


def _stop_ids(source: Source, tokenizer: Any) -> tuple[int, ...]:
    stated = [source.read_json(file).get("eos_token_id") for file in ("generation_config.json", "config.json")]
    ids: int | list[int] = next((ids for ids in (*stated, tokenizer.eos_token_id) if ids is not None), [])
    return tuple(ids) if isinstance(ids, list) else (ids,)
