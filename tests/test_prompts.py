import json

import numpy as np
import pytest

from jaxrlhf import InputError
from jaxrlhf.io.pretrained import open_pretrained
from jaxrlhf.io.prompts import DataConfig, load_prompts
from jaxrlhf.io.text import decode_continuation
from tests import tiny
from tests.tiny import BOS, EOS, ids


@pytest.fixture
def load(tmp_path, model_folder):
    def load(content, name="prompts.jsonl", **settings):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_prompts(DataConfig(path=tmp_path / name, **settings), open_pretrained(model_folder), 10)

    return load


def chat(*contents):
    return {"prompt": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


def test_raw_text_follows_the_tokenizer_and_a_template_adds_no_second_bos(load):
    assert load([{"prompt": "the film"}]).ids == [[BOS, *ids("the film")]]
    assert load([chat("a", "b", "c"), chat("a", "b")]).ids == [
        [BOS, *ids("user a"), EOS, *ids("assistant b"), EOS, *ids("user c"), EOS, *ids("assistant")],
        [BOS, *ids("user a"), EOS, *ids("assistant b")],
    ]


def test_a_continuation_keeps_its_leading_space():
    assert decode_continuation(tiny.tokenizer(), [BOS, *ids("the film")], [*ids("was good"), EOS]) == " was good"


def test_a_file_saved_on_windows_is_the_same_data(load):
    clean = load([{"prompt": "a", "n": 1}, {"prompt": "b\u2028c"}])
    saved = load('\ufeff{"n": 1, "prompt": "a"}\r\n\r\n {"prompt": "b\u2028c"}')
    assert saved.fingerprint() == clean.fingerprint() and saved.columns == {"n": [1, None]}
    assert saved.where(1).endswith("line 3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": "a"\n', "line 2: not one JSON object"),
        ('"a"\n', "line 1: expected an object"),
        ('{"prompt": "é"}'.encode("utf-16"), "save it as UTF-8"),
        ([{"text": "a"}], r"line 1: there is no `prompt` column, only \['text'\]"),
        ([{"prompt": "a"}, {"prompt": 3}], "line 2: `prompt` must be text"),
        ([{"prompt": [{"role": "user"}]}], "line 1: `prompt` must be text"),
        ([{"prompt": "a"}, chat("a")], "line 2: text prompts and chat prompts cannot be mixed"),
        ([{"prompt": "\ud83d"}], "line 1: .* surrogate"),
        ([{"prompt": "a"}, {"prompt": " a" * 54}], r"line 2: the prompt's 55 tokens .* context of 64"),
    ],
)
def test_bad_data_is_named_by_its_line(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_a_prompt_past_the_limit_is_never_cut(load):
    assert load([{"prompt": "a b"}], max_prompt_tokens=3).width == 3
    with pytest.raises(InputError, match="4 tokens, more than data.max_prompt_tokens"):
        load([{"prompt": "a b c"}], max_prompt_tokens=3)


def test_order_depends_on_seed_and_step_and_no_step_repeats_a_prompt(load):
    dataset = load([{"prompt": "a"}] * 10)
    epochs = [np.concatenate([dataset.rows_for_step(0, 3 * epoch + n, 3) for n in range(3)]) for epoch in range(6)]
    assert all(len(set(epoch)) == 9 for epoch in epochs) and len(set(map(tuple, epochs))) == 6
    assert set(np.concatenate(epochs)) == set(range(10))
    assert dataset.rows_for_step(1, 0, 3).tolist() != epochs[0][:3].tolist()
    assert np.bincount(dataset.rows_for_step(0, 7, 20)).tolist() == [2] * 10
