"""Makes any Python file importable, in any process, by a name that spells its path.

A worker of `multiprocessing` is sent a function as its module's name, and imports that. Importing such a name imports
this module first, which knows how to read it. So two files that are both called rewards.py stay apart, and one
called math.py hides no library.
"""

import importlib.machinery
import importlib.util
import sys
import urllib.parse
from pathlib import Path

__path__: list[str] = []  # This makes the module a package, whose members the finder supplies.


def module_name(path: Path) -> str:
    return f"{__name__}.{urllib.parse.quote(str(path.absolute())).replace('.', '%2E')}"


class _Finder:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        package, _dot, member = name.rpartition(".")
        if package != __name__:
            return None
        return importlib.util.spec_from_file_location(name, urllib.parse.unquote(member))


sys.meta_path.append(_Finder())
