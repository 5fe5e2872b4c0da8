"""Signals to the real program, in a process of its own."""

import os
import signal
import time

import pytest

from tests import counting, tiny
from tests.counting import saved_steps
from tests.processes import finish, start, wait_for

pytestmark = pytest.mark.newest

# Like a compilation, this holds the main thread in C for minutes, where Python runs no signal handler.
COMPILE = "print('compiling', flush=True); import hashlib; hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)"


def start_with_third_step(settings, tmp_path, code, step=3):
    (tmp_path / "my_rewards.py").write_text(
        f"def goodness(completions, trainer_state):\n    if trainer_state.global_step == {step - 1}:\n        {code}\n"
        "    return [1] * len(completions)\n"
    )
    return start(settings, prelude=counting.PRELUDE)


def assert_stopped(process, line):
    output, status = finish(process, timeout=60)
    assert status == 75 and [x for x in output.splitlines() if not x.startswith("step")] == [line], output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_an_import_gets_one_line(settings, number):
    prelude = f"""
class Signalled:
    def find_spec(self, name, *_):
        if name == "transformers":
            try:
                import signal; signal.raise_signal({int(number)})
            except Exception as error:
                raise ImportError("a library's own account") from error
sys.meta_path.insert(0, Signalled())
"""
    assert_stopped(start(settings, prelude=prelude), f"stopped by {number.name}")


def test_a_stop_does_not_wait_for_the_first_compilation(settings, tmp_path):
    process = start_with_third_step(settings, tmp_path, COMPILE, step=1)
    wait_for(process, "compiling")
    time.sleep(0.2)
    process.terminate()
    assert_stopped(process, "stopped by SIGTERM")
    assert "Training on" in counting.run(settings, rewards=[{"builtin": "length"}])[1]


def test_a_second_ctrl_c_does_not_wait(settings, tmp_path):
    process = start_with_third_step(settings, tmp_path, COMPILE)
    wait_for(process, "compiling")
    for _ in range(2):
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
    assert_stopped(process, "stopped by SIGINT")


def test_a_reward_that_is_stuck_in_c_does_not_hold_a_stop_up(settings, tmp_path):
    process = start_with_third_step(settings, tmp_path, COMPILE)
    wait_for(process, "compiling")
    time.sleep(0.2)
    process.terminate()
    assert_stopped(process, "stopped by SIGTERM and saved after step 2; the same command resumes")
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize(
    "code",
    [
        "import subprocess; return [subprocess.run('echo running; exec sleep 99', shell=True).returncode == 0] * 3",
        "import concurrent.futures as f, time; pool = f.ThreadPoolExecutor(); job = pool.submit(time.sleep, 999); "
        "print('running', flush=True); job.result()",
    ],
)
def test_ctrl_c_in_a_terminal_does_not_train_on_the_deaths_of_a_rewards_programs(settings, tmp_path, code):
    process = start_with_third_step(settings, tmp_path, code)
    wait_for(process, "running")
    os.killpg(process.pid, signal.SIGINT)
    assert_stopped(process, "stopped by SIGINT and saved after step 2; the same command resumes")
    assert saved_steps(tmp_path) == [2] and len(tiny.read_jsonl(tmp_path / "run/metrics.jsonl")) == 2
