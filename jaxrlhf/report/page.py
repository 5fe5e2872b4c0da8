"""`jaxrlhf report`: one HTML file with no scripts, which loads nothing."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from etils import epath

from jaxrlhf.errors import InputError, printable
from jaxrlhf.report.charts import charts
from jaxrlhf.report.findings import findings
from jaxrlhf.report.runs import Run, read_run

_MARK = b'<meta name="generator" content="jaxrlhf">'
_SUMMARY = {
    "reward/score": "Score",
    "kl/sequence": "KL",
    "policy/entropy": "Entropy",
    "response/length": "Length",
    "loss/total": "Loss",
    "accuracy": "Accuracy",
}


def write_report(runs: Sequence[str | Path], output: str | Path | None = None) -> str:
    """Writes the page for these output folders, and says where.

    By default that is `report.html`: in the run's folder or, for several, in the working directory. Only an earlier
    report is ever replaced.
    """
    if isinstance(runs, str | Path) or not runs:
        raise InputError("give a list of one or more runs' folders")
    folders = [str(run).rstrip("/") if "://" in str(run) else str(Path(run).absolute()) for run in runs]
    page = render([read_run(folder) for folder in folders])
    path = epath.Path(output or (f"{folders[0]}/report.html" if len(folders) == 1 else "report.html"))
    if path.is_dir() or (path.exists() and path.stat().length and _MARK not in path.read_bytes()):
        raise InputError(f"{path} exists and is not a report; choose another --output")
    path.write_bytes(page.encode())
    return os.fspath(path)


def render(runs: Sequence[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxrlhf.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value, prose=True) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = lambda x: (
        "" if x is None or np.isnan(x) else f"{x:.3g}" if abs(x) < 100 else f"{x:.0f}"
    )
    main, others = charts(runs)
    return environment.get_template("page.html").render(
        runs=runs,
        names=_names(runs),
        summary={name: title for name, title in _SUMMARY.items() if any(name in run.metrics for run in runs)},
        differences=_differences(runs),
        findings=[(index, *finding) for index, run in enumerate(runs) for finding in findings(run)],
        charts=main,
        other_charts=others,
        shades=[{name: _full_shade(run, name) for name in ("kl", "advantage")} for run in runs],
    )


def _names(runs: Sequence[Run]) -> list[str]:
    """What is left of the folders' paths after the part that they share."""
    paths = [run.folder.split("/") for run in runs]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = list(itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    return ["/".join(path[len(shared) :]) for path in paths]


def _differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    rows = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {key: values for key, values in rows.items() if any(value != values[0] for value in values)}


def _full_shade(run: Run, name: str) -> float:
    """One scale for early and late samples. It leaves out the largest twentieth, which would wash out the rest."""
    sizes = [abs(x) for step in run.samples.values() for sample in step for x in sample["per_token"][name] if x]
    return max(float(np.quantile(sizes or [0], 0.95)), 0.01)
