"""Finding users' code by name."""

import ast
import importlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrlhf.errors import InputError
from jaxrlhf.rewards.blame import blame
from jaxrlhf.stopping import reclaim_signals
from jaxrlhf.user_files import module_name

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_added_folders: set[Path] = set()
"""What any `Importer` has put on `sys.path`."""


class Importer:
    """Finds `file.py:name` and `module:name` for one run. A file runs once, however many of its functions are used."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}
        self._folders: set[Path] = set()

    def __call__(self, reference: str | Callable[..., Any]) -> Callable[..., Any]:
        if callable(reference):
            return reference
        place, _, name = reference.rpartition(":")
        if not place or not name:
            raise InputError(f"the reward function {reference!r} must be written file.py:name or module:name")
        path = Path(place).absolute() if place.endswith(".py") else None
        self._make_importable(path.parent if path else Path.cwd())
        if path:
            self._check_neighbours(path)
        with blame(f"importing {place}"):
            module = self._load_file(path) if path else importlib.import_module(place)
            function = getattr(module, name, None)  # If the name is a lazy import, this is when that runs.
        reclaim_signals()
        if not callable(function):
            raise InputError(f"{place} has no function {name!r}")
        return function

    def _load_file(self, path: Path) -> ModuleType:
        if path not in self._files:
            sys.modules.pop(module_name(path), None)  # It may have been mended since an earlier run in this process.
            self._files[path] = importlib.import_module(module_name(path))
        return self._files[path]

    def _make_importable(self, folder: Path) -> None:
        """Last on the path, so that a user's file cannot hide a library."""
        self._folders.add(folder)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
            _added_folders.add(folder)
        importlib.invalidate_caches()

    def _check_neighbours(self, path: Path) -> None:
        """Python has one module of each name, so a file must not be given another folder's `utils` for its own."""
        for name, own in _imported_neighbours(path, set()):
            while (
                (other := _origin(name)) and other.resolve() != own.resolve() and not str(other).startswith(_LIBRARIES)
            ):
                folder = other.parents[1] if other.name == "__init__.py" else other.parent
                if folder in self._folders or folder not in _added_folders:
                    raise InputError(f"{path} imports {own}, but Python would give it {other}; rename one of the two")
                _forget(folder)


def _forget(folder: Path) -> None:
    """Undoes the imports of an earlier run in this process."""
    _added_folders.remove(folder)
    for name in list(sys.modules):
        own = _find_in(folder, name) if "." not in name else None
        if own and _origin(name) == own:
            for member in [member for member in sys.modules if member.partition(".")[0] == name]:
                del sys.modules[member]
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]


def _imported_neighbours(path: Path, seen: set[str], folder: Path | None = None) -> Iterator[tuple[str, Path]]:
    """The modules beside `path` that it imports anywhere in its text, and those that they import."""
    folder = folder or path.parent
    try:
        tree = ast.parse(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"the reward file {path} does not exist") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except SyntaxError, ValueError, RecursionError:
        return  # Importing it will say what is wrong.
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        for name in {name.partition(".")[0] for name in names} - seen:
            seen.add(name)
            if own := _find_in(folder, name):
                yield name, own
                yield from _imported_neighbours(own, seen, folder)


def _find_in(folder: Path, name: str) -> Path | None:
    return _file_of(importlib.machinery.PathFinder.find_spec(name, [str(folder)]))


def _origin(name: str) -> Path | None:
    """The file that `import name` gives."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    return _file_of(spec)


def _file_of(spec: importlib.machinery.ModuleSpec | None) -> Path | None:
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None
