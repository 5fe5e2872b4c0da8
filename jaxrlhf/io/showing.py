"""Token ids on the terminal, as the model reads them and with the trained ones marked."""

import itertools
from collections.abc import Sequence

from jaxrlhf.errors import printable
from jaxrlhf.io.controls import ControlTokens

OPEN, CLOSE = "⟦", "⟧"
_CONTEXT_TOKENS = 8
_BRIEF_CHARACTERS = 600
"""In brief, this much of each stretch of trained or untrained tokens is shown."""
_BRIEF_STRETCHES = 8


def show_tokens(
    controls: ControlTokens, ids: Sequence[int], trained: Sequence[bool] | None = None, *, brief: bool = False
) -> str:
    """Indented lines. With no `trained` tokens given, the ids are a prompt, and the response's place is marked."""
    stretches = []
    places = itertools.groupby(range(len(ids)), key=lambda index: trained is not None and trained[index])
    for is_trained, group in places:
        indices = list(group)
        text = _decode(controls, ids, indices[0], indices[-1] + 1)
        if brief and len(text) > _BRIEF_CHARACTERS:
            half = _BRIEF_CHARACTERS // 2
            text = f"{text[:half]} [... {len(text) - 2 * half} characters ...] {text[-half:]}"
        stretches.append(OPEN + text + CLOSE if is_trained else text)
    if brief and len(stretches) > _BRIEF_STRETCHES:
        half = _BRIEF_STRETCHES // 2
        stretches[half:-half] = ["\n[... more turns ...]\n"]
    if trained is None:
        stretches.append(f"{OPEN}...{CLOSE}")
    return "\n".join(f"  | {line}" for line in printable("".join(stretches), prose=True).split("\n"))


def _decode(controls: ControlTokens, ids: Sequence[int], start: int, end: int) -> str:
    """A control token that is only spelt in ordinary characters gets a backslash before it."""
    tokenizer, spelling = controls.codec.tokenizer, controls.pattern(controls.all_ids)
    pieces = []
    for is_control, group in itertools.groupby(range(start, end), key=lambda index: ids[index] in controls.all_ids):
        indices = list(group)
        own = list(ids[indices[0] : indices[-1] + 1])
        if is_control:
            pieces += tokenizer.convert_ids_to_tokens(own)
            continue
        context = list(ids[max(indices[0] - _CONTEXT_TOKENS, 0) : indices[0]])
        text = controls.codec.decode_continuation(context, own, skip_special_tokens=False)
        pieces.append(spelling.sub(r"\\\g<0>", text))
    return "".join(pieces)
