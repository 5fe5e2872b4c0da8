"""Reporting a failure in users' code as one line that says where it was."""

import asyncio
import contextlib
import os
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

from jaxrlhf.errors import InputError, Interrupted, first_line
from jaxrlhf.redaction import hide_secrets
from jaxrlhf.rewards.watchdog import Abandoned
from jaxrlhf.stopping import current_request

_OURS = (f"{Path(__file__).parents[1]}{os.sep}", "<frozen")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LONGEST_MESSAGE = 500


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Turns whatever users' code raises into an `InputError`, `SystemExit` included."""
    try:
        yield
    except BaseException as error:
        if _comes_from_outside(error):
            raise
        cause = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        message = f"{type(cause).__name__}: {hide_secrets(first_line(cause))[:_LONGEST_MESSAGE]}{_place(cause)}"
        shown = "".join(traceback.format_exception(error))
        raise InputError(f"{what} raised {message}") from (error if hide_secrets(shown) == shown else None)


def _comes_from_outside(error: BaseException) -> bool:
    """Whether it is the user or jaxrlhf that is ending the call."""
    if isinstance(error, KeyboardInterrupt):  # While we listen for signals, a real Ctrl-C leaves a reason.
        stop = current_request()
        return threading.current_thread() is threading.main_thread() and (stop is None or stop.reason is not None)
    if isinstance(error, asyncio.CancelledError):  # It is also what awaiting some other, cancelled task raises.
        with contextlib.suppress(RuntimeError):
            task = asyncio.current_task()
            return bool(task and task.cancelling())
    return isinstance(error, Abandoned | Interrupted)


def _place(error: BaseException) -> str:
    """The innermost line of the user's own files, or else of a library."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)]
    frames = [frame for frame in frames if frame.filename != contextlib.__file__]
    frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
