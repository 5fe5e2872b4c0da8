"""The report, from folders that are written here by hand."""

import html.parser
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxrlhf
from jaxrlhf.cli import app
from jaxrlhf.report.charts import charts
from jaxrlhf.report.findings import findings
from jaxrlhf.report.runs import read_run
from tests import tiny

pytestmark = pytest.mark.newest

STEPS = 40
HEALTHY = {
    "reward/score": (0, 3),
    "kl/sequence": (0, 14),
    "policy/entropy": (3, 2),
    "response/length": (40, 30),
    "response/finished": (0.4, 0.9),
    "reward/equal_groups": (0.1, 0.3),
    "optimizer/skipped": (0, 0),
}


def write_run(folder, config="kl: {coef: 0.1}", text="fine", **changed):
    """Each metric moves in a straight line between its two values."""
    folder.mkdir(parents=True)
    lines = {name: np.linspace(*ends, STEPS) for name, ends in (HEALTHY | changed).items()}
    rows = [{"step": n + 1} | {name: line[n] for name, line in lines.items()} for n in range(STEPS)]
    tiny.write_jsonl(folder / "metrics.jsonl", rows)
    sample = {"prompt": [{"role": text, "content": text}], "completion": text, "finished": True, "score": None}
    sample["rewards"] = {"per_token": 1.0}
    tokens = {"text": [text, " b", " c"], "kl": [0.0, 1.0, 1.0], "advantage": [-2.0, 1.0, None]}
    samples = [sample | {"step": n} | ({"per_token": tokens} if n < 35 else {}) for n in (1, 1, 10, 30, 30, 35)]
    tiny.write_jsonl(folder / "samples.jsonl", samples)
    (folder / "config.yaml").write_text(config)
    return folder


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({}, []),
        ({"policy/entropy": (3, 0.1)}, ["Entropy collapsed"]),
        ({"response/length": (40, 2), "kl/sequence": (0, 3)}, ["Length collapsed"]),
        ({"kl/sequence": (0, 60)}, ["KL is running away"]),
        ({"reward/score": (1, 1)}, ["KL is running away"]),
        ({"config": "kl: {target: 6}"}, ["KL is running away"]),
        ({"reward/equal_groups": (0.1, 0.9)}, ["Rewards are equal within groups"]),
        ({"response/finished": (0.9, 0.1)}, ["Most responses are unfinished"]),
        ({"response/finished": (0, 0), "config": "sampling: {min_new_tokens: 8, max_new_tokens: 8}"}, []),
        ({"value/explained_variance": (0, 0.01)}, ["The critic explains nothing"]),
        ({"value/explained_variance": (0, 0.3)}, []),
        ({"reward/judge/truncated": (0, 0.1)}, ["The input of judge was cut"]),
        ({"optimizer/skipped": (1, 1)}, ["Updates were skipped"]),
    ],
)
def test_each_finding_appears_for_its_own_cause_alone(tmp_path, changed, expected):
    assert [title for title, _ in findings(read_run(str(write_run(tmp_path / "run", **changed))))] == expected


def test_a_curve_lies_where_its_ticks_say(tmp_path):
    run = read_run(str(write_run(tmp_path / "run", **{"policy/entropy": (2, 2)})))
    by_title = {chart.title: chart for chart in charts([run])[0]}
    for title, last in {"Score": (40, 3), "Entropy per token": (40, 2), "Reward against KL": (13.82, 2.96)}.items():
        chart = by_title[title]
        axes = [np.array(ticks, float).T for ticks in (chart.x_ticks, chart.y_ticks)]
        read = [np.interp(at, *axis) for at, axis in zip(chart.lines[0][-1], axes, strict=True)]
        assert read == pytest.approx(last, abs=0.01)


def test_tokens_are_shaded_by_their_numbers_at_the_first_and_last_steps_that_have_them(tmp_path):
    jaxrlhf.write_report([write_run(tmp_path / "run")])
    page = Page(tmp_path / "run/report.html")
    assert ("Step 1" in page.text, "Step 10" in page.text, "Step 30" in page.text) == (True, False, True)
    spans = [(x["class"], float(x["style"].split()[-1])) for tag, x in page.tags if tag == "span" and "title" in x]
    assert spans == [("up", 0), ("up", 0.6), ("up", 0.6), ("down", 0.6), ("up", 0.3), ("up", 0)] * 4


def test_text_stays_text_and_the_page_loads_nothing(tmp_path):
    text = "</p><script>alert(1)</script><img src=x onerror='a'>\"{{ 7 * 7 }}"
    config = json.dumps({"model": text})
    folders = [write_run(tmp_path / "<i>a", config, text + "\u202e", **{text: (0, 1)}), write_run(tmp_path / "b")]
    jaxrlhf.write_report(folders, tmp_path / "both.html")
    page = Page(tmp_path / "both.html")
    assert not {tag for tag, _ in page.tags} & {"script", "img", "i", "link", "iframe"}
    assert not {name for _, attributes in page.tags for name in attributes} & {"src", "href", "onerror"}
    assert text + "\\u202e" in page.text and "\u202e" not in page.text and "<i>a" in page.text


def test_runs_are_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, coef in (("a", 0.125), ("b", 0.375)):
        write_run(tmp_path / name / "run", f"seed: 1\nkl: {{coef: {coef}}}")
    with (tmp_path / "b/run/metrics.jsonl").open("a") as live:
        live.write('{"step": 41, "rewa')
    for _ in range(2):  # An earlier report is replaced.
        assert CliRunner().invoke(app, ["report", "a/run", "b/run/"]).exit_code == 0
    page = Page(tmp_path / "report.html")
    assert "a/run, b/run" in page.text and "kl.coef0.1250.375" in page.text and "seed" not in page.text
    tags = [tag for tag, _ in page.tags]
    assert tags.count("polyline") == 2 * tags.count("svg") == 2 * (len(HEALTHY) + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "holds no metrics.jsonl"),
        ("run damaged", "cannot read the run in"),
        ("run --output run/metrics.jsonl", "exists and is not a report"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    metrics = (write_run(tmp_path / "run") / "metrics.jsonl").read_bytes()
    (write_run(tmp_path / "damaged") / "metrics.jsonl").write_text("[1]\n")
    result = CliRunner().invoke(app, ["report", *arguments.split()])
    assert result.exit_code == 2 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == metrics
