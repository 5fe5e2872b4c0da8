"""Requests to stop: SIGTERM and Ctrl-C."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jaxrlhf import exiting
from jaxrlhf.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_UNWIND_SECONDS = 1.0
"""How long a command that is to stop at once may take to tidy up."""


class StopRequest:
    """Until there is work to save, a signal raises `Interrupted` at once. After that it only sets `reason`.

    A second Ctrl-C never waits.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        self.deferred = False
        """Whether there is work to save."""
        self.closed = threading.Event()
        self.on_request: Callable[[FrameType | None], None] | None = None
        """Called in the signal handler, with the frame that it interrupted."""
        self.rescue: Callable[[Exception], Exception] | None = None
        """Saves the run from another thread, if the main one is stuck, and gives the error to end with."""
        self._signalled = False
        self._earlier_handlers: dict[int, Any] = {}

    def check(self) -> None:
        """Raises `Interrupted` if a stop has been requested."""
        if self.reason:
            raise self.interruption()

    def interruption(self) -> Interrupted:
        return Interrupted(f"stopped by {self.reason}")

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signalled = True
        self.reason = signal.Signals(number).name
        if self.on_request:
            self.on_request(frame)
        if not self.deferred:
            raise self.interruption()

    def _install_handlers(self) -> None:
        self._earlier_handlers = {number: signal.signal(number, self._handle) for number in _SIGNALS}

    def _restore_handlers(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


_local = threading.local()


def current_request() -> StopRequest | None:
    """That of the `listening` block which this thread is in."""
    return getattr(_local, "request", None)


def reclaim_signals() -> None:
    """Installs our handlers again, after code that may have put its own in their place."""
    if stop := current_request():
        for number in stop._earlier_handlers:
            signal.signal(number, stop._handle)


@contextlib.contextmanager
def listening() -> Iterator[StopRequest]:
    """Turns signals into a `StopRequest`, on the main thread. An inner block shares the outer one's."""
    if outer := current_request():
        yield outer
        return
    stop = _local.request = StopRequest()
    try:
        if threading.current_thread() is threading.main_thread():
            stop._install_handlers()
            if exiting.owns_process():
                _exit_even_while_compiling(stop)
        yield stop
    except Exception as error:
        # Code that a signal interrupts, such as an import, may report that as a failure of its own.
        if stop.reason and not stop.deferred and not isinstance(error, Interrupted):
            raise stop.interruption() from None
        raise
    finally:
        stop.closed.set()
        stop._restore_handlers()
        _local.request = None


def _exit_even_while_compiling(stop: StopRequest) -> None:
    """Python runs a signal's handler only once XLA, or other C code, returns. Its wake-up socket does not wait."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())

    def watch() -> None:
        requested = False
        while received := reader.recv(1):
            if (number := received[0]) not in _SIGNALS:
                continue
            stop.reason = signal.Signals(number).name
            if not stop.deferred or (requested and number == signal.SIGINT):
                exiting.exit_after(_UNWIND_SECONDS, stop.interruption())
            requested = True

    threading.Thread(target=watch, daemon=True).start()


def _forget_in_child() -> None:
    """A forked worker that kept our handlers would ignore the SIGTERM with which its pool ends it."""
    if stop := current_request():
        stop._restore_handlers()
        _local.request = None
    if exiting.owns_process():
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
