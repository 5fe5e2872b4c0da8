"""Keeping secrets out of files, trackers, pages and messages.

A secret is a value that a reward's arguments take from the environment with `${NAME}`, or one whose name or form says
that it is a credential.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxrlhf.errors import InputError

_REFERENCE = re.compile(r"(\$?)\$\{([A-Z_][A-Z0-9_]*)\}")
_SECRET_NAME = re.compile(
    r"(^|_)((api|access|auth|bearer|hf|hub|private|secret|session|subscription)_?(key|token)s?"
    r"|secrets?|password|passwd|passphrase|credentials?|auth|authorization|bearer|cookies?)$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token)s?$")
"""Also the names of columns and of tokens, so the value must look like a credential too."""
_RANDOM_TEXT = re.compile(r"(?=.*\d|.*[a-z].*[A-Z]|.*-)[\w.=+/~-]{12,}")
_SECRET_FORMS = re.compile(
    r"://[^/\s:@]*:(?P<password>[^/\s@]+)@"
    r"|[?&][\w-]*(?:key|token|secret|password|sig|signature)=(?P<query>[^&\s]+)"
    r"|^(?:Bearer|Basic) (?P<header>\S{8,})$"
    r"|^(?P<prefixed>(?:sk-|hf_|ghp_|AIza)[\w-]{16,})$",
    re.IGNORECASE,
)
_SHORTEST_HIDDEN = 6
"""Hiding a shorter text wherever it occurs would garble ordinary words."""
HIDDEN = "[hidden]"

_known: set[str] = set()


def redact(value: Any, *, keep_references: bool = True) -> Any:
    """A copy of some arguments, in which each secret is a reference to an environment variable named after its key.

    Without `keep_references` it does not matter which variable a secret came from, or whether it came from one.
    """

    def of_text(text: str, name: str) -> str:
        written_out = _REFERENCE.sub("", text).removeprefix("Bearer ")
        if _is_secret(written_out, name) or (not keep_references and written_out != text and _is_secret(text, name)):
            return f"${{{name.upper() or 'SECRET'}}}"
        return text

    return _map_texts(of_text, value)


def expand(value: Any) -> Any:
    """A copy of some arguments with each `${NAME}` replaced by its value. From now on their secrets are hidden."""

    def look_up(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return match[0][1:]
        if name not in os.environ:
            raise InputError(f"the environment variable {name} is not set; for the text itself, write $${{{name}}}")
        _known.add(os.environ[name])
        return os.environ[name]

    def of_text(text: str, name: str) -> str:
        text = _REFERENCE.sub(look_up, text)
        if _is_secret(text, name):
            found = _SECRET_FORMS.search(text)
            _known.add(found[str(found.lastgroup)] if found else text)
        return text

    return _map_texts(of_text, value)


def note_secrets(value: Any) -> None:
    """From now on, hides the secrets among arguments that are passed on as they are."""
    expand(_map_texts(lambda text, _: _REFERENCE.sub("", text), value))


def note_environment() -> None:
    """From now on, hides the credentials that a reward function could read from the environment by itself."""
    note_secrets(dict(os.environ))


def hide_secrets(value: Any) -> Any:
    """A text, or a copy of some JSON, without any secret that has been seen."""
    secrets = sorted((secret for secret in _known if len(secret) >= _SHORTEST_HIDDEN), key=len, reverse=True)

    def of_text(text: str, _name: str) -> str:
        for secret in secrets:
            text = text.replace(secret, HIDDEN)
        return text

    return _map_texts(of_text, value)


def _is_secret(text: str, name: str) -> bool:
    doubtful = _DOUBTFUL_NAME.search(name) and _RANDOM_TEXT.fullmatch(text)
    return bool(text and (_SECRET_NAME.search(name) or doubtful or _SECRET_FORMS.search(text)))


def _map_texts(function: Callable[[str, str], str], value: Any, name: str = "") -> Any:
    """`function` gets each text and its key in snake case. A secret's key covers all that lies below it."""
    if isinstance(value, str):
        return function(value, name)
    if type(value) in (list, tuple):
        return type(value)(_map_texts(function, item, name) for item in value)
    if type(value) is dict:
        return _map_entries(function, value, name)
    return value


def _map_entries(function: Callable[[str, str], str], entries: Mapping[Any, Any], outer: str) -> dict[Any, Any]:
    def name_of(key: Any) -> str:
        own = re.sub(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()
        return f"{own}_{outer}" if _SECRET_NAME.search(outer) else own

    return {key: _map_texts(function, item, name_of(key)) for key, item in entries.items()}
