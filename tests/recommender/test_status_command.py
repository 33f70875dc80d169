"""`recommend status` over a saved report: its formats, its scope and what it refuses."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from recommender.cli.main import main
from recommender.serving.metrics import report_metrics
from tests.models.test_changes_of_size import HARMS, SLICED, report_of, restored, service

HOSTILE = "<b>x</b> [a](http://b) \x1b[31m"


@pytest.fixture(scope="module")
def report():
    good = service(SLICED, busy=0.4, name=HOSTILE, earlier={"index": 1})
    return report_of(HARMS["gpu-saturation"], replace(good, key=good.key._replace(namespace="ml1")))


@pytest.fixture
def status(report, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("KUBECONFIG", "KUBE_SERVER"):
        monkeypatch.delenv(name, raising=False)
    Path("report.json").write_text(report.model_dump_json())

    def run(*words, file="report.json"):
        code = main(["status", *(("--report", str(file)) if file else ()), *words])
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("output", "shown"),
    [("table", "\\x1b[31m"), ("markdown", "&lt;b&gt;x&lt;/b&gt; \\[a\\]"), ("html", "&lt;b&gt;x&lt;/b&gt;")],
)
def test_every_format_has_the_saving_and_the_remedy_and_keeps_names_as_text(status, output, shown):
    code, text, _ = status("-o", output)
    assert code == 0
    for phrase in (
        "22 GPU-hours",
        "61.17 USD",
        "kubectl -n ml0 patch",
        shown,
    ):
        assert phrase in text
    assert "\x1b" not in text
    assert text.index("Its slice was") < text.index("did no harm")


def test_one_namespace_has_only_its_own_changes_and_saving(status):
    document = json.loads(status("-n", "ml1", "-o", "json")[1])
    assert [(change["namespace"], change["verdict"]) for change in document["changes"]] == [("ml1", "ok")]
    assert document["saving"]["gpu_hours"] == pytest.approx(24 * 6 / 7, abs=0.01)


def test_it_does_not_say_that_nothing_changed_where_it_cannot_know(status):
    for result, code, phrase in [
        (status("-n", "ml9"), 1, "does not cover ml9"),
        (status(file=None), 2, "--report R"),
        (status("--store", "empty", file=None), 1, "no report yet"),
    ]:
        assert (result[0], result[1]) == (code, "")
        assert phrase in result[2]


def test_a_report_that_records_no_changes_is_shown_with_a_warning(status):
    first_release = Path(__file__).parents[1] / "compatibility" / "bc62479" / "report.json"
    code, text, log = status("-o", "json", file=first_release)
    assert (code, json.loads(text)["changes"]) == (0, [])
    assert "cannot show any" in log and "cannot show any" not in status()[2]


def test_without_its_api_server_it_warns_and_shows_the_report(status):
    code, text, log = status("--kubeconfig", "missing")
    assert (code, "2 changes" in text, "as of the report" in log) == (0, True, True)


def test_a_regression_has_a_series_until_it_is_restored(report):
    text = report_metrics(report).decode()
    series = [line for line in text.splitlines() if line.startswith("gpu_rightsizer_regressed")]
    assert series == [
        'gpu_rightsizer_regressed{container="main",kind="Deployment",name="app",namespace="ml0",role=""} 1.0'
    ]
    assert 'gpu_rightsizer_saved_gpu_hours{namespace="ml1"} 20.57' in text
    assert b"gpu_rightsizer_regressed" not in report_metrics(report_of(restored()))


@pytest.mark.parametrize("output", ["table", "markdown"])
def test_a_workload_that_opted_out_of_advice_still_gets_the_command_that_restores_it(status, output):
    Path("snoozed.json").write_text(report_of(replace(HARMS["oom-kills"], ignored=True)).model_dump_json())
    text = " ".join(status("-o", output, file="snoozed.json")[1].split())
    assert "kubectl -n ml0 patch deployment/app" in text
