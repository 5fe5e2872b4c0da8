"""One run at a time in a folder, on a local disk or in a bucket."""

import contextlib
import hashlib
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import platformdirs
import pydantic
import tensorstore

from jaxrlhf.errors import InputError, TrainingError

FILE = "claim.json"
RENEW_SECONDS = 15.0
EXPIRY_SECONDS = 120.0


class Holder(pydantic.BaseModel):
    token: str
    host: str
    renewed: pydantic.FiniteFloat


def read_holder(content: bytes, folder: str) -> Holder:
    try:
        return Holder.model_validate_json(content)
    except ValueError as error:
        raise InputError(f"{folder} holds a {FILE} that is not a run's; choose another output_dir") from error


class Claim:
    """A file that its holder keeps rewriting. Every write is conditional on the last, so two cannot both hold it."""

    def __init__(self, folder: str) -> None:
        self.folder, self.token = folder, uuid.uuid4().hex
        self._store = key_value_store(folder)
        self._generation, self._lost, self._mutex = b"", False, threading.Lock()

    def take(self, dead_token: str, say: Callable[[str], None]) -> None:
        """Waits until an earlier claim is renewed, which means it is live, or expires."""
        first = self._store.read(FILE).result()
        if first.state == "value" and (holder := read_holder(first.value, self.folder)).token != dead_token:
            wait = min(holder.renewed + EXPIRY_SECONDS - time.time(), EXPIRY_SECONDS)
            if wait > 0:
                say(f"A run on {holder.host!r} holds {self.folder}; waiting up to {wait:.0f} s for its heartbeat.")
            deadline = time.monotonic() + wait
            while time.monotonic() < deadline and (now := self._store.read(FILE).result()).state == "value":
                if now.value != first.value:
                    raise InputError(f"another run is using {self.folder}, on {holder.host}")
                time.sleep(RENEW_SECONDS / 10)
            if (now := self._store.read(FILE).result()).state == "missing":
                first = now
        self._generation = first.stamp.generation
        if not self._write():
            raise InputError(f"another run is using {self.folder}")

    def renew(self) -> None:
        with self._mutex:
            self._lost = self._lost or not self._write()
        self.check()

    def check(self) -> None:
        if self._lost:
            raise TrainingError(f"this run's claim on {self.folder} expired, and another run has taken it")

    def release(self) -> None:
        self._store.write(FILE, None, if_equal=self._generation).result()

    def _write(self) -> bool:
        content = Holder(token=self.token, host=socket.gethostname(), renewed=time.time()).model_dump_json()
        generation = self._store.write(FILE, content, if_equal=self._generation).result().generation
        self._generation = generation or self._generation
        return bool(generation)


def key_value_store(folder: str) -> tensorstore.KvStore:
    """Its writes replace a file whole or not at all, and its failures are ValueErrors."""
    return tensorstore.KvStore.open(
        f"{folder}/" if "://" in folder else {"driver": "file", "path": f"{folder}/"}
    ).result()


@contextlib.contextmanager
def claimed(folder: str, say: Callable[[str], None]) -> Iterator[Claim]:
    claim, done = Claim(folder), threading.Event()

    def keep_renewing() -> None:
        while not done.wait(RENEW_SECONDS):
            with contextlib.suppress(ValueError, TrainingError):  # The run's next write checks the claim itself.
                claim.renew()

    with _machine_lock(folder) as note:
        # Holding this machine's lock proves that the last run from this machine is dead, so there is no wait for it.
        dead_token = note.read_text() if note.exists() else ""
        claim.token = dead_token or claim.token
        note.write_text(claim.token)
        claim.take(dead_token, say)
        thread = threading.Thread(target=keep_renewing, daemon=True)
        thread.start()
        try:
            yield claim
        finally:
            done.set()
            thread.join()
            with contextlib.suppress(ValueError):  # Then it expires instead.
                claim.release()
                note.unlink()


@contextlib.contextmanager
def _machine_lock(folder: str) -> Iterator[Path]:
    name = hashlib.sha256(f"{socket.gethostname()} {folder}".encode()).hexdigest()[:24]
    path = platformdirs.user_cache_path("jaxrlhf", ensure_exists=True) / "claims" / name
    lock = filelock.FileLock(path.with_suffix(".lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(f"another run is using {folder}, on this machine") from error
    try:
        yield path
    finally:
        lock.release()
