"""Times what `compare` leaves out: loading, export, sft, reward, eval, and compiling deep models."""

import dataclasses
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import jax

import jaxrlhf
from benchmarks.workloads import WORKLOADS, write_inputs

WORDS = ["a", "story", "about", "music", "in", "winter"]


def timed(function, *arguments, **options):
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return result, time.perf_counter() - started


def write_rows(path, count, **lengths):
    chooser = random.Random(0)
    rows = (
        {name: " " + " ".join(chooser.choices(WORDS, k=chooser.randint(*span))) for name, span in lengths.items()}
        for _ in range(count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": path}


def files(folder):
    (model, params), seconds = timed(jaxrlhf.load_pretrained, folder / "policy")
    print(f"loading: {seconds:.1f} s")
    print(f"export: {timed(jaxrlhf.save_pretrained, folder / 'copy', model, params)[1]:.1f} s")


def supervised(folder):
    jobs = {
        "sft": (jaxrlhf.sft, {"completion": (8, 128)}),
        "reward": (jaxrlhf.train_reward_model, {"chosen": (8, 64), "rejected": (8, 64)}),
    }
    for name, (run, columns) in jobs.items():
        data = write_rows(folder / f"{name}.jsonl", 200, prompt=(8, 64), **columns)
        run({"model": folder / "policy", "output_dir": folder / name, "steps": 4, "data": data}, say=lambda _: None)
        rows = [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()[1:]]
        rate, share = (
            statistics.median(x[f"speed/{key}"] for x in rows) for key in ("tokens_per_second", "peak_share")
        )
        print(f"{name}: {rate:.0f} tokens a second, {share:.0%} of the FLOP limit")


def evaluation(folder):
    for count in (16, 160):
        data = write_rows(folder / "held_out.jsonl", count, prompt=(32, 32))
        settings = {"model": folder / "policy", "output_dir": folder / "sft", "steps": 1, "data": data}
        settings |= {"rewards": [{"builtin": "length"}], "eval": {"data": data}, "sampling": {"max_new_tokens": 32}}
        print(f"eval of {count} prompts: {timed(jaxrlhf.evaluate, settings)[1]:.0f} s")


def compilation(folder):
    config, mesh = jaxrlhf.PPOConfig(), jaxrlhf.make_mesh(1, 1, 1)
    prompts = jaxrlhf.Sequences.from_lists([[1] * 64] * config.batch.prompts)
    for layers in (32, 80):
        architecture = dataclasses.replace(jaxrlhf.open_pretrained(folder / "policy").architecture, layers=layers)
        step = jaxrlhf.make_ppo_step(architecture, config, lambda rollout: rollout.mask.sum(-1))
        lowered, tracing = timed(step.lower, jaxrlhf.abstract_state(architecture, config, mesh), prompts)
        print(f"the step at {layers} layers: traced in {tracing:.0f} s, compiled in {timed(lowered.compile)[1]:.0f} s")


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    for workload, parts in {"dense": (files, supervised, evaluation), "groups": (files, compilation)}.items():
        with tempfile.TemporaryDirectory() as inputs:
            write_inputs(Path(inputs), dataclasses.replace(WORKLOADS[workload], reward_model=False))
            print(WORKLOADS[workload].model)
            for part in parts:
                part(Path(inputs))
