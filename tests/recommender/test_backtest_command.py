"""`recommend --from` and `recommend backtest`, run as a user would."""

import csv
import io

import pytest
import yaml

from tests.scenarios.cluster import Scene
from tests.scenarios.telemetry import GIB, Gpu, spike

T0 = 1_773_356_400
NAME = "[x](http://h)\x07"


@pytest.fixture(scope="module")
def usage(tmp_path_factory):
    """Eight hours of one workload, whose memory doubles in the last sample."""
    rows = [f"{T0 + 300 * step},{NAME},1,{4000 if step == 96 else 2000},5,3000\n" for step in range(1, 97)]
    path = tmp_path_factory.mktemp("usage") / "usage.csv"
    path.write_text(
        "timestamp,workload,cpu_cores,memory_mib,gpu_util_percent,gpu_memory_mib\n" + "".join(rows)
    )
    return path


def test_a_piped_file_gives_a_report_that_includes_its_last_sample(recommend, usage):
    report = recommend("--from", "-", "--gpu-model", "A100-40GB", "-o", "json", stdin=usage.read_text()).json
    [entry] = report["recommendations"]
    assert (report["source"], report["window"]["end"]) == ("files", "2026-03-13T07:00:00Z")
    assert (entry["observed"]["running_hours"], entry["observed"]["memory_peak_bytes"]) == (8, 4000 * 2**20)
    assert entry["current"]["gpu"] == {"resource": "nvidia.com/gpu", "count": 1, "profile": None}
    assert entry["cost"]["gpu"]["profile"] == "1g.5gb"


def test_every_format_shows_the_same_scores(recommend, usage):
    def output(name):
        return recommend("backtest", "--from", usage, "--gpu-model", "A100-40GB", "-o", name)

    totals = output("json").json["totals"]
    assert totals["krr"]["memory"] == {"workloads": 1, "gib": 2300 / 1024, "overruns": 1}
    assert yaml.safe_load(output("yaml").stdout)["totals"] == totals
    rows = {row["rule"]: row for row in csv.DictReader(io.StringIO(output("csv").stdout))}
    assert list(rows) == list(totals)
    assert (rows["krr"]["memory_overruns"], rows["krr"]["gpu_cards"]) == ("1", "")
    table, markdown = output("table").stdout, output("markdown").stdout
    assert "KRR 1.000 0.00% 2.246 1 - - -" in " ".join(table.split())
    assert "| KRR | 1.000 | 0.00% | 2.246 | 1 |" in markdown
    assert max(map(len, table.splitlines())) <= 80
    assert "\x07" not in table + markdown and "[x](" not in markdown


def test_the_demo_is_labelled_and_kept_in_the_store(recommend, tmp_path):
    result = recommend("backtest", "--demo", "-n", "ml0", "--store", tmp_path / "store")
    assert result.code == 0, result.stderr
    assert "synthetic" in result.stdout and "Kruize performance" in result.stdout
    assert [path for path in (tmp_path / "store").rglob("*") if path.is_file() and "backtest" in str(path)]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--size-on", "2d"], 1, "1 with nothing later to score on"),
        (["--size-on", "2"], 2, "give a duration with its unit"),
        (["--min-coverage", "nan"], 2, "give a percentage"),
        (["--policy", "kruize"], 2, "Leave out --policy"),
        (["--from", "absent.csv"], 1, "Cannot read absent.csv"),
    ],
)
def test_what_cannot_be_done_is_explained(recommend, usage, flags, code, message):
    result = recommend("backtest", "--from", usage, *flags)
    assert (result.code, result.stdout) == (code, "")
    assert message in result.stderr


def test_a_cluster_and_then_its_store_alone_give_the_same_scores(recommend, prometheus, tmp_path):
    scene = Scene(prometheus, hours=12)
    burst = spike(2 * GIB, 6 * GIB, at=scene.ago(hours=2), seconds=120)
    scene.deployment("bursts", cpu=0.5, memory=burst, gpus=[Gpu(util=5, fb_mib=3000)])
    scene.deployment("steady", cpu=1, memory=GIB)
    flags = ("--window", "1d", "--store", tmp_path, "-o", "json")
    live = recommend("backtest", *scene.arguments(), *flags).json
    overruns = {trial["name"]: trial["scores"]["cost"]["memory"]["overruns"] for trial in live["workloads"]}
    assert (live["source"], overruns) == ("cluster", {"bursts": 1, "steady": 0})
    assert live["totals"]["krr"]["cpu"]["cores"] == pytest.approx(1.5, abs=0.01)
    assert live["totals"]["kruize-cost"]["gpu"]["cards"] == pytest.approx(1 / 7)
    stored = recommend("backtest", "-n", scene.namespace, "--end", scene.telemetry.end_rfc3339, *flags).json
    assert stored["totals"] == live["totals"]
