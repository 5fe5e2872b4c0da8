"""Runs that are stopped, killed, or starved of disk or memory."""

import json
import os
import random
import shutil
import signal
import socket
import time
import types

import jax
import jax.numpy as jnp
import pytest

import jaxrlhf
from jaxrlhf.io import claim
from tests import counting, tiny
from tests.counting import run, saved_steps
from tests.processes import assert_same_run, finish, start
from tests.servers import serve

KILLS = int(os.environ.get("JAXRLHF_TEST_KILLS", "2"))


def train(settings, **changes):
    said = []
    jaxrlhf.train(settings | changes, say=said.append)
    return said


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(settings, tmp_path):
    settings |= {"steps": 8 * KILLS, "checkpoint": {"every": 2}}
    train(settings, output_dir=tmp_path / "whole", checkpoint={"every": 1000})
    moments, during_saves = random.Random(0), 0
    for kill in range(KILLS):
        process = start(settings)
        # Steps are far quicker than saves, so most of the time a save is under way.
        next(line for line in process.stdout if line.startswith("step") and int(line[4:].split("/")[0]) > 6 * kill + 2)
        time.sleep(moments.uniform(0, 0.5))
        while kill % 2 and not any(tmp_path.glob("run/checkpoints/*tmp*")) and process.poll() is None:
            time.sleep(0.002)
        process.kill()
        assert finish(process)[1] == -signal.SIGKILL
        during_saves += any(tmp_path.glob("run/checkpoints/*tmp*"))
    print(f"{during_saves} of {KILLS} kills hit a save")
    assert during_saves and "Resuming" in train(settings)[1]
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert saved_steps(tmp_path) == [8 * KILLS - 2, 8 * KILLS]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_after_the_step(settings, tmp_path, number):
    before = signal.getsignal(number)
    with pytest.raises(jaxrlhf.Interrupted, match=f"{number.name} and saved after step 2"):
        counting.train(settings, say=lambda line: line.startswith("step 2") and signal.raise_signal(number))
    assert saved_steps(tmp_path) == [2] and signal.getsignal(number) == before


def test_a_preemption_notice_saves_and_exits_with_its_own_status(settings, tmp_path):
    def metadata(method, path, query, headers, body):
        asked = path == "/computeMetadata/v1/instance/preempted" and headers["Metadata-Flavor"] == "Google"
        return 200, b"TRUE" if asked and (tmp_path / "run/metrics.jsonl").stat().st_size else b"FALSE", {}

    with serve(metadata) as host:
        output, status = finish(
            start(
                settings,
                "steps=9999",
                "checkpoint.watch_preemption=true",
                prelude=counting.PRELUDE,
                GCE_METADATA_HOST=host,
            )
        )
    assert status == 75 and "stopped by a preemption notice" in output
    assert saved_steps(tmp_path)[-1] == len(tiny.read_jsonl(tmp_path / "run/metrics.jsonl"))


def test_a_local_run_opens_no_connection(settings, monkeypatch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    train(settings, steps=1)
    assert attempts == []


def test_checkpoints_come_by_time_too_and_only_the_newest_are_kept(settings, tmp_path):
    run(settings, checkpoint={"every_minutes": 1e-9, "keep": 3})
    assert saved_steps(tmp_path) == [2, 3, 4]


def test_a_disk_that_fills_during_a_save_loses_no_earlier_checkpoint(settings, tmp_path):
    settings |= {"checkpoint": {"every": 2, "keep": 1}}
    train(settings, steps=2)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))"
    output, status = finish(start(settings, prelude=limit, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="999"))
    assert status == 1 and "cannot write a checkpoint" in output and "Traceback" not in output, output
    assert "Resuming after step 2" in train(settings)[1]
    train(settings, output_dir=tmp_path / "whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_too_little_disk_is_found_before_compiling(settings, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=50_000))
    with tiny.compilations() as compiled, pytest.raises(jaxrlhf.InputError, match="for 1 checkpoint"):
        train(settings)
    assert compiled == []


def test_running_out_of_memory_names_the_settings(settings):
    def greedy(rewards, *_):
        huge = jax.lax.while_loop(lambda x: x[0, 0] < 0, jnp.negative, jnp.full((9_999_991, 9_999_991), rewards[0, 0]))
        return rewards + huge[0, 0], rewards

    with pytest.raises(jaxrlhf.TrainingError, match="out of device memory.*compute.microbatch_tokens"):
        jaxrlhf.train(settings, advantage_fn=greedy, say=lambda _: None)


def test_a_newer_format_is_refused(settings, tmp_path):
    run(settings, steps=1)
    tiny.edit_json(tmp_path / "run/run.json", format=3)
    with pytest.raises(jaxrlhf.InputError, match="newer jaxrlhf"):
        run(settings)


class TestClaimsOfOtherMachines:
    @pytest.fixture(autouse=True)
    def _short_times(self, monkeypatch):
        monkeypatch.setattr(claim, "RENEW_SECONDS", 0.05)
        monkeypatch.setattr(claim, "EXPIRY_SECONDS", 1.0)

    def test_a_live_one_is_respected(self, tmp_path):
        other = claim.Claim(str(tmp_path))
        other.take("", print)
        with (
            pytest.raises(jaxrlhf.InputError, match="another run is using"),
            claim.claimed(str(tmp_path), lambda _: other.renew()),
        ):
            pass
        other.renew()

    def test_a_dead_one_expires_and_its_holder_may_write_no_more(self, tmp_path):
        other = claim.Claim(str(tmp_path))
        other.take("", print)
        expires = json.loads((tmp_path / claim.FILE).read_text())["renewed"] + claim.EXPIRY_SECONDS
        with claim.claimed(str(tmp_path), print) as held:
            assert time.time() >= expires - 0.01
            with pytest.raises(jaxrlhf.TrainingError, match="another run has taken it"):
                other.renew()
            other.release()
            assert json.loads((tmp_path / claim.FILE).read_text())["token"] == held.token
        assert not (tmp_path / claim.FILE).exists()
