"""Requests to stop: SIGTERM, Ctrl-C, and Google Cloud's notice of preemption."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

import httpx2

from jaxrlhf.errors import Interrupted


class StopRequest:
    def __init__(self) -> None:
        self.reason: str | None = None
        self.deferred = False
        """Whether there is work to save, so that a stop waits for the step to end."""
        self._done = threading.Event()

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """A second Ctrl-C does not wait."""

        def handle(number: int, _: FrameType | None) -> None:
            if self.reason and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.reason = signal.Signals(number).name
            if not self.deferred:
                raise Interrupted(f"stopped by {self.reason}, before the first step")

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            self._done.set()
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def watch_for_preemption(self) -> None:
        """Polls the VM's metadata server, which knows of a preemption before the system shuts down."""
        host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
        url = f"http://{host}/computeMetadata/v1/instance/preempted"

        def poll() -> None:
            with httpx2.Client(headers={"Metadata-Flavor": "Google"}, timeout=5, trust_env=False) as client:
                while not self.reason:
                    with contextlib.suppress(httpx2.HTTPError):
                        if client.get(url).text.strip() == "TRUE":
                            self.reason = "a preemption notice"
                    if self._done.wait(1):
                        return

        threading.Thread(target=poll, daemon=True).start()
