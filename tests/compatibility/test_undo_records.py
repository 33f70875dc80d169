"""The second promise for undo records: what bc62479 and 19f67eb left on objects opens whole, and is undone.

`record_undo.py` made the recording of 19f67eb. test_documents.py undoes that of bc62479 on real servers.
"""

import contextlib
import copy
import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from models.kube.objects import annotations_of
from models.kube.pod_resources import pod_resources
from models.resize.journal import read_journal, write_journal
from models.resize.submissions import RESIZED_ANNOTATION, record_of
from tests.compatibility.test_documents import differences
from tests.recommender.applying.rig import KINDS, LAYOUT, RECORD, Rig, Site, fails, ok
from tests.recommender.applying.simulated import SimulatedCluster
from tests.servers import kubelet
from tests.servers.mig_manager import CONFIG, NAMESPACE

FOLDER = Path(__file__).parent
RECORDED = json.loads((FOLDER / "19f67eb" / "undo-records.json").read_text())
EVERY_OBJECT = {name: recording["after"] for name, recording in RECORDED.items()} | {
    "bc62479": json.loads((FOLDER / "bc62479" / "cluster-after.json").read_text())
}
WITH_RECORDS = {
    f"{name}-{document['kind']}-{document['metadata']['name']}": document
    for name, documents in EVERY_OBJECT.items()
    for document in documents
    if RECORD in annotations_of(document)
}
OF_WORKLOADS = ("template", "interrupted", "in_place", "stop")
OF_PLANS = ("plan", "waiting", "outlasted", "draining", "labelled", "restoring")
PHASES = {
    "waiting": "waiting",
    "draining": "draining",
    "labelled": "verifying",
    "restoring": "reverting",
    "outlasted": None,
    "plan": None,
}


def as_version_1(kind, journal):
    """Puts what the journal holds back where version 1 had it. The phase of a node is tested apart."""
    content = journal.model_dump(mode="json")
    if kind == "Node":
        work, failure = content["work"], content["failures"].get("repartition", {})
        return content["layout"] | failure | ({"work": work | work["node"]} if work else {})
    return content["quota"] or content["policy"] or content


@pytest.mark.parametrize("name", WITH_RECORDS)
def test_a_record_opens_whole_and_is_the_same_once_written_again(name):
    document = copy.deepcopy(WITH_RECORDS[name])
    stored, journal = json.loads(annotations_of(document)[RECORD]), read_journal(document)
    assert stored.pop("version") == 1
    del stored["of"]
    stored.get("work", {}).pop("phase", None)
    for step in stored.get("steps", ()):  # these two served that release's watch of a rollout, and not undo
        step.pop("generation", None)
        step.pop("watched", None)
    assert stored
    assert differences(stored, as_version_1(document["kind"], journal)) == []
    write_journal(document, journal)
    assert read_journal(document) == journal


@pytest.mark.parametrize("name", PHASES)
def test_a_node_opens_in_the_phase_that_it_was_left_in(name):
    work = read_journal(WITH_RECORDS[f"{name}-Node-a"]).work
    assert (work and (work.action, work.phase)) == (PHASES[name] and ("repartition", PHASES[name]))


def test_the_webhooks_record_opens_whole():
    (job,) = RECORDED["webhook"]["after"]
    stored, record = json.loads(annotations_of(job)[RESIZED_ANNOTATION]), record_of(KINDS["Job"], job)
    assert len(stored["edits"]) == 5
    assert differences(stored, record.model_dump(mode="json")) == []


def written_parts(documents):
    """Picks all that a command may write. Pods count by their sizes alone, since undo may replace them."""
    parts = {"pods": [pod_resources(each) for each in documents if each["kind"] == "Pod"]}
    for document in (each for each in documents if each["kind"] != "Pod"):
        metadata = document["metadata"]
        content = (document.get("spec"), document.get("data"))
        parts[document["kind"], metadata["name"]] = (
            metadata.get("labels"),
            annotations_of(document),
            content,
        )
    return parts


class Replay(Site):
    """A simulated cluster in the state that the release left, some time after it did."""

    def __init__(self, rig, recording, later):
        super().__init__(rig)
        self._recording = recording
        self.api.skip((datetime.fromisoformat(recording["at"]) - self.api.now()).total_seconds())
        for node in (each for each in recording["before"] if each["kind"] == "Node"):
            self.api.create(node)
        self.start()  # the MIG manager counts the cards while they are whole
        others = [each for each in recording["after"] if each["kind"] != "Pod"]
        for document in sorted(others, key=lambda each: each["kind"] == "Node"):
            self._put(document)
            self.api.play()  # a pod takes its place before its node is cordoned
        self._run_pods([each for each in recording["after"] if each["kind"] == "Pod"])
        self.api.skip(later.total_seconds())

    def _put(self, document):
        if self.api.find(document):
            self.api.delete(document)
        self.api.create(document)
        if document["kind"] == "Node":
            self.manager.seen[document["metadata"]["name"]] = document["metadata"]["labels"][CONFIG]

    def _run_pods(self, recorded):
        """Lets the controllers make the pods. One that was resized, or waited for, gets its size and uid."""
        self.rig.kubelet.wait_until_ready(1 if recorded else 0)
        steps = [step for each in self._recording["after"] for step in read_journal(each).steps]
        if recorded and all(step.in_place for step in steps):
            (pod,), (old,) = self.api.list("Pod"), recorded
            change = {"metadata": {"uid": old["metadata"]["uid"]}}
            self.api.patch(pod, change | {"spec": {"containers": old["spec"]["containers"]}})
        self.api.play()

    def now_and_before(self):
        kinds = ("ClusterPolicy", "Node", "ResourceQuota", "ClusterQueue", "Deployment", "Job", "Pod")
        live = [each for kind in kinds for each in self.api.list(kind)]
        live += self.api.list("ConfigMap", NAMESPACE)
        return written_parts(live), written_parts(self._recording["before"])


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def make(name, later=timedelta(minutes=1)):
            recording, api = RECORDED[name], SimulatedCluster()
            owners = (each for each in recording["after"] if each["kind"] in ("Deployment", "Job"))
            namespace = next((each["metadata"]["namespace"] for each in owners), "released")
            api.create_namespace(namespace)
            made = Replay(Rig(api, namespace, stack, tmp_path, monkeypatch), recording, later)
            stack.callback(lambda: made.manager.harms == [] or pytest.fail(str(made.manager.harms)))
            return made

        yield make


@pytest.mark.parametrize("later", [timedelta(minutes=1), timedelta(days=90)], ids=["at once", "long after"])
@pytest.mark.parametrize("name", [*OF_WORKLOADS, *OF_PLANS])
def test_undo_puts_back_all_that_the_release_changed(replay, name, later):
    site = replay(name, later)
    live, before = site.now_and_before()
    assert live != before
    ok(site.rig.undo("web", "--yes") if name in OF_WORKLOADS else site.undo("--yes"))
    live, before = site.now_and_before()
    assert live == before


@pytest.mark.parametrize("name", ["draining", "labelled"])
def test_a_node_that_the_release_left_half_way_is_finished(replay, name):
    site = replay(name)
    assert ok(site.apply(site.plan(["a"]), "--yes")).states["a"] == "done"
    assert site.nodes() == {"a": (LAYOUT, False)}


def test_a_node_that_the_release_was_restoring_is_restored_before_it_is_tried_again(replay):
    """That release stored no failures, so there is none to back off from."""
    site = replay("restoring")
    fails(site.apply(site.plan(["a"]), "--yes"), "mig-manager-failed")
    assert site.nodes() == {"a": ("all-disabled", False)}
    ok(site.apply(site.plan(["a"]), "--yes"))
    assert site.nodes() == {"a": (LAYOUT, False)}


def test_a_node_waits_until_the_deadline_that_the_release_set(replay):
    site = replay("waiting", timedelta(hours=11))
    assert ok(site.apply(site.plan(["a"]), "--yes")).states["a"] == "waiting"
    assert site.nodes() == {"a": ("all-disabled", True)}
    site.api.skip(3600)
    fails(site.apply(site.plan(["a"]), "--yes"), "batch-work")
    assert site.nodes() == {"a": ("all-disabled", False)}


def test_a_node_is_not_cordoned_again_for_the_work_that_outlasted_the_releases_wait(replay):
    site = replay("outlasted")
    fails(site.apply(site.plan(["a"]), "--yes"), "batch-work")
    assert site.nodes() == {"a": ("all-disabled", False)}
    site.rig.kubelet.fate = lambda pod: kubelet.SUCCEEDED
    site.rig.kubelet.wait_until_ready(0)
    ok(site.apply(site.plan(["a"]), "--yes"))
    assert site.nodes() == {"a": (LAYOUT, False)}
