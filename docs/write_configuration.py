"""Writes configuration.md from the settings' own classes: `make docs`."""

import json
import typing
from pathlib import Path

from jaxrlhf.settings import Settings
from jaxrlhf.training.config import RewardModelConfig, RunConfig

INTRODUCTION = """\
# Configuration

<!-- Written by write_configuration.py: edit the settings' docstrings, then run `make docs`. -->

    jaxrlhf train|sft|reward|eval|plan|preview CONFIG.yaml [dotted.key=value ...]

An override's value is YAML, and a number in its key indexes a list: `rewards.0.weight=2`. Input paths in a file are
relative to that file; `output_dir` and paths on the command line, to the working directory. An unknown key or a value
out of range is an error. [`configs/`](../configs) has examples. The defaults shown are PPO's:
[GRPO and RLOO](algorithm.md#grpo-and-rloo) change some.
"""
SUPERVISED = """\
They take the settings of the run, `optimizer`, `lora`, `compute`, `mesh`, `checkpoint` and `eval` (less its
`sampling`) as above, and these."""


def section(title, group, prefix="", only=None):
    rows, groups = [], []
    fields = sorted(group.model_fields.items(), key=lambda item: not item[1].is_required())
    for name, field in fields:
        if only and name not in only:
            continue
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)
        if inner:
            is_list = typing.get_origin(field.annotation) is tuple
            groups += section(f"`{prefix}{name}`" + " (a list)" * is_list, inner, f"{prefix}{name}.")
            continue
        choices = [x for kind in kinds if typing.get_origin(kind) is typing.Literal for x in typing.get_args(kind)]
        meaning = " ".join(field.description.split()) + (f" One of {', '.join(choices)}." if choices else "")
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        rows.append(f"| `{name}` | {default} | {meaning} |")
    summary = [" ".join(group.__doc__.split()), ""] if group.__doc__ else []
    return [f"## {title}", "", *summary, "| Key | Default | Meaning |", "|---|---|---|", *rows, "", *groups]


def page():
    supervised = section("`sft` and `reward`", RewardModelConfig, only=("centering", "data", "batch"))
    supervised[2:2] = [SUPERVISED, ""]
    return "\n".join([INTRODUCTION, *section("The run", RunConfig), *supervised])


if __name__ == "__main__":
    Path(__file__).with_name("configuration.md").write_text(page())
