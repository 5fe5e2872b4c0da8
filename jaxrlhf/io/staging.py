"""Replacing the model in a folder or bucket, so that a crash leaves the old one or none, and never a mixture."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxrlhf import hosts
from jaxrlhf.io.claim import key_value_store


@contextlib.contextmanager
def staged(folder: str | Path, manifest: str, replaced: Sequence[str]) -> Iterator[Path | None]:
    """Gives the first host a local folder to fill, whose files then replace the model in `folder`.

    The old model stays until all of the new one is written. Then its files go, which are those that match a pattern in
    `replaced`. The `manifest`, without which nothing loads, leaves first and arrives last.
    """
    with hosts.together():
        if not hosts.is_first():
            yield None
            return
        staging = Path(tempfile.mkdtemp()) if _is_remote(folder) else Path(folder, ".unfinished")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging
            for name in matching_files(folder, [manifest, *replaced]):
                _remove(folder, name)
            names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
            for name in sorted(names, key=lambda name: name == manifest):
                _move(staging / name, folder, name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def matching_files(folder: str | Path, patterns: Sequence[str]) -> list[str]:
    """The paths within `folder` that match, in the order of `patterns`."""
    if not _is_remote(folder):
        return [path.relative_to(folder).as_posix() for pattern in patterns for path in Path(folder).glob(pattern)]
    names = [key.decode() for key in key_value_store(str(folder)).list().result()]
    return [name for pattern in patterns for name in names if Path(name).full_match(pattern)]


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _is_remote(folder: str | Path) -> bool:
    return "://" in str(folder)


def _remove(folder: str | Path, name: str) -> None:
    if _is_remote(folder):
        key_value_store(str(folder)).write(name, None).result()
    else:
        Path(folder, name).unlink()


def _move(path: Path, folder: str | Path, name: str) -> None:
    if _is_remote(folder):
        key_value_store(str(folder)).write(name, path.read_bytes()).result()
    else:
        Path(folder, name).parent.mkdir(exist_ok=True)
        path.replace(Path(folder, name))
