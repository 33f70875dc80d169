"""A job under Kueue is stopped by its Workload, and its owner can have it queued again."""

import gzip
import json
import shlex

import pytest

from collectors.cluster import read_view
from collectors.kube.groups import Groups, LiveReader
from models.actions.view import View
from models.actions.workloads import find_workload
from models.devices.catalog import load_catalog
from models.kube.admission import Constraints
from recommender.cli import acting
from tests.recommender.applying.rig import KINDS, RECORD, WHOLE, fails, ok
from tests.recommender.applying.test_stops import OPTS_IN, STOP_AT, annotations, due
from tests.scenarios import manifests, queues
from tests.servers.control_plane import rule
from tests.servers.kueue import QUEUE, Kueue

REQUEUE, STOPPED = "gpu-rightsizer/requeue", "gpu-rightsizer/stopped"
OWNER = [
    rule("get list patch", "jobs.batch"),
    rule("get list", "namespaces pods services workloads.kueue.x-k8s.io poddisruptionbudgets.policy"),
]


class Queue:
    """A queue of one card, with an idle job on it."""

    def __init__(self, rig):
        self.rig, self.api = rig, rig.api
        rig.node(gpus=1)
        rig.api.create(queues.holder("ClusterQueue", "main", {"any": WHOLE}))
        rig.api.create(queues.local_queue(rig.namespace, "main"))
        self.kueue = rig.play(Kueue(rig.api, rig.namespace))
        self.job = self.submit("idle")
        self.wait_until_runs("idle")

    def submit(self, name):
        options = {"labels": {QUEUE: "main", "app": name}, "limits": WHOLE, "annotations": OPTS_IN}
        return self.api.create(manifests.job(self.rig.namespace, name, suspend=True, **options))

    def wait_until_runs(self, name):
        self.rig.kubelet.wait_until_ready(1, labelSelector=f"app={name}")

    @property
    def workload(self):
        return self.kueue.workload_of(self.job)

    @property
    def active(self):
        return self.workload["spec"]["active"]

    def stop(self):
        assert ok(self.rig.reclaim(due(self.rig, self.job), "--yes")).states == {"idle": "done"}

    def next_run(self, *flags):
        """Runs `reclaim` on a report that has nothing on the job."""
        return ok(self.rig.reclaim(self.rig.report(all_namespaces=True), *flags)).states

    def is_clean(self):
        return (
            annotations(self.rig, self.job) == OPTS_IN and STOPPED not in self.workload["metadata"]["labels"]
        )


@pytest.fixture
def queue(rig):
    return Queue(rig)


@pytest.fixture
def real_schema(plane, shared_data):
    crds = json.loads(gzip.decompress((shared_data / "crds.json.gz").read_bytes()))
    (crd,) = (each for each in crds if each["metadata"]["name"] == "workloads.kueue.x-k8s.io")
    version = next(each for each in crd["spec"]["versions"] if each["name"] == "v1beta2")
    plane.patch(crd, {"spec": {"versions": [version | {"storage": True}]}})


def test_on_real_servers_the_next_job_gets_the_card_and_the_owner_requeues(real_schema, rig):
    queue = Queue(rig)
    waiting = queue.submit("next")
    queue.stop()
    queue.wait_until_runs("next")
    owner = rig.api.service_account(rig.namespace, OWNER)
    assert ok(rig.undo("idle", "--yes", account=owner)).states == {"idle": "verifying"}
    assert not queue.active
    assert queue.next_run("--yes") == {"idle": "done"} and queue.is_clean()
    rig.api.delete(waiting)
    queue.wait_until_runs("idle")


def test_undo_says_that_it_is_queued_again(rig, queue):
    queue.stop()
    assert not queue.active and not rig.pods("idle") and STOP_AT not in annotations(rig, queue.job)
    ok(rig.undo("idle"))
    assert not queue.active
    assert "queued again" in ok(rig.undo("idle", "--yes")).outcomes["idle"]["message"]
    assert queue.is_clean()
    queue.wait_until_runs("idle")


def test_the_line_in_the_event_requeues_it_and_nothing_else_does(rig, queue):
    queue.stop()
    assert queue.next_run("--yes") == {}
    (said,) = (each["message"] for each in rig.api.list("Event") if each["reason"] == "StoppedIdle")
    *_, target, annotation, _ = shlex.split(said.rpartition(": ")[2])
    assert target == "jobs.batch/idle"
    rig.api.patch(queue.job, {"metadata": {"annotations": dict([annotation.split("=")])}})
    assert queue.next_run() == {"idle": "proposed"} and not queue.active
    assert queue.next_run("--yes") == {"idle": "done"} and queue.active and queue.is_clean()


def test_a_request_from_before_the_stop_does_not_take_it_back(rig, queue):
    rig.api.patch(queue.job, {"metadata": {"annotations": {REQUEUE: "true"}}})
    queue.stop()
    assert queue.next_run("--yes") == {} and not queue.active


def test_a_tenant_cannot_have_us_reactivate_what_an_admin_deactivated(rig, queue):
    queue.stop()
    record = annotations(rig, queue.job)[RECORD]
    ok(rig.undo("idle", "--yes"))
    rig.api.patch(queue.workload, {"spec": {"active": False}})
    rig.api.patch(queue.job, {"metadata": {"annotations": {RECORD: record, REQUEUE: "true"}}})
    queue.next_run("--yes")
    ok(rig.undo("idle", "--yes"))
    assert not queue.active


def test_a_stopped_job_is_not_resized(rig, queue):
    queue.stop()
    view = View(LiveReader(acting.require_kube(None)), KINDS, load_catalog(), rig.clock.now())
    job = find_workload(view, KINDS["Job"], rig.namespace, "idle")
    assert [why.code for why in job.situation().objections("edit")] == ["queued"]


def test_an_admins_reactivation_is_cleared_up(rig, queue):
    queue.stop()
    rig.api.patch(queue.workload, {"spec": {"active": True}})
    assert queue.next_run("--yes") == {"idle": "done"} and queue.is_clean()


@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_kill_after_any_write_of_a_stop_or_a_requeue_is_made_good(rig, queue, writes):
    def killed_once(command):
        rig.writes.clear()
        rig.kill_after = lambda made: len(made) == writes
        assert command().code == -9
        rig.kill_after = None
        return ok(command())

    report = due(rig, queue.job)
    assert killed_once(lambda: rig.reclaim(report, "--yes")).states == {"idle": "done"}
    assert not queue.active and not rig.pods("idle")
    rig.api.patch(queue.job, {"metadata": {"annotations": {REQUEUE: "true"}}})
    killed_once(lambda: rig.reclaim(report, "--yes"))
    assert queue.active and queue.is_clean()


def test_use_after_a_kill_between_the_two_requests_cancels_the_stop(rig, queue):
    report = due(rig, queue.job)
    rig.kill_after = lambda made: True
    assert rig.reclaim(report, "--yes").code == -9
    rig.kill_after = None
    assert ok(rig.reclaim(rig.report(rig.idle(queue.job, hours=0)), "--yes")).states == {"idle": "in-use"}
    assert queue.active and queue.is_clean()


def test_a_stop_that_kueue_does_not_follow_is_taken_back(rig, queue):
    report = due(rig, queue.job)
    rig.api.players.remove(queue.kueue)
    assert ok(rig.reclaim(report, "--yes")).states == {"idle": "verifying"}
    rig.clock.skip(600)
    fails(rig.reclaim(report, "--yes"), "timed-out")
    assert queue.active and rig.pods("idle")
    queue.next_run("--yes")
    assert STOPPED not in queue.workload["metadata"]["labels"]
    assert ok(rig.reclaim(report, "--yes")).states == {"idle": "backing-off"}


def test_an_account_that_may_not_patch_workloads_changes_nothing(rig, queue):
    report, account = due(rig, queue.job), rig.api.service_account(rig.namespace, OWNER)
    fails(rig.reclaim(report, "--yes", account=account), "forbidden")
    assert queue.active and RECORD not in annotations(rig, queue.job)


@pytest.mark.parametrize("code", [None, "queued"])
def test_the_report_agrees_with_the_engine(rig, queue, code):
    if code:
        rig.api.delete(queue.workload)
    view = read_view(Groups(acting.require_kube(None)), rig.namespace, KINDS, Constraints())
    pods = [("Pod", pod["metadata"]["name"]) for pod in rig.pods("idle")]
    assert view.protections(("Job", "idle"), pods)[0].get("stop") == code
    assert ok(rig.reclaim(rig.report(rig.idle(queue.job)), "--yes")).outcomes["idle"]["code"] == code
