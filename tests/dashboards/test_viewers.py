"""Behind a login proxy, a viewer sees the namespaces where the real API server lets them list pods."""

import csv
import secrets
from pathlib import Path

import pytest

from collectors.kube.connection import KubeAccess, connect
from dashboards.access import CACHE_SECONDS, MAX_GROUPS, AccessReviewer, Viewer, identify
from dashboards.reading import DashboardApp
from models.errors import RightsizerError
from models.reporting.merging import restrict
from recommender.dashboard_process.launch import Launch, Login
from recommender.formats import words
from recommender.settings import Settings
from tests.dashboards.clients import PAGES, Dashboard, open_tab
from tests.servers.control_plane import rule
from tests.servers.processes import free_port, wait_for

RBAC = "rbac.authorization.k8s.io"
MAY_ASK = rule("create", "subjectaccessreviews.authorization.k8s.io")
MAY_ASK_LOCALLY = rule("create", "localsubjectaccessreviews.authorization.k8s.io")
ADDRESSES = (*PAGES, "workloads?page=2", "workload?name=transcribe")


def grant(api, namespace, kind, subject, verbs="list"):
    metadata = {"name": f"viewer-{secrets.token_hex(4)}"} | ({"namespace": namespace} if namespace else {})
    role = "Role" if namespace else "ClusterRole"
    api.create({"apiVersion": f"{RBAC}/v1", "kind": role, "metadata": metadata, "rules": rule(verbs, "pods")})
    binding = {"apiVersion": f"{RBAC}/v1", "kind": f"{role}Binding", "metadata": metadata}
    binding["subjects"] = [{"kind": kind, "name": subject, "apiGroup": RBAC}]
    created = api.create(binding | {"roleRef": {"apiGroup": RBAC, "kind": role, "name": metadata["name"]}})
    wait_for(lambda: may(api, namespace, kind, subject, verbs))
    return created


def may(api, namespace, kind, subject, verb="list"):
    spec = {"user": subject} if kind == "User" else {"groups": [subject]}
    spec["resourceAttributes"] = {"namespace": namespace, "verb": verb, "resource": "pods"}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return api.request("POST", path, {"spec": spec})["status"]["allowed"]


def reviewer_for(account, **options):
    return AccessReviewer(connect(KubeAccess(kubeconfig=str(account.kubeconfig)), {}), **options)


def as_user(user, *groups):
    return [("X-User", user), *([("X-Groups", ",".join(groups))] if groups else [])]


@pytest.fixture(scope="module")
def api(own_control_plane):
    for name in ("ml0", "speech", "nni", "monitoring"):
        own_control_plane.create_namespace(name)
    grant(own_control_plane, "speech", "User", "ada")
    grant(own_control_plane, "ml0", "User", "ada", "get")  # not enough
    grant(own_control_plane, "nni", "Group", "tuners")
    grant(own_control_plane, "", "User", "operator")
    return own_control_plane


@pytest.fixture(scope="module")
def asker(api):
    return api.service_account("monitoring", cluster_rules=MAY_ASK)


@pytest.fixture(scope="module")
def guarded(command, demo_store, asker):
    login = ("--user-header", "X-User", "--groups-header", "X-Groups", "--kubeconfig", asker.kubeconfig)
    with Dashboard(command, "--store", demo_store, *login) as dashboard:
        yield dashboard


def words_of_others(report, *own):
    """Names and totals that must not reach someone who sees only those namespaces.

    Three letters may be part of another word.
    """
    others = [entry for entry in report.recommendations if entry.namespace not in own]
    found = {entry.namespace for entry in others} | {entry.name for entry in others}
    found |= {node.name for node in report.nodes}
    return (found - {"ocr", "nni"}) | {words.hours(report.totals.spend.gpu_hours_held)}


@pytest.mark.parametrize("address", ADDRESSES)
def test_nothing_of_another_namespace_is_sent_to_a_tenant(guarded, demo_report, address):
    page = guarded.visit(address, as_user("ada"))
    assert "Limited to speech." in page.text
    assert [word for word in words_of_others(demo_report, "speech") if word in page.wire] == []


def test_a_tenants_totals_trend_and_plan_are_their_own(guarded, demo_report):
    overview, plan = (guarded.visit(address, as_user("ada")) for address in ("", "plan"))
    held = restrict(demo_report, {"speech"}).totals.spend.gpu_hours_held
    assert f"Held {words.hours(held)} GPU-hours" in overview.text
    assert ("Saved so far: 411 GPU-hours" in overview.text, "regressed" in overview.wire) == (True, False)
    assert ("UTC, 1 namespace:" in overview.wire, "namespaces:" in overview.wire) == (True, False)
    assert ("transcribe" in plan.text, "whole card" in plan.text) == (True, False)


def test_another_namespaces_workload_looks_like_one_that_does_not_exist(guarded):
    real, unreal = (guarded.visit(f"workload?name={name}", as_user("ada")) for name in ("embedder", "x"))
    assert "No such workload" in real.text
    assert real.kinds == unreal.kinds


def test_groups_count_and_a_cluster_wide_right_shows_everything(guarded):
    assert "Limited to nni, speech." in guarded.visit("", as_user("ada", "staff", "tuners")).text
    plan = guarded.visit("plan", as_user("operator")).text
    assert ("whole card" in plan, "Limited to" in plan) == (True, False)


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ([], "cannot tell who you are"),
        ([("X-User", ""), ("X-Groups", "tuners")], "cannot tell who you are"),
        ([("X-User", "operator"), ("X-User", "ada")], "cannot tell who you are"),
        (as_user("stranger"), "nothing here for you"),
    ],
)
def test_an_unknown_viewer_sees_nothing(guarded, demo_report, headers, message):
    for address in (*PAGES, "workload?name=embedder"):
        page = guarded.visit(address, headers)
        assert message in page.text
        assert [word for word in words_of_others(demo_report) - {"embedder"} if word in page.wire] == []


def test_nobody_sees_anything_while_kubernetes_cannot_be_asked(command, demo_store):
    env = {"KUBE_SERVER": f"https://127.0.0.1:{free_port()}", "KUBE_TOKEN": "never-logged"}
    with Dashboard(command, "--store", demo_store, "--user-header", "X-User", env=env) as dashboard:
        page = dashboard.visit("", as_user("operator"))
    assert ("cannot ask Kubernetes" in page.text, "ml0" in page.wire) == (True, False)
    assert ("Cannot reach" in dashboard.stderr, "never-logged" in dashboard.stderr) == (True, False)


def test_a_tenants_export_holds_only_their_rows(guarded, browser):
    tab = open_tab(browser.new_context(extra_http_headers={"X-User": "ada"}))
    tab.goto(f"{guarded.url}/workloads")
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Export CSV").click()
    rows = list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))
    tab.close()
    assert {row["namespace"] for row in rows} == {"speech"}


def test_a_limit_to_namespaces_holds_for_an_operator_too(demo_store, asker):
    login = Login(user_header="X-User")
    launch = Launch(store=demo_store, namespaces=("ml0", "speech"), login=login)
    app = DashboardApp(launch, Settings(kubeconfig=str(asker.kubeconfig)))
    assert app.contents_for(lambda _: ["operator"]).namespaces == {"ml0", "speech"}
    assert app.contents_for(lambda _: ["ada"]).namespaces == {"speech"}


def test_an_account_with_rights_in_one_namespace_asks_only_there(api):
    reviewer = reviewer_for(api.service_account("speech", MAY_ASK_LOCALLY))
    assert reviewer.visible(Viewer("operator"), ["ml0", "speech", "../odd name"]) == {"speech"}
    assert reviewer.visible(Viewer("stranger"), ["ml0", "speech"]) == set()


def test_an_account_that_may_not_ask_shows_nothing(api):
    with pytest.raises(RightsizerError, match="cannot ask Kubernetes"):
        reviewer_for(api.service_account("monitoring")).visible(Viewer("operator"), ["ml0"])


def test_a_right_that_is_taken_away_is_soon_gone(api, asker):
    now = [0]
    reviewer, binding = reviewer_for(asker, clock=lambda: now[0]), grant(api, "ml0", "User", "leaver")
    assert reviewer.visible(Viewer("leaver"), ["ml0"]) == {"ml0"}
    api.delete(binding)
    wait_for(lambda: not may(api, "ml0", "User", "leaver"))
    now[0] += CACHE_SECONDS
    assert reviewer.visible(Viewer("leaver"), ["ml0"]) == set()


def test_a_viewer_is_named_as_the_api_server_would_name_them():
    login = Login(user_header="u", groups_header="g", user_prefix="oidc:", group_prefix="idp:")
    headers = {"u": ["zoë".encode().decode("latin-1")], "g": ["b, system:masters", "a,,"]}
    groups = ("idp:a", "idp:b", "idp:system:masters", "system:authenticated")
    assert identify(login, headers.get) == Viewer("oidc:zoë", groups)
    with pytest.raises(RightsizerError, match="more than"):
        identify(login, (headers | {"g": map(str, range(MAX_GROUPS + 1))}).get)
