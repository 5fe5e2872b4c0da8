"""Calling a reward on the main thread, so that a timeout or a request to stop can end the call.

Plain reward functions stay on the main thread because many set alarms of their own, which works only there. A second
thread watches the call, and interrupts it with a signal whose handler raises.
"""

import contextlib
import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from jaxrlhf import exiting
from jaxrlhf.errors import InputError
from jaxrlhf.stopping import StopRequest, current_request, reclaim_signals

PATIENCE_SECONDS = 5.0
"""How long an interrupted call may take to end. After that the run is saved without it."""
_POLL_SECONDS = 0.05
_REPEAT_SECONDS = 1.0


class Abandoned(BaseException):
    """Raised inside the call. It is not an `Exception`, so that the function's own handlers let it pass."""


def call_watched[Result](function: Callable[[], Result], what: str, timeout: float | None) -> Result:
    """Raises `InputError` after `timeout` seconds, and `Interrupted` once a stop has been requested.

    A result that comes after a request to stop is not trusted: Ctrl-C also kills the programs that a reward runs, and
    it would score their deaths as failures.
    """
    stop = current_request() or StopRequest()
    stop.check()
    watch = _Watch(stop, what, timeout)
    try:
        with watch.running():
            result = _call(function)
    except Abandoned, Exception:
        if not watch.cause():
            raise
    finally:
        reclaim_signals()
    if error := watch.error or (stop.reason and watch.cause()):
        raise error from None
    return result


def _call[Result](function: Callable[[], Result]) -> Result:
    """The handler raises only below this frame, and so never while the watch is being set up or taken down."""
    return function()


class _Watch:
    def __init__(self, stop: StopRequest, what: str, timeout: float | None) -> None:
        self.error: Exception | None = None
        self._stop, self._what, self._timeout = stop, what, timeout
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._returned = threading.Event()
        self._can_signal = hasattr(signal, "pthread_kill") and threading.current_thread() is threading.main_thread()

    def cause(self) -> Exception | None:
        """Why the call must end, if it must."""
        if not self.error and self._stop.reason:
            self.error = self._stop.interruption()
        if not self.error and time.monotonic() >= self._deadline:
            self.error = InputError(
                f"{self._what} gave no answer in {self._timeout:g} s; if it needs longer, raise its `timeout`"
            )
        return self.error

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._can_signal:
                earlier = signal.signal(signal.SIGVTALRM, lambda _, frame: self._interrupt(frame))
                stack.callback(signal.signal, signal.SIGVTALRM, earlier)
                # A call that never lets another thread run, as a regular expression can, is found by its CPU time.
                signal.setitimer(signal.ITIMER_VIRTUAL, min(self._timeout or 0, 2**30), _REPEAT_SECONDS)
                stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
                self._stop.on_request = self._interrupt
                stack.callback(setattr, self._stop, "on_request", None)
            thread = threading.Thread(target=self._watch, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._returned.set)
            yield

    def _interrupt(self, frame: FrameType | None) -> None:
        if frame and self.cause() and any(outer.f_code is _call.__code__ for outer, _ in traceback.walk_stack(frame)):
            raise Abandoned

    def _watch(self) -> None:
        while not (error := self.cause()):
            if self._returned.wait(_POLL_SECONDS):
                return
        give_up = time.monotonic() + PATIENCE_SECONDS
        # The call may catch the interruption, or wait again while it tidies up, so it is interrupted repeatedly.
        while not self._returned.wait(_POLL_SECONDS):
            if self._can_signal:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
            if time.monotonic() > give_up:
                give_up = math.inf
                self._save_without_the_call(error)
            self._returned.wait(_REPEAT_SECONDS)

    def _save_without_the_call(self, error: Exception) -> None:
        try:
            error = self._stop.rescue(error) if self._stop.rescue else error
        except Exception as failure:
            error = failure
        exiting.exit_after(0, error)
