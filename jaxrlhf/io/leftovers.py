"""What a command leaves out of its data, so that it can say so."""

import collections
import dataclasses
from collections.abc import Sequence

from jaxrlhf.errors import InputError, printable
from jaxrlhf.io.tables import Table


@dataclasses.dataclass
class Leftovers:
    name: str
    """The table's."""
    columns: list[str]
    """Those that no part of a conversation comes from."""
    notes: collections.Counter[str]
    too_long: int = 0
    bad: list[str] = dataclasses.field(default_factory=list)
    """For each bad row that was dropped, its place and what is wrong with it."""

    def note_bad_row(self, table: Table, row: int, bad_rows: str, error: InputError) -> None:
        """Raises the error with the row's place, unless `bad_rows` says to drop such rows."""
        if bad_rows != "drop":
            raise InputError(f"{table.where(row)}: {error} (data.bad_rows=drop leaves out such rows)") from error
        self.bad.append(f"{table.where(row)}: {error}")

    def check_any_left(self, rows: int) -> None:
        if not rows and self.bad:
            raise InputError(f"{self.bad[0]}; no row of {self.name} can be used")

    def lines(self, used_elsewhere: Sequence[str] = (), *, held_out: bool = False) -> list[str]:
        lines = []
        rows = "held-out row(s)" if held_out else "row(s)"
        if self.too_long:
            lines.append(f"Left out {self.too_long} {rows} of {self.name} that are too long.")
        if self.bad:
            lines.append(f"Left out {len(self.bad)} bad {rows}. The first is {self.bad[0]}.")
        lines += [f"{self.name} has {count} {rows} {note}." for note, count in self.notes.items()]
        if unused := [name for name in self.columns if name not in used_elsewhere]:
            lines.append(f"Columns of {self.name} that are not used: {', '.join(unused)}.")
        return list(map(printable, lines))
