"""Checking for disk space before it is needed."""

import shutil
from pathlib import Path

from jaxrlhf.errors import InputError


def require_space(path: str | Path, needed: int, purpose: str) -> None:
    """`path` need not exist yet."""
    path = Path(path).absolute()
    free = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
    if needed > free:
        raise InputError(f"{path} needs {needed / 2**30:.2f} GB for {purpose}, and has {free / 2**30:.2f} GB free")
