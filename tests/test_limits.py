"""Input that is too large, too deep or of the wrong shape gets one line, within a cap on memory."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import jaxrlhf
from tests import tiny

pytestmark = [pytest.mark.newest, pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux")]

RUNNER = """
import json, resource, sys
sys.modules["torch"] = None
resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30, 2 * 2**30))
from typer.testing import CliRunner
from jaxrlhf.cli import app
for line in sys.stdin:
    result = CliRunner().invoke(app, json.loads(line))
    print(json.dumps([result.exit_code, result.stderr or repr(result.exception)]), flush=True)
"""


@pytest.fixture(scope="module")
def capped():
    """Runs a command in a process that may have 2 GB, and gives its one line."""
    with subprocess.Popen([sys.executable, "-c", RUNNER], stdin=-1, stdout=-1, text=True) as process:

        def refusal(*arguments):
            print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
            status, output = json.loads(process.stdout.readline())
            assert status == 2 and len(output.splitlines()) == 1 and len(output) < 500, output[:1000]
            return output

        yield refusal
        process.kill()


@pytest.fixture
def config(settings, tmp_path):
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    return tmp_path / "run.yaml"


def aliases(merge):
    uses = "{{<<: [{0}]}}" if merge else "[{0}]"
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {uses.format(f'*a{n}, ' * 9)}\n" for n in range(12))


YAML_FILES = {
    "aliases": (aliases(merge=False), "100,000 values at most"),
    "merges": (aliases(merge=True), "100,000 values at most"),
    "a loop": ("a: &a [*a]", "32 levels deep at most"),
    "depth": ("a: " + "[" * 100_000, "32 levels deep at most"),
    "size": ("a: " + "b" * 2**21, "larger than 1 MB"),
    "a date": ("revision: 2024-13-45", "month must be in 1..12"),
    "digits": ("steps: " + "9" * 5000, "looks like a date or a number"),
    "a tag": ("steps: !!bool maybe", "does not fit its tag"),
}


@pytest.mark.parametrize("name", YAML_FILES)
def test_a_config_file(capped, config, name):
    config.write_text(YAML_FILES[name][0])
    assert YAML_FILES[name][1] in capped("train", config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("batch.prompts=1000000000", "batch.prompts: input should be less than or equal to 1048576"),
        ("batch.prompts=1000000", "4,000,000 responses, and the limit is 1,048,576"),
        ("batch.epochs=1000000", "batch.epochs"),
        ("lora.rank=1000000", "lora.rank"),
        ("rewards.0.retries=1000000000", "retries"),
        ("steps=" + "9" * 400, "steps: the limit is 2,147,483,647"),
        ("seed=0x" + "f" * 9999, "seed: input should be less"),
        ("kl.coef=" + "9" * 400, "kl.coef"),
        ("a." * 5000 + "b=1", "a"),
        ("data.chat=true chat_template=x{{messages|length/0}}", "division by zero"),
    ],
    ids=lambda value: value[:24],
)
def test_a_setting(capped, config, overrides, message):
    assert message in capped("train", config, *overrides.split())


def test_too_many_responses_for_generate(capped, model_folder):
    assert "too many at once" in capped("generate", model_folder, "a", "--samples", 10**9, "--max-new-tokens", 2)


DATA_FILES = {
    "long.jsonl": (
        lambda: json.dumps({"prompt": "a " * 25 * 2**20}),
        "line 1: its text has 50.0 MB, and the limit is 8",
    ),
    "within.jsonl": (lambda: json.dumps({"prompt": "a " * 4 * 10**6}), "exceed the model's context"),
    "longer.txt": (lambda: "a" * 70 * 2**20, "line 1: it is longer than the limit of 64 MB"),
    "deep.jsonl": (lambda: '{"prompt": ' + "[" * 10**6, "line 1: not one JSON object (recursion limit"),
    "deep.json": (lambda: '{"prompt": ' + "[" * 10**6, "nested over 200 levels"),
    "deepish.json": (lambda: '{"prompt": "a", "b": ' + "[" * 900 + "]" * 900 + "}", "nested over 200 levels"),
    "wide.csv": (lambda: ",".join(map(str, range(10**6))), "more columns than the limit of 1,000"),
    "sparse.jsonl": (lambda: "\n".join(f'{{"{n}": 1}}' for n in range(10**5)), "line 1001: there are more columns"),
}


@pytest.mark.parametrize("name", DATA_FILES)
def test_a_data_file(capped, config, tmp_path, name):
    (tmp_path / name).write_text(DATA_FILES[name][0]())
    assert DATA_FILES[name][1] in capped("train", config, f"data.path={tmp_path / name}")
    (tmp_path / name).unlink()


@pytest.mark.parametrize(("words", "message"), [(25 * 2**20, "its text has 50.0 MB"), (4 * 10**6, "over 128 tokens")])
def test_a_demonstration(capped, model_folder, tmp_path, words, message):
    data = tiny.write_jsonl(tmp_path / "texts.jsonl", [{"text": "a " * words}])
    (tmp_path / "sft.yaml").write_text(f"{{model: {model_folder}, output_dir: {tmp_path}/run, steps: 1}}")
    assert message in capped("sft", tmp_path / "sft.yaml", f"data.path={data}")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"n_embd": 10**9}, "n_embd in config.json is 1000000000, and must be from 1 to 65,536"),
        ("config.json", {"n_layer": 10**6}, "n_layer"),
        ("config.json", {"n_head": 0}, "n_head"),
        ("config.json", {"vocab_size": 10**10}, "vocab_size"),
        ("config.json", {"num_labels": 10**9}, "num_labels"),
        ("config.json", {"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "num_hidden_layers"),
        ("config.json", {"model_type": []}, "model type [] is not supported"),
        ("config.json", "[1]", "must hold a JSON object"),
        ("config.json", "[" * 10**6, "not valid JSON"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id must be an id"),
        ("model.safetensors.index.json", '{"weight_map": [1]}', "weight_map"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_models_file(capped, config, model_folder, tmp_path, file, content, message):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    if isinstance(content, dict):
        tiny.edit_json(folder / file, **content)
    else:
        (folder / file).write_text(content)
    assert message in capped("train", config, f"model={folder}")


def test_a_model_folder_that_may_not_be_read_is_not_taken_for_a_hub_id(model_folder, tmp_path, monkeypatch):
    shutil.copytree(model_folder, tmp_path / "locked/model")
    monkeypatch.chdir(tmp_path)
    open_pretrained, user = jaxrlhf.open_pretrained, os.geteuid()
    (tmp_path / "locked").chmod(0)
    os.seteuid(user or 65534)  # Root may read anything.
    try:
        with pytest.raises(jaxrlhf.InputError, match="cannot read locked/model: Permission denied"):
            open_pretrained("locked/model")
    finally:
        os.seteuid(user)
        (tmp_path / "locked").chmod(0o700)
