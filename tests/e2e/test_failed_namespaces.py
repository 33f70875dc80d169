"""A failure costs only its own namespace, and names it."""

import pytest

from models.report import Report
from models.reporting.merging import failed_namespaces
from recommender import pipeline
from recommender.serving.metrics import report_metrics
from recommender.settings import Settings
from recommender.store.documents import DocumentStore
from tests.recommender.store.fake_source import START, at
from tests.scenarios import manifests
from tests.scenarios.telemetry import Telemetry
from tests.servers.proxies import prometheus_error, status

NAMES = ["team-a", "team-b", "team-c"]
TOO_MANY = "query processing would load too many samples into memory in query execution"


@pytest.fixture(scope="module")
def cluster(start_prometheus):
    telemetry, server = Telemetry(hours=3), start_prometheus()
    for name in NAMES:
        telemetry.pod(name, "db-0", cpu=0.5, owners=[("StatefulSet", "db")], requests={"cpu": 4})
    server.write(telemetry)
    return server, telemetry


def run(cluster, url, **more):
    options = {"all_namespaces": True, "prometheus_only": "kubeconfig" not in more, "window": "4h"} | more
    return pipeline.run(Settings(prometheus_url=url, **options), at(cluster[1].end - START))


def failing(start_proxy, cluster, reply, part="team-b"):
    return start_proxy(cluster[0].url, faults=lambda request: reply if part in request.query else None)


def read(report):
    return [summary.namespace for summary in report.namespaces]


@pytest.mark.parametrize("reply", [status(403), status(500), prometheus_error(422, "execution", TOO_MANY)])
def test_the_other_namespaces_are_whole(cluster, start_proxy, reply, tmp_path):
    report = run(cluster, failing(start_proxy, cluster, reply).url, store=tmp_path)
    whole = run(cluster, cluster[0].url)
    assert report.recommendations == tuple(
        entry for entry in whole.recommendations if entry.namespace != "team-b"
    )
    (finding,) = (finding for finding in report.findings if finding.code == "namespace-failed")
    assert (read(report), finding.namespace) == (["team-a", "team-c"], "team-b")
    assert "team-b" in finding.message
    assert str(reply.status) in finding.message
    assert failed_namespaces(DocumentStore(tmp_path).totals()[0].findings) == {"team-b"}
    about_it = [line for line in report_metrics(report).decode().splitlines() if "team-b" in line]
    assert about_it == ['gpu_rightsizer_namespace_failed{namespace="team-b"} 1.0']


@pytest.mark.parametrize(
    ("scope", "part", "code", "expected"),
    [
        ("-A", "team-b", 0, ["team-a", "team-c"]),
        ("-n team-a -n team-b", "team-b", 1, ["team-a"]),
        ("-n team-b", "team-b", 1, None),
        ("-A", "team-", 1, None),
    ],
)
def test_the_exit_status(cluster, start_proxy, recommend, scope, part, code, expected):
    proxy = failing(start_proxy, cluster, status(403), part)
    result = recommend(*scope.split(), "--prometheus-url", proxy.url, "--window", "4h", "-o", "json", "-q")
    assert (result.code, read(Report(**result.json)) if result.stdout else None) == (code, expected)
    assert "Namespace team-b could not be read" in result.stderr


def test_a_server_that_goes_away_is_not_waited_for_in_every_namespace(cluster, start_proxy):
    gone = []

    def faults(request):
        gone.extend([True] if "team-b" in request.query else [])
        return status(401) if gone else None

    proxy, rest = start_proxy(cluster[0].url, faults=faults), [f"team-x{index}" for index in range(9)]
    report = run(cluster, proxy.url, all_namespaces=False, namespaces=[*NAMES, *rest])
    assert (read(report), len(failed_namespaces(report.findings))) == (["team-a"], 11)
    assert not any("team-x1" in request.query for request in proxy.requests)


def test_a_failure_of_the_store_ends_the_run(cluster, recommend, tmp_path):
    run(cluster, cluster[0].url, store=tmp_path)
    (tmp_path / "history/team-b").rename(tmp_path / "elsewhere")
    (tmp_path / "history/team-b").write_text("in the way")
    result = recommend("-A", "--prometheus-url", cluster[0].url, "--window", "4h", "--store", tmp_path)
    assert (result.code, result.stdout, "Check --store" in result.stderr) == (1, "", True)


def test_an_object_that_cannot_be_read_is_named(cluster, own_control_plane):
    own_control_plane.install_crd("Notebook")
    for name in NAMES:
        own_control_plane.create_namespace(name)
    pod = {"nodeSelector": "gpu", "containers": [{"name": "lab", "image": "lab"}]}
    own_control_plane.create(manifests.custom("Notebook", "team-b", "odd", {"template": {"spec": pod}}))
    report = run(cluster, cluster[0].url, kubeconfig=str(own_control_plane.kubeconfig))
    (finding,) = (finding for finding in report.findings if finding.code == "namespace-failed")
    assert "Notebook/odd" in finding.message
    assert (finding.namespace, read(report)) == ("team-b", ["team-a", "team-c"])


def test_a_namespace_list_with_a_warning_is_partial_data(cluster, start_proxy):
    partial = {"status": "success", "data": ["team-a"], "warnings": ["store eu-2 did not answer"]}
    proxy = start_proxy(
        cluster[0].url, faults=lambda request: status(200, partial) if "/label/" in request.path else None
    )
    report = run(cluster, proxy.url)
    (finding,) = (finding for finding in report.findings if finding.code == "partial-data")
    assert (read(report), finding.namespace, "eu-2" in finding.message) == (["team-a"], None, True)
