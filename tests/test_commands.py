"""`generate` and `init`, and the wheel that brings them."""

import shutil
import subprocess
import sys
import zipfile

import jax.numpy as jnp
import pytest
from typer.testing import CliRunner

import jaxrlhf
from jaxrlhf.cli import app
from tests import tiny

pytestmark = pytest.mark.newest


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(("option", "seen"), [("--no-chat", "the film"), ("--chat", "user the film</s> assistant")])
def test_greedy_generation_is_the_argmax_of_the_whole_model(model_folder, option, seen):
    model, params = jaxrlhf.load_pretrained(model_folder, mesh=tiny.one_device())
    ids = model.tokenizer(seen).input_ids
    inputs = jaxrlhf.Inputs.from_sequences(jaxrlhf.Sequences.from_lists([ids]))
    best = int(jnp.argmax(jaxrlhf.LanguageModel(model.architecture).apply({"params": params}, inputs)[0, -1]))
    result = run("generate", model_folder, "the film", option, "--top-k", 1, "--max-new-tokens", 1, "--samples", 2)
    assert result.stdout == f"> the film\n{' ' * (option == '--no-chat')}{tiny.WORDS[best - 3]}\n\n" * 2


def test_generate_takes_a_list_of_prompts_and_says_so(model_folder):
    with pytest.raises(jaxrlhf.InputError, match=r"one chat is a list of messages, so write it as \[messages\]"):
        jaxrlhf.generate(model_folder, [{"role": "user", "content": "the film"}])


def test_generated_text_cannot_drive_the_terminal(monkeypatch):
    monkeypatch.setattr(jaxrlhf, "generate", lambda *_, **__: ["a\x1b]0;title\x07\r\nb"])
    assert run("generate", "model", "hi").stdout == "> hi\na\\x1b]0;title\\x07\\r\nb\n\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "empty"), (["a", "--temperature=0"], "temperature: input"), (["a"], "exceed the model's context of 64")],
)
def test_generate_refuses_before_it_compiles(model_folder, arguments, message):
    with tiny.compilations() as compiled:
        result = run("generate", model_folder, *arguments)
    assert result.exit_code == 2 and message in result.stderr and set(compiled) <= {"jit(stage)"}


def test_init_writes_the_demo_and_overwrites_nothing(tmp_path):
    assert run("init", tmp_path / "new").exit_code == 0
    written = {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()}
    assert written == {path.name: path.read_bytes() for path in tiny.ROOT.glob("configs/sentiment*")}
    (tmp_path / "new/sentiment.yaml").write_text("mine")
    assert run("init", tmp_path / "new").exit_code == 2 and (tmp_path / "new/sentiment.yaml").read_text() == "mine"


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(tiny.ROOT / "jaxrlhf", source / "jaxrlhf", ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(tiny.ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name for name in names if ".dist-info/" not in name} == expected and "jaxrlhf/py.typed" in expected
