"""Setting a tokenizer's chat template, and finding the ids that end a response."""

from collections.abc import Mapping
from typing import Any

from jaxrlhf.errors import InputError
from jaxrlhf.io.conversations import read_tools
from jaxrlhf.io.text import Codec
from jaxrlhf.models.architecture import Architecture


def set_template(tokenizer: Any, template: str | None, arguments: Mapping[str, Any]) -> None:
    """Arguments become defaults inside the template, so that they hold in an exported model too."""
    if template:
        tokenizer.chat_template = template
    if not arguments:
        return
    if not tokenizer.chat_template:
        raise InputError("chat_template_arguments are given, but it has no chat template")
    text = tokenizer.get_chat_template(tools=arguments.get("tools"))
    if unknown := [name for name in arguments if not name.isidentifier() or name not in text]:
        raise InputError(f"its chat template has no argument {unknown[0]!r}")
    if "tools" in arguments:
        arguments = {**arguments, "tools": _default_tools(arguments["tools"])}
    # transformers gives a template None for the tools and documents that it was not given.
    defaults = (
        f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!r} +%}}"
        for name, value in arguments.items()
    )
    tokenizer.chat_template = "".join(defaults) + text


def _default_tools(given: Any) -> list[dict[str, Any]] | None:
    try:
        return read_tools(given)
    except InputError as error:
        raise InputError(f"chat_template_arguments.tools {error}") from error


def default_stop_ids(stated: list[int] | None, codec: Codec, architecture: Architecture) -> list[int]:
    """The stated ids or else the tokenizer's EOS, and the chat template's end of turn."""
    every = dict.fromkeys([*([codec.tokenizer.eos_token_id] if stated is None else stated), codec.end_of_turn()])
    return [token for token in every if token is not None and token < architecture.vocab_size]
