"""Calling reward functions as TRL's GRPO does: plain ones on this thread, async ones together on another."""

import annotationlib
import asyncio
import concurrent.futures
import contextlib
import copy
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from jaxrlhf.errors import InputError
from jaxrlhf.io.tables import Table
from jaxrlhf.redaction import expand
from jaxrlhf.rewards.blame import blame
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.rewards.scores import Score, checked
from jaxrlhf.rewards.watchdog import call_watched

FIRST_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 60.0
_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")

Answer = tuple[Completions, list[Score]]
"""A part of the batch, with what the function logged in it, and its scores."""
Begun = tuple[Completions, Awaitable[Any]]


class FunctionReward:
    def __init__(self, function: Callable[..., Any], config: RewardConfig, name: str, table: Table) -> None:
        self.function, self.config, self.name = function, config, name
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.arguments = expand(config.arguments)
        columns = [column for column in table.columns if column != "prompt"]
        if clash := set(columns) & set(_SUPPLIED):
            raise InputError(f"rename the data's column {min(clash)!r}: reward functions get an argument of that name")
        with blame(f"reading the signature of reward {name}"):
            # As strings, since an annotation may name a type that is imported only for type checkers.
            signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
        self.sources = {key: key if key in _SUPPLIED else table.find(key) for key in signature.parameters}
        self.sources = {key: source for key, source in self.sources.items() if source and source != "prompt"}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            self.sources |= {key: key for key in (*_SUPPLIED, *columns)}
        try:
            signature.bind(**self.sources | self.arguments)
        except TypeError as error:
            offered = ", ".join((*_SUPPLIED, *columns))
            raise InputError(f"reward {name}: {error}; it is called by keyword, with {offered}") from error

    def __call__(self, batch: Completions) -> list[Score]:
        answers = []
        for part in self._parts(batch):
            result = call_watched(functools.partial(self._call, part), f"reward {self.name}", self.config.timeout)
            if inspect.isawaitable(result):  # A plain decorator hides that a function is async until it is called.
                self.is_async = True
                return self.finish(batch, self.start(batch, (part, result)))
            answers.append((part, result))
        return self._collect(batch, answers)

    def start(self, batch: Completions, begun: Begun | None = None) -> concurrent.futures.Future[list[Answer]]:
        """Begins an async function's calls, for `finish` to wait for. One of them may have `begun` already."""
        return asyncio.run_coroutine_threadsafe(self._call_all(batch, begun), _event_loop())

    def finish(self, batch: Completions, calls: concurrent.futures.Future[list[Answer]]) -> list[Score]:
        config, limit = self.config, None
        if config.timeout:
            waves = math.ceil(len(self._parts(batch)) / config.concurrency) + 1
            limit = waves * sum(config.timeout + _pause(attempt) for attempt in range(config.retries + 1))
        try:
            wait = functools.partial(calls.result, limit and min(limit, threading.TIMEOUT_MAX))
            return self._collect(batch, call_watched(wait, f"reward {self.name}", timeout=None))
        except TimeoutError as error:
            raise InputError(f"reward {self.name} blocks its event loop: an async function must await") from error
        except concurrent.futures.CancelledError as error:
            raise InputError(f"reward {self.name} cancelled the task that it runs in") from error
        finally:
            calls.cancel()

    def _call(self, part: Completions) -> Any:
        """The checked scores, or else something to await."""
        with blame(f"reward {self.name}"):
            result = self.function(**self._arguments(part))
        return result if inspect.isawaitable(result) else checked(result, self.name, part)

    def _parts(self, batch: Completions) -> list[Completions]:
        size = self.config.rows_per_call or len(batch.rows) or 1
        return [batch.part(slice(start, start + size)) for start in range(0, len(batch.rows), size)]

    def _arguments(self, batch: Completions) -> dict[str, Any]:
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(batch.prompts, batch.texts, strict=True)
        ]
        data = dict(batch.table.columns, prompts=batch.prompts, completions=completions, completion_ids=batch.ids)
        # Copies, row by row, so that a function which edits its arguments cannot change the data or a sibling.
        return {
            key: [copy.deepcopy(x) for x in data[source]] if source in data else getattr(batch, str(source))
            for key, source in self.sources.items()
        } | self.arguments

    def _collect(self, batch: Completions, answers: list[Answer]) -> list[Score]:
        for part, _ in answers:
            batch.absorb_logs(part)
        return [score for _, scores in answers for score in scores]

    async def _call_all(self, batch: Completions, begun: Begun | None) -> list[Answer]:
        slots = asyncio.Semaphore(self.config.concurrency)
        parts = self._parts(batch)
        begun_for = {begun[0].rows: begun} if begun else {}
        calls = [asyncio.create_task(self._call_patiently(part, slots, begun_for.get(part.rows))) for part in parts]
        try:
            return await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

    async def _call_patiently(self, part: Completions, slots: asyncio.Semaphore, begun: Begun | None) -> Answer:
        async with slots:
            for attempt in range(self.config.retries + 1):
                await asyncio.sleep(_pause(attempt - 1) if attempt else 0)
                try:
                    async with asyncio.timeout(self.config.timeout):
                        logged, result = await self._try(part, None if attempt else begun)
                except TimeoutError:
                    cause = f"reward {self.name} gave no answer in {self.config.timeout:g} s"
                except InputError as error:
                    cause = str(error)
                else:
                    return logged, checked(result, self.name, logged)
        raise InputError(f"{cause}, on the last of {self.config.retries + 1} tries")

    async def _try(self, part: Completions, begun: Begun | None) -> tuple[Completions, Any]:
        with blame(f"reward {self.name}"):
            if begun:
                fresh, result = begun
            else:
                fresh = part.part(slice(None))  # What a failed try logged does not count.
                result = self.function(**self._arguments(fresh))
            return fresh, await result if inspect.isawaitable(result) else result


def _pause(attempt: int) -> float:
    return min(FIRST_PAUSE_SECONDS * 2 ** min(attempt, 16), _MAX_PAUSE_SECONDS)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since HTTP clients belong to the loop that first used them."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # One of these in any task ends the loop. Whatever awaits that task gets it too, and reports it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
