"""What the chart does only when asked: the applier, the MIG account and the extra views."""

import pytest

from models.backtest.results import Backtest
from models.plan import Plan
from models.report import Report
from models.reporting.diagnosis import Diagnosis
from recommender.store.documents import DocumentStore
from tests.deploy.conftest import TEAMS
from tests.deploy.gateway import rights_in
from tests.deploy.helm import BY_HAND, NAME, RULES, template_of
from tests.deploy.releases import rights_of
from tests.servers import nodes
from tests.servers.api_client import ApiError
from tests.servers.kubelet import Kubelet
from tests.servers.mig_manager import MigManager, install_operator


def resources_of(api, team):
    return template_of(api.get("Deployment", f"{team}-web", team))["spec"]["containers"][0]["resources"]


def test_the_extras_fill_the_dashboards_other_views(release, telemetry_url):
    release.install(
        prometheus={"url": telemetry_url}, namespaces=TEAMS[:1], extras={"schedule": "0 0 29 2 *"}
    )
    release.run_job("-extras")
    store = DocumentStore(release.store)
    assert [shape for shape in (Diagnosis, Backtest, Plan) if not store.latest(shape)] == []
    assert release.gateway.refused == set()


def test_only_the_mig_account_can_apply_a_plan_and_undo_it(release, telemetry_url):
    api = release.api
    install_operator(api)
    api.create(nodes.gpu_node("spare", gpus=4))  # room for the pods while their node is drained
    both = {"applier": {"enabled": True}, "mig": {"enabled": True}}
    release.install(prometheus={"url": telemetry_url}, namespaces=TEAMS, **both)
    release.run_job()
    report, plan = release.store.with_name("report.json"), release.store.with_name("plan.json")
    report.write_text(DocumentStore(release.store).latest(Report).model_dump_json())
    plan.write_text(release.run_as("", "plan", "--report", report, "-o", "json", "--quiet").log)
    apply = ("apply", "--plan", plan, "--report", report, "--yes", "--settle=0")
    with Kubelet(api), MigManager(api) as manager:
        assert release.run_as("-applier", *apply).process.returncode == 1
        assert manager.made == []
        release.gateway.refused.clear()
        applied = release.run_as("-mig", *apply)
        assert applied.process.returncode == 0, applied.log
        assert all("nvidia.com/mig-1g.5gb" in resources_of(api, team)["limits"] for team in TEAMS)
        undone = release.run_as("-mig", "undo", "--plan", plan, "--yes")
        assert undone.process.returncode == 0, undone.log
    assert all("nvidia.com/gpu" in resources_of(api, team)["limits"] for team in TEAMS)
    assert release.gateway.refused == set()
    granted = rights_in(rule for name in ("room", "layouts", "operator") for rule in RULES[name])
    # No pod here has a volume or must be evicted, and there is no quota to patch.
    unneeded = {"persistentvolumes", "resourcequotas", "clusterqueues", "cohorts", "pods/eviction"}
    assert {right.resource for right in granted - release.gateway.used} <= unneeded
    listed = {right for right in rights_in(RULES["budget"]) if right.verb == "list"}
    assert listed <= release.gateway.used


def test_the_applier_changes_nothing_until_confirmed_and_only_in_scope(release, telemetry_url):
    api, (team, other) = release.api, TEAMS
    values = {"prometheus": {"url": telemetry_url}, "namespaces": [team]}
    applier = {"enabled": True, "schedule": "* * * * *"}
    before = resources_of(api, team)
    api.create(nodes.gpu_node("sliced", gpus=1, mig={"1g.5gb": 7}))
    release.install(**values, automation=BY_HAND, applier=applier)
    assert f"{team}-web" in release.run_job("-reconcile")
    assert resources_of(api, team) == before

    release.install(**values, automation=BY_HAND, applier=applier | {"confirm": True})
    with Kubelet(api, team):
        release.run_job("-reconcile")
        assert resources_of(api, team)["limits"]["nvidia.com/mig-1g.5gb"] == "1"
        assert release.gateway.lacked == set()
        assert release.run_as("", "undo", "-n", team, f"{team}-web", "--yes").process.returncode == 1
        undone = release.run_as("-applier", "undo", "-n", team, f"{team}-web", "--yes", "--no-wait")
    assert undone.process.returncode == 0, undone.log
    assert resources_of(api, team) == before
    elsewhere = RULES["readCluster"] + RULES["room"] + RULES["budget"]
    assert rights_of(release.account("-reconcile"), other) == rights_in(elsewhere)


def test_the_applier_may_hold_its_own_lease_and_no_other(release, telemetry_url):
    release.install(prometheus={"url": telemetry_url}, applier={"enabled": True}, leaseNamespace="default")
    where = ("-n", TEAMS[0], "--lease-namespace=default")
    undone = release.run_as("-applier", "undo", *where, f"Deployment/{TEAMS[0]}-web", "--yes")
    assert release.gateway.refused == set(), undone.log
    leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
    lease = release.api.get(f"{leases}/{NAME}")
    assert "holderIdentity" not in lease["spec"]
    other = lease | {"metadata": {"name": "another"}}
    for method, path in (("PUT", f"{leases}/another"), ("POST", leases)):
        with pytest.raises(ApiError, match="forbidden"):
            release.account("-applier").request(method, path, other)


def test_a_namespace_only_applier_changes_its_workload_under_a_lease_of_its_own(release, telemetry_url):
    api, team = release.api, TEAMS[1]
    before = resources_of(api, team)
    api.create(nodes.gpu_node("sliced-too", gpus=1, mig={"1g.5gb": 7}))
    applier = {"enabled": True, "schedule": "* * * * *", "confirm": True}
    narrow = {"rbac": {"clusterWide": False}, "namespaces": [team]}
    release.install(prometheus={"url": telemetry_url}, automation=BY_HAND, applier=applier, **narrow)
    assert rights_of(release.account("-applier"), "kube-system") == set()
    with Kubelet(api, team):
        release.run_job("-reconcile")
        assert resources_of(api, team) != before
        assert api.find(f"/apis/coordination.k8s.io/v1/namespaces/{release.namespace}/leases/{NAME}")
        # By hand it asks for the Lease in kube-system, is refused, and goes on without.
        undone = release.run_as("-applier", "undo", "-n", team, f"{team}-web", "--yes")
    assert undone.process.returncode == 0, undone.log
    assert resources_of(api, team) == before
