"""The chart on a real API server: its own command lines, its own accounts, and a user who is not root."""

import base64
import hashlib
import secrets
import subprocess

import pytest

from models.report import Report
from recommender.store.documents import DocumentStore
from tests.deploy.browser import text_of
from tests.deploy.conftest import TEAMS
from tests.deploy.gateway import Right, rights_in
from tests.deploy.helm import DEPLOY, NAME, RULES
from tests.deploy.releases import rights_of
from tests.scenarios import manifests
from tests.servers import binaries, nodes, processes
from tests.servers.api_client import ApiError
from tests.servers.control_plane import rule

WEBS = [f"{team}-web" for team in TEAMS]
READING = rights_in(RULES["read"] + RULES["readCluster"] + RULES["findNamespaces"])


def sized(release):
    """The workloads whose CPU the stored report shrinks, which takes both servers."""
    report = DocumentStore(release.store).latest(Report)
    measured = (each for each in report.recommendations if each.observed.running_hours > 24 and each.target)
    return sorted(e.name for e in measured if e.cost.cpu_request_cores < e.current.cpu_request_cores)


def create_secret(release, name, **data):
    release.api.create(manifests.custom("Secret", release.namespace, name) | {"stringData": data})


def provision(api, claim):
    """Binds the claim to a volume that any node may attach."""
    spec = {"accessModes": claim["spec"]["accessModes"], "capacity": claim["spec"]["resources"]["requests"]}
    spec["csi"] = {"driver": "test.invalid", "volumeHandle": "store"}
    api.create(manifests.custom("PersistentVolume", None, "store", spec, api_version="v1"))
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    api.patch(claim, {"metadata": bound, "spec": {"volumeName": "store"}})


def test_the_cronjob_fills_the_store_and_the_dashboard_shows_it(release, telemetry_url):
    release.install(prometheus={"url": telemetry_url})
    pod = release.pod_of("dashboard")
    dashboard = release.start(pod, pod["spec"]["containers"][0])
    release.run_job()
    assert sized(release) == WEBS
    assert {path.stat().st_uid for path in release.store.rglob("*")} == {release.image.uid} != {0}
    assert release.gateway.refused == set()
    assert rights_of(release.account(), TEAMS[0]) == release.gateway.used == READING
    assert rights_of(release.account("-dashboard"), TEAMS[0]) == set()

    url = f"http://127.0.0.1:{release.ports[8501]}"
    dashboard.wait_until(url + pod["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"])
    assert WEBS[1] in text_of(url, WEBS[0])
    assert dashboard.stop() == 0


def test_a_namespace_only_install_reads_its_namespace_and_nothing_else(release, telemetry_url):
    release.install(prometheus={"url": telemetry_url}, rbac={"clusterWide": False}, namespaces=[TEAMS[0]])
    release.run_job()
    assert sized(release) == WEBS[:1]
    assert rights_of(release.account(), TEAMS[0]) == release.gateway.used == rights_in(RULES["read"])
    assert rights_of(release.account(), TEAMS[1]) == set()
    assert release.gateway.refused <= rights_in(RULES["readCluster"])


@pytest.mark.parametrize("release", [TEAMS[1]], indirect=True)
def test_a_tenant_installs_it_alone_and_reads_openshifts_tenancy_port(release, telemetry_url, start_proxy):
    api, team = release.api, TEAMS[1]
    tenant = api.service_account(team, name="tenant")
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "tenant", "namespace": team}],
    }
    api.create(manifests.custom("RoleBinding", team, "tenant") | binding)
    api.wait_for(lambda: rights_of(tenant, team))
    thanos = start_proxy(telemetry_url, tls=True, tenancy={team})
    rbac = {"clusterWide": False, "existingClusterRole": "view"}
    release.install(tenant, prometheus={"url": thanos.url}, rbac=rbac, openshift={"monitoring": "tenancy"})
    thanos.bearer, release.service_ca = release.account().token, thanos.ca_file
    release.run_job()
    assert sized(release) == WEBS[1:]
    assert Right("get", "", "secrets") not in rights_of(release.account(), team)


def test_on_openshift_it_reads_thanos_with_its_own_token(release, telemetry_url, start_proxy):
    thanos = start_proxy(telemetry_url, tls=True)
    release.install(prometheus={"url": thanos.url}, openshift={"monitoring": "cluster"}, namespaces=TEAMS[:1])
    thanos.bearer, release.service_ca = release.account().token, thanos.ca_file
    assert thanos.bearer not in release.run_job()
    assert sized(release) == WEBS[:1]
    assert release.gateway.refused == set()
    binding = release.api.get("ClusterRoleBinding", f"{release.namespace}:{NAME}:monitoring")
    assert binding["roleRef"]["name"] == "cluster-monitoring-view"


def test_shards_make_one_report_between_them(release, telemetry_url, start_proxy):
    gate = start_proxy(telemetry_url, basic=("me", "pass word"), headers={"X-Scope-OrgID": "$(HOME)"})
    create_secret(release, "login", username="me", password="pass word")
    prometheus = {"url": gate.url, "basicAuthSecret": "login", "headers": gate.headers}
    release.install(
        prometheus=prometheus, shards=2, store={"accessMode": "ReadWriteMany"}, window="2d", namespaces=TEAMS
    )
    release.run_job()
    assert sized(release) == WEBS
    assert len(DocumentStore(release.store).saved(Report)) == 1
    assert release.gateway.refused == set()


def test_serve_runs_with_its_credentials_from_secrets(release, telemetry_url, start_proxy):
    gate = start_proxy(telemetry_url, client_certificate=True, bearer=secrets.token_hex())
    pair = {"tls.crt": gate.client.certificate.read_text(), "tls.key": gate.client.key.read_text()}
    create_secret(release, "access", token=gate.bearer, ca=gate.ca_file.read_text(), report="sesame", **pair)
    for kind in ("ServiceMonitor", "PrometheusRule"):
        release.api.install_crd(kind, "monitoring.coreos.com/v1")
    prometheus = {"url": gate.url, "tokenSecret": {"name": "access"}, "clientCertificateSecret": "access"}
    serve = {"enabled": True, "reportTokenSecret": {"name": "access", "key": "report"}}
    release.install(
        prometheus=prometheus | {"caSecret": {"name": "access", "key": "ca"}},
        serve=serve | {"serviceMonitor": {"enabled": True}, "alerts": {"enabled": True}},
        config='term = "medium"',
        namespaces=TEAMS[:1],
    )
    pod = release.pod_of("serve")
    server = release.start(pod, pod["spec"]["containers"][0], loopback=False)
    url = f"http://127.0.0.1:{release.ports[8080]}"
    server.wait_until(url + "/report", headers={"Authorization": "Bearer sesame"})
    server.wait_until(url + "/report", 401)
    assert "gpu_rightsizer_window_seconds 604800.0" in server.wait_until(url + "/metrics").text
    assert sized(release) == WEBS[:1]
    assert release.gateway.refused == set()
    assert server.stop() == 0
    assert gate.bearer not in server.log


def test_the_first_pod_goes_anywhere_and_the_rest_follow_it_to_the_store(release, telemetry_url):
    api = release.api
    for index in range(3):
        api.create(nodes.node(f"plain-{index}", labels={"pool": "plain"}))
    values = {"prometheus": {"url": telemetry_url}, "nodeSelector": {"pool": "plain"}}
    release.install(**values, dashboard={"enabled": False})
    provision(api, api.get("PersistentVolumeClaim", f"{NAME}-store", release.namespace))

    def node_of(pod):
        return api.wait_for(lambda: api.get(pod)["spec"].get("nodeName"), "the scheduler")

    first = node_of(release.start_job()[0])
    release.install(**values)
    others = [release.pod_of("dashboard"), *release.start_job(), *release.start_job()]
    assert {node_of(pod) for pod in others} == {first}


def test_behind_the_real_login_proxy_a_viewer_sees_only_their_namespace(release, telemetry_url):
    program = release.image.reachable(binaries.binary("oauth2-proxy"))
    release.api.service_account(TEAMS[0], [rule("list", "pods")], name="ada")
    passwords = release.store.with_name("htpasswd")
    passwords.write_text("ada:{SHA}" + base64.b64encode(hashlib.sha1(b"sesame").digest()).decode())
    url = f"http://127.0.0.1:{release.ports[4180]}"
    # It wants a provider, though a login by password calls none.
    flags = [f"--{name}-url={url}/unused" for name in ("login", "redeem", "validate")]
    flags += ["--provider=github", f"--htpasswd-file={passwords}", "--cookie-secure=false"]
    keys = ("CLIENT_ID", "CLIENT_SECRET", "COOKIE_SECRET")
    create_secret(release, "login", **{f"OAUTH2_PROXY_{key}": secrets.token_hex(16) for key in keys})
    login = {"enabled": True, "args": flags, "secret": "login", "userHeader": "X-Forwarded-User"}
    login["userPrefix"] = f"system:serviceaccount:{TEAMS[0]}:"
    guarded = {"loginProxy": login, "hosts": ["127.0.0.1"]}
    release.install(prometheus={"url": telemetry_url}, dashboard=guarded, namespaces=TEAMS, window="2d")
    pod = release.pod_of("dashboard")
    dashboard = release.start(pod, pod["spec"]["containers"][0])
    proxy = release.start(pod, pod["spec"]["containers"][1], program=program)
    release.run_job()
    dashboard.wait_until(f"http://127.0.0.1:{release.ports[8501]}/_stcore/health")
    probe = release.start(pod, pod["spec"]["containers"][0]["readinessProbe"]["exec"])
    assert probe.process.wait(60) == 0, probe.log

    proxy.wait_until(url, 403, headers={"X-Forwarded-User": "ada"})
    with processes.direct_session() as session:
        form = {"username": "ada", "password": "sesame"}
        session.post(f"{url}/oauth2/sign_in", form, allow_redirects=False, timeout=60)
    assert TEAMS[1] not in text_of(url, WEBS[0], session.cookies)
    assert rights_of(release.account("-dashboard"), TEAMS[0]) == rights_in(RULES["review"])
    assert release.gateway.refused == set()


def test_the_plain_manifests_apply_where_an_ordinary_pod_is_refused(cluster, tmp_path):
    cluster.create_namespace("gpu-operator")
    kubectl = [binaries.binary("kubectl"), f"--kubeconfig={cluster.kubeconfig}", f"--cache-dir={tmp_path}"]
    apply = ["apply", "--recursive", "--filename", DEPLOY / "manifests", "--warnings-as-errors"]
    subprocess.run([*kubectl, *apply], check=True, timeout=300)
    assert cluster.wait_for(lambda: cluster.list("Pod", NAME), "the dashboard's pod")
    with pytest.raises(ApiError, match="violates PodSecurity"):
        cluster.create(manifests.pod(NAME, "ordinary"))
