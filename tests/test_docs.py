"""The manual agrees with the product."""

import re
import runpy
from pathlib import Path

import pytest

import jaxrlhf

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == runpy.run_path(str(ROOT / "docs/write_configuration.py"))[
        "page"
    ]()


def test_the_api_page_runs(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("docs/api.md", "python")).replace("distilbert/distilgpt2", str(model_folder)), names)
    assert names["state"].step == 4 and "policy/logprob" in names["metrics"]
    assert (tmp_path / "tuned/model.safetensors").exists()


def test_the_readmes_config_is_valid(tmp_path):
    (tmp_path / "config.yaml").write_text(blocks("README.md", "yaml")[0])
    assert jaxrlhf.load_config(tmp_path / "config.yaml").steps == 100


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
