"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import dataclasses
import hashlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
import huggingface_hub.utils
import pydantic_core
from huggingface_hub import errors as hub_errors

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.limits import MAX_MODEL_JSON_BYTES, MEGABYTE

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]


@dataclasses.dataclass(frozen=True)
class Source:
    """A local folder with a model's config and tokenizer. Weights are downloaded only when they are asked for."""

    name: str
    folder: Path
    commit: str | None
    """The hub commit; None for a user's own folder."""

    def read_json(self, file: str) -> dict[str, Any]:
        """The file's content, or nothing if the model lacks it."""
        try:
            with (self.folder / file).open("rb") as stream:
                text = stream.read(MAX_MODEL_JSON_BYTES + 1)
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise InputError(f"{self.name}: cannot read {file}: {error.strerror}") from error
        if len(text) > MAX_MODEL_JSON_BYTES:
            raise InputError(f"{self.name}: {file} is larger than the limit of {MAX_MODEL_JSON_BYTES // MEGABYTE} MB")
        try:
            content = pydantic_core.from_json(text)
        except ValueError as error:
            raise InputError(f"{self.name}: {file} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise InputError(f"{self.name}: {file} must hold a JSON object")
        return content

    def weight_names(self) -> list[str]:
        """Those in the index alone: a repository may hold the same weights in other forms too."""
        places = self.read_json(WEIGHTS_INDEX).get("weight_map", {})
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise InputError(f"{self.name}: the weight_map of {WEIGHTS_INDEX} must give a file's name for each tensor")
        return sorted(set(places.values())) or [WEIGHTS]

    def bytes_to_download(self) -> int:
        """Asking also shows whether this host may read the weights."""
        total = 0
        for name in self.weight_names() if self.commit else ():
            if not (self.folder / name).is_file():
                with _from_hub(self.name), contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
                    url = huggingface_hub.hf_hub_url(self.name, name, revision=self.commit)
                    total += huggingface_hub.get_hf_file_metadata(url).size or 0
        return total

    def weight_files(self) -> list[Path]:
        names = self.weight_names()
        for name in names:
            if self.commit:
                with _from_hub(self.name), contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
                    huggingface_hub.hf_hub_download(self.name, name, revision=self.commit)
            if not (self.folder / name).is_file():
                raise InputError(
                    f"{self.name} has no {name}. Only safetensors are read, never pickles: to convert a model that "
                    "you trust, load it with transformers and call save_pretrained"
                )
        return [self.folder / name for name in names]

    def fingerprint(self, *, weights: bool = True) -> str:
        """Changes whenever the model does: the hub commit, or a hash of the folder's model files."""
        if self.commit:
            return self.commit
        digest, small = hashlib.sha256(), [path for pattern in _SMALL_FILES for path in self.folder.glob(pattern)]
        for path in sorted({*small, *(self.weight_files() if weights else ())}):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{digest.hexdigest()}"


def is_folder(path: Path) -> bool:
    """`Path.is_dir` says no when it may not look, and the name would then be taken for a hub id."""
    try:
        return stat.S_ISDIR(path.stat().st_mode)
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except OSError, ValueError:
        return False


def locate(name: str | Path | Source, revision: str | None = None) -> Source:
    """`name` is a folder, or else a hub id."""
    if isinstance(name, Source):
        return name
    name = str(name)
    if is_folder(Path(name)):
        if revision:
            raise InputError(f"{name} is a folder, which has no revisions")
        source = Source(name, Path(name), None)
    elif name.startswith((".", "/")):
        raise InputError(f"the model folder {name} does not exist")
    else:
        with _from_hub(name):
            snapshot = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="*/*", tqdm_class=_NoBar
            )
        source = Source(name, Path(snapshot), Path(snapshot).name)
    return source


class _NoBar(huggingface_hub.utils.tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@contextlib.contextmanager
def _from_hub(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise InputError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (OSError, httpx2.HTTPError, hub_errors.HFValidationError) as error:
        raise InputError(f"{name} is not a folder, and could not be had from the hub: {first_line(error)}") from error
