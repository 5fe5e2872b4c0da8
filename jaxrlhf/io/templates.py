"""Setting a tokenizer's chat template, and finding the ids that end a response."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxrlhf.errors import InputError
from jaxrlhf.io.text import Codec, Prompt
from jaxrlhf.models.architecture import Architecture


def set_template(tokenizer: Any, template: str | None, arguments: Mapping[str, Any]) -> None:
    """Arguments become defaults inside the template, so that they hold in an exported model too."""
    if template:
        tokenizer.chat_template = template
    if not arguments:
        return
    if not tokenizer.chat_template:
        raise InputError("chat_template_arguments are given, but it has no chat template")
    text = tokenizer.get_chat_template()
    if unknown := [name for name in arguments if not name.isidentifier() or name not in text]:
        raise InputError(f"its chat template has no argument {unknown[0]!r}")
    defaults = (
        f"{{% set {name} = {name} if {name} is defined else {value!r} +%}}" for name, value in arguments.items()
    )
    tokenizer.chat_template = "".join(defaults) + text


def default_stop_ids(stated: list[int] | None, codec: Codec, architecture: Architecture) -> list[int]:
    """The stated ids or else the tokenizer's EOS, and the chat template's end of turn."""
    every = dict.fromkeys([*([codec.tokenizer.eos_token_id] if stated is None else stated), codec.end_of_turn()])
    return [token for token in every if token is not None and token < architecture.vocab_size]


def encode_prompts(codec: Codec, prompts: Sequence[Prompt], vocab_size: int) -> list[list[int]]:
    if isinstance(prompts, str) or not prompts:
        raise InputError("give a list of one or more prompts")
    rows = [codec.encode([codec.prompt_text(x)], templated=not isinstance(x, str))[0] for x in prompts]
    if (top := max(max(row, default=0) for row in rows)) >= vocab_size:
        raise InputError(f"the model has no embedding for {codec.tokenizer.decode([top])!r}")
    return rows
