"""From a table's rows to the examples that `sft` and `reward` learn from."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxrlhf import hosts
from jaxrlhf.errors import InputError, printable
from jaxrlhf.io.columns import ExampleConfig, Kind
from jaxrlhf.io.conversations import Conversation
from jaxrlhf.io.drafts import Draft, tokenise
from jaxrlhf.io.layouts import Layout
from jaxrlhf.io.leftovers import Leftovers
from jaxrlhf.io.omissions import OmissionCheck
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.showing import CLOSE, OPEN, show_tokens
from jaxrlhf.io.tables import Table, about_row
from jaxrlhf.io.text import check_text_size
from jaxrlhf.io.turns import Text, TurnEncoder
from jaxrlhf.limits import MEGABYTE
from jaxrlhf.rewards.classifier import pooled_at
from jaxrlhf.rewards.inputs import InputEncoder
from jaxrlhf.supervised import Example


class Measured(NamedTuple):
    row: int
    texts: list[Text]
    """Empty for a bad row that is dropped, and for one that is plainly too long."""
    size: float
    """The tokens of the longest text: 0 for such a bad row, and infinity for one too long to be worth counting."""


class ExampleReader:
    """Reads demonstrations, or for a `model` that is a classifier, preference pairs."""

    def __init__(self, table: Table, config: ExampleConfig, model: Pretrained) -> None:
        self.table = table
        self.config = config
        self.model = model
        self.kind = kind_for(model)
        self.limit = min(config.max_tokens or model.architecture.context, model.architecture.context)
        self.renderer = model.renderer
        self.layout = Layout(table, config, self.kind, self.renderer)
        self.leftovers = Leftovers(table.name, self.layout.cells.unused_columns(), collections.Counter())
        self.first_row = 0
        """The first that `read_all` kept."""
        self.is_chat = False
        """Whether `read_all` found a conversation on any host."""
        self._strict = config.bad_rows != "keep"
        self._turns = TurnEncoder(self.renderer, strict=self._strict)
        self._sides = InputEncoder(model)
        self._check_omissions = OmissionCheck(self.renderer, self._turns.all_text, "trained")

    def texts(self, row: int) -> list[Text]:
        """A demonstration's texts; or a pair's two sides, in which the token that is scored counts as trained."""
        drafts = self._drafts(row)
        return self._finish(drafts, tokenise(drafts, self.renderer.controls))

    def _drafts(self, row: int) -> list[Draft]:
        """One for a demonstration, or one for each side of a pair."""
        if self.kind == "pair":
            sides = self.layout.pair(row)
            for side in sides:
                if self._strict and isinstance(side, Conversation):
                    self._sides.check_omissions(side)
            return list(map(self._sides.draft_whole, sides))
        given = self.layout.demonstration(row)
        if not isinstance(given, Conversation):
            return [self._turns.draft_text(*given)]
        if self._strict:
            self._check_omissions(given)
        return [self._turns.draft_conversation(given)]

    def _finish(self, drafts: list[Draft], encoded: list[list[list[int]]]) -> list[Text]:
        results = [draft.finish(ids) for draft, ids in zip(drafts, encoded, strict=True)]
        if self.kind == "pair":
            if self._strict and results[0] == results[1]:
                raise InputError("`chosen` and `rejected` differ only in what the model does not read")
            return list(map(self._scored, results))
        [texts] = results
        if not all(any(text.trained[1:]) for text in texts):
            raise InputError("it has no token to learn")
        return texts

    def _scored(self, ids: list[int]) -> Text:
        is_scored = [False] * len(self.renderer.checked(ids))
        is_scored[pooled_at(self.model, ids)] = True
        return Text(ids, is_scored)

    def show(self, row: int, *, brief: bool = False) -> str:
        texts = self.texts(row)
        what = "the token at which a side is scored" if self.kind == "pair" else "the trained tokens"
        lines = [f"{printable(self.table.where(row))}, as the model reads it. {OPEN} {CLOSE} mark {what}."]
        for index, text in enumerate(texts[:2] if brief else texts):
            title = ("Chosen", "Rejected")[index] if self.kind == "pair" else f"Text {index + 1} of {len(texts)}"
            lines += [f"{title}:"] if len(texts) > 1 else []
            lines.append(show_tokens(self.renderer.controls, *text, brief=brief))
        return "\n".join(lines)

    def read_all(self) -> list[Example]:
        """Each host tokenises its share of the rows."""
        measured = self.measure(hosts.own_share(len(self.table)))
        own = [[np.stack(example).tobytes() for example in self._examples(*row)] for row in measured]
        rows = hosts.concatenate(own)
        leftovers = self.leftovers
        leftovers.bad = hosts.concatenate(leftovers.bad)
        leftovers.too_long = sum(hosts.gather(leftovers.too_long))
        leftovers.notes = sum(map(collections.Counter, hosts.gather(dict(self.layout.notes))), collections.Counter())
        self.is_chat = any(hosts.gather(self.layout.has_chats))
        leftovers.check_any_left(sum(map(bool, rows)))
        if not any(rows):
            raise InputError(f"{self.table.name}: every text has more than {self.limit} tokens")
        self.first_row = next(row for row, examples in enumerate(rows) if examples)
        return [Example(*np.frombuffer(data, np.int32).reshape(3, -1)) for row in rows for data in row]

    def measure(self, rows: Iterable[int]) -> Iterator[Measured]:
        """The rows in order. About a megabyte is tokenised at a time, which takes a hundred times that in memory."""
        waiting: dict[int, list[Draft]] = {}
        characters = 0
        for row in rows:
            may_fit = self._may_fit(row)
            try:
                waiting[row] = self._drafts(row) if may_fit else []
            except InputError as error:
                yield from self._measure_together(waiting)  # One of those may be the first bad row.
                waiting, characters = {}, 0
                yield self._bad_row(row, error)
                continue
            characters += sum(len(text) for draft in waiting[row] for text in draft.texts)
            if characters > MEGABYTE:
                yield from self._measure_together(waiting)
                waiting, characters = {}, 0
        yield from self._measure_together(waiting)

    def _may_fit(self, row: int) -> bool:
        cells = self.layout.cells.of_row(row)
        with about_row(self.table, row):
            check_text_size(cells)
        return not any(self.model.codec.is_far_longer(cell, self.limit) for cell in cells)

    def _measure_together(self, waiting: dict[int, list[Draft]]) -> Iterator[Measured]:
        """A row with no drafts is plainly too long."""
        encoded = iter(tokenise(list(itertools.chain(*waiting.values())), self.renderer.controls))
        for row, drafts in waiting.items():
            try:
                texts = self._finish(drafts, list(itertools.islice(encoded, len(drafts)))) if drafts else []
            except InputError as error:
                yield self._bad_row(row, error)
            else:
                yield Measured(row, texts, max((len(text.ids) for text in texts), default=math.inf))

    def _bad_row(self, row: int, error: InputError) -> Measured:
        self.leftovers.note_bad_row(self.table, row, self.config.bad_rows, error)
        return Measured(row, [], 0)

    def _examples(self, row: int, texts: list[Text], size: float) -> list[Example]:
        if size > self.limit:
            if self.config.too_long == "error":
                count = f"over {2 * self.limit}" if size == math.inf else size
                advice = "data.too_long=drop leaves such out"
                raise InputError(
                    f"{self.table.where(row)}: a text has {count} tokens, more than {self.limit}; {advice}"
                )
            self.leftovers.too_long += 1
            return []
        if self.kind == "pair" and texts:
            chosen, rejected = texts
            return [Example.pair(chosen.ids, rejected.ids, chosen.trained.index(True), rejected.trained.index(True))]
        return [Example.next_tokens(*text) for text in texts]


def kind_for(model: Pretrained) -> Kind:
    return "pair" if model.architecture.labels else "demonstration"
