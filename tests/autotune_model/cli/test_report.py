import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from autotune_model.hosts.summary import OpSummary, as_json
from tests.command_line import error_of, json_of, text_of

SWEEP = Path(__file__).parents[3] / "benchmarks" / "data" / "h100-repeat.parquet"
PROBLEM = {
    "layer": "up",
    "m": 8,
    "n": 64,
    "k": 128,
    "chosen": ["cutedsl", "(1,)"],
    "latency_us": 10.0,
    "candidates": 40,
    "timed": [["cutedsl", "(1,)"], ["cublaslt", "0"]],
    "measured_us": [10.0, 20.0],
    "predicted_us": [11.0, 26.0],
}
WARMUP = {"device": "H100", "problems": [PROBLEM], "summary": {"seconds": {"timing": 1.5}}}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report(tmp_path):
    def report(result):
        (tmp_path / "result.json").write_text(json.dumps(result))
        printed = json_of("report", tmp_path / "result.json", "-o", tmp_path / "page.html")
        return printed["charts"], Page(tmp_path / "page.html")

    return report


def test_an_evaluation_gets_every_chart_and_the_page_needs_no_other_file(report):
    evaluation = json_of("evaluate", SWEEP, "--no-tables")
    charts, page = report(evaluation)
    assert len(charts) == 4
    assert f"{sum(len(each['timed']) for each in evaluation['problems']):,}" in page.texts
    assert page.addresses
    assert all(address.startswith(("#", "data:")) for address in page.addresses)


def test_a_warm_up_shows_its_figures_and_claims_no_regret(report):
    charts, page = report(WARMUP)
    assert charts == ["The winning backend", "Predicted against measured", "Where the time went"]
    assert {"Warm-up: H100", "40", "1.5 s"} <= set(page.texts)
    assert any("median error is 20.0%" in text for text in page.texts)
    assert "Mean regret" not in page.texts


def test_a_warm_up_that_was_all_saved_still_has_a_page(report):
    saved = {**PROBLEM, "timed": [], "measured_us": [], "predicted_us": [], "candidates": None}
    charts, _ = report({"problems": [saved], "summary": {}})
    assert charts == ["The winning backend"]


def test_a_replay_of_problems_that_the_tables_hold_says_so(report):
    _, page = report({"problems": [{**PROBLEM, "regret": 0}], "summary": {"problems_in_tables": 1}})
    assert any("hold 1 of these very problems" in text for text in page.texts)


def test_users_text_stays_text(report):
    text = r"<script>$\x$</script>&amp;"
    problem = {**PROBLEM, "layer": text, "chosen": [text, text]}
    summary = {"seconds": {text: 1}}
    result = {"device": text, "problems": [problem], "errors": {text: text}, "summary": summary}
    _, page = report(result)
    assert "script" not in page.tags
    # The title twice, the error, a row label, a legend, a bar and three cells.
    assert sum(text in shown for shown in page.texts) == 9


def test_the_regret_chart_can_be_saved_alone(tmp_path):
    point = {"timings": 3, "mean_regret_pct": 0.0, "worst_regret_pct": 4.0}
    curves = {"autotune-model": [point], "random order": [point]}
    record = {"format": 1, "suite": "rivals", "summary": {"curves": curves}}
    (tmp_path / "result.json").write_text(json.dumps(record))
    text_of("report", tmp_path / "result.json", "-o", tmp_path / "chart.svg")
    assert set(curves) <= set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("layer  n  k", "not valid JSON"),
        ("[]", "no JSON object"),
        ('{"model_type": "llama"}', "it has no 'summary'"),
        ('{"problems": [], "summary": {}}', "no tuned problems"),
        (json.dumps({**WARMUP, "problems": [{**PROBLEM, "latency_us": -1}]}), "-1 is not a number"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, content, cause):
    (tmp_path / "result.json").write_text(content)
    assert cause in error_of("report", tmp_path / "result.json", "-o", tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


def test_html_is_not_written_under_a_pictures_name(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps(WARMUP))
    assert "HTML, or SVG" in error_of("report", tmp_path / "result.json", "-o", tmp_path / "a.png")


def plugin_page(tmp_path, *audits):
    searched = OpSummary(None, False, 1, 9.0, 0.75, 12.75, 945, 320, 330, 0, [0.0014], [*audits])
    ops = [("<i>moe", searched), ("allreduce", OpSummary(left_alone="ranks launch in lockstep"))]
    (tmp_path / "summary.json").write_text(json.dumps(as_json("<b>Host", 0, "GPU", ops)))
    text_of("report", tmp_path / "summary.json", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<i>" not in page
    assert "<b>" not in page
    return page


def test_an_audit_shows_both_times_and_the_regret_beside_the_noise(tmp_path):
    problem = {"m": 1, "n": 0, "k": 0, "timed": [], "chosen": ["Runner", "3"]}
    page = plugin_page(tmp_path, problem | {"regret": 0.0321, "noise": 0.0054, "sweep_s": 11.25})
    for text in "Audit of the plugin", ">0.75<", ">11.25<", ">3.21<", ">0.54<", "in lockstep":
        assert text in page
    assert "replay" not in page.lower()


def test_a_summary_shows_each_ops_estimates(tmp_path):
    page = plugin_page(tmp_path)
    assert "<td>9.00</td><td>320 of 945</td><td>12.00</td><td>0.14</td>" in page
    assert "no chart" in error_of("report", tmp_path / "summary.json", "-o", tmp_path / "a.svg")
