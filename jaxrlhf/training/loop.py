"""The host loop: resume, step, log, save, stop, export. What a step is, a `Job` says."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
from jaxtyping import PyTree

from jaxrlhf import hosts
from jaxrlhf.errors import InputError, Interrupted, TrainingError, first_line
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.models.heads import param_count
from jaxrlhf.report.page import write_report
from jaxrlhf.runtime import prepare_process
from jaxrlhf.training.config import JobConfig
from jaxrlhf.training.folder import RunFolder, open_run_folder, reaching
from jaxrlhf.training.progress import Say, progress_bar
from jaxrlhf.training.record import Record, read_record
from jaxrlhf.training.speed import measure_peak_flops
from jaxrlhf.training.stopping import StopRequest
from jaxrlhf.training.trackers import check_installed


class Outcome(NamedTuple):
    state: Any
    metrics: dict[str, Any]
    samples: list[dict[str, Any]]
    tokens: int
    """Written, or for given text, read."""
    flops: float


class Job(Protocol):
    """Building one checks all its inputs, reads no weights and compiles nothing."""

    config: Any
    """Resolved."""
    model: Pretrained

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a resume."""

    def start(self) -> Any:
        """The state before the first step. Its `reference` is frozen, and is left out of checkpoints."""

    def abstract_state(self) -> Any: ...

    def step(self, state: Any, step: int) -> Outcome:
        """`step` counts from 1. If this raises an `InputError`, `state` is still whole."""

    def evaluate(self, state: Any) -> tuple[dict[str, Any], float] | None:
        """Held-out metrics and the one figure to maximise, if there is held-out data."""

    def describe(self, metrics: dict[str, Any]) -> str: ...

    def finish(self, state: Any) -> None:
        """Called after the last step, before the export."""

    def export(self, state: Any, folder: str) -> str:
        """Writes the result under `folder`, and says where."""


def run_job(config: JobConfig, build: Callable[[Record, Say], Job], say: Say) -> Any:
    prepare_process()
    hosts.connect()
    say = say if hosts.is_first() else lambda _: None
    stop = StopRequest()
    with stop.on_signals(), hosts.together(), _naming_memory_settings():
        check_installed(config.logging)
        with reaching(config.output_dir):
            record = read_record(config.output_dir) or Record()
        record = Record.model_validate_json(hosts.gather(record.model_dump_json())[0])
        job = build(record, say)
        record.identify(job.identity(), config.output_dir)
        with open_run_folder(job.config, record, say) as folder:
            with hosts.together():
                saved = jax.tree.leaves(_saved(job.abstract_state()))
                merged = job.config.lora is None or job.config.lora.merge
                folder.check_space(
                    sum(x.size * x.dtype.itemsize for x in saved), merged * 4 * param_count(job.model.architecture)
                )
            with progress_bar(config.steps, say) as advance:
                state = _run_steps(job, folder, stop, say, advance)
            say(f"The trained model is in {job.export(state, config.output_dir)}")
            if hosts.is_first():
                say(f"The report is in {write_report([config.output_dir])}")
    return state


def _saved(state: Any) -> PyTree:
    return state.replace(reference=None)


def _device_count(state: Any) -> int:
    return jax.tree.leaves(state)[0].sharding.num_devices


def _resume(job: Job, folder: RunFolder) -> Any:
    state = job.start()
    if not folder.checkpoints.latest:
        return state
    return folder.checkpoints.restore(_saved(state)).replace(reference=state.reference)


def _run_steps(job: Job, folder: RunFolder, stop: StopRequest, say: Say, advance: Callable[[int], None]) -> Any:
    config, state, done = job.config, _resume(job, folder), folder.checkpoints.latest
    devices = f"{_device_count(state)} {jax.default_backend()} device(s)"
    say(f"Resuming after step {done} on {devices}." if done else f"Training on {devices}; the first step compiles.")
    stop.deferred = True
    watch = config.checkpoint.watch_preemption
    if watch or (watch is None and jax.default_backend() == "tpu"):
        stop.watch_for_preemption()
    for step in range(done + 1, config.steps + 1):
        state, metrics, samples = _timed_step(job, folder, state, step)
        say(f"step {step:>{len(str(config.steps))}}/{config.steps}  {job.describe(metrics)}  {_timing(metrics)}")
        advance(step)
        try:
            with hosts.together():
                if step % config.eval.every == 0 or step == config.steps:
                    metrics |= _evaluate(job, folder, state, step, say)
        except InputError:
            folder.log(step, metrics, samples)
            folder.save(step, _saved(state))
            raise
        folder.log(step, metrics, samples)
        _save_or_stop(config, folder, stop, state, step)
    if done < config.steps:
        job.finish(state)
    folder.checkpoints.wait()
    return state


def _timed_step(job: Job, folder: RunFolder, state: Any, step: int) -> tuple[Any, dict[str, Any], list[Any]]:
    started = time.perf_counter()
    try:
        with _profiled(job.config, step), hosts.together():
            state, metrics, samples, tokens, flops = job.step(state, step)
    except InputError:
        folder.save(step - 1, _saved(state))
        raise
    seconds = time.perf_counter() - started
    peak = _device_count(state) * measure_peak_flops(job.config.dtype)  # Once, when the first step has warmed all up.
    speed = {"speed/tokens_per_second": tokens / seconds, "speed/peak_share": flops / seconds / peak}
    return state, metrics | {"time/step": seconds} | speed, samples


def _save_or_stop(config: JobConfig, folder: RunFolder, stop: StopRequest, state: Any, step: int) -> None:
    """Whatever one host wants, all do."""
    reasons, due = zip(*hosts.gather((stop.reason, folder.is_due(step))), strict=True)
    reason, skipped = next(filter(None, reasons), None), int(state.skipped_in_a_row)
    if reason or any(due) or skipped >= config.max_skipped_updates:
        folder.save(step, _saved(state))
    if skipped >= config.max_skipped_updates:
        raise TrainingError(
            f"{skipped} updates in a row had gradients that were not finite, and were skipped; "
            "look for huge rewards or too high a learning rate"
        )
    if reason and step < config.steps:
        raise Interrupted(f"stopped by {reason} and saved after step {step}; the same command resumes")


def _evaluate(job: Job, folder: RunFolder, state: Any, step: int, say: Say) -> dict[str, Any]:
    started = time.perf_counter()
    if (result := job.evaluate(state)) is None:
        return {}
    metrics, merit = result
    say("held out: " + "  ".join(f"{name} {value:.3f}" for name, value in metrics.items()))
    if job.config.eval.keep_best and merit > hosts.gather(folder.best_merit())[0]:
        job.export(state, f"{job.config.output_dir}/best")
        folder.note_best(step, merit, metrics)
    return {f"eval/{name}": value for name, value in metrics.items()} | {"time/eval": time.perf_counter() - started}


def _profiled(config: JobConfig, step: int) -> contextlib.AbstractContextManager[Any]:
    return (
        jax.profiler.trace(f"{config.output_dir}/profile")
        if step == config.logging.profile_step
        else contextlib.nullcontext()
    )


def _timing(metrics: dict[str, Any]) -> str:
    skipped = metrics["optimizer/skipped"]
    return f"{metrics['time/step']:.2f} s" + (f"  skipped {skipped} update(s) that were not finite" if skipped else "")


@contextlib.contextmanager
def _naming_memory_settings() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise TrainingError(
            "out of device memory. Set compute.remat=true, lower compute.microbatch_tokens, compute.logit_tokens or "
            "batch.prompts, or raise mesh.tensor; `jaxrlhf plan` shows what takes the room. "
            f"({first_line(error)[:200]})"
        ) from error
