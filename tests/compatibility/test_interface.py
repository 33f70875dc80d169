"""The first promise: all that releases bc62479 and 19f67eb offered keeps working. Additions are free."""

import json
from pathlib import Path

import pytest
import yaml

from models.findings import FindingCode
from tests.compatibility import serving, surface
from tests.dashboards.clients import Dashboard
from tests.deploy import helm

RECORDINGS = [Path(__file__).parent / release for release in ("bc62479", "19f67eb")]


@pytest.fixture(scope="module", params=RECORDINGS, ids=lambda folder: folder.name)
def recording(request):
    return request.param


@pytest.fixture(scope="module")
def promised(recording):
    return yaml.load((recording / "interface.yaml").read_text(), yaml.CSafeLoader)


@pytest.fixture(scope="module")
def served(module_recommend):
    return serving.routes_and_metrics(module_recommend)


def lost(before, today):
    """Each name that is gone, and each fact about a name that no longer holds."""
    gone = [name for name in before if name not in today]
    kept = [name for name in before if name in today]
    return gone + [f"{name}: {fact}" for name in kept for fact in before[name] if fact not in today[name]]


def test_a_removal_is_noticed_and_an_addition_is_not():
    before = {"--model": ["choice cost", "choice performance"], "--yes": []}
    assert lost(before, {"--model": ["choice cost"]}) == ["--yes", "--model: choice performance"]
    assert lost(before, {"--model": [*before["--model"], "choice other"], "--yes": [], "--new": []}) == []


@pytest.mark.parametrize(
    "section", ["commands", "settings", "json_fields", "csv_columns", "chart_values", "python_names"]
)
def test_nothing_that_was_offered_is_lost(promised, section):
    assert promised[section]
    assert lost(promised[section], getattr(surface, section)()) == []


def test_no_flag_or_parameter_has_become_required(promised):
    today = surface.required()
    assert lost({name: today.get(name, []) for name in promised["required"]}, promised["required"]) == []


def test_every_finding_code_is_still_defined(promised):
    assert "not-schedulable" in promised["finding_codes"]
    assert set(promised["finding_codes"]) - {code.value for code in FindingCode} == set()


def test_the_settings_file_is_found_by_its_variable_and_tunes_both_models(recording, monkeypatch):
    monkeypatch.setenv("GPU_RIGHTSIZER_CONFIG", str(recording / "settings.toml"))
    (entry,) = json.loads(surface.run_on_usage("-o", "json"))["recommendations"]
    # The file gives both models the same value for every key.
    for amount in ("cpu_request_cores", "memory_request_bytes"):
        assert entry["cost"][amount] == entry["performance"][amount] > 0


def test_serve_keeps_its_routes_and_metrics(promised, served):
    assert lost(promised["serve"], served) == []


def test_the_dashboard_keeps_its_addresses_and_shows_the_released_documents(released, recommend):
    expected = {
        "": "GPU-hours",
        "workloads?search=ranker": "ranker",
        "workload?ns=released&name=grows": "LimitRange bounds",
        "idle": "idle",
        "plan": "spare",
        "health": "doctor",
    }
    documents = ("--report", released / "report.json", "--plan", released / "plan.json")
    with Dashboard(recommend, *documents) as dashboard:
        pages = {address: dashboard.visit(address).text for address in expected}
    assert [address for address, words in expected.items() if words not in pages[address]] == []
    assert len(set(pages.values())) == len(pages)  # An unknown address would show the overview.


def test_the_released_values_still_install_the_chart(recording):
    objects = helm.render(**yaml.safe_load((recording / "values.yaml").read_text()) | {"prometheus": {}})
    assert helm.pick(objects, "CronJob")["spec"]["schedule"] == "17 */6 * * *"
    assert helm.pick(objects, "Service", "-dashboard")
