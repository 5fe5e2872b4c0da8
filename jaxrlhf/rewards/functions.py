"""Calling reward functions as TRL's GRPO does: plain ones on this thread, async ones together on another."""

import asyncio
import concurrent.futures
import copy
import functools
import inspect
import math
import reprlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrlhf.errors import InputError
from jaxrlhf.io.tables import Table
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.rewards.importing import blame

Score = float | list[float] | None
"""For one response: a number, one for each token, or None where the reward does not apply."""

FIRST_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 60.0
_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class FunctionReward:
    def __init__(self, function: Callable[..., Any], config: RewardConfig, name: str, table: Table) -> None:
        self.function, self.config, self.name = function, config, name
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        columns = [column for column in table.columns if column != "prompt"]
        if clash := set(columns) & set(_SUPPLIED):
            raise InputError(f"rename the data's column {min(clash)!r}: reward functions get an argument of that name")
        signature = inspect.signature(function)
        self.sources = {key: key if key in _SUPPLIED else table.find(key) for key in signature.parameters}
        self.sources = {key: source for key, source in self.sources.items() if source and source != "prompt"}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            self.sources |= {key: key for key in (*_SUPPLIED, *columns)}
        try:
            signature.bind(**self.sources | config.arguments)
        except TypeError as error:
            offered = ", ".join((*_SUPPLIED, *columns))
            raise InputError(f"reward {name}: {error}; it is called by keyword, with {offered}") from error

    def __call__(self, batch: Completions) -> list[Score]:
        results = []
        for part in self._parts(batch):
            with blame(f"reward {self.name}"):
                results.append((part, self.function(**self._arguments(part))))
        return self._collect(batch, results)

    def start(self, batch: Completions) -> concurrent.futures.Future[Any]:
        """Begins an async function's calls, for `finish` to wait for."""
        return asyncio.run_coroutine_threadsafe(self._call_all(batch), _event_loop())

    def finish(self, batch: Completions, calls: concurrent.futures.Future[Any]) -> list[Score]:
        config = self.config
        waves = math.ceil(len(self._parts(batch)) / config.concurrency) + 1
        try:
            results = calls.result(waves * sum(config.timeout + _pause(n) for n in range(config.retries + 1)))
        except TimeoutError as error:
            raise InputError(f"reward {self.name} blocks its event loop: an async function must await") from error
        return self._collect(batch, results)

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
        } | self.config.arguments

    def _collect(self, batch: Completions, results: list[tuple[Completions, Any]]) -> list[Score]:
        for part, _ in results:
            batch.absorb_logs(part)
        return [score for part, result in results for score in checked(result, self.name, part)]

    async def _call_all(self, batch: Completions) -> list[tuple[Completions, Any]]:
        slots = asyncio.Semaphore(self.config.concurrency)
        calls = [asyncio.create_task(self._call_patiently(part, slots)) for part in self._parts(batch)]
        try:
            return await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

    async def _call_patiently(self, part: Completions, slots: asyncio.Semaphore) -> tuple[Completions, Any]:
        async with slots:
            for attempt in range(self.config.retries + 1):
                await asyncio.sleep(_pause(attempt - 1) if attempt else 0)
                fresh = part.part(slice(None))  # What a failed try logged does not count.
                try:
                    async with asyncio.timeout(self.config.timeout):
                        with blame(f"reward {self.name}"):
                            return fresh, await self.function(**self._arguments(fresh))
                except TimeoutError:
                    cause = f"reward {self.name} gave no answer in {self.config.timeout:g} s"
                except InputError as error:
                    cause = str(error)
        raise InputError(f"{cause}, on the last of {self.config.retries + 1} tries")


def _pause(attempt: int) -> float:
    return min(FIRST_PAUSE_SECONDS * 2 ** min(attempt, 16), _MAX_PAUSE_SECONDS)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since HTTP clients belong to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def checked(result: Any, name: str, batch: Completions) -> list[Score]:
    """What a reward returned, as plain finite floats."""
    values = _plain(result)
    if not isinstance(values, list) or len(values) != len(batch.ids):
        got = f"{len(values)} scores" if isinstance(values, list) else reprlib.repr(values)
        raise InputError(f"reward {name} returned {got} for {len(batch.ids)} completions; it must return one for each")
    scores: list[Score] = []
    for index, (value, ids) in enumerate(zip(map(_plain, values), batch.ids, strict=True)):
        numbers = [_as_float(x) for x in (value if isinstance(value, list) else [value])]
        wrong_length = isinstance(value, list) and len(value) != len(ids)
        if value is not None and (wrong_length or not all(abs(x) <= _FLOAT32_MAX for x in numbers)):
            raise InputError(
                f"reward {name} returned {reprlib.repr(value)} for sample {batch.rows[index]} "
                f"({batch.table.where(index)}, completion {reprlib.repr(batch.texts[index])}); return a finite number, "
                f"one for each of its {len(ids)} tokens, or None to leave it out"
            )
        scores.append(None if value is None else numbers if isinstance(value, list) else numbers[0])
    return scores


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except TypeError, ValueError, OverflowError, RuntimeError:
        return math.nan
