"""A change is done when its effect is seen. One that does not hold is rolled back, and remembered."""

import itertools

import pytest

from models.errors import RightsizerError
from models.quantities import GIB
from recommender.applying.writer import Writer
from tests.recommender.applying.rig import OPT_IN, SLICE, STOPS_FIRST, WHOLE, fails, ok, on_servers, shrunk
from tests.recommender.applying.simulated import Refused, is_ready
from tests.scenarios import manifests
from tests.servers import kubelet
from tests.servers.control_plane import rule
from tests.servers.pollers import Poller

IMAGE = "/spec/template/spec/containers/0/image"
HOUR = 3600


def container_of(document):
    return document["spec"].get("template", document)["spec"]["containers"][0]


def test_a_status_update_at_the_last_moment_is_retried(rig):
    web = rig.service(replicas=0)
    counts = iter((1, 2))
    rig.before_write = lambda *_: (n := next(counts, 0)) and rig.api.patch_status(web, {"collisionCount": n})
    assert ok(rig.apply(rig.report(web), "web", "--yes")).states == {"web": "done"}
    assert rig.resources(web)["requests"]["cpu"] == "500m"


@on_servers
def test_endless_conflicts_fail_and_a_rerun_finishes(rig):
    web = rig.service(replicas=0)
    report, counts = rig.report(web), itertools.count(1)
    rig.before_write = lambda *_: rig.api.patch_status(web, {"collisionCount": next(counts)})
    fails(rig.apply(report, "web", "--yes"), "conflict")
    assert rig.is_as(web)
    rig.before_write = lambda *_: None
    ok(rig.apply(report, "web", "--yes"))
    assert rig.resources(web)["requests"]["cpu"] == "500m"


def test_an_edit_at_the_last_moment_wins(rig):
    web = rig.service(replicas=0)
    rig.before_write = lambda *_: rig.api.patch(web, [{"op": "replace", "path": IMAGE, "value": "theirs"}])
    fails(rig.apply(rig.report(web), "web", "--yes"), "changed-since-report")
    assert not rig.writes


def test_a_403_on_one_workload_spares_the_rest_and_a_rerun_finishes(rig):
    first, second = (rig.service(name, replicas=0) for name in ("first", "second"))
    only_second = rule("patch", "deployments.apps")[0] | {"resourceNames": ["second"]}
    account = rig.api.service_account(
        rig.namespace, [rule("get", "deployments.apps"), rule("list", "pods"), only_second]
    )
    report = rig.report(first, second)
    result = fails(rig.apply(report, "first", "second", "--yes", account=account))
    assert (
        result.states == {"first": "forbidden", "second": "done"} and "No Event was recorded" in result.stderr
    )
    assert ok(rig.apply(report, "first", "second", "--yes")).states == {
        "first": "done",
        "second": "nothing-to-do",
    }


def check_rollback(rig, maker, fate, code):
    rig.node()
    web, later = rig.service(maker=maker), rig.service("later", replicas=0)
    rig.doom(fate)
    result = fails(rig.apply(rig.report(web, later), "web", "later", "--yes"))
    assert result.states == {"web": code, "later": "done"} and result.outcomes["web"]["phase"] == "reverted"
    assert rig.has_spec_of(web) and [shrunk(pod) for pod in rig.pods()] == [False]
    journal = rig.journal(web)
    assert (journal.steps, journal.work, journal.failures["resize"].code) == ((), None, code)
    assert rig.reasons() == ["Rightsized", "Rightsized", "RolledBack"]


@pytest.mark.parametrize("maker", [manifests.deployment, manifests.statefulset])
@pytest.mark.parametrize(
    ("fate", "code"),
    [
        (kubelet.UNREADY, "timed-out"),
        (kubelet.CRASH_LOOPING, "crash-looping"),
        (kubelet.OOM_KILLED, "oom-killed"),
    ],
)
def test_a_failed_rollout_is_rolled_back_and_holds_up_no_other(rig, maker, fate, code):
    check_rollback(rig, maker, fate, code)


@on_servers
@pytest.mark.parametrize("maker", [manifests.deployment, manifests.statefulset, manifests.daemonset])
def test_the_real_controllers_come_back_from_a_failed_rollout(rig, maker):
    check_rollback(rig, maker, kubelet.OOM_KILLED, "oom-killed")


def test_a_failure_backs_off_for_longer_each_time_and_a_success_forgets_it(rig):
    rig.node()
    web = rig.service(annotations=OPT_IN)
    rig.doom(kubelet.OOM_KILLED)

    def after(hours, *flags):
        rig.clock.skip(hours * HOUR)
        return rig.apply(rig.report(web), "--yes", *flags).states["web"]

    tries = [after(hours) for hours in (0, 24, 24, 48, 25)]
    assert tries == ["oom-killed", "backing-off", "oom-killed", "backing-off", "oom-killed"]
    assert ok(rig.apply(rig.report(web))).outcomes["web"]["retry_at"]
    rig.doom(kubelet.READY)
    assert after(0, "--allow-retry") == "done" and not rig.journal(web).failures


def test_more_memory_does_not_wait_for_the_back_off_from_less(rig):
    rig.node()
    web = rig.service()
    rig.doom(kubelet.OOM_KILLED)
    fails(rig.apply(rig.report(web), "web", "--yes"), "oom-killed")
    assert ok(rig.apply(rig.report(rig.entry(web, memory_limit_bytes=16 * GIB)), "web", "--yes")).states == {
        "web": "done"
    }


def test_a_pod_that_is_ready_and_then_killed_is_caught_while_it_settles(rig):
    rig.node()
    web, start = rig.service(), rig.clock.now()
    rig.kubelet.fate = lambda pod: (
        kubelet.OOM_KILLED if shrunk(pod) and (rig.clock.now() - start).seconds > 40 else kubelet.READY
    )
    fails(rig.apply(rig.report(web), "web", "--yes", "--settle", 60), "oom-killed")
    assert rig.has_spec_of(web)


def test_a_slow_rollout_gets_new_time_with_each_pod(rig):
    rig.node()
    web, seen = rig.service(replicas=3), {}

    def slow(pod):
        waited = rig.clock.now() - seen.setdefault(pod["metadata"]["uid"], rig.clock.now())
        return kubelet.UNREADY if shrunk(pod) and waited.seconds < 45 else kubelet.READY

    rig.kubelet.fate = slow
    assert ok(rig.apply(rig.report(web), "web", "--yes", "--wait-timeout", 60)).states == {"web": "done"}


def test_a_rollback_returns_to_the_last_good_size_and_undo_to_the_first(rig):
    rig.node()
    web = rig.service()
    ok(rig.apply(rig.report(rig.entry(web, cpu_request_cores=2)), "web", "--yes"))
    rig.doom(kubelet.CRASH_LOOPING)
    fails(rig.apply(rig.report(web), "web", "--yes"), "crash-looping")
    assert rig.resources(web)["requests"] == {"cpu": "2", "memory": "8Gi"}
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)


@pytest.mark.parametrize(("hours", "state", "kept"), [(4, "oom-killed", False), (30, None, True)])
def test_the_next_run_sees_through_what_no_wait_left_unless_that_is_long_ago(rig, hours, state, kept):
    rig.node()
    web, other = rig.service(), rig.service("other", replicas=0)
    rig.doom(kubelet.OOM_KILLED)
    assert ok(rig.apply(rig.report(web), "web", "--yes", "--no-wait")).outcomes["web"]["waits_for"]
    rig.api.wait_for(lambda: len(rig.pods()) == 2)
    rig.clock.skip(hours * HOUR)
    assert rig.apply(rig.report(other), "--yes").states.get("web") == state
    assert rig.has_spec_of(web) != kept


@pytest.mark.parametrize(("fate", "state"), [(kubelet.READY, "done"), (kubelet.UNREADY, "timed-out")])
def test_with_a_new_image_from_its_owner_the_size_must_still_be_seen_to_run(rig, fate, state):
    rig.node()
    web = rig.service()
    report = rig.report(web)
    ok(rig.apply(report, "web", "--yes", "--no-wait"))
    rig.api.patch(web, [{"op": "replace", "path": IMAGE, "value": "theirs"}])
    rig.doom(fate)
    assert rig.apply(report, "web", "--yes").states == {"web": state}
    (pod,) = rig.pods()
    assert pod["spec"]["containers"][0]["image"] == "theirs" and shrunk(pod) == (state == "done")


@pytest.mark.parametrize(
    ("theirs", "state"), [({"memory": "6Gi"}, "done"), ({"memory": "6Gi", "cpu": "3"}, "conflict")]
)
def test_a_size_that_its_owner_sets_during_the_rollout_stays_and_is_no_failure(rig, theirs, state):
    rig.node()
    web = rig.service()
    resources = {"requests": {"cpu": "500m"} | theirs, "limits": {"memory": "6Gi"}}
    edit = [{"op": "replace", "path": IMAGE.replace("image", "resources"), "value": resources}]
    rig.before_write = lambda _, path: path.endswith("/events") and rig.api.patch(web, edit)
    assert rig.apply(rig.report(web), "web", "--yes").states == {"web": state}
    assert rig.resources(web) == resources and not (rig.journal(web).failures or rig.journal(web).work)


@on_servers
def test_a_service_that_a_policy_leaves_with_no_pod_is_rolled_back_long_before_its_deadline(rig):
    rig.node()
    web = rig.service(spec=STOPS_FIRST)
    limit = {"limits": [{"type": "Container", "min": {"cpu": "1"}}]}
    report = rig.report(web)
    rig.before_write = lambda *_: (
        rig.api.list("LimitRange", rig.namespace) or rig.custom("LimitRange", "late", limit)
    )
    ok(rig.apply(report, "web", "--yes", "--no-wait"))
    rig.api.wait_for(lambda: "ReplicaFailure" in str(rig.api.get(web)["status"]))
    rig.clock.skip(15)
    fails(rig.apply(report, "web", "--yes"), "not-admitted")
    assert rig.has_spec_of(web) and [is_ready(pod) for pod in rig.pods()] == [True]


@pytest.fixture
def crashed(rig):
    """A StatefulSet whose disruption budget lets none of its pods be evicted, since all have crashed."""
    rig.node()
    web = rig.service(maker=manifests.statefulset, replicas=2)
    rig.budget(maxUnavailable=1)
    ok(rig.apply(rig.report(web), "web", "--yes"))
    rig.doom(kubelet.OOM_KILLED)
    rig.api.wait_for(
        lambda: rig.api.get("PodDisruptionBudget", "web", rig.namespace)["status"]["currentHealthy"] == 0
    )
    return web


@on_servers
def test_crashed_pods_are_replaced_although_their_budget_is_used_up(rig, crashed):
    assert ok(rig.undo("web", "--yes")).states == {"web": "done"}
    assert [is_ready(pod) and not shrunk(pod) for pod in rig.pods()] == [True, True]


def test_an_undo_that_cannot_replace_a_crashed_pod_stays_open_for_a_run_that_can(rig, crashed):
    rules = [rule("get list patch create", "pods pods/eviction events *.apps poddisruptionbudgets.policy")]
    result = fails(
        rig.undo("web", "--yes", account=rig.api.service_account(rig.namespace, rules)), "timed-out"
    )
    assert "kubectl delete pod" in result.outcomes["web"]["message"] and all(map(shrunk, rig.pods()))
    rig.clock.skip(3600)
    assert ok(rig.undo("web", "--yes")).states == {"web": "done"}
    assert rig.is_as(crashed) and [shrunk(pod) for pod in rig.pods()] == [False, False]


def test_the_pods_that_a_partition_leaves_out_are_named(rig):
    rig.node()
    spec = {"updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 2}}}
    web = rig.service(maker=manifests.statefulset, replicas=3, spec=spec)
    assert "keeps 2 pods" in ok(rig.apply(rig.report(web), "web")).outcomes["web"]["notes"][0]


@on_servers
def test_what_its_owner_has_rolled_back_is_applied_again_only_by_name(rig):
    rig.node()
    web = rig.service(annotations=OPT_IN)
    ok(rig.apply(rig.report(web), "--yes"))
    ok(rig.undo("web", "--yes"))
    assert ok(rig.apply(rig.report(web), "--yes")).states == {"web": "done"}
    rollout_undo = [
        {"op": "replace", "path": "/spec/template", "value": web["spec"]["template"]},
        {"op": "remove", "path": "/metadata/annotations/gpu-rightsizer~1undo"},
    ]
    rig.api.patch(web, rollout_undo)
    rig.api.wait_for(lambda: rig.steady(web))
    assert ok(rig.apply(rig.report(web), "--yes")).states == {"web": "reverted-by-others"}
    assert ok(rig.apply(rig.report(web), "web", "--yes")).states == {"web": "done"}


@pytest.mark.parametrize(
    ("rewrite", "code"),
    [
        (lambda spec: spec["resources"]["limits"].update(WHOLE), "wrong-size"),
        (lambda spec: spec["resources"]["limits"].update(memory="1Gi"), "wrong-size"),
        (lambda spec: spec.update(image="example.invalid/app:1-cpu"), "wrong-image"),
    ],
)
def test_a_ready_pod_that_is_not_what_was_meant_is_rolled_back(rig, rewrite, code):
    rig.node(mig=[{"1g.5gb": 7}, {}, {}])
    web = rig.service(gpu=WHOLE)
    rig.api.admit = lambda new: (
        new.get("kind") == "Pod" and SLICE.resource in str(new["spec"]) and rewrite(container_of(new))
    )
    report = rig.report(rig.entry(web, gpu=SLICE, memory_limit_bytes=16 * GIB))
    assert fails(rig.apply(report, "web", "--yes"), code).outcomes["web"]["phase"] == "reverted"
    assert rig.has_spec_of(web)


@pytest.mark.parametrize("flags", [(), ("--yes",)])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda new: container_of(new)["resources"]["limits"].update(WHOLE),  # as a hardware profile does
        lambda new: container_of(new)["resources"]["limits"].pop(SLICE.resource),
        lambda new: container_of(new).update(image="other"),
        lambda new: new["metadata"].pop("annotations"),
    ],
)
def test_nothing_is_written_that_a_dry_run_returns_altered(rig, rewrite, flags):
    rig.node(mig=[{"1g.5gb": 7}, {}])
    web = rig.service(gpu=WHOLE)
    rig.api.admit = lambda new: new.get("kind") == "Deployment" and rewrite(new)
    fails(rig.apply(rig.report(rig.entry(web, gpu=SLICE)), "web", *flags), "not-as-meant")
    assert not rig.writes


def test_respelling_and_a_sidecar_are_no_alteration(rig):
    web = rig.service(replicas=0)

    def harmless(new):
        if new.get("kind") == "Deployment":
            container_of(new)["resources"]["limits"]["memory"] = "2048Mi"
            new["spec"]["template"]["spec"]["containers"].insert(0, manifests.container("proxy"))

    rig.api.admit = harmless
    assert ok(rig.apply(rig.report(web), "web", "--yes")).states == {"web": "done"}


@on_servers
def test_a_field_that_the_schema_would_drop_is_an_error(rig):
    stop = 'stop = { path = ["spec", "pause"], value = true }'
    schema = {
        "type": "object",
        "properties": {"spec": {"type": "object", "properties": {"size": {"type": "string"}}}},
    }
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": "Lab", "plural": "labs"}
    spec = {"group": "example.org", "scope": "Namespaced", "names": names, "versions": [version]}
    crd = rig.api.create(manifests.custom("CustomResourceDefinition", None, "labs.example.org", spec))
    rig.api.install_crd("Lab", "example.org/v1")
    due = {"gpu-rightsizer/stop-idle-after": "8h", "gpu-rightsizer/stop-at": f"{rig.clock.now():%Y-%m-%d}"}
    lab = rig.custom("Lab", "lab", {"size": "s"}, api_version="example.org/v1", annotations=due)
    (rig.folder / "kinds.toml").write_text(f'[[kinds]]\nkind = "Lab"\ngroup = "example.org"\n{stop}\n')
    result = rig.reclaim(rig.report(rig.idle(lab)), "--yes", "--config", "kinds.toml")
    assert "unknown field" in fails(result, "error").stderr and not rig.writes
    rig.api.delete(crd)


def test_a_revert_by_gitops_is_not_fought(rig):
    rig.node()
    web = rig.service(labels={"argocd.argoproj.io/instance": "a"})
    sync = [{"op": "replace", "path": "/spec", "value": web["spec"]}]
    rig.before_write = lambda _, path: path.endswith("/events") and rig.api.patch(web, sync)
    assert (
        "Argo CD"
        in fails(rig.apply(rig.report(web), "web", "--yes", "--allow-gitops"), "reverted-by-others").stderr
    )
    rig.writes.clear()
    fails(rig.apply(rig.report(web), "web", "--yes", "--allow-gitops"), "reverted-by-others")
    assert not rig.writes
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)


class KServe(Poller):
    """Copies an InferenceService's resources and annotations into its Deployment's template."""

    def __init__(self, rig):
        super().__init__(0)
        self.rig, self.rollouts = rig, 0
        self.model = rig.custom(
            "InferenceService", "model", {"predictor": {"model": {"modelFormat": {"name": "x"}}}}
        )
        labels = {"serving.kserve.io/inferenceservice": "model", "component": "predictor"}
        self.child = rig.service(container="kserve-container", labels=labels, owner=self.model)

    def poll(self):
        api, live = self.rig.api, self.rig.api.get(self.model)
        container = container_of(self.child) | {
            "resources": self.rig.resources(live) or container_of(self.child)["resources"]
        }
        template = {
            "metadata": self.child["spec"]["template"]["metadata"],
            "spec": {"containers": [container]},
        }
        if annotations := live["metadata"].get("annotations"):
            template["metadata"] = template["metadata"] | {"annotations": annotations}
        if api.get(self.child)["spec"]["template"] != template:
            self.rollouts += 1
            api.patch(self.child, [{"op": "replace", "path": "/spec/template", "value": template}])


@pytest.mark.parametrize(
    ("fate", "state", "rollouts"), [(kubelet.READY, "done", 1), (kubelet.OOM_KILLED, "oom-killed", 2)]
)
def test_kserve_is_watched_and_its_journal_restarts_nothing(rig, fate, state, rollouts):
    rig.node()
    kserve = rig.play(KServe(rig))
    report = rig.report(kserve.model)
    rig.doom(fate)
    assert rig.apply(report, "model", "--yes").states == {"model": state}
    again = "nothing-to-do" if state == "done" else "backing-off"
    assert rig.apply(report, "model", "--yes").states == {"model": again}
    rig.api.play()
    assert kserve.rollouts == rollouts and {shrunk(pod) for pod in rig.pods()} == {state == "done"}
    ok(rig.undo("model", "--yes"))
    assert kserve.rollouts == 2 and rig.has_spec_of(kserve.model) and not any(map(shrunk, rig.pods()))


def test_a_pod_that_is_stopping_on_the_spare_gpu_is_waited_for(rig):
    rig.node()
    web = rig.service(gpu=WHOLE)
    leaving = rig.api.create(manifests.pod(rig.namespace, "leaving", node="gpu-0", limits=WHOLE))
    rig.api.request("POST", f"{rig.api.path(leaving)}/eviction")
    assert ok(rig.apply(rig.report(web), "web", "--yes")).states == {"web": "done"}


def test_losing_sight_of_a_rollout_is_said_and_a_rerun_takes_it_up(rig, monkeypatch):
    rig.node()
    web, get = rig.service(), Writer.get
    report = rig.report(web)
    rig.doom(kubelet.OOM_KILLED)

    def outage(client, path, **query):
        if rig.writes:
            raise RightsizerError("Cannot reach the server.")
        return get(client, path, **query)

    with monkeypatch.context() as patched:
        patched.setattr(Writer, "get", outage)
        assert "recommend undo" in fails(rig.apply(report, "web", "--yes"), "error").outcomes["web"]["fix"]
    fails(rig.apply(report, "web", "--yes"), "oom-killed")
    assert rig.has_spec_of(web)


def test_a_busy_server_is_asked_again(rig):
    web, busy = rig.service(replicas=0), iter((True, True))

    def throttle(new):
        if new.get("kind") == "Deployment" and next(busy, False):
            raise Refused(429, "slow down")

    rig.api.admit = throttle
    assert ok(rig.apply(rig.report(web), "web", "--yes")).states == {"web": "done"}
