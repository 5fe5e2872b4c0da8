import datetime
import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxrlhf import InputError, open_pretrained
from jaxrlhf.io import prompts
from jaxrlhf.io.prompts import DataConfig, load_prompts, rows_for_step
from jaxrlhf.io.tables import TableConfig, read_table
from tests.tiny import BOS, EOS, ids

pytestmark = pytest.mark.newest


@pytest.fixture(scope="module")
def model(model_folder):
    return open_pretrained(model_folder)


@pytest.fixture
def write(tmp_path):
    def write(content, name="prompts.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def load(write, model):
    def load(content, name="prompts.jsonl", **settings):
        return load_prompts(DataConfig(path=write(content, name), **settings), model, 10)

    return load


def chat(*contents):
    return {"prompt": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


def tokens(dataset):
    return dataset.batch(range(len(dataset.table))).to_lists()


def test_raw_text_follows_the_tokenizer_and_a_template_adds_no_second_bos(load):
    assert tokens(load([{"prompt": "the film"}])) == [[BOS, *ids("the film")]]
    assert tokens(load([chat("a", "b", "c"), chat("a", "b")])) == [
        [BOS, *ids("user a"), EOS, *ids("assistant b"), EOS, *ids("user c"), EOS, *ids("assistant")],
        [BOS, *ids("user a"), EOS, *ids("assistant b")],
    ]


def test_a_continuation_keeps_its_leading_space(model):
    assert model.codec.decode_continuation([BOS, *ids("the film")], [*ids("was good"), EOS]) == " was good"


def test_a_template_gets_the_date_that_it_is_given(model_folder):
    template = "{{ strftime_now('%Y') }}{{ messages[0].content }}"
    model = open_pretrained(model_folder, chat_template=template, date=datetime.datetime(1999, 1, 1))
    assert model.codec.render(chat("a")["prompt"]) == "1999a"


def test_a_named_column_a_template_and_a_system_prompt(load):
    rows = [{"Question": "a", "n": 2}]
    assert load(rows, column="question").table.columns == {"Question": ["a"], "n": [2], "prompt": ["a"]}
    assert load(rows, template="{question} {{{n}}}").prompts == ["a {2}"]
    assert load(rows, column="question", chat=True).prompts == [chat("a")["prompt"]]
    system = {"role": "system", "content": "b"}
    assert load([{"prompt": "a"}, {"prompt": [system]}], system="c").prompts == [
        [system | {"content": "c"}, *chat("a")["prompt"]],
        [system],
    ]
    with pytest.raises(InputError, match="line 2: `n` is missing"):
        load([*rows, {"Question": "b"}], template="{n}")


CLEAN = [{"prompt": 'a, "b"; c', "answer": "1"}, {"prompt": "d\né\u2028", "answer": "2"}]
SAVED = {
    "windows.jsonl": "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in CLEAN),
    "array.json": json.dumps(CLEAN, indent=2),
    "lines.json": "\n".join(map(json.dumps, CLEAN)),
    "plain.csv": 'prompt,answer\n"a, ""b""; c",1\n"d\né\u2028",2\n',
    "excel.CSV": '\ufeff;;\r\nPrompt; ANSWER;\r\n"a, ""b""; c";1;\r\n;;\r\n\r\n"d\r\né\u2028";2;\r\n',
    "spaced.csv": 'sep=,\nanswer, prompt\n1, "a, ""b""; c"\n2, "d\né\u2028"\n',
    "titled.csv": 'My prompts,\nExported on Monday,\n,\nprompt,answer\n"a, ""b""; c",1\n"d\né\u2028",2\n',
    "named.csv": 'Prompt,\nprompt,answer\n"a, ""b""; c",1\n"d\né\u2028",2\n',
    "packed.jsonl.gz": gzip.compress("\n".join(map(json.dumps, CLEAN)).encode()),
    "tabs.tsv": 'answer\tprompt\n1\ta, "b"; c\n2\t"d\né\u2028"',
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_is_the_same_data(load, name):
    clean, saved = load(CLEAN).table, load(SAVED[name], name).table
    assert saved.columns == clean.columns and saved.fingerprint() == clean.fingerprint()


def test_plain_text_parquet_and_datasets(load, tmp_path):
    text = load("\ufeffa, b \r\n\r\nc", "prompts.txt")
    assert text.prompts == ["a, b", "c"] and text.table.where(1).endswith("line 3")
    rows, folder = [chat("a") | {"n": 1}, chat("b") | {"n": None}], tmp_path / "dataset"
    folder.mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "part.parquet")
    (folder / "README.md").write_text(
        "---\nconfigs:\n- {config_name: main, data_files: [{split: test, path: part.parquet}]}\n---\n"
    )
    expected = load(rows).table.columns
    assert read_table(TableConfig(path=folder / "part.parquet")).columns == expected
    assert read_table(TableConfig(dataset=str(folder), subset="main", split="test")).columns == expected
    with pytest.raises(InputError, match="cannot load the dataset .*train"):
        read_table(TableConfig(dataset=str(folder), subset="main"))


def test_shards_are_read_in_order_and_two_splits_are_never_mixed(load, tmp_path):
    folder = tmp_path / "shards"
    (folder / "data").mkdir(parents=True)
    (folder / "README.md").write_text("About the data.")

    def write_shard(name, row):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / f"data/{name}.parquet")

    write_shard("train-00001-of-00002", CLEAN[1])
    write_shard("train-00000-of-00002", CLEAN[0])
    joined = read_table(TableConfig(path=folder))
    assert joined.fingerprint() == load(CLEAN).table.fingerprint()
    assert joined.where(1) == f"{folder}/data/train-00001-of-00002.parquet, row 1"
    write_shard("test-00000-of-00001", CLEAN[0])
    with pytest.raises(InputError, match=r"several splits \(test, train\)"):
        read_table(TableConfig(path=folder))
    assert read_table(TableConfig(path=folder / "data/train-*")).columns == joined.columns


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("jsonl", "\n", "holds no rows"),
        ("jsonl", '{"prompt": "a"}\n{"prompt": "a"\n', "line 2: not one JSON object"),
        ("jsonl", '[\n{"prompt": "a"}]', "line 1: .* must end in .json"),
        ("jsonl", '"a"\n', "line 1: expected an object"),
        ("jsonl", '{"prompt": "é"}'.encode("utf-16"), "save it as UTF-8"),
        ("jsonl", [{"text": "a"}], r"line 1: there is no `prompt` column, only \['text'\]"),
        ("jsonl", [{"prompt": "a"}, {"prompt": 3}], "line 2: `prompt` must be text"),
        ("jsonl", [{"prompt": "a"}, {"prompt": ""}], "line 2: the prompt is empty"),
        ("jsonl", [{"prompt": [{"role": "user"}]}], "line 1: `prompt` has a message, number 1, that has no `content`"),
        ("jsonl", [{"prompt": "a"}, chat("a")], "line 2: text prompts and chat prompts cannot be mixed"),
        ("jsonl", [{"prompt": "a"}, {"prompt": " a" * 54}], r"line 2: the prompt's 55 tokens .* context of 64"),
        ("json", '[\n{"prompt": "a"},\n{"prompt": "\\ud83d"}]', "line 3: .* surrogate"),
        ("json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3: not valid JSON"),
        ("json", '[\n{"prompt": "a"},\n', "not closed"),
        ("csv", 'prompt,n\n"a\nb",1\nc, d,2\n', "line 4: 3 cell.* needs quotes"),
        ("csv", "prompt,n\na\n", "line 2: 1 cell"),
        ("csv", 'prompt\n"a\nb\n', "line 2: a quotation mark"),
        ("csv", "prompt,Prompt\na,b\n", "'prompt' twice"),
        ("parquet", "prompt", "not a Parquet file"),
        ("jsonl.gz", gzip.compress(b'{"prompt": "a"}')[:-4], "cannot read .*: Compressed file ended"),
        ("xlsx", "", "must end in"),
    ],
)
def test_bad_data_is_named_by_its_line(load, suffix, content, message):
    with pytest.raises(InputError, match=message):
        load(content, f"prompts.{suffix}")


def test_a_prompt_past_the_limit_is_an_error_or_dropped_and_never_cut(load, monkeypatch):
    monkeypatch.setattr(prompts, "MEASURED", 1)  # As in a file too large to tokenise at the start.
    rows = [{"prompt": "x" * 40, "n": 0}, {"prompt": "a b c", "n": 1}, {"prompt": "a b", "n": 2}]
    with pytest.raises(InputError, match="line 2: the prompt has 4 tokens, more than data.max_prompt_tokens"):
        load(rows, max_prompt_tokens=3)
    kept = load(rows, max_prompt_tokens=3, too_long="drop")
    assert (kept.leftovers.too_long, kept.width, kept.table.columns["n"], kept.table.numbers) == (1, 3, [0, 2], [1, 3])
    assert load(rows).width == 2 and tokens(load(rows))[1] == [BOS, *ids("a b c")]


def test_order_depends_on_seed_and_step_and_no_step_repeats_a_prompt():
    epochs = [np.concatenate([rows_for_step(10, 0, 3 * epoch + n, 3) for n in range(3)]) for epoch in range(6)]
    assert all(len(set(epoch)) == 9 for epoch in epochs) and len(set(map(tuple, epochs))) == 6
    assert set(np.concatenate(epochs)) == set(range(10))
    assert rows_for_step(10, 1, 0, 3) != epochs[0][:3].tolist()
    assert np.bincount(rows_for_step(10, 0, 7, 20)).tolist() == [2] * 10
