"""The second promise: what release bc62479 wrote opens whole, and can be applied and undone.

tests/recommender/store reads the history in the version-1 store; its documents are opened here.
"""

import gzip
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from collectors.documents import read_document
from recommender.cli.main import main
from tests.compatibility.surface import DOCUMENTS
from tests.recommender.applying.rig import Ran
from tests.servers import mig_manager
from tests.servers.kubelet import Kubelet

NAMESPACE = "released"
STORE = Path(__file__).parents[1] / "recommender" / "store" / "version-1" / "store"
STORE_FOLDERS = {"report": "reports", "plan": "plans", "backtest": "backtests", "diagnosis": "diagnoses"}
RECORD = "gpu-rightsizer/undo"


def differences(before, today, path=""):
    """The paths of the values that are gone or changed. Added fields do not count."""
    if isinstance(before, dict) and isinstance(today, dict):
        return [
            found
            for key, value in before.items()
            for found in differences(value, today.get(key, "(gone)"), f"{path}.{key}")
        ]
    if isinstance(before, list) and isinstance(today, list) and len(before) == len(today):
        return differences(dict(enumerate(before)), dict(enumerate(today)), path)
    return [] if before == today else [path]


def assert_opens_whole(path, shape):
    assert differences(json.loads(path.read_text()), read_document(path, shape).model_dump(mode="json")) == []


def test_a_changed_value_is_noticed_and_an_added_field_is_not():
    before = {"entries": [{"cores": 1, "gpu": None}]}
    assert differences(before, {"entries": [{"cores": 2}]}) == [".entries.0.cores", ".entries.0.gpu"]
    assert differences(before, {"entries": [{"cores": 1, "gpu": None, "owner": "ada"}]}) == []


@pytest.mark.parametrize("name", ["report", "plan", "diagnosis"])
def test_a_saved_document_opens_whole(released, name):
    assert_opens_whole(released / f"{name}.json", DOCUMENTS[name])


@pytest.mark.parametrize("name", STORE_FOLDERS)
def test_a_stored_document_opens_whole(name, tmp_path):
    (stored,) = (path for path in (STORE / STORE_FOLDERS[name]).iterdir() if ".totals." not in path.name)
    (tmp_path / "document.json").write_bytes(gzip.decompress(stored.read_bytes()))
    assert_opens_whole(tmp_path / "document.json", DOCUMENTS[name])


def test_a_released_report_still_says_which_advice_cannot_run(released):
    report = read_document(released / "report.json", DOCUMENTS["report"])
    entries = {entry.name: entry for entry in report.recommendations}
    assert all(entries[name].has("not-schedulable") for name in ("grows", "embedder"))
    availability = {name: entries[name].outcome("performance").availability for name in entries}
    assert (availability["grows"], availability["embedder"]) == ("blocked", "repartition")
    assert availability["web"] not in ("blocked", "repartition")


def test_a_released_report_can_be_planned(released, capsys):
    assert main(["plan", "--report", str(released / "report.json"), "-o", "json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["gpus_before"], plan["gpus_after"]) == (2, 1)
    assert sorted(move["name"] for move in plan["moves"]) == ["embedder", "ranker"]


def state_of(objects):
    """What `apply` may change: each workload's spec, each node's layout and the operator's settings."""
    return {
        (document["kind"], document["metadata"]["name"]): (
            document.get("spec"),
            document["metadata"].get("labels", {}).get(mig_manager.CONFIG),
            RECORD in document["metadata"].get("annotations", {}),
        )
        for document in objects
    }


class Cluster:
    """The recorded cluster on a real control plane."""

    def __init__(self, api, kubelet, recommend, released):
        self._api, self._kubelet, self._recommend, self._released = api, kubelet, recommend, released
        self._renamed = {json.loads((released / "report.json").read_text())["cluster"]: api.url}

    def recorded(self, moment):
        return json.loads((self._released / f"cluster-{moment}.json").read_text())

    def restore(self, moment):
        """Creates the recorded objects. `spare` waits for the pods if it ran none at that moment."""
        objects = self.recorded(moment)
        late = [node for node in objects if moment == "before" and node["metadata"]["name"] == "spare"]
        for document in objects:
            if document not in late:
                self._create(document)
        self._kubelet.wait_until_ready(4)
        for deployment in self._api.list("Deployment", NAMESPACE):
            self._api.wait_for(lambda target=deployment: self._api.get(target)["status"].get("readyReplicas"))
        for node in late:
            self._create(node)

    def live(self):
        return [
            *self._api.list("ClusterPolicy"),
            *self._api.list("ConfigMap", mig_manager.NAMESPACE),
            *self._api.list("Node"),
            *self._api.list("LimitRange", NAMESPACE),
            *self._api.list("Deployment", NAMESPACE),
        ]

    def document(self, name):
        """A copy with this server's address and uids, dated today so that `apply` does not find it stale."""
        text = (self._released / name).read_text()
        for recorded, today in self._renamed.items():
            text = text.replace(recorded, today)
        content = json.loads(text)
        content["generated_at"] = content["window"]["end"] = datetime.now(UTC).isoformat()
        (self._recommend.cwd / name).write_text(json.dumps(content))
        return name

    def run(self, *words, code=0):
        result = Ran(*self._recommend(*words, "--yes", "-o", "json", "--kubeconfig", self._api.kubeconfig))
        assert result.code == code, result.stdout + result.stderr
        return result

    def _create(self, document):
        uid = document["metadata"].pop("uid")
        self._renamed[uid] = self._api.create(document)["metadata"]["uid"]


@pytest.fixture
def cluster(own_control_plane, recommend, released):
    api = own_control_plane
    api.install_crd("ClusterPolicy")
    for namespace in (NAMESPACE, mig_manager.NAMESPACE):
        api.create_namespace(namespace)
    with Kubelet(api, NAMESPACE) as kubelet:
        yield (made := Cluster(api, kubelet, recommend, released))
        for document in made.live():
            api.delete(document)
        api.wait_for(lambda: not api.list("ReplicaSet", NAMESPACE), "the ReplicaSets to go")
        api.request("DELETE", api.path("Pod", None, NAMESPACE), {"gracePeriodSeconds": 0})


def test_a_released_report_and_plan_make_the_changes_that_the_release_made(cluster, own_control_plane):
    cluster.restore("before")
    report, plan = cluster.document("report.json"), cluster.document("plan.json")
    assert cluster.run("apply", "--report", report, "grows", code=1).states == {"grows": "not-admitted"}
    with mig_manager.MigManager(own_control_plane) as manager:
        cluster.run("apply", "--report", report, "web", "--settle", "0")
        cluster.run("apply", "--plan", plan, "--settle", "0")
    assert not manager.harms
    assert state_of(cluster.live()) == state_of(cluster.recorded("after"))


def test_released_undo_records_put_workloads_and_nodes_back(cluster, own_control_plane):
    cluster.restore("after")
    recorded = {kind for (kind, _), (*_, has_record) in state_of(cluster.live()).items() if has_record}
    assert recorded >= {"Deployment", "Node", "ClusterPolicy"}
    with mig_manager.MigManager(own_control_plane) as manager:
        cluster.run("undo", "-n", NAMESPACE, "web")
        cluster.run("undo", "--plan")
    assert not manager.harms
    assert state_of(cluster.live()) == state_of(cluster.recorded("before"))
