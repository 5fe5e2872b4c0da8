"""Tokenising many rows' texts in one call, which the tokenizer spreads over all cores."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrlhf.io.controls import ControlTokens


class Draft[Result](NamedTuple):
    """Work that is done but for its tokenising: `finish` makes the result from the ids of each of `texts`."""

    texts: list[str]
    templated: bool
    """Whether a chat template made the texts. Otherwise they are raw."""
    finish: Callable[[list[list[int]]], Result]


def tokenise(drafts: Sequence[Draft], controls: ControlTokens) -> list[list[list[int]]]:
    """For each draft, the ids of its texts."""
    raw = [text for draft in drafts if not draft.templated for text in draft.texts]
    templated = [text for draft in drafts if draft.templated for text in draft.texts]
    ids = {False: iter(controls.codec.encode(raw, templated=False)), True: iter(controls.encode_marked(templated))}
    return [list(itertools.islice(ids[draft.templated], len(draft.texts))) for draft in drafts]
