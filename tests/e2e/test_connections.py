"""Each way of reaching the servers, and each way that it fails."""

import pytest

from tests.scenarios.cluster import Scene, advice, message
from tests.scenarios.telemetry import GIB, Gpu
from tests.servers import processes
from tests.servers.proxies import DISCONNECT, HANG, LOGIN_PAGE, prometheus_error, status

TOKEN = "s3cr3t-token"


@pytest.fixture(scope="module")
def scene(prometheus):
    scene = Scene(prometheus, hours=26)
    scene.deployment("web", cpu=0.5, memory=GIB, gpus=[Gpu(util=5, fb_mib=3000)], requests={"cpu": "4"})
    return scene


@pytest.fixture(scope="module")
def expected(scene, module_recommend):
    return advice(scene.report(module_recommend))


def failure(result):
    assert (result.code, result.stdout) == (1, ""), result.stderr
    text = result.stderr.partition("error: ")[2]
    assert len(text.splitlines()) == 2, result.stderr
    assert TOKEN not in result.stderr
    return text


def test_a_gateway_with_everything_on(scene, expected, start_proxy, recommend):
    proxy = start_proxy(
        scene.prometheus.url,
        client_certificate=True,
        bearer=TOKEN,
        headers={"X-Scope-OrgID": "ml"},
        prefix="/prometheus",
    )
    flags = ["--prometheus-ca-file", proxy.ca_file, "--prometheus-header", "X-Scope-OrgID: ml"]
    flags += ["--prometheus-cert-file", proxy.client.certificate, "--prometheus-key-file", proxy.client.key]
    report = scene.report(recommend, *flags, url=proxy.url + "/", env={"PROMETHEUS_TOKEN": TOKEN})
    assert advice(report) == expected
    assert TOKEN not in str(report.report)
    ranges = [request for request in proxy.requests if request.path.endswith("_range")]
    assert {(request.method, request.params["partial_response"][0]) for request in ranges} == {
        ("POST", "false")
    }


@pytest.mark.parametrize("in_url", [False, True])
def test_basic_auth(scene, expected, start_proxy, recommend, in_url):
    proxy = start_proxy(scene.prometheus.url, basic=("reader", TOKEN))
    if in_url:
        report = scene.report(recommend, url=proxy.url.replace("//", f"//reader:{TOKEN}@"))
    else:
        report = scene.report(
            recommend, "--prometheus-username", "reader", url=proxy.url, env={"PROMETHEUS_PASSWORD": TOKEN}
        )
    assert advice(report) == expected
    assert TOKEN not in str(report.report)


def test_a_token_file_may_rotate_during_a_run(scene, expected, start_proxy, recommend, tmp_path):
    token_file = tmp_path / "token"
    token_file.write_text("first\r\n")

    def rotate(_):
        token_file.with_suffix(".new").write_text("second\n")
        token_file.with_suffix(".new").replace(token_file)

    proxy = start_proxy(scene.prometheus.url, faults=rotate)
    report = scene.report(recommend, "--prometheus-token-file", token_file, "--concurrency", 1, url=proxy.url)
    assert advice(report) == expected
    sent = [request.headers["Authorization"] for request in proxy.requests]
    assert (sent[0], sent[-1]) == ("Bearer first", "Bearer second")


def test_passing_faults_are_retried(scene, expected, start_proxy, recommend):
    faults = [status(502), DISCONNECT, None, status(429, headers={"Retry-After": "1"}), None, status(503)]
    proxy = start_proxy(scene.prometheus.url, faults=faults)
    assert advice(scene.report(recommend, url=proxy.url)) == expected


def test_a_gateway_without_the_series_api(scene, expected, start_proxy, recommend):
    proxy = start_proxy(
        scene.prometheus.url, faults=lambda request: status(404) if "series" in request.path else None
    )
    assert advice(scene.report(recommend, url=proxy.url)) == expected


def test_warnings_are_surfaced(scene, start_proxy, recommend):
    proxy = start_proxy(scene.prometheus.url, warnings=["store 2 is down"])
    assert "store 2 is down" in message(scene.report(recommend, url=proxy.url).report, "partial-data")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bearer": "another"}, "rejected the credentials (401)"),
        ({"faults": lambda _: status(403)}, "denied this account (403)"),
        ({"faults": lambda _: LOGIN_PAGE}, "login page"),
        ({"faults": lambda _: status(302, headers={"Location": "/login"})}, "login page"),
        ({"faults": lambda _: HANG}, "Timed out after 2 s"),
        ({"faults": lambda _: status(404)}, "path prefix"),
        ({"faults": lambda _: status(400, f"bad header: Bearer {TOKEN}")}, "bad header: Bearer [hidden]"),
        ({"tls": True}, "--prometheus-ca-file"),
    ],
)
def test_each_failure_has_its_own_message(scene, start_proxy, recommend, options, words):
    proxy = start_proxy(scene.prometheus.url, **options)
    result = recommend(*scene.arguments(proxy.url), "--timeout", 2, env={"PROMETHEUS_TOKEN": TOKEN})
    assert words in failure(result)


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        (status(503), "Retry later"),
        (prometheus_error(422, "execution", "too many samples"), "--query.max-samples"),
    ],
)
def test_an_overloaded_server_is_asked_a_bounded_number_of_times(scene, start_proxy, recommend, fault, fix):
    proxy = start_proxy(
        scene.prometheus.url, faults=lambda request: fault if "over_time" in request.query else None
    )
    assert fix in failure(recommend(*scene.arguments(proxy.url)))
    assert len(proxy.requests) < 60


def test_nobody_listening(scene, recommend):
    url = f"http://reader:{TOKEN}@127.0.0.1:{processes.free_port()}"
    assert "Cannot reach Prometheus" in failure(recommend(*scene.arguments(url)))


def test_an_unknown_namespace_is_told_from_an_empty_one(scene, control_plane, namespace, recommend):
    scene.write()
    flags = ["--prometheus-url", scene.prometheus.url]
    assert f"Did you mean {scene.namespace}?" in failure(recommend("-n", scene.namespace + "x", *flags))
    flags += ["--kubeconfig", control_plane.kubeconfig]
    assert "Namespace nowhere does not exist" in failure(recommend("-n", "nowhere", *flags))
    assert f"no metrics for namespace {namespace}" in failure(recommend("-n", namespace, *flags))


def test_an_empty_prometheus(start_prometheus, recommend):
    url = start_prometheus().url
    assert "no metrics" in failure(recommend("-n", "ml0", "--prometheus-url", url))
    assert "no metrics" in failure(recommend("-A", "--prometheus-url", url))


@pytest.mark.parametrize(
    "arguments",
    [
        ["-n", "ml0"],
        ["--prometheus-url", "prometheus:9090", "-n", "ml0"],
        ["--prometheus-url", "http://prometheus.invalid"],
        ["--prometheus-url", "http://prometheus.invalid", "-n", 'a"} or up{'],
        ["--prometheus-url", "http://prometheus.invalid", "-n", "ml0", "--cluster-label", "a{=b"],
        ["--prometheus-url", "http://prometheus.invalid", "-n", "ml0", "--prometheus-header", "A: b\nC: d"],
    ],
)
def test_wrong_usage_is_refused_before_any_call(recommend, arguments):
    result = recommend(*arguments)
    assert (result.code, result.stdout) == (2, "")


def test_the_api_server_by_variables_dotenv_and_service_account(scene, control_plane, recommend, tmp_path):
    control_plane.create_namespace(scene.namespace)
    variables = {
        "KUBE_SERVER": control_plane.url,
        "KUBE_TOKEN": control_plane.token,
        "KUBE_CA_DATA": control_plane.ca_base64,
    }
    assert scene.report(recommend, env=variables).report["cluster"] == control_plane.url
    assert "(401)" in failure(recommend(*scene.arguments(), env=variables | {"KUBE_TOKEN": TOKEN}))
    assert "could not be verified" in failure(
        recommend(*scene.arguments(), env=variables | {"KUBE_CA_DATA": ""})
    )
    (tmp_path / ".env").write_text(
        "\ufeff" + "".join(f'export {key}="{value}"\r\n' for key, value in variables.items())
    )
    assert scene.report(recommend, cwd=tmp_path).report["cluster"] == control_plane.url
    (tmp_path / "token").write_text(control_plane.token)
    (tmp_path / "ca.crt").write_bytes(control_plane.ca_file.read_bytes())
    inside = {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": control_plane.url.rpartition(":")[2],
        "GPU_RIGHTSIZER_SERVICE_ACCOUNT_DIR": tmp_path,
    }
    assert scene.report(recommend, env=inside).report["cluster"] == control_plane.url


def test_an_account_with_no_rights(scene, control_plane, namespace, recommend):
    nobody = control_plane.service_account(namespace)
    assert "(403)" in failure(recommend(*scene.arguments(account=nobody)))
