"""gs:// and the hub, through their real clients, against stand-ins on loopback."""

import json

import chex
import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save

import jaxrlhf
from jaxrlhf.models.lora import LoRAConfig
from jaxrlhf.training.record import Record
from tests import tiny
from tests.processes import assert_same_run, finish, start, wait_for
from tests.servers import Bucket, Hub, serve

# Orbax asks a second, gRPC service about a bucket's layout, and the stand-in has only the JSON one.
PRELUDE = """
from orbax.checkpoint._src.path import gcs_utils
assert gcs_utils._get_storage_control_client
gcs_utils._get_storage_control_client = lambda: None
from jaxrlhf.io import claim
claim.RENEW_SECONDS, claim.EXPIRY_SECONDS = 0.5, 5
"""


def test_a_new_machine_resumes_a_killed_run_from_the_bucket(settings, tmp_path):
    settings |= {"steps": 12, "checkpoint": {"every": 2}}
    jaxrlhf.train(settings | {"checkpoint": {}}, say=lambda _: None)
    bucket = Bucket()
    with serve(bucket) as host:

        def on(machine, *overrides):
            environment = dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{host}")
            environment |= dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), host)
            environment |= {
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                "FSSPEC_GS_TOKEN": "anon",
                "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            }
            environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME", "CLOUDSDK_CONFIG"), str(tmp_path / machine))
            environment["GOOGLE_APPLICATION_CREDENTIALS"] = ""
            return start(
                settings,
                "output_dir=gs://bucket/a run",
                "logging.tensorboard=true",
                *overrides,
                prelude=PRELUDE,
                **environment,
            )

        first = on("first")
        wait_for(first, "step  7")
        first.kill()
        finish(first)
        bucket.objects["a run/model/special_tokens_map.json"] = ("1", b"{}")
        output, status = finish(on("second"))
        assert "a run/model/special_tokens_map.json" not in bucket.objects
        assert status == 0 and "Resuming after step" in output, output
        output, status = finish(on("third", "seed=1"))
        assert status == 2 and "holds a different run: seed" in output, output
    for name, (_, content) in bucket.objects.items():
        if "checkpoints" not in name and not name.endswith("/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
    assert_same_run(tmp_path / "a run", tmp_path / "run")
    assert "Step 10" in (tmp_path / "a run/report.html").read_text()
    assert any(b"kl/sequence" in path.read_bytes() for path in (tmp_path / "a run/tensorboard").iterdir())
    assert {name.split("/")[2] for name in bucket.objects if "checkpoints/" in name} - {""} == {"10", "12"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve(hub := Hub()) as host:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{host}")
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"http://{host}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", f"http://{host}")
        yield hub


def test_a_resume_reuses_the_commit_and_the_date_and_only_needed_files_are_fetched(
    hub, settings, model_folder, tmp_path
):
    spare = {"pytorch_model.bin": b"", "consolidated.safetensors": b"", "onnx/config.json": b"{}"}
    commit = hub.push(model_folder, **spare)
    chats = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "a"}])
    template = "{{ messages[0].content if strftime_now('%Y') == '1999' else raise_exception('not that day') }}"
    settings |= {"model": "owner/model", "data": {"path": chats, "chat": True}}
    jaxrlhf.train(settings | {"steps": 1, "chat_template": template.replace("==", "!=")}, say=lambda _: None)
    assert "model.safetensors" in hub.downloaded and not set(spare) & set(hub.downloaded)

    hub.push(tiny.write_model(tmp_path / "newer", tiny.hf_config("gpt2", n_layer=1)))
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert record["commits"] == {"owner/model": commit}
    tiny.edit_json(
        tmp_path / "run/run.json", date="1999-01-01T00:00:00", identity=record["identity"] | {"chat_template": template}
    )
    state = jaxrlhf.train(settings | {"steps": 2, "chat_template": template}, say=lambda _: None)
    assert "layer_1" in state.reference["trunk"]
    assert jaxrlhf.open_pretrained("owner/model").architecture.layers == 1
    assert jaxrlhf.open_pretrained("owner/model", revision=commit).architecture.layers == 2


def test_gated_missing_and_pickle_only_repositories_are_named(hub, settings, model_folder):
    commit = hub.push(model_folder)
    del hub.commits[commit]["model.safetensors"]
    with pytest.raises(jaxrlhf.InputError, match="owner/typo is not a folder, and could not be had from the hub"):
        jaxrlhf.train(settings | {"model": "owner/typo"})
    with pytest.raises(jaxrlhf.InputError, match="never pickles"):
        jaxrlhf.train(settings | {"model": "owner/model"})
    hub.gated = True
    with tiny.compilations() as compiled, pytest.raises(jaxrlhf.InputError, match="is gated"):
        jaxrlhf.train(settings | {"model": "owner/model"})
    assert compiled == []


def test_an_adapter_and_a_run_on_it_keep_the_commit_of_its_base(hub, model_folder, tmp_path):
    commit, lora = hub.push(model_folder), LoRAConfig(rank=2)
    base = jaxrlhf.open_pretrained("owner/model")
    for name in ("pinned", "unpinned"):
        jaxrlhf.save_adapter(tmp_path / name, base, tiny.adapters(base.architecture, lora), lora)
    tiny.edit_json(tmp_path / "unpinned/adapter_config.json", revision=None)
    record = Record()
    fingerprint = record.open_model(str(tmp_path / "unpinned")).fingerprint()
    assert record.commits == {"owner/model": commit}

    hub.push(tiny.write_model(tmp_path / "newer", tiny.hf_config("gpt2", n_layer=1)))
    assert record.open_model(str(tmp_path / "unpinned")).fingerprint() == fingerprint
    assert jaxrlhf.load_pretrained(tmp_path / "pinned")[0].architecture.layers == 2
    with pytest.raises(
        jaxrlhf.InputError, match=r"the adapter of transformer\.h\.1\..* has no place in the base model"
    ):
        jaxrlhf.load_pretrained(tmp_path / "unpinned")


def test_an_adapter_on_the_hub_goes_on_the_base_that_it_names(hub, model_folder, tmp_path):
    base, lora = jaxrlhf.open_pretrained(model_folder), LoRAConfig(rank=2)
    jaxrlhf.save_adapter(tmp_path / "adapter", base, tiny.adapters(base.architecture, lora), lora)
    hub.push(tmp_path / "adapter")
    chex.assert_trees_all_equal(*(jaxrlhf.load_pretrained(name)[1] for name in ("owner/model", tmp_path / "adapter")))


@pytest.mark.parametrize("change", [0, 1])
def test_a_head_beside_a_tie_flag_is_seen_before_the_download(hub, model_folder, change):
    tensors = load_file(model_folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"] + change
    extra = {
        "model.safetensors": save(tensors),
        "model.safetensors.index.json": b'{"weight_map": {"lm_head.weight": "old.safetensors"}}',
        "additional_chat_templates/tool_use.jinja": b"tools",
    }
    hub.push(model_folder, **extra)
    model = jaxrlhf.open_pretrained("owner/model")
    assert model.architecture.tied == (change == 0) and "model.safetensors" not in hub.downloaded
    assert model.tokenizer.chat_template == {"default": tiny.TEMPLATE, "tool_use": "tools"}
    assert ("unembed" in model.load_params()) == (change == 1)
