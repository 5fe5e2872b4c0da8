"""Times a peer and jaxrlhf in turn on the same files, each in a process of its own, and prints a table."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from benchmarks import peers
from benchmarks.workloads import SHAPES, WORKLOADS, write_inputs

ROOT = Path(__file__).parents[1]


def measure(python: Path | str, runner: str, job: dict) -> dict:
    path = Path(job["inputs"]) / "job.json"
    path.write_text(json.dumps(job | {"started": time.time()}))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": _first_gpu(job["device"])}
    environment["XDG_CACHE_HOME"] = f"{job['inputs']}/cache"  # So that the first run of a workload starts cold.
    command = [python, "-m", f"benchmarks.{runner}", path]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        sys.exit(f"{runner} failed:\n{done.stdout[-4000:]}")
    return json.loads(path.with_suffix(".result").read_text())


def _first_gpu(device: str) -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if device == "gpu" else ""


COLUMNS = (
    "Workload",
    "Library",
    "Step",
    "Speed",
    "Share of the FLOP limit",
    "Peak memory",
    "First step",
    "Second scored",
)


def _speed(result: dict) -> float:
    return result.get("tokens_per_second") or 1 / result["step"]


def table_row(workload: str, library: str, result: dict, peer: dict | None) -> str:
    rate = result.get("tokens_per_second")
    cells = [
        f"{result['step']:.2f} s" + (f" ({rate:,.0f} tokens/s)" if rate else ""),
        f"{_speed(result) / _speed(peer):.2f}x" if peer else "",
        f"{result['speed/peak_share']:.0%}" if "speed/peak_share" in result else "",
        f"{result['peak_gb']:.1f} GB" + (f" ({result['peak_gb'] / peer['peak_gb']:.2f}x)" if peer else ""),
        f"{result['first_step']:.0f} s",
        f"{result['second_scored']:.0f} s" if result["second_scored"] else "",
    ]
    return f"| {' | '.join([workload, library, *cells])} |"


def compare(name: str, options: argparse.Namespace, python: Path | str | None) -> None:
    workload = WORKLOADS[name]
    workload = dataclasses.replace(
        workload,
        model=None if options.shape else workload.model,
        shape=options.shape or workload.shape,
        prompt_lengths=tuple(options.prompt_tokens or n for n in workload.prompt_lengths) * options.repeat_prompts,
        new_tokens=options.new_tokens or workload.new_tokens,
    )
    runs = {"jaxrlhf": ["critic.kind=separate"] * (workload.algorithm == "ppo")}
    if options.extra_rows and workload.algorithm == "ppo":
        runs |= {"jaxrlhf, cache warm": runs["jaxrlhf"]} if name == "deep" else {}
        runs["jaxrlhf, shared head"] = []
    with tempfile.TemporaryDirectory() as inputs:
        write_inputs(Path(inputs), workload)
        job = dataclasses.asdict(workload) | {"inputs": inputs, "device": options.device, "steps": options.steps}
        job["peer_settings"] = options.peer_settings
        peer = measure(python, peers.PEERS[workload.peer].runner, job) if python else None
        if peer:
            print(table_row(name, peers.PEERS[workload.peer].title, peer, None), flush=True)
        for label, overrides in runs.items():
            result = measure(sys.executable, "run_jaxrlhf", job | {"overrides": overrides + options.set})
            print(table_row(name, label, result, peer), flush=True)
            stages = ", ".join(
                f"{stage} {result[f'time/{stage}']:.2f} s" for stage in ("sampling", "scoring", "update")
            )
            print(f"    ({stages})", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of: {', '.join(WORKLOADS)}; by default those of the device")
    add("--device", choices=["cpu", "gpu"], default="cpu", help="float32 on cpu, bfloat16 on gpu")
    add("--shape", choices=SHAPES, help="random weights of this shape, with no download")
    add("--steps", type=int, default=5, help="steps in all, of which two are warm-up")
    add("--repeat-prompts", type=int, default=1, help="multiplies the batch")
    add("--prompt-tokens", type=int, help="tokens in each prompt")
    add("--new-tokens", type=int, help="tokens in each response")
    add(
        "--python",
        action="append",
        default=[],
        metavar="PEER=PATH",
        help=f"an environment for {', '.join(peers.PEERS)}",
    )
    add("--install-only", action="store_true", help="only make the peers' environments, for later use offline")
    add("--no-peer", action="store_true", help="time jaxrlhf alone")
    add("--no-extra-rows", dest="extra_rows", action="store_false", help="leave out the shared head and the warm start")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="with --no-peer, a setting to change")
    add("--peer-settings", type=json.loads, default={}, metavar="JSON", help="arguments of TRL's GRPOConfig to change")
    options = parser.parse_args()
    options.workloads = options.workloads or [name for name, own in WORKLOADS.items() if own.device == options.device]
    if options.steps < 3 or set(options.workloads) - set(WORKLOADS) or (options.set and not options.no_peer):
        parser.error(f"give at least 3 steps, workloads from {', '.join(WORKLOADS)}, and --set only with --no-peer")
    jax.config.update("jax_platforms", "cpu")  # This process only writes files, and leaves the GPU to the runners.
    given = dict(text.split("=", 1) for text in options.python)
    needed = [] if options.no_peer else [WORKLOADS[name].peer for name in options.workloads]
    pythons = {name: given.get(name) or peers.install(name, options.device) for name in needed}
    if not options.install_only:
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for name in options.workloads:
            compare(name, options, pythons.get(WORKLOADS[name].peer))


if __name__ == "__main__":
    main()
