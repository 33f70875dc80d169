"""After a conflict, a 403, a rollout that fails or a kill, nothing is lost and a rerun finishes the job."""

import itertools
import threading

import pytest

from models.errors import RightsizerError
from recommender.applying.writer import Writer
from tests.recommender.applying.rig import OPT_IN, WHOLE, fails, ok, shrunk
from tests.scenarios import manifests
from tests.servers import kubelet
from tests.servers.control_plane import rule

IMAGE = "/spec/template/spec/containers/0/image"


def doom(rig, fate):
    rig.kubelet.fate = lambda pod: fate if shrunk(pod) else kubelet.READY


def test_a_status_update_at_the_last_moment_is_retried(rig):
    web = rig.service(replicas=0)
    counts = iter((1, 2))
    rig.before_write = lambda *_: (n := next(counts, 0)) and rig.api.patch_status(web, {"collisionCount": n})
    ok(rig.apply(rig.report(web), "web", "--yes"))
    assert rig.resources(web)["requests"]["cpu"] == "500m"


def test_endless_conflicts_fail_and_a_rerun_finishes(rig):
    web = rig.service(replicas=0)
    report, counts = rig.report(web), itertools.count(1)
    rig.before_write = lambda *_: rig.api.patch_status(web, {"collisionCount": next(counts)})
    fails(rig.apply(report, "web", "--yes"), "Conflict")
    assert rig.is_as(web)
    rig.before_write = lambda *_: None
    ok(rig.apply(report, "web", "--yes"))
    assert rig.resources(web)["requests"]["cpu"] == "500m"


def test_an_edit_at_the_last_moment_wins(rig):
    web = rig.service(replicas=0)
    rig.before_write = lambda *_: rig.api.patch(web, [{"op": "replace", "path": IMAGE, "value": "theirs"}])
    fails(rig.apply(rig.report(web), "web", "--yes"), "changed since the report")
    assert not rig.writes


def test_a_403_on_one_workload_spares_the_rest_and_a_rerun_finishes(rig):
    first, second = (rig.service(name, replicas=0, annotations=OPT_IN) for name in ("first", "second"))
    only_second = rule("patch", "deployments.apps")[0] | {"resourceNames": ["second"]}
    reading = [rule("get", "deployments.apps"), rule("list", "pods")]
    account = rig.api.service_account(rig.namespace, [*reading, only_second])
    report = rig.report(first, second)
    fails(rig.apply(report, "--yes", account=account), "403", "first", "No Event was recorded")
    assert (rig.is_as(first), rig.is_as(second)) == (True, False)
    assert "1 changed, 1 with no change" in ok(rig.apply(report, "--yes")).stdout


@pytest.mark.parametrize(
    ("maker", "fate", "phrase"),
    [
        (manifests.deployment, kubelet.UNREADY, "timed out"),
        (manifests.deployment, kubelet.CRASH_LOOPING, "crash loop"),
        (manifests.deployment, kubelet.OOM_KILLED, "OOM-killed"),
        (manifests.statefulset, kubelet.OOM_KILLED, "OOM-killed"),
        (manifests.daemonset, kubelet.CRASH_LOOPING, "crash loop"),
    ],
)
def test_a_failed_rollout_is_rolled_back_and_a_rerun_finishes(rig, maker, fate, phrase):
    rig.node()
    web, later = rig.service(maker=maker), rig.service("later", replicas=0)
    report = rig.report(web, later)
    doom(rig, fate)
    patience = 2 if fate == kubelet.UNREADY else 60
    result = rig.apply(report, "web", "later", "--yes", "--wait-timeout", patience)
    assert "1 more not tried" in fails(result, "Rolled back", phrase).stdout
    assert rig.is_as(web)
    assert rig.is_as(later)
    rig.api.wait_for(lambda: [shrunk(pod) for pod in rig.pods()] == [False], "the old pod")
    assert rig.reasons() == ["Rightsized", "RolledBack"]
    doom(rig, kubelet.READY)
    ok(rig.apply(report, "web", "later", "--yes"))
    assert [shrunk(pod) for pod in rig.pods()] == [True]


def test_a_pod_that_is_ready_and_then_killed_is_caught_while_it_settles(rig):
    rig.node()
    web = rig.service()
    rig.kubelet.fate = lambda pod: (
        kubelet.OOM_KILLED if shrunk(pod) and len(rig.api.list("Pod", rig.namespace)) == 1 else kubelet.READY
    )
    fails(rig.apply(rig.report(web), "web", "--yes", "--settle", 60), "OOM-killed")
    assert rig.is_as(web)


def test_a_rollback_returns_to_the_last_good_size_and_undo_to_the_first(rig):
    rig.node()
    web = rig.service()
    ok(rig.apply(rig.report(rig.entry(web, cpu_request_cores=2)), "web", "--yes"))
    doom(rig, kubelet.CRASH_LOOPING)
    fails(rig.apply(rig.report(web), "web", "--yes"), "Rolled back")
    assert rig.resources(web)["requests"] == {"cpu": "2", "memory": "8Gi"}
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)


def test_a_revert_by_gitops_stops_the_run_and_later_ones(rig):
    rig.node()
    web, later = rig.service(labels={"argocd.argoproj.io/instance": "a"}), rig.service("later", replicas=0)
    report, sync = rig.report(web, later), [{"op": "replace", "path": "/spec", "value": web["spec"]}]
    rig.before_write = lambda _, path: path.endswith("/events") and rig.api.patch(web, sync)
    fails(rig.apply(report, "web", "later", "--yes", "--allow-gitops"), "Argo CD reverted", "recommend patch")
    assert rig.is_as(later)
    fails(rig.apply(rig.report(web), "web", "--yes", "--allow-gitops"), "was reverted by Argo CD")
    assert sum(path.endswith("/web") for _, path in rig.writes) == 1
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)


def test_a_kill_after_any_write_is_finished_by_a_rerun(rig):
    rig.node()
    both = [rig.service(name, annotations=OPT_IN) for name in ("a", "b")]
    report = rig.report(*both)
    ok(rig.with_kills(lambda: rig.apply(report, "--yes")))
    assert [path.rpartition("/")[2] for _, path in rig.writes] == ["a", "events", "b", "events"]
    assert all(shrunk(pod) for name in "ab" for pod in rig.pods(name))
    ok(rig.with_kills(lambda: rig.undo("a", "b", "--yes")))
    assert all(map(rig.is_as, both))


def test_a_rerun_takes_up_the_watch_and_undo_frees_a_pod_that_a_killed_rollback_left(rig):
    rig.node()
    web = rig.service(maker=manifests.statefulset)
    report = rig.report(web)
    doom(rig, kubelet.OOM_KILLED)
    rig.kill_after = lambda writes: writes[-1][0] == "PATCH"
    assert rig.apply(report, "web", "--yes").code == -9
    rig.api.wait_for(lambda: any(map(shrunk, rig.pods())))
    assert "Watching it" in rig.apply(report, "web", "--yes").stdout
    assert rig.is_as(web)
    ok(rig.undo("web", "--yes"))
    rig.api.wait_for(lambda: [shrunk(pod) for pod in rig.pods()] == [False], "the old pod")


def test_an_operators_pods_are_watched_too(rig):
    model = rig.custom("InferenceService", "model", {"predictor": {"model": {"modelFormat": {"name": "x"}}}})
    labels = {"serving.kserve.io/inferenceservice": "model", "component": "predictor"}
    rig.node()
    child = rig.service(container="kserve-container", labels=labels, owner=model)
    doom(rig, kubelet.OOM_KILLED)

    def reconcile(_, path):
        resources = rig.resources(model) or child["spec"]["template"]["spec"]["containers"][0]["resources"]
        change = {"op": "add", "path": "/spec/template/spec/containers/0/resources", "value": resources}
        rig.api.patch(child, [change])

    rig.before_write = reconcile
    fails(rig.apply(rig.report(model), "model", "--yes"), "Rolled back", "OOM-killed", "old sizes again")
    assert rig.is_as(model)


def test_a_pod_that_is_stopping_on_the_spare_gpu_is_waited_for(rig):
    rig.node()
    web = rig.service(gpu=WHOLE)
    manifest = manifests.pod(rig.namespace, "leaving", node="gpu-0", limits=WHOLE)
    manifest["metadata"]["finalizers"] = ["example.invalid/slow"]
    leaving = rig.api.create(manifest)
    rig.api.delete(leaving)
    release = threading.Timer(1, rig.api.patch, [leaving, {"metadata": {"finalizers": None}}])
    release.start()
    try:
        ok(rig.apply(rig.report(web), "web", "--yes"))
    finally:
        release.join()


def test_losing_sight_of_a_rollout_ends_the_run_and_a_rerun_takes_it_up(rig, monkeypatch):
    rig.node()
    web, later = rig.service(), rig.service("later", replicas=0)
    report, get = rig.report(web, later), Writer.get
    doom(rig, kubelet.OOM_KILLED)

    def outage(client, path, **query):
        if rig.writes:
            raise RightsizerError("Cannot reach the server.")
        return get(client, path, **query)

    with monkeypatch.context() as patched:
        patched.setattr(Writer, "get", outage)
        fails(rig.apply(report, "web", "later", "--yes"), "not seen through", "recommend undo")
    fails(rig.apply(report, "web", "later", "--yes"), "Rolled back")
    assert rig.is_as(web)
    assert rig.is_as(later)
