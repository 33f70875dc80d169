"""SizeRecommendations on a real API server, from hand-made reports, and read with the real kubectl."""

import json
import re
import subprocess
from datetime import timedelta

import pytest
import yaml

from collectors.kube.connection import KubeAccess, connect
from collectors.kube.groups import LiveReader
from models.actions.view import Options, View
from models.automation import Automation
from models.findings import Finding
from models.kube.owners import Pool, Target
from models.outcomes import Outcome
from models.report import Alternative, FlagValue, IdleObject, NamespaceSummary
from recommender.applying.clock import Clock
from recommender.applying.engine import Engine
from recommender.applying.executor import Executor, LiveExecutor
from recommender.applying.lease import Lease
from recommender.applying.outcomes import outcome_of
from recommender.applying.writer import Writer
from recommender.reconciling.publishing import publish_tasks
from tests.deploy import helm
from tests.models.costs.advice import OPTIONS, WHOLE, at, entry, mig, node, report, size
from tests.scenarios import manifests
from tests.scenarios.cluster import Scene
from tests.scenarios.telemetry import GIB, Gpu, noise
from tests.servers import binaries
from tests.servers.control_plane import rule

KIND, RESOURCE = "SizeRecommendation", "sizerecommendations.gpu-rightsizer.io"
OURS = {"app.kubernetes.io/managed-by": "gpu-rightsizer"}
LARGE, SMALL = size(4, 16, WHOLE), size(1, 4, mig("1g.5gb"))
RBAC = "rbac.authorization.k8s.io"


def publish(account, made, outcomes=(), *, hours_on=0, yes=True, accept=()):
    """Runs the tasks as a pass does, and returns their outcomes."""
    client = Writer(connect(KubeAccess(kubeconfig=str(account.kubeconfig)), {}), dry_run=not yes)
    checker, clock = Writer(client, dry_run=True), Clock()
    executor = (
        LiveExecutor(checker, client, Lease(client, "default", clock), clock) if yes else Executor(checker)
    )
    view = View(
        LiveReader(client),
        OPTIONS.kinds,
        OPTIONS.catalog,
        at(-hours_on),
        Options(policy=Automation(accept=accept)),
    )
    engine = Engine(view, executor, clock)
    engine.advance(publish_tasks(view, made, "performance", outcomes))
    return [outcome_of(step, not yes) for step in engine.results.values()]


def kubectl(account, *arguments):
    command = [binaries.binary("kubectl"), f"--kubeconfig={account.kubeconfig}", *arguments]
    env = {"HOME": str(account.kubeconfig.parent)}
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)


def phases(outcomes):
    return {each.name: each.phase for each in outcomes}


@pytest.fixture
def web(namespace):
    """Makes an entry in the test's namespace, which is advised a slice."""
    return lambda now=LARGE, advised=SMALL, **fields: entry(now, advised, **{"namespace": namespace} | fields)


@pytest.fixture
def stored(control_plane, namespace):
    return lambda: {each["metadata"]["name"]: each for each in control_plane.list(KIND, namespace)}


def idle(web, hours=30, **fields):
    finding = Finding(code="gpu-idle", message=f"It has been idle for {hours} hours.")
    return web(advised=LARGE, busy=0, seen={"gpu_idle_hours": hours}, findings=(finding,), **fields)


def outcome(namespace, code, message="", **fields):
    given = {"action": "resize", "kind": "Deployment", "name": "web", "phase": "refused"} | fields
    return Outcome(namespace=namespace, code=code, message=message, **given)


def test_whoever_has_view_reads_the_size_the_saving_and_the_stop(control_plane, namespace, web):
    api, unmeasured = control_plane, web(name="dark", advised=LARGE, busy=None)
    publish(api, report(web(replicas=2), idle(web, name="nap", stop_at=at(-12)), unmeasured))
    tenant = api.service_account(namespace, name="tenant")
    binding = manifests.custom("RoleBinding", namespace, "tenant") | {
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "view"},
        "subjects": [{"kind": "ServiceAccount", "name": "tenant", "namespace": namespace}],
    }
    api.create(binding)
    api.wait_for(lambda: kubectl(tenant, "get", "pods").returncode == 0)
    assert "Forbidden" in kubectl(tenant, "get", "sizerec").stderr

    role = api.create(tenant_role(automation={"actions": ["publish"]}))
    try:
        table = api.wait_for(lambda: kubectl(tenant, "get", "sizerecommendations").stdout)
        refused = [("delete", "sizerec", "deployment-web"), ("get", "sizerec", "-A")]
        assert all("Forbidden" in kubectl(tenant, *each).stderr for each in refused)
        whole = yaml.safe_load(kubectl(tenant, "get", "sizerec", "deployment-web", "-o", "yaml").stdout)
    finally:
        api.delete(role)

    head, dark, nap, served = (re.split(r"\s{2,}", line.strip()) for line in table.splitlines())
    assert head == ["NAME", "ADVICE", "CURRENT", "ADVISED", "SAVING", "STOPS"]
    assert served[:4] == ["deployment-web", "Change GPU", "1 GPU, 4 CPU, 16Gi", "1g.5gb, 1 CPU, 4Gi"]
    assert re.fullmatch(r"1.7 GPUs, \d+\.\d\d USD/h", served[4]) and len(served) == 5
    assert (nap[1], nap[4][:6], nap[5]) == ("Stop: idle", "1 GPU,", f"{at(-12):%Y-%m-%dT%H:%M:%SZ}")
    assert dark[4] == "unknown"
    (container,) = whole["spec"]["containers"]
    assert container["advised"] == {
        "gpu": "1g.5gb",
        "gpuResource": "nvidia.com/mig-1g.5gb",
        "cpuRequest": "1",
        "memoryRequest": "4Gi",
        "memoryLimit": "4Gi",
    }
    assert (container["current"]["gpu"], container["confidence"]) == ("1 GPU", "high")


def tenant_role(**values):
    return next((each for each in helm.render(**values) if "tenant-view" in each["metadata"]["name"]), None)


def test_the_role_comes_only_with_publish_and_where_the_chart_may_make_one():
    assert tenant_role(automation={"actions": ["resize"]}) is None
    assert tenant_role(automation={"actions": ["publish"]}, rbac={"clusterWide": False}) is None


def test_a_dry_run_stores_nothing(control_plane, web, stored):
    assert phases(publish(control_plane, report(web()), yes=False)) == {"deployment-web": "proposed"}
    assert not stored()


def test_drift_causes_no_write_until_a_day_has_passed_and_a_real_change_does(control_plane, web, stored):
    def later(hours, cores, gpu=SMALL.gpu):
        drifted = web(advised=size(cores, 4, gpu), hours=50 + hours)
        made = report(drifted, idle(web, 30 + hours, name="nap"), web(name="same"))
        return set(phases(publish(control_plane, made, hours_on=hours)))

    assert len(later(0, 1)) == 3
    assert later(5, 1.05) == set()
    assert later(6, 1.5) == {"deployment-web"}
    assert later(7, 1.5, mig("2g.10gb")) == {"deployment-web"}
    assert later(25, 1.5, mig("2g.10gb")) == {"deployment-nap"}
    assert "55 hours" in stored()["deployment-nap"]["spec"]["containers"][0]["findings"][0]["message"]


def test_a_stop_appears_and_goes_at_once(control_plane, web, stored):
    for stop_at in (None, at(-12), None):
        assert len(publish(control_plane, report(idle(web, stop_at=stop_at)))) == 1
        assert ("stops" in stored()["deployment-web"]["spec"]) == bool(stop_at)


def test_a_pool_lists_the_stops_and_refusals_of_its_runs(control_plane, namespace, web, stored):
    runs = (IdleObject(name="tune-b", stop_at=at(-9)), IdleObject(name="tune-c", stop_at=at(-2)))
    pool = Pool(members=("tune-a", "tune-b", "tune-c"))
    made = report(web(kind="Job", name="tune", lifecycle="batch", pool=pool, idle_runs=runs))
    publish(
        control_plane, made, [outcome(namespace, "in-use", action="stop-idle", kind="Job", name="tune-a")]
    )
    spec = stored()["job-tune"]["spec"]
    assert [stop["name"] for stop in spec["stops"]] == ["tune-c", "tune-b"]
    assert spec["left"] == [{"action": "stop-idle", "name": "tune-a", "code": "in-use"}]


def test_names_are_valid_and_apart_and_a_workloads_containers_share_one(control_plane, web, stored):
    names = ("web", "a" * 253, "a" * 252 + "b", "My_Runs", "my-runs", "_", "x" * 149 + ".-y" * 50)
    entries = [*(web(name=name) for name in names), web(kind="Job"), web(kind="Job", api_group="volcano.sh")]
    sidecar = web(size(1, 1), size(0.5, 1), container="a-proxy")
    made = report(web()).model_copy(update={"recommendations": (*entries, sidecar)})
    assert set(phases(publish(control_plane, made)).values()) == {"done"}
    assert len(stored()) == len(entries)
    assert [each["name"] for each in stored()["deployment-web"]["spec"]["containers"]] == ["main", "a-proxy"]
    assert (
        publish(control_plane, made.model_copy(update={"recommendations": made.recommendations[::-1]})) == []
    )


def test_it_says_why_it_was_left_with_gits_patch_and_names_no_stranger(control_plane, namespace, web, stored):
    patch = ({"op": "replace", "path": "/spec/replicas", "value": None},)
    outcomes = [
        outcome(namespace, "gitops", "Argo CD manages it.", patch=patch),
        outcome(namespace, "no-room", "Neither gpu-7.lab nor cpu-1 has room.", action="undo"),
        outcome(
            namespace,
            "forbidden",
            "system:serviceaccount:tools:x may not",
            action="stop-idle",
            phase="failed",
        ),
        outcome(namespace, "hub-unavailable", "http://hub.tools.svc is down.", action="undo"),
        outcome(None, "notebook", action="repartition", kind="Node", name="cpu-1"),
        outcome("another", "ignored", "Another namespace's web."),
    ]
    finding = Finding(code="partial-data", message="There is a gap on gpu-7.lab.")
    publish(
        control_plane,
        report(web(findings=(finding,)), nodes=None).model_copy(update={"nodes": (node(name="gpu-7.lab"),)}),
        outcomes,
    )
    left = stored()["deployment-web"]["spec"]["left"]
    assert [each["code"] for each in left] == ["gitops", "forbidden", "no-room", "hub-unavailable"]
    get = ("get", "sizerec", "-n", namespace, "deployment-web", "-o")
    printed = kubectl(control_plane, *get, "jsonpath={.spec.left[*].patch}").stdout
    assert (left[0]["message"], json.loads(printed)) == ("Argo CD manages it.", list(patch))
    assert kubectl(control_plane, *get, "wide").stdout.split()[-2:] == ["high", "gitops"]
    assert not re.search("gpu-7|cpu-1|tools|[aA]nother", json.dumps(stored()))


def test_it_goes_with_its_workload_and_does_not_come_back(control_plane, namespace, web, stored):
    deployment = control_plane.create(manifests.deployment(namespace, "web", 0))
    target = Target(api_version="apps/v1", uid=deployment["metadata"]["uid"])
    publish(control_plane, report(web(target=target)))
    (owner,) = stored()["deployment-web"]["metadata"]["ownerReferences"]
    assert owner["uid"] == target.uid and not {"blockOwnerDeletion", "controller"} & set(owner)
    control_plane.delete(deployment)
    control_plane.wait_for(lambda: not stored(), "the garbage collector")
    assert publish(control_plane, report(web(replicas=0))) == []


def test_only_our_own_is_removed_and_only_where_the_report_looked(control_plane, namespace, web, stored):
    publish(control_plane, report(web(), web(name="old"), idle(web, name="nap")))
    control_plane.create(manifests.custom(KIND, namespace, "theirs", {"advice": "Mine"}))
    failure = Finding(code="namespace-failed", message="", namespace=namespace)
    for findings in ((failure,), ()):
        assert publish(control_plane, report(findings=findings, all_namespaces=True)) == []
    assert len(stored()) == 4
    publish(control_plane, report(web(), idle(web, name="nap", replicas=0)))
    assert set(stored()) == {"deployment-web", "theirs"}


@pytest.mark.parametrize("sign", [{"reclaimed_at": at(48)}, {"seen": {"ended_idle": True}}])
def test_what_was_given_up_idle_loses_its_advice(control_plane, web, stored, sign):
    publish(control_plane, report(web()))
    stopped = {"replicas": 0, "target": Target(api_version="apps/v1")}
    publish(control_plane, report(web(**stopped, **sign), web(name="paused", **stopped)))
    assert set(stored()) == {"deployment-paused"}


def test_it_shows_the_slice_and_the_saving_of_an_accepted_alternative(control_plane, web, stored):
    flag = FlagValue(name="--gpu-memory-utilization", value="0.9")
    lower = Alternative(type="lower-reservation", message="Lower it.", gpu=SMALL.gpu, flag=flag)
    made = report(web(advised=LARGE, replicas=2, alternatives=(lower,)))

    def shown(*accept):
        publish(control_plane, made, accept=accept)
        spec = stored()["deployment-web"]["spec"]
        return spec["advice"], spec["summary"]["advised"], spec["summary"]["saving"]

    assert shown() == ("Keep", "1 GPU, 4 CPU, 16Gi", "none")
    assert shown("lower-reservation") == ("Change GPU", "1g.5gb, 4 CPU, 16Gi", "1.7 GPUs")


@pytest.mark.parametrize(("stop_at", "phrase"), [(None, "press Stop"), (at(-12), "run a cell")])
def test_a_hubs_user_reads_of_no_command_or_annotation(
    control_plane, namespace, web, stored, stop_at, phrase
):
    text = "Use `recommend reclaim`, or annotate it."
    findings = tuple(Finding(code=code, message=text) for code in ("gpu-idle", "partial-data"))
    server = web(kind="Pod", lifecycle="interactive", findings=findings, stop_at=stop_at)
    publish(control_plane, report(server), [outcome(namespace, "not-opted-in", text, kind="Pod", fix=text)])
    spec = stored()["pod-web"]["spec"]
    assert phrase in spec["containers"][0]["findings"][0]["message"]
    assert spec["left"][0]["code"] == "not-opted-in" and not re.search("recommend|annotat", json.dumps(spec))


def test_a_namespace_that_has_gone_gets_none(control_plane, web):
    assert publish(control_plane, report(web(namespace="long-gone"))) == []


@pytest.mark.parametrize(
    "edit",
    [
        {"spec": None},
        {"spec": {"summary": {"advised": "8 GPUs"}}},
        {"spec": {"asOf": "9999-12-31T23:59:59Z", "stops": [{"at": "2020-01-01T00:00:00Z"}]}},
        {"metadata": {"labels": None, "annotations": {"full": "x" * (2**18 - 4)}}},
    ],
)
def test_an_edit_is_put_right_once(control_plane, web, stored, edit):
    publish(control_plane, report(web()))
    before = stored()["deployment-web"]
    control_plane.patch(before, edit)
    control_plane.patch(before, {"metadata": {"labels": {"team": "a"}}})
    assert phases(publish(control_plane, report(web()))) == {"deployment-web": "done"}
    after = stored()["deployment-web"]
    assert (after["spec"], after["metadata"]["labels"]) == (
        before["spec"],
        before["metadata"]["labels"] | {"team": "a"},
    )
    assert publish(control_plane, report(web())) == []


def test_a_planted_finalizer_costs_one_delete(control_plane, namespace, web):
    control_plane.create(manifests.custom(KIND, namespace, "held", labels=OURS, finalizers=["example.org/x"]))
    assert phases(publish(control_plane, report(web()))) == {"deployment-web": "done", "held": "done"}
    assert publish(control_plane, report(web())) == []


def test_rights_in_one_namespace_are_enough_there(control_plane, namespace, web):
    account = control_plane.service_account(namespace, [rule("get list create patch delete", RESOURCE)])
    made = report(web())
    more = (
        *made.namespaces,
        NamespaceSummary(namespace="default"),
        NamespaceSummary(namespace="kube-system"),
    )
    done, refused = publish(account, made.model_copy(update={"namespaces": more}))
    assert (done.phase, refused.phase, refused.code) == ("done", "failed", "forbidden")
    assert "default, kube-system" in refused.message


@pytest.mark.parametrize(("verbs", "missing"), [("create", "list"), ("get list", "create")])
def test_a_missing_right_is_said_once(control_plane, namespace, web, verbs, missing):
    account = control_plane.service_account(namespace, cluster_rules=[rule(verbs, RESOURCE)])
    (only,) = publish(account, report(*(web(name=name) for name in "abc")))
    assert (only.phase, only.code, only.name) == ("failed", "forbidden", RESOURCE)
    assert missing in only.message and only.fix


def test_a_missing_crd_is_said_once(own_control_plane, web):
    (only,) = publish(own_control_plane, report(web(), web(name="other")))
    assert (only.phase, only.name) == ("failed", RESOURCE)
    assert (helm.DEPLOY.parent / re.search(r"-f (\S+)`", only.fix)[1]).is_dir()


def test_reconcile_publishes_without_opt_in_and_later_passes_write_nothing(
    control_plane, prometheus, namespace, recommend, stored, tmp_path
):
    scene = Scene(prometheus, control_plane, namespace, hours=48)
    usage = {
        "requests": {"cpu": "4", "memory": "16Gi"},
        "cpu": noise(0.2, 1.5),
        "memory": noise(GIB, 2 * GIB),
    }
    scene.deployment("web", gpus=[Gpu(util=noise(2, 8), fb_mib=3000)], **usage)
    scene.deployment("nap", gpus=[Gpu(util=0, fb_mib=3000)], **usage | {"cpu": 0.001})
    (config := tmp_path / "settings.toml").write_text('[automation]\nactions = ["publish"]\n')

    def one_pass(before_the_end):
        flags = ("--store", tmp_path / "store", "--config", config, "--lease-namespace", namespace)
        end = scene.rfc3339(seconds=before_the_end.total_seconds())
        result = recommend("reconcile", *scene.arguments(), *flags, "--end", end, "--yes", "-o", "json")
        assert result.code == 0, result.stderr
        return stored()

    first = one_pass(timedelta(hours=5))
    assert {name: each["spec"]["advice"] for name, each in first.items()} == {
        "deployment-nap": "Stop: idle",
        "deployment-web": "Change GPU",
    }
    assert one_pass(timedelta(hours=4, minutes=50)) == one_pass(timedelta()) == first
