"""The command line in processes of its own."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests import tiny

# Half of the start-up would be transformers importing PyTorch. Hiding it also shows that the product does without.
PROGRAM = "import sys; sys.modules['torch'] = None\n{prelude}\nfrom jaxrlhf.cli import app; app()"


def start(settings, *arguments, devices=8, prelude="", command="train", **environment):
    config = Path(settings["data"]["path"]).with_name("run.yaml")
    if not config.exists() or config.read_text() != json.dumps(settings):
        config.write_text(json.dumps(settings))
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM.format(prelude=prelude), command, config, *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def finish(process, timeout=240):
    """The exit status, and the output and errors together."""
    try:
        return "".join(process.communicate(timeout=timeout)), process.returncode
    finally:
        process.kill()


def wait_for(process, text):
    assert any(text in line for line in process.stdout), finish(process)


def start_hosts(settings, *arguments, each=((), ()), devices=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = [*arguments, "--coordinator", address, "--hosts", len(each)]
    return [
        start(settings, *shared, "--host-index", index, *own, devices=devices, JAX_COORDINATOR_BIND_ADDRESS=address)
        for index, own in enumerate(each)
    ]


def assert_same_run(first, second):
    for log in ("metrics.jsonl", "samples.jsonl"):
        assert tiny.without_times(first / log) == tiny.without_times(second / log)
    assert (first / "model/model.safetensors").read_bytes() == (second / "model/model.safetensors").read_bytes()
