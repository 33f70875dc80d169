"""Real dcgm-exporter output, held steady for three hours in a real Prometheus."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.scenarios.cluster import Entries
from tests.scenarios.telemetry import Telemetry


def everything(recommend, server, telemetry):
    server.write(telemetry)
    result = recommend("-A", "--prometheus-url", server.url, "--end", telemetry.end_rfc3339, "-o", "json")
    assert result.code == 0, result.stderr
    return Entries(result.json)


def test_one_card_goes_to_the_vllm_pod_and_none_to_the_exporter(shared_data, start_prometheus, recommend):
    telemetry = Telemetry(hours=3)
    for name in ("exported-fb-used.json", "exported-gpu-util.json"):
        reply = json.loads((shared_data / "telemetry-samples" / name).read_text())
        for series in reply["data"]["result"]:
            telemetry.raw(series["metric"]["__name__"], series["metric"], float(series["value"][1]))
    telemetry.pod("gpu-operator", "nvidia-dcgm-exporter-hblfm", "nvidia-dcgm-exporter")
    report = everything(recommend, start_prometheus(), telemetry)
    (holder,) = [entry for entry in report.all if entry["current"]["gpu"]]
    assert "vllm" in holder["name"]
    assert (
        holder["current"]["gpu"]
        == holder["cost"]["gpu"]
        == {"resource": "nvidia.com/gpu", "count": 1, "profile": None}
    )
    assert holder["gpu_model"].startswith("H100")
    assert report.report["totals"]["spend"]["gpu_hours_held"] == pytest.approx(3, abs=0.3)
    assert report["nvidia-dcgm-exporter-hblfm"]["observed"]["gpu_memory_peak_mib"] is None


def test_only_labelled_cards_are_charged_in_raw_scrapes(shared_data, start_prometheus, recommend):
    telemetry, holders, written = Telemetry(hours=3), set(), set()
    for path in sorted((shared_data / "telemetry-samples").glob("*.prom")):
        for family in text_string_to_metric_families(path.read_text()):
            for sample in family.samples:
                if (key := (sample.name, frozenset(sample.labels.items()))) not in written:
                    written.add(key)
                    telemetry.raw(sample.name, sample.labels, sample.value)
                    holders.add(sample.labels.get("pod"))
    report = everything(recommend, start_prometheus(), telemetry)
    assert {run["pod"] for entry in report.all for run in entry["runs"]} == holders - {None, ""}
    assert all(entry["current"]["gpu"]["count"] == 1 for entry in report.all)
