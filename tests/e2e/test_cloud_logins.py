"""Logging in to stand-ins for the managed services, which `tests/servers/clouds.py` describes."""

import contextlib
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from collectors.prometheus.cloud_login import cloud_login, cloud_of
from collectors.prometheus.transport import PrometheusAccess, Transport
from models.errors import RightsizerError, UsageError
from tests.scenarios.cluster import Entries, Scene, advice
from tests.scenarios.telemetry import GIB, Gpu
from tests.servers.clouds import LOOPBACK_ONLY, Amazon, Azure, Google
from tests.servers.proxies import status

SERVICES = {"aws": Amazon, "google": Google, "azure": Azure}
UNUSED_URL = "https://127.0.0.1:1"  # for what is refused before any request


@pytest.fixture(scope="module")
def scene(prometheus):
    scene = Scene(prometheus, hours=3)
    scene.deployment("web", cpu=0.5, memory=GIB, gpus=[Gpu(util=5, fb_mib=3000)], requests={"cpu": "4"})
    return scene


@pytest.fixture(scope="module")
def expected(scene, module_recommend):
    return advice(scene.report(module_recommend))


@pytest.fixture
def start(scene, tmp_path):
    scene.write()
    with contextlib.ExitStack() as stack:
        yield lambda cloud, **options: stack.enter_context(
            SERVICES[cloud](scene.prometheus.url, tmp_path, **options)
        )


@pytest.fixture
def run(scene, recommend, tmp_path):
    (tmp_path / "guard").mkdir()
    (tmp_path / "guard" / "sitecustomize.py").write_text(LOOPBACK_ONLY)

    def report(cloud, service, environment, *flags):
        login = ("--prometheus-auth", cloud, "--prometheus-ca-file", service.ca_file, "-o", "json", *flags)
        result = recommend(
            *scene.arguments(service.url), *login, env=environment | {"PYTHONPATH": tmp_path / "guard"}
        )
        assert not [token for token in service.tokens if token in result.stdout + result.stderr]
        return result

    return report


@pytest.mark.parametrize(
    ("cloud", "way", "logins"),
    [
        ("aws", {}, 0),
        ("aws", {"pod_identity": True}, 1),
        ("google", {}, 1),
        ("azure", {}, 1),
        ("azure", {"pod_identity": True}, 1),
    ],
)
def test_one_login_gives_the_same_advice_as_a_plain_prometheus(start, run, expected, cloud, way, logins):
    service = start(cloud)
    result = run(cloud, service, service.environment(**way))
    assert advice(Entries(result.json)) == expected
    assert len(service.tokens) == logins
    assert {request.method for request in service.requests if request.path.endswith("_range")} == {"POST"}


def test_a_query_in_the_url_is_signed_too(start, run, expected):
    service = start("aws", faults=lambda request: status(405) if request.method == "POST" else None)
    assert advice(Entries(run("aws", service, service.environment()).json)) == expected
    assert any(" " in request.query for request in service.requests if request.method == "GET")


@pytest.mark.parametrize(
    ("cloud", "way"), [("aws", {"pod_identity": True}), ("google", {}), ("azure", {"pod_identity": True})]
)
def test_credentials_about_to_expire_are_renewed_and_never_repeated_in_a_message(start, run, cloud, way):
    def echo_the_third(request):
        token = request.headers["X-Amz-Security-Token"] or request.headers["Authorization"].split()[-1]
        return status(400, f"bad {token}") if len(service.requests) > 2 else None

    service = start(cloud, lifetime_s=0, faults=echo_the_third)
    result = run(cloud, service, service.environment(**way))
    assert (result.code, "bad [hidden]" in result.stderr) == (1, True), result.stderr
    assert len(service.tokens) > 1


def test_a_refusal_names_the_right_that_is_needed(start, run):
    service = start("aws")
    result = run("aws", service, service.environment(), "--prometheus-region", "us-east-1")
    assert (result.code, "aps:QueryMetrics" in result.stderr, service.requests) == (1, True, [])


def test_a_failed_login_gives_the_makers_reason_without_the_secret(start, run):
    azure = start("azure")
    result = run("azure", azure, azure.environment() | {"AZURE_CLIENT_SECRET": "wrong-secret"})
    assert (result.code, "AADSTS7000215: bad secret [hidden]" in result.stderr) == (1, True), result.stderr
    google = start("google")
    environment, google.key = google.environment(), rsa.generate_private_key(65537, 2048)
    result = run("google", google, environment)
    assert "Cannot log in to Google Cloud: invalid_grant: Invalid JWT [hidden]." in result.stderr
    amazon = start("aws")
    amazon.identity_file.write_text("another account's")
    result = run("aws", amazon, amazon.environment(pod_identity=True))
    assert ("Cannot log in to AWS" in result.stderr, "AccessDenied" in result.stderr) == (True, True)


@pytest.mark.parametrize(
    ("cloud", "module"),
    [("aws", "botocore.config"), ("google", "google.auth.transport.requests"), ("azure", "azure.identity")],
)
def test_a_missing_extra_is_named(monkeypatch, cloud, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RightsizerError, match=rf"gpu-rightsizer\[{cloud}\]"):
        cloud_login(cloud, UNUSED_URL, None, 1)


@pytest.mark.parametrize(
    ("access", "named"),
    [
        (PrometheusAccess("http://127.0.0.1:1", cloud="google"), "only over TLS"),
        (PrometheusAccess(UNUSED_URL, cloud="google", token="made-up"), "another way to log in"),
        (PrometheusAccess(UNUSED_URL, cloud="aws"), "--prometheus-region"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(monkeypatch, access, named):
    monkeypatch.delenv("AWS_REGION", raising=False)
    with pytest.raises(UsageError, match=named):
        Transport(access, 1)


def test_the_services_are_known_by_the_text_of_their_host_names():
    hosts = {
        "aps-workspaces.eu-west-1.amazonaws.com": "aws",
        "monitoring.googleapis.com": "google",
        "ml-abcd.eastus.prometheus.monitor.azure.com": "azure",
        "monitoring.googleapis.com.invalid": None,
    }
    assert {host: cloud_of(f"https://{host}/prefix") for host in hosts} == hosts
