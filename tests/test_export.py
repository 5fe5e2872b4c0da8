"""The files of an export: the input's own, with only what training changed."""

import json
import shutil

import chex
import pytest

import jaxrlhf
from jaxrlhf.models.lora import LoRAConfig
from tests import tiny

pytestmark = pytest.mark.newest

LORA = LoRAConfig(rank=2)


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def load_tokenizer(folder):
    return tiny.transformers.AutoTokenizer.from_pretrained(folder)


def test_the_files_are_those_that_were_opened_whatever_becomes_of_the_folder(folder, tmp_path):
    tiny.edit_json(folder / "config.json", dtype="bfloat16", my_field=[1])
    tiny.edit_json(folder / "tokenizer_config.json", my_field=2)
    tiny.edit_json(folder / "generation_config.json", temperature=0.5, eos_token_id=tiny.EOS)
    before = contents(folder)
    (folder / "trainer_state.json").write_text("{}")
    model, params = jaxrlhf.load_pretrained(folder)
    shutil.rmtree(folder)
    jaxrlhf.save_pretrained(tmp_path / "export", model, params)
    after = contents(tmp_path / "export")
    assert json.loads(after.pop("config.json")) == json.loads(before.pop("config.json")) | {"dtype": "float32"}
    assert json.loads(after.pop("generation_config.json")) == json.loads(before.pop("generation_config.json"))
    assert after == before


@pytest.mark.parametrize("prefix", ["", "file://"], ids=["a folder", "a URL"])
def test_an_export_replaces_all_of_an_earlier_model_and_keeps_other_files(folder, prefix, tmp_path):
    source = tiny.write_model(tmp_path / "source", tiny.hf_config("gpt2"), template=None)
    model, params = jaxrlhf.load_pretrained(source)
    jaxrlhf.save_pretrained(f"{prefix}{folder}", model, tiny.params(model.architecture, seed=5), shard_bytes=4000)
    assert not (folder / "model.safetensors").exists()
    jaxrlhf.save_adapter(tmp_path / "adapter", model, tiny.adapters(model.architecture, LORA), LORA)
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    (folder / "additional_chat_templates").mkdir()
    for name in ("notes.txt", "special_tokens_map.json", "additional_chat_templates/tool_use.jinja"):
        (folder / name).write_text("mine")
    jaxrlhf.save_pretrained(f"{prefix}{folder}", model, params)
    assert {path.name for path in folder.rglob("*") if path.is_file()} == {*contents(source), "notes.txt"}
    chex.assert_trees_all_equal(jaxrlhf.load_pretrained(folder)[1], params)


def test_a_new_template_replaces_the_old_one_wherever_that_was(folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="the old template")
    for name in ("chat_template.json", "processor_config.json"):
        (folder / name).write_text('{"chat_template": "the old template"}')
    model, params = jaxrlhf.load_pretrained(folder, chat_template="new")
    jaxrlhf.save_pretrained(tmp_path / "export", model, params)
    assert load_tokenizer(tmp_path / "export").chat_template == "new"
    assert not any(b"the old template" in content for content in contents(tmp_path / "export").values())

    model.tokenizer.chat_template = {"default": "new", "tool_use": "tools"}
    jaxrlhf.save_pretrained(tmp_path / "export", model, params)
    assert load_tokenizer(tmp_path / "export").chat_template == {"default": "new", "tool_use": "tools"}


def test_tokens_that_a_program_adds_are_exported(folder):
    model, params = jaxrlhf.load_pretrained(folder)
    model.tokenizer.add_tokens(["<tool>"])
    jaxrlhf.save_pretrained(folder, model, params)
    assert load_tokenizer(folder).convert_tokens_to_ids("<tool>") == tiny.VOCAB


def test_saving_the_wrong_weights_says_what_to_do_and_changes_nothing(folder, model_folder):
    model, params = jaxrlhf.load_pretrained(model_folder)
    adapters, before = tiny.adapters(model.architecture, LORA), contents(folder)
    with pytest.raises(jaxrlhf.InputError, match=r"pass adapt\(state.reference, state.policy, config.lora\)"):
        jaxrlhf.save_pretrained(folder, model, adapters)
    with pytest.raises(jaxrlhf.InputError, match="they lack trunk/tokens/embedding"):
        jaxrlhf.save_pretrained(folder, model, params["trunk"])
    with pytest.raises(jaxrlhf.InputError, match="call save_pretrained"):
        jaxrlhf.save_adapter(folder, model, params, LORA)
    with pytest.raises(jaxrlhf.InputError, match="holds a model, which transformers would put the adapter on"):
        jaxrlhf.save_adapter(folder, model, adapters, LORA)
    assert contents(folder) == before
