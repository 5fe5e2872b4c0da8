"""Times TRL and jaxrlhf in turn on the same files, each in a process of its own, and prints a table."""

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

from benchmarks.workloads import SHAPES, WORKLOADS, write_inputs

ROOT = Path(__file__).parents[1]
TRL = "trl==1.12.0"  # The last release with PPO.


def peer_python(*requirements: str) -> Path:
    """The peer's own environment, made on first use."""
    folder = ROOT / ".peers" / requirements[0].replace("==", "-")
    if not (folder / "ready").exists():
        print(f"Installing {requirements[0]} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def measure(python: Path | str, runner: str, job: dict) -> dict:
    path = Path(job["inputs"]) / "job.json"
    path.write_text(json.dumps(job | {"started": time.time()}))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": _first_gpu(job["device"])}
    command = [python, "-m", f"benchmarks.{runner}", path]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        sys.exit(f"{runner} failed:\n{done.stdout[-4000:]}")
    return json.loads(path.with_suffix(".result").read_text())


def _first_gpu(device: str) -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if device == "gpu" else ""


def table_row(workload: str, library: str, result: dict, peer: dict | None) -> str:
    speed = f"{peer['step'] / result['step']:.2f}x" if peer else ""
    share = f" ({result['peak_gb'] / peer['peak_gb']:.2f}x)" if peer else ""
    cells = [f"{result['step']:.2f} s", speed, f"{result['peak_gb']:.1f} GB{share}", f"{result['first_step']:.0f} s"]
    return f"| {' | '.join([workload, library, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["dense"], help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="float32 on cpu, bfloat16 on gpu")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this shape, with no download")
    parser.add_argument("--steps", type=int, default=7, help="steps in all, of which two are warm-up")
    parser.add_argument("--repeat-prompts", type=int, default=1, help="multiplies the batch")
    parser.add_argument("--new-tokens", type=int, help="tokens in each response")
    parser.add_argument("--trl-python", help=f"a Python that has {TRL}, instead of installing it under .peers/")
    parser.add_argument("--no-peer", action="store_true", help="time jaxrlhf alone")
    options = parser.parse_args()
    if options.steps < 3 or set(options.workloads) - set(WORKLOADS):
        parser.error(f"give at least 3 steps, and workloads from: {', '.join(WORKLOADS)}")
    jax.config.update("jax_platforms", "cpu")  # This process only writes files, and leaves the GPU to the runners.
    trl = None if options.no_peer else options.trl_python or peer_python(TRL, "torch==2.13.0", "requests")

    print("| Workload | Library | Step | Speed | Peak memory | First step done after |\n|---|---|---|---|---|---|")
    for name in options.workloads:
        workload = WORKLOADS[name]
        workload = dataclasses.replace(
            workload,
            shape=options.shape or workload.shape,
            prompt_lengths=workload.prompt_lengths * options.repeat_prompts,
            new_tokens=options.new_tokens or workload.new_tokens,
        )
        with tempfile.TemporaryDirectory() as inputs:
            write_inputs(Path(inputs), workload, random_weights=bool(options.shape))
            job = {"inputs": inputs, "device": options.device, "steps": options.steps}
            job |= {"prompts": len(workload.prompt_lengths), "new_tokens": workload.new_tokens}
            peer = trl and measure(trl, "run_trl", job)
            if peer:
                print(table_row(name, "TRL 1.12.0", peer, None), flush=True)
            for critic, label in (("separate", "jaxrlhf, separate critic"), ("shared", "jaxrlhf, shared head")):
                result = measure(sys.executable, "run_jaxrlhf", job | {"critic": critic})
                print(table_row(name, label, result, peer), flush=True)


if __name__ == "__main__":
    main()
