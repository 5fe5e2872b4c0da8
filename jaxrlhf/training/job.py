"""What the host loop needs of a kind of training."""

from typing import Any, NamedTuple, Protocol


class Outcome(NamedTuple):
    state: Any
    metrics: dict[str, Any]
    samples: list[dict[str, Any]]
    tokens: int
    """Written, or for given text, read."""
    flops: float


class Job(Protocol):
    """Building one checks all its inputs, reads no weights and compiles nothing."""

    config: Any
    """Resolved."""

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a resume."""

    def evaluation_conditions(self) -> str | None:
        """What must stay the same for two evaluations to be comparable. None if there is no held-out data."""

    def export_bytes(self) -> int: ...

    def start(self) -> Any:
        """The state before the first step. Its `reference` is frozen, and is left out of checkpoints."""

    def abstract_state(self) -> Any: ...

    def step(self, state: Any, step: int) -> Outcome:
        """`step` counts from 1. It may donate `state`, but only after all that users' code can make fail."""

    def evaluate(self, state: Any) -> tuple[dict[str, Any], float]:
        """Held-out metrics and the one figure to maximise."""

    def describe(self, metrics: dict[str, Any]) -> str: ...

    def finish(self, state: Any) -> None:
        """Called after the last step, before the export."""

    def export(self, state: Any, folder: str) -> str:
        """Writes the result under `folder`, and says where."""
