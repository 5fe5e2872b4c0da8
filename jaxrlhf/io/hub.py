"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import dataclasses
import hashlib
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
import huggingface_hub
import huggingface_hub.utils
import pydantic_core
from huggingface_hub import errors as hub_errors

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.limits import MAX_MODEL_JSON_BYTES, MEGABYTE

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
NAMED_TEMPLATES = "additional_chat_templates"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_TIMEOUT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Source:
    """A local folder with a model's config and tokenizer. Weights are downloaded only when they are asked for."""

    name: str
    folder: Path
    commit: str | None
    """The hub commit; None for a user's own folder."""
    hub_files: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False)
    """The files that the hub lists at that commit, whether or not they have been downloaded."""

    def has(self, file: str) -> bool:
        return file in self.hub_files or (self.folder / file).is_file()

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
        """The files that transformers would read. A folder may hold other weights too, such as those of an older save.

        A file that config.json names comes first, then a single file, and then the shards of an index.
        """
        chosen = self.read_json(CONFIG).get("transformers_weights")
        if chosen is None:
            shards = self._shards(WEIGHTS_INDEX)
            return shards if shards and not self.has(WEIGHTS) else [WEIGHTS]
        self._check_inside(str(chosen), CONFIG)
        return self._shards(str(chosen)) if str(chosen).endswith(".index.json") else [str(chosen)]

    def _shards(self, index: str) -> list[str]:
        places = self.read_json(index).get("weight_map", {})
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise InputError(f"{self.name}: the weight_map of {index} must give a file's name for each tensor")
        shards = sorted(set(places.values()))
        for shard in shards:
            self._check_inside(shard, index)
        return shards

    def _check_inside(self, file: str, named_in: str) -> None:
        """It goes by the name alone, since the files in the hub's cache are links to another folder."""
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{self.name}: {named_in} names {file!r}, which is outside the model's folder")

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
        return [self.fetch(name) for name in self.weight_names()]

    def fetch(self, name: str) -> Path:
        """The path of a safetensors file, downloaded if need be."""
        if self.commit:
            with _from_hub(self.name), contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(self.name, name, revision=self.commit)
        if not (self.folder / name).is_file():
            raise InputError(
                f"{self.name} has no {name}. Only safetensors are read, never pickles: to convert a model that "
                "you trust, load it with transformers and call save_pretrained"
            )
        return self.folder / name

    def read_from_hub(self, name: str, start: int, count: int) -> bytes:
        """Up to `count` bytes of one of the hub's files, without downloading the rest."""
        url = huggingface_hub.hf_hub_url(self.name, name, revision=self.commit)
        headers = huggingface_hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        request = huggingface_hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        )
        with _from_hub(self.name), request as response:
            if response.status_code != httpx2.codes.PARTIAL_CONTENT:
                raise InputError(f"{self.name}: the hub did not send a part of {name}")
            return response.read()

    def fingerprint(self, weights: Sequence[str] = ()) -> str:
        """Changes whenever the model does: the hub commit, or a hash of the folder's small files and `weights`."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256()
        small = [path for pattern in _SMALL_FILES for path in self.folder.glob(pattern)]
        for path in sorted({*small, *map(self.fetch, weights)}):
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
        return Source(name, Path(name).absolute(), None)
    if name.startswith((".", "/")):
        raise InputError(f"the model folder {name} does not exist")
    with _from_hub(name):
        return _download_small_files(name, revision)


def _download_small_files(name: str, revision: str | None) -> Source:
    snapshot = huggingface_hub.snapshot_download(
        name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="*/*", tqdm_class=_NoBar
    )
    commit = Path(snapshot).name
    try:
        files = frozenset(file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit))
    except hub_errors.CachedRepoTreeNotFoundError:  # Offline, the files in the cache are all that there is.
        files = frozenset()
    for file in files:
        if PurePosixPath(file).full_match(f"{NAMED_TEMPLATES}/*.jinja"):
            huggingface_hub.hf_hub_download(name, file, revision=commit, tqdm_class=_NoBar)
    return Source(name, Path(snapshot), commit, files)


class _NoBar(huggingface_hub.utils.tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@contextlib.contextmanager
def about(source: Source) -> Iterator[None]:
    """Puts the model's name before any error in its files that lacks it."""
    try:
        yield
    except InputError as error:
        if str(error).startswith((f"{source.name}: ", f"{source.name} has ", f"{source.name} is ")):
            raise
        raise InputError(f"{source.name}: {error}") from error


@contextlib.contextmanager
def _from_hub(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise InputError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (OSError, httpx2.HTTPError, hub_errors.HFValidationError) as error:
        raise InputError(f"{name} is not a folder, and could not be had from the hub: {first_line(error)}") from error
