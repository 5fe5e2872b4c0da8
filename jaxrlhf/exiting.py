"""How a command ends: with one line and a status, whatever threads are still busy.

Python waits at its exit for every thread, such as a compilation or a reward function's stuck worker. Only the `jaxrlhf`
program may cut that short. Called from a user's own program, jaxrlhf never ends the process.
"""

import contextlib
import os
import sys
import threading

from jaxrlhf.errors import InputError, Interrupted, printable
from jaxrlhf.redaction import hide_secrets

_STATUS: dict[type, int] = {InputError: 2, Interrupted: 75}

_owned = threading.Event()
_reported = threading.Lock()


def own_process() -> None:
    _owned.set()


def owns_process() -> bool:
    return _owned.is_set()


def report(error: BaseException) -> int:
    """Prints the error as one line, and gives its exit status. A process prints only the first that ends it."""
    if not owns_process() or _reported.acquire(blocking=False):
        text = printable(hide_secrets(str(error)))
        with contextlib.suppress(OSError):
            print(text if isinstance(error, Interrupted) else f"error: {text}", file=sys.stderr, flush=True)
    return _STATUS.get(type(error), 1)


def exit_after(seconds: float, outcome: BaseException | int) -> None:
    """If the process is ours and still exists after `seconds`, ends it with an error or a status."""

    def leave() -> None:
        os._exit(outcome if isinstance(outcome, int) else report(outcome))

    if owns_process():
        timer = threading.Timer(seconds, leave)
        timer.daemon = True
        timer.start()
