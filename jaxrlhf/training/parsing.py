"""YAML, within the limits on its size and nesting."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES, MEGABYTE

_TOO_DEEP = f"settings may be nested {MAX_CONFIG_DEPTH} levels deep at most"
_TOO_MANY = f"settings may hold {MAX_CONFIG_VALUES:,} values at most, counting all that each alias stands for"


def parse_yaml(text: str | bytes, where: str) -> Any:
    if len(text) > MAX_CONFIG_BYTES:
        raise InputError(f"{where} is larger than {MAX_CONFIG_BYTES // MEGABYTE} MB, the limit for settings")
    try:
        _check_size(YAML(typ="safe", pure=True).parse(text))
        return copy_containers(YAML(typ="safe", pure=True).load(text))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except YAMLError as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", None) or first_line(error)
        # The parser quotes values, and any of them may be a secret.
        problem = re.sub(
            r"""( with value .*|(?<=alias) .*|(?<=the tag) .*|(?<=tag handle) .*)""", "", problem, flags=re.DOTALL
        )
        raise InputError(f"{where}{line}: not valid YAML: {problem}") from None
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = first_line(error).partition(":")[0] if isinstance(error, ValueError) else "it does not fit its tag"
        raise InputError(
            f"{where}: a value looks like a date or a number, but is not one ({cause}); if it is text, put it in quotes"
        ) from None


def _check_size(parsed: Iterable[events.Event]) -> None:
    """Counts from the parser's events, before any alias is expanded."""
    count = 0
    anchored: dict[str, int] = {}
    opened: list[tuple[str, int]] = []
    for event in parsed:
        if isinstance(event, events.AliasEvent):
            count += anchored.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            count += 1
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = count - before
        if len(opened) > MAX_CONFIG_DEPTH:
            raise InputError(_TOO_DEEP)
        if count > MAX_CONFIG_VALUES:
            raise InputError(_TOO_MANY)


def copy_containers(settings: Any) -> Any:
    """Copies the containers alone: a reward may be an object that cannot be copied."""

    def copy(value: Any, depth: int) -> Any:
        if not isinstance(value, Mapping | list | tuple):
            return value
        if depth >= MAX_CONFIG_DEPTH:
            raise InputError(_TOO_DEEP)
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value]

    return copy(settings, 0)
