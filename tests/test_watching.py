"""What shows how a run is going: the samples, the trackers and the terminal."""

import io
import json
import struct
import sys

import numpy as np
import pytest
import tokenizers
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import jaxrlhf
from jaxrlhf.io.text import Codec
from tests import tiny


def test_samples_hold_each_tokens_kl_and_advantage(settings, tmp_path):
    def token_count(rewards, values, mask, config):
        return mask.cumsum(-1) * rewards.sum(-1, keepdims=True), rewards

    settings |= {"steps": 11, "kl": {"coef": 0}, "logging": {"samples": 16}}
    jaxrlhf.train(settings, advantage_fn=token_count, say=lambda _: None)
    samples, metrics = (tiny.read_jsonl(tmp_path / f"run/{name}.jsonl") for name in ("samples", "metrics"))
    assert {row["step"] for row in samples if "per_token" not in row} == {11}
    rows = [row for row in samples if row["step"] == 10]
    for row in rows:
        text, advantages = row["per_token"]["text"], row["per_token"]["advantage"]
        assert advantages == [row["score"] * (n + 1) for n in range(len(text))]
        assert (text[-1] == "</s>") == row["finished"] and "".join(text).count("good") == row["score"]
    assert any(row["score"] for row in rows) and metrics[9]["kl/sequence"] > 0.1
    assert np.mean([sum(row["per_token"]["kl"]) for row in rows]) == pytest.approx(metrics[9]["kl/sequence"], abs=1e-3)
    assert "Step 10" in (tmp_path / "run/report.html").read_text()


def test_a_character_that_spans_tokens_is_shown_whole():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    codec = Codec(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), None)
    assert codec.pieces(backend.encode("aé 🙂b").ids) == ["a", "", "é", " ", "", "", "", "🙂", "b"]


def wandb_history(folder):
    """From an offline run's files, which are LevelDB logs: blocks of 32 KB, of fragments with headers of 7 bytes."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, message = path.read_bytes(), 7, b""
        while at < len(data):
            size, kind = struct.unpack_from("<HB", data, at + 4)
            message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if kind in (1, 4):  # A whole record, or the last fragment of one.
                items, message = Record.FromString(message).history.item, b""
                if row := {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}:
                    yield row | {"id": path.stem}


def test_tensorboard_and_wandb_get_the_metrics_across_a_resume(settings, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    settings |= {"logging": {"tensorboard": True, "wandb": "tests"}, "checkpoint": {"every": 2}}

    def fail_in_step_4(line):
        if line.startswith("step 4"):
            raise KeyboardInterrupt  # The one ending that does not save.

    with pytest.raises(KeyboardInterrupt):
        jaxrlhf.train(settings, say=fail_in_step_4)
    jaxrlhf.train(settings, say=lambda _: None)
    logged = {row["step"]: row["kl/sequence"] for row in tiny.read_jsonl(tmp_path / "run/metrics.jsonl")}
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("kl/sequence")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert {event.step: event.value for event in events} == pytest.approx(logged)
    history = list(wandb_history(tmp_path / "run"))
    assert [row["step"] for row in history] == [1, 2, 3, 4, 3, 4] and len({row["id"] for row in history}) == 1
    assert {row["step"]: row["kl/sequence"] for row in history} == logged


@pytest.mark.parametrize(("name", "value", "module"), [("wandb", "a", "wandb"), ("tensorboard", True, "tensorboardX")])
def test_a_missing_extra_is_named_before_any_work(settings, tmp_path, monkeypatch, name, value, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(jaxrlhf.InputError, match=f"its `{name}` extra"):
        jaxrlhf.train(settings | {"logging": {name: value}})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_a_bar(settings, monkeypatch, terminal):
    monkeypatch.setattr(sys, "stdout", stream := io.StringIO())
    stream.isatty = lambda: terminal
    jaxrlhf.train(settings)
    text = stream.getvalue()
    assert all(f"step {n}/4  score" in text for n in range(1, 5))
    assert ("/4 steps, " in text, "\r" in text) == (terminal, terminal)
