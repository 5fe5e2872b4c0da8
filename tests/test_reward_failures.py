"""Nothing that a reward function does ends a run unsaved, or passes as a score."""

import asyncio
import functools
import multiprocessing
import re
import signal
import sys
import threading
import time

import pytest

from jaxrlhf import InputError, Interrupted
from jaxrlhf.rewards import functions, watchdog
from tests.counting import run, saved_steps, train
from tests.rewarding import batch, score

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(functions, "FIRST_PAUSE_SECONDS", 0.001)


def fail(error):
    raise error


async def await_cancelled():
    task = asyncio.create_task(asyncio.sleep(9))
    task.cancel()
    await task


async def in_task_group(action):
    async def task():
        action()

    async with asyncio.TaskGroup() as group:
        group.create_task(task())


async def cancel_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(9)


def sleep_through_exceptions():
    while True:
        try:  # noqa: SIM105
            time.sleep(99)
        except Exception:
            pass


def in_third_step(misbehave):
    """Such a function looks plain, even if what it returns is to be awaited."""

    def mine(completions, trainer_state):
        return misbehave() if trainer_state.global_step == 2 else [1] * len(completions)

    return mine


@pytest.mark.parametrize(
    ("misbehave", "message"),
    [
        (sys.exit, "raised SystemExit"),
        (lambda: fail(KeyboardInterrupt), "raised KeyboardInterrupt"),
        (lambda: fail(GeneratorExit), "raised GeneratorExit"),
        (lambda: (1 / x for x in (1, 0, 1)), "raised ZeroDivisionError"),
        (await_cancelled, "raised CancelledError"),
        (cancel_itself, "cancelled the task"),
        (lambda: in_task_group(lambda: {}["verdict"]), r"KeyError: 'verdict' \(test_reward_failures.py"),
        (lambda: in_task_group(sys.exit), "raised SystemExit"),
        (sleep_through_exceptions, "no answer in 0.3 s"),
        (lambda: re.fullmatch("(a+)+", "a" * 99 + "b"), "no answer in 0.3 s"),
    ],
)
def test_the_run_saves_its_last_whole_step_and_names_the_cause(settings, tmp_path, misbehave, message):
    with pytest.raises(InputError, match=f"reward mine .*{message}"):
        run(settings, rewards=[{"function": in_third_step(misbehave), "timeout": 0.3, "retries": 0}])
    assert saved_steps(tmp_path) == [2] and not (tmp_path / "run/model").exists()


@pytest.mark.parametrize("hang", [sleep_through_exceptions, lambda: asyncio.sleep(99), lambda: [0, 0, 0]])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_during_a_reward_discards_that_step(settings, tmp_path, hang, number):
    def signalled():
        try:
            signal.raise_signal(number)
        except BaseException:
            return hang()

    with pytest.raises(Interrupted, match=f"{number.name} and saved after step 2"):
        run(settings, rewards=[{"function": in_third_step(signalled)}])
    assert saved_steps(tmp_path) == [2]


def test_a_reward_that_cannot_be_interrupted_does_not_keep_the_run_from_saving(settings, tmp_path, monkeypatch):
    def stubborn():
        deadline = time.monotonic() + 30
        while not saved_steps(tmp_path) and time.monotonic() < deadline:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM])
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            time.sleep(0.05)
        seen.extend(saved_steps(tmp_path))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM])

    seen = []
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 0.1)
    with pytest.raises(InputError, match="no answer"):
        run(settings, rewards=[{"function": in_third_step(stubborn), "timeout": 0.3}])
    assert seen == [2]


def test_a_reward_that_takes_over_sigterm_does_not_keep_it(settings):
    def greedy(completions):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return [1] * len(completions)

    def say(line):
        if line.startswith("step 2"):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted, match="saved after step 2"):
        train(settings | {"rewards": [{"function": greedy}]}, say)


def test_a_built_in_pattern_that_the_policy_makes_explode_times_out():
    with pytest.raises(InputError, match="reward regex gave no answer"):
        pattern = {"builtin": "regex", "arguments": {"pattern": "(a+)+$"}, "timeout": 0.2}
        score(pattern, given=batch(["a" * 99 + "b"] * 3))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork:RuntimeWarning")
def test_a_forked_pool_can_end_its_stuck_workers(settings):
    def pooled(completions):
        with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(multiprocessing.TimeoutError):
            pool.apply_async(time.sleep, [60]).get(0.2)
        return [1] * len(completions)

    assert "The trained model" in run(settings, steps=2, rewards=[{"function": pooled, "timeout": 20}])[-2]


def test_whatever_returns_something_to_await_is_awaited():
    async def judge(answer, log_metric):
        log_metric("threads", threading.current_thread() is threading.main_thread())
        return answer

    def counted(function):
        @functools.wraps(function)
        def wrapper(**arguments):
            calls.append(arguments["answer"])
            return function(**arguments)

        return wrapper

    class Judge:
        async def __call__(self, answer, times):
            return [times * x for x in answer]

    calls = []
    scores = score({"function": counted(judge), "rows_per_call": 2}, {"function": functools.partial(Judge(), times=10)})
    assert scores.total.tolist() == [44, 55, 66] and calls == [[4, 5], [6]] and scores.metrics["threads"] == 0


def test_whatever_a_reward_logs_can_be_written(settings, tmp_path):
    def logging(completions, log_metric, log_extra):
        log_metric("odd", float("inf"))
        log_metric("odd", -float("inf"))
        log_extra("note", [{(1, 2): {3}, "raw": b"\xff", "thing": object}] * 3)
        return [1] * len(completions)

    run(settings, steps=1, rewards=[{"function": logging}])
    assert '"odd": null' in (tmp_path / "run/metrics.jsonl").read_text()
    assert '"1,2": [3]' in (tmp_path / "run/samples.jsonl").read_text()
