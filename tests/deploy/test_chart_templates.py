"""What the chart renders, without a cluster."""

import re
import shutil
import subprocess
import tomllib

import pytest
import yaml

from models.kube.kinds import load_kinds
from tests.deploy import plain_manifests
from tests.deploy.gateway import Right, rights_in
from tests.deploy.helm import CHART, DEPLOY, NAME, RULES, HelmError, helm, pick, render, template_of

PYPROJECT = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
LOGIN = {"hosts": ["gpus.invalid"], "loginProxy": {"enabled": True, "secret": "login"}}
SERVE = {"enabled": True, "serviceMonitor": {"enabled": True}, "alerts": {"enabled": True}}


def granted(objects):
    return rights_in(rule for each in objects for rule in each.get("rules", []))


def test_the_chart_lints_and_has_the_products_version():
    helm("lint", "--strict", CHART, values={"prometheus": {"url": "http://prometheus.invalid"}})
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == PYPROJECT["project"]["version"]


def test_the_plain_manifests_are_in_step_with_the_chart():
    folder = plain_manifests.FOLDER
    saved = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.yaml")}
    assert saved == plain_manifests.files(), "run python -m tests.deploy.plain_manifests"


def test_by_default_every_right_is_to_read_and_none_is_to_secrets():
    rights = granted(render())
    assert {right.verb for right in rights} == {"get", "list"}
    assert not {right.resource for right in rights} & {"secrets", "configmaps", "*"}


def test_no_opt_in_grants_secrets_or_a_wildcard():
    rights = rights_in(rule for rules in RULES.values() for rule in rules)
    assert not {word for right in rights for word in right} & {"secrets", "*", "escalate", "impersonate"}


def test_every_built_in_kind_may_be_listed():
    lists = {Right("list", kind.group, kind.path("ns").rpartition("/")[2]) for kind in load_kinds().values()}
    assert lists <= rights_in(RULES["read"])


@pytest.mark.parametrize(
    ("values", "namespace"),
    [
        ({}, "kube-system"),
        ({"rbac": {"clusterWide": False}}, "tools"),
        ({"leaseNamespace": "007"}, "007"),
    ],
)
def test_the_passes_are_told_where_they_may_hold_the_lease(values, namespace):
    objects = render(automation={"actions": ["resize", "stop-idle"]}, **values)
    (role,) = (each for each in objects if each.get("rules") == RULES["lease"])
    assert (role["kind"], role["metadata"]["namespace"]) == ("Role", namespace)
    (container,) = template_of(pick(objects, "CronJob", "-reconcile"))["spec"]["containers"]
    assert f"--lease-namespace={namespace}" in container["args"]


def test_the_applier_cannot_change_nodes_and_mig_is_its_own_opt_in():
    patch_nodes = Right("patch", "", "nodes")
    assert patch_nodes not in granted(render(applier={"enabled": True}))
    with_mig = render(mig={"enabled": True})
    assert patch_nodes in granted(with_mig)
    assert not any("applier" in each["metadata"]["name"] for each in with_mig)


def test_a_namespace_only_install_has_nothing_cluster_scoped():
    acting = {"applier": {"enabled": True}, "reclaim": {"enabled": True}}
    objects = render(rbac={"clusterWide": False}, dashboard=LOGIN, **acting)
    assert {each["metadata"].get("namespace") for each in objects} == {"tools"}


def test_the_cronjob_never_overlaps_and_has_a_deadline():
    spec = pick(render(deadlineSeconds=600000), "CronJob")["spec"]
    assert spec["concurrencyPolicy"] == "Forbid"
    assert spec["jobTemplate"]["spec"]["activeDeadlineSeconds"] == 600000


def test_serve_takes_the_cronjobs_place():
    kinds = {each["kind"] for each in render(serve=SERVE)}
    assert "CronJob" not in kinds
    assert {"ServiceMonitor", "PrometheusRule"} <= kinds


def test_without_a_login_proxy_the_dashboard_admits_no_one_and_has_no_token():
    objects = render()
    policy = pick(objects, "NetworkPolicy", "-dashboard")["spec"]
    pod = template_of(pick(objects, "Deployment", "-dashboard"))
    assert (policy["policyTypes"], policy.get("ingress")) == (["Ingress"], None)
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert pod["spec"]["automountServiceAccountToken"] is False
    assert pick(objects, "Service", "-dashboard")["spec"]["type"] == "ClusterIP"


@pytest.mark.parametrize(
    ("policy", "hosts", "is_open"),
    [
        ({}, [], False),
        ({}, ["gpus.invalid"], False),
        ({"enabled": False}, [], False),
        ({"dashboardFrom": [{"podSelector": {}}]}, [], True),
        ({"enabled": False}, ["gpus.invalid"], True),
    ],
)
def test_the_dashboard_is_on_the_pods_loopback_unless_the_values_open_it(policy, hosts, is_open):
    objects = render(networkPolicy=policy, dashboard={"hosts": hosts})
    (container,) = template_of(pick(objects, "Deployment", "-dashboard"))["spec"]["containers"]
    assert f"--address={'0.0.0.0' if is_open else '127.0.0.1'}" in container["args"]
    assert ("httpGet" if is_open else "exec") in container["readinessProbe"]
    (port,) = pick(objects, "Service", "-dashboard")["spec"]["ports"]
    assert container["ports"] == [{"name": port["targetPort"], "containerPort": 8501}]  # for port-forward


def test_each_install_has_secrets_of_its_own_and_only_the_pod_that_they_guard_mounts_them():
    serve = SERVE | {"reportTokenSecret": {"name": "readers"}}
    values = {"serve": serve, "webhook": {"enabled": True}, "reclaim": {"enabled": True}}
    first, second = render(**values), render(**values)
    pods = {
        each["metadata"]["name"]: str(template_of(each))
        for each in first
        if each["kind"] in ("CronJob", "Deployment")
    }
    for part, suffix in (("-serve", "-serve-access"), ("-webhook", "-webhook-token")):
        one, other = (pick(objects, "Secret", suffix)["data"] for objects in (first, second))
        assert one and not one.items() & other.items()
        assert [name for name, pod in pods.items() if suffix in pod] == [NAME + part]
    assert [name for name, pod in pods.items() if "readers" in pod] == [f"{NAME}-serve"]


def test_with_a_login_proxy_it_is_the_only_way_in():
    objects = render(dashboard=LOGIN)
    dashboard, proxy = template_of(pick(objects, "Deployment", "-dashboard"))["spec"]["containers"]
    assert {"--address=127.0.0.1", "--user-header=X-Forwarded-Email"} <= set(dashboard["args"])
    assert "ports" not in dashboard
    assert proxy["ports"] == [{"name": "http", "containerPort": 4180}]
    assert [port["targetPort"] for port in pick(objects, "Service", "-dashboard")["spec"]["ports"]] == [
        "http"
    ]
    assert pick(objects, "NetworkPolicy", "-dashboard")["spec"]["ingress"] == [{"ports": [{"port": 4180}]}]


@pytest.mark.parametrize("how", ["--set=openshift.enabled=true", "--api-versions=security.openshift.io/v1"])
def test_on_openshift_no_pod_names_a_uid(how):
    for workload in (each for each in render(how) if each["kind"] in ("CronJob", "Deployment")):
        assert template_of(workload)["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}


@pytest.mark.parametrize("text", ['a" b: [c]\n- d #e', "{{ .Release.Name }}", "$(HOME) $$ `id`", "on", "007"])
def test_a_users_text_stays_text(text):
    objects = render(
        prometheus={"headers": {"X-Scope-OrgID": text}},
        extraArgs=[text],
        config=text,
        podAnnotations={"note": text},
        nodeSelector={"pool": text},
        namespaces=["007", "null", "1e3"],
    )
    pod = template_of(pick(objects, "CronJob"))
    args = [word.replace("$$", "$") for word in pod["spec"]["containers"][0]["args"]]
    assert args[-2:] == [f"--prometheus-header=X-Scope-OrgID: {text}", text]
    assert "$" not in "".join(pod["spec"]["containers"][0]["args"]).replace("$$", "")
    assert pod["metadata"]["annotations"]["note"] == pod["spec"]["nodeSelector"]["pool"] == text
    assert pick(objects, "ConfigMap", "-settings")["data"]["settings.toml"] == text
    assert {each["metadata"]["namespace"] for each in objects if each["kind"] == "Role"} == {
        "007",
        "null",
        "1e3",
    }


@pytest.mark.parametrize("release", ["1.x", "a" * 53])
def test_any_release_name_gives_valid_names(release):
    objects = render(release=release, applier={"enabled": True, "schedule": "@daily"})
    for each in (each for each in objects if each["kind"] in ("CronJob", "Service")):
        longest = 52 if each["kind"] == "CronJob" else 63
        assert re.fullmatch(rf"[a-z][-a-z0-9]{{0,{longest - 2}}}[a-z0-9]", each["metadata"]["name"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"prometheus": {"url": ""}}, "prometheus.url is required"),
        ({"prometheus": {"url": "prometheus:9090"}}, "url"),
        ({"prometheus": {"url": "https://me:secret@prometheus.invalid"}}, "url"),
        ({"prometheus": {"url": "http://p.invalid", "serviceAccountToken": True}}, "only over TLS"),
        ({"prometheus": {"tokenFile": "/t", "basicAuthSecret": "login"}}, "only one of"),
        ({"shedule": "@daily"}, "shedule"),
        ({"schedule": "0 6 * *"}, "schedule"),
        ({"store": {"retention": "14d"}}, "no less than the window of 15d"),
        ({"store": {"retention": "1w6.5d"}, "window": "2w"}, "store.retention is 1w6.5d"),
        ({"store": {"retention": "6m"}, "window": "5m"}, "at least 1d"),
        ({"leaseNamespace": "a/b"}, "leaseNamespace"),
        ({"shards": 2}, "ReadWriteMany"),
        ({"shards": 2, "serve": {"enabled": True}}, "shards are for the CronJob"),
        ({"serve": {"alerts": {"enabled": True}}}, "serve.enabled=true"),
        ({"applier": {"schedule": "@daily"}}, "applier.enabled=true"),
        ({"dashboard": {"loginProxy": {"enabled": True, "userHeader": None}}}, "userHeader"),
        ({"dashboard": {"loginProxy": {"enabled": True}}}, "dashboard.loginProxy.secret"),
        ({"dashboard": LOGIN | {"hosts": []}}, "dashboard.hosts"),
        ({"rbac": {"clusterWide": False}, "mig": {"enabled": True}}, "rbac.clusterWide=true"),
        ({"rbac": {"clusterWide": False}, "openshift": {"monitoring": "cluster"}}, "port 9092"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, message):
    with pytest.raises(HelmError, match=message):
        render(**values)


def test_a_retention_as_long_as_the_window_is_accepted_in_any_unit():
    assert "1w168h" in str(render(store={"retention": "1w168h"}, window="14d"))


@pytest.mark.parametrize(
    ("cases", "values"),
    [
        ("alerts.yaml", {"serve": SERVE}),
        ("alerts_of_passes.yaml", {"serve": SERVE, "reclaim": {"enabled": True}}),
        ("alerts_without_serve.yaml", {"automation": {"actions": ["resize"], "alerts": {"enabled": True}}}),
    ],
)
def test_each_alert_fires_when_it_should_and_not_before(tmp_path, cases, values):
    promtool = shutil.which("promtool") or pytest.skip("promtool is not installed")
    rules = [each["spec"] for each in render(**values) if each["kind"] == "PrometheusRule"]
    groups = [group for each in rules for group in each["groups"]]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    shutil.copy(DEPLOY.parent / "tests" / "deploy" / cases, tmp_path)
    for arguments in (("check", "rules", "rules.yaml"), ("test", "rules", cases)):
        done = subprocess.run(
            [promtool, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_image_runs_as_a_numbered_user_and_is_built_from_the_packages_alone():
    assert re.search(r"^USER [1-9]\d+:\d+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    ignored = (DEPLOY.parent / ".dockerignore").read_text().split("\n")
    admitted = {line.strip("!/") for line in ignored if line.startswith("!")}
    packages = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert "*" in ignored
    assert admitted == {*packages, "pyproject.toml", "requirements.lock", "README.md", "LICENSE"}
