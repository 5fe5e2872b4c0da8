"""The host loop: resume, step, log, save, stop, export. What a step is, a `Job` says."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from jaxrlhf import hosts
from jaxrlhf.errors import Interrupted, TrainingError
from jaxrlhf.io.checksums import compile_checksums
from jaxrlhf.report.page import write_report
from jaxrlhf.runtime import prepare_process
from jaxrlhf.stopping import StopRequest, listening
from jaxrlhf.training.config import JobConfig
from jaxrlhf.training.exhaustion import naming_what_ran_out
from jaxrlhf.training.folder import RunFolder, open_run_folder, reaching
from jaxrlhf.training.job import Job, Outcome
from jaxrlhf.training.migration import with_defaults
from jaxrlhf.training.preemption import watch_for_preemption
from jaxrlhf.training.progress import Say, progress_bar
from jaxrlhf.training.record import Record, read_record
from jaxrlhf.training.speed import measure_peak_flops
from jaxrlhf.training.trackers import check_installed


def run_job[Config: JobConfig](config: Config, build: Callable[[Config, Record, Say], Job], say: Say) -> Any:
    """Runs or resumes the job that `build` makes, and returns its last state."""
    prepare_process()
    hosts.connect()
    say = say if hosts.is_first() else lambda _: None
    with listening() as stop, hosts.together(), naming_what_ran_out(config.output_dir):
        check_installed(config.logging)
        with reaching(config.output_dir):
            record = read_record(config.output_dir) or Record()
        record = Record.model_validate_json(hosts.gather(record.model_dump_json())[0])
        job = build(with_defaults(config, record.defaults), record, say)
        record.identify(job.identity(), config.output_dir)
        with open_run_folder(job.config, record, job.evaluation_conditions(), say) as folder:
            with hosts.together():
                saved = jax.tree.leaves(_saved(job.abstract_state()))
                folder.check_space(sum(x.size * x.dtype.itemsize for x in saved), job.export_bytes())
            state = _Loop(job, folder, stop, say).run()
            folder.note_export()
            say(f"The trained model is in {job.export(state, config.output_dir)}")
            if hosts.is_first():
                say(f"The report is in {write_report([config.output_dir])}")
    return state


def _saved(state: Any) -> PyTree:
    return state.replace(reference=None)


class _Loop:
    """`state` is always that after step `done`, which is in the logs. However the loop ends, that is what is saved."""

    def __init__(self, job: Job, folder: RunFolder, stop: StopRequest, say: Say) -> None:
        self.job = job
        self.config = job.config
        self.folder = folder
        self.stop = stop
        self.say = say
        self.done = folder.checkpoints.latest
        # One host has nothing to lose before its first step ends. Several now compute together, so from here on they
        # must agree on where they stop.
        with hosts.together():
            stop.deferred = jax.process_count() > 1
        self.state = job.start()
        if self.done:
            restored = folder.checkpoints.restore(_saved(self.state))
            self.state = restored.replace(reference=self.state.reference)
        self.devices = jax.tree.leaves(self.state)[0].sharding.num_devices

    def run(self) -> Any:
        config, first = self.config, self.done + 1
        devices = f"{self.devices} {jax.default_backend()} device(s)"
        self.say(
            f"Resuming after step {self.done} on {devices}."
            if self.done
            else f"Training on {devices}; the first step compiles."
        )
        self.stop.rescue = self._rescue
        watch = config.checkpoint.watch_preemption
        if watch or (watch is None and jax.default_backend() == "tpu"):
            watch_for_preemption(self.stop)
        try:
            with hosts.together(), progress_bar(config.steps, self.say) as advance:
                self._stop_if_requested()
                compile_checksums(_saved(self.state))
                if self.done and hosts.gather(self.folder.lacks_evaluation())[0]:
                    self._evaluate_if_due()
                for step in range(first, config.steps + 1):
                    self._take_step(step)
                    advance(step)
                    self._evaluate_if_due()
                    self._save_or_stop()
                self.folder.check_learning()
        except Exception as error:
            if (ending := self._save_after(error)) is error:
                raise
            raise ending from None
        if first <= config.steps:
            self.job.finish(self.state)
        self.folder.checkpoints.wait()
        return self.state

    def _take_step(self, step: int) -> None:
        started = time.perf_counter()
        with _profiled(self.config, step), hosts.together():
            outcome = self.job.step(self.state, step)
            self.stop.deferred = True
        metrics = outcome.metrics | self._speed(outcome, time.perf_counter() - started)
        with hosts.together():
            self.folder.log(step, metrics, outcome.samples)
        self.state = outcome.state
        self.done = step
        with hosts.together():
            self.folder.track(step, metrics)
            counter = f"{step:>{len(str(self.config.steps))}}/{self.config.steps}"
            self.say(f"step {counter}  {self.job.describe(metrics)}  {_timing(metrics)}")
            self.folder.warn(self.say)

    def _speed(self, outcome: Outcome, seconds: float) -> dict[str, float]:
        peak = self.devices * measure_peak_flops(self.config.dtype)  # Once, when the first step has warmed all up.
        return {
            "time/step": seconds,
            "speed/tokens_per_second": outcome.tokens / seconds,
            "speed/peak_share": outcome.flops / seconds / peak,
        }

    def _evaluate_if_due(self) -> None:
        """A checkpoint that is due comes first, so that not even a crash in the evaluation costs the step."""
        config, folder, step = self.config, self.folder, self.done
        if not folder.evaluates or (step % config.eval.every and step != config.steps):
            return
        if any(hosts.gather(folder.is_due(step))):
            folder.save(step, _saved(self.state))
            folder.checkpoints.wait()
        started = time.perf_counter()
        with hosts.together():
            metrics, merit = self.job.evaluate(self.state)
            self.say("held out: " + "  ".join(f"{name} {value:.3f}" for name, value in metrics.items()))
            if hosts.gather(folder.best and folder.best.is_beaten_by(merit, self.say))[0]:
                self.job.export(self.state, f"{config.output_dir}/best")
                if folder.best:
                    folder.best.note(step, merit, metrics)
            logged = {f"eval/{name}": value for name, value in metrics.items()}
            folder.log_evaluation(step, logged | {"time/eval": time.perf_counter() - started})

    def _save_or_stop(self) -> None:
        """Whatever one host wants, all do."""
        if any(hosts.gather(self.folder.is_due(self.done))):
            self.folder.save(self.done, _saved(self.state))
        if (skipped := int(self.state.skipped_in_a_row)) >= self.config.max_skipped_updates:
            error = TrainingError(
                f"{skipped} updates in a row had gradients that were not finite, and were skipped; "
                "look for huge rewards or too high a learning rate"
            )
            raise hosts.known_to_all(error)
        with hosts.together():
            self.folder.check_learning()
        self._stop_if_requested()

    def _stop_if_requested(self) -> None:
        reason = next(filter(None, hosts.gather(self.stop.reason)), None)
        if reason and self.done < self.config.steps:
            raise hosts.known_to_all(Interrupted(f"stopped by {reason}"))

    def _save_after(self, error: Exception) -> Exception:
        """Saves the last whole step, once all hosts have the `error`, and gives the error to end with."""
        if self.done > self.folder.checkpoints.latest:
            whole = not any(x.is_deleted() for x in jax.tree.leaves(self.state))
            if all(hosts.gather(whole)):
                self.folder.save(self.done, _saved(self.state))
        self.folder.checkpoints.wait()
        if not isinstance(error, Interrupted):
            return error
        saved = self.folder.checkpoints.latest
        where = f" and saved after step {saved}; the same command resumes" if saved else ", before the first step"
        return hosts.known_to_all(Interrupted(f"{error}{where}"))

    def _rescue(self, error: Exception) -> Exception:
        """Does on the watchdog's thread what the main one would, if it were not stuck in a reward."""
        with contextlib.suppress(Exception), hosts.together():
            raise error
        return self._save_after(error)


def _profiled(config: JobConfig, step: int) -> contextlib.AbstractContextManager[Any]:
    return (
        jax.profiler.trace(f"{config.output_dir}/profile")
        if step == config.logging.profile_step
        else contextlib.nullcontext()
    )


def _timing(metrics: dict[str, Any]) -> str:
    skipped = metrics["optimizer/skipped"]
    return f"{metrics['time/step']:.2f} s" + (f"  skipped {skipped} update(s) that were not finite" if skipped else "")
