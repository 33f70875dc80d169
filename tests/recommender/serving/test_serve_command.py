"""`recommend serve`, as a process. Every request goes to its own listener, over loopback."""

import contextlib
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from models.kube.opt_outs import STOP_AT_ANNOTATION
from recommender.settings import Settings
from recommender.store.documents import DocumentStore
from recommender.store.latest import report_like_a_run
from tests.scenarios.cluster import Scene
from tests.scenarios.telemetry import Gpu
from tests.servers.certificates import Authority
from tests.servers.processes import direct_session, free_port, wait_for
from tests.servers.proxies import HANG

RARELY = "--schedule=0 0 29 2 *"
CSV = "timestamp,namespace,workload,cpu_cores,memory_mib\n" + "".join(
    f"{1_790_000_000 + 60 * minute},{namespace},web,0.5,900\n"
    for namespace in ("ml0", "ml1")
    for minute in range(180)
)


class Server:
    def __init__(self, process, port, ca_file):
        self.process, self.ca_file = process, ca_file
        self.url = f"{'https' if ca_file else 'http'}://127.0.0.1:{port}"
        wait_for(self._answers, "the server")

    def get(self, path, **headers):
        with direct_session() as session:
            return session.get(self.url + path, headers=headers, timeout=60, verify=self.ca_file or True)

    def metric(self, name, /, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (each for family in families for each in family.samples)
        wanted = (
            s for s in samples if s.name == f"gpu_rightsizer_{name}" and labels.items() <= s.labels.items()
        )
        return next((each.value for each in wanted), None)

    def wait_for_run(self, result, count=1):
        wait_for(lambda: self.metric("runs_total", result=result) >= count, f"a run with the result {result}")

    def stop(self, number=signal.SIGTERM):
        """Its log. The pipes close only when the run's process has gone too."""
        self.process.send_signal(number)
        stdout, stderr = self.process.communicate(timeout=60)
        assert (self.process.returncode, stdout) == (0, "")
        assert "Traceback" not in stderr
        return stderr

    def _answers(self):
        assert self.process.poll() is None, self.process.stderr.read()
        with contextlib.suppress(OSError):
            return self.get("/healthz").ok


@pytest.fixture
def serve(recommend):
    with contextlib.ExitStack() as stack:

        def start(*arguments, ca_file=None, **options):
            port = free_port()
            process = stack.enter_context(recommend.start("serve", f"--port={port}", *arguments, **options))
            stack.callback(process.terminate)
            return Server(process, port, ca_file)

        yield start


@pytest.fixture
def usage(tmp_path):
    (tmp_path / "usage.csv").write_text(CSV)
    return tmp_path / "usage.csv"


def test_it_runs_at_start_and_its_metrics_agree_with_its_report(serve, recommend):
    (recommend.cwd / "models.py").write_text("raise SystemExit('the decoy was imported')")
    server = serve(RARELY, "--demo", "-n", "ml0", "--term=short")
    server.wait_for_run("success")
    report = server.get("/report").json()
    entry, (summary,) = report["recommendations"][0], report["namespaces"]
    advised = server.metric(
        "advised_cpu_request_cores", name=entry["name"], role=entry["role"] or "", model="cost"
    )
    assert advised == entry["cost"]["cpu_request_cores"]
    assert server.metric("held_gpu_hours", namespace="ml0") == summary["totals"]["spend"]["gpu_hours_held"]
    assert server.metric("recoverable_gpu_hours", namespace="ml0", model="cost") > 0
    assert server.metric("window_seconds") == 86400
    assert "on http://127.0.0.1:" in server.stop(signal.SIGINT)


def test_with_reconcile_each_run_is_a_pass_which_acts_only_with_yes(
    serve, control_plane, start_prometheus, tmp_path
):
    scene = Scene(start_prometheus(), control_plane, hours=9)
    web = scene.deployment("web", annotations={"gpu-rightsizer/stop-idle-after": "6h"}, gpus=[Gpu(util=0)])
    (config := tmp_path / "settings.toml").write_text('[automation]\nactions = ["stop-idle"]')
    flags = (RARELY, "--reconcile", *scene.arguments(), "--config", config, "--store", tmp_path / "store")
    for more, phase in (([], "proposed"), (["--yes", "--lease-namespace", scene.namespace], "announced")):
        server = serve(*flags, *more)
        server.wait_for_run("success")
        assert [entry["name"] for entry in server.get("/report").json()["recommendations"]] == ["web"]
        assert server.metric("last_pass_outcomes", action="stop-idle", phase=phase) == 1
        assert server.metric("last_pass_dry_run") == (not more)
        assert (STOP_AT_ANNOTATION in control_plane.get(web)["metadata"]["annotations"]) == bool(more)
        assert f"{scene.namespace}/web: {phase}" in server.stop()


def test_it_outlives_failed_runs_and_keeps_the_last_good_report(serve, usage):
    aside = usage.rename(usage.with_suffix(".aside"))
    server = serve("--schedule=@every 1s", "--from", usage)
    server.wait_for_run("failure")
    assert (server.get("/report").status_code, server.metric("last_success_timestamp_seconds")) == (503, None)
    aside.rename(usage)
    server.wait_for_run("success")
    usage.unlink()
    server.wait_for_run("failure", server.metric("runs_total", result="failure") + 1)
    assert len(server.get("/report").json()["recommendations"]) == 2
    assert "usage.csv" in server.stop()


def test_after_a_restart_it_serves_its_share_of_the_stored_report(serve, recommend, usage, tmp_path):
    source = ("--from", usage, "--store", tmp_path / "store")
    stored = recommend(*source, "-o", "json").json
    usage.unlink()
    server = serve(RARELY, *source, "-n", "ml1")
    report = server.get("/report").json()
    assert (
        report["recommendations"] == [e for e in stored["recommendations"] if e["namespace"] == "ml1"] != []
    )
    assert server.metric("last_success_timestamp_seconds")
    assert server.metric("runs_total", result="success") == 0


def test_a_stored_report_that_lacks_part_of_the_scope_is_not_served(serve, recommend, usage, tmp_path):
    source = ("--from", usage, "--store", tmp_path / "store")
    assert recommend(*source, "-n", "ml0").code == 0
    usage.unlink()
    server = serve(RARELY, *source, "-A")
    assert (server.get("/report").status_code, server.metric("last_success_timestamp_seconds")) == (503, None)


def test_which_stored_report_stands_in_for_a_run(recommend, usage, tmp_path):
    source = ("--from", usage, "--store", tmp_path / "store")
    assert [recommend(*source, *scope).code for scope in ([], ["-n", "ml0"])] == [0, 0]

    def restored(*namespaces):
        report = report_like_a_run(DocumentStore(tmp_path / "store"), Settings(files=[usage]), namespaces)
        return report and [summary.namespace for summary in report.namespaces]

    assert restored() == ["ml0", "ml1"]  # for every namespace, the later narrow report is passed over
    assert (restored("nosuch"), restored("ml0", "nosuch")) == (None, None)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["-A"], "nothing to read"),
        (["--store=store", "-A", "--reconcile", "--shard=0/2"], "one whole, live cluster"),
        (["--store=store"], "No namespace is given"),
        (["--store=store", "-n", "No_Name"], "not a namespace name"),
    ],
)
def test_usage_that_no_run_could_mend_stops_it_at_start(recommend, flags, named):
    result = recommend("serve", RARELY, f"--port={free_port()}", *flags, timeout_s=120)
    assert (result.code, named in result.stderr) == (2, True)


def test_a_slow_run_is_not_overlapped_and_sigterm_ends_it(serve, start_proxy):
    stuck = start_proxy("never reached", faults=lambda _: HANG)
    source = ("--prometheus-url", stuck.url, "--prometheus-only", "--timeout=3600", "--concurrency=1")
    server = serve("--schedule=@every 1s", "-n", "ml0", *source)
    wait_for(lambda: stuck.requests)
    server.wait_for_run("skipped", server.metric("runs_total", result="skipped") + 2)
    assert len(stuck.requests) == 1
    assert "failed" not in server.stop()


def test_it_serves_https_and_can_demand_a_client_certificate(serve, usage, tmp_path):
    authority = Authority(tmp_path / "ca")
    cert, key = authority.issue("server")
    flags = ("--tls-cert-file", cert, "--tls-key-file", key, "--tls-client-ca-file", authority.certificate)
    server = serve(RARELY, "--from", usage, *flags, ca_file=authority.certificate)
    assert [server.get(path).status_code for path in ("/healthz", "/metrics", "/report")] == [200, 403, 403]
    assert "on https://127.0.0.1:" in server.stop()


def test_beyond_loopback_the_report_needs_the_token_which_is_never_logged(serve, usage):
    closed = serve(RARELY, "--from", usage, "--address=0.0.0.0")
    assert closed.get("/report").status_code == 403
    assert "/report is closed" in closed.stop()
    server = serve(
        RARELY, "--from", usage, "--address=0.0.0.0", env={"GPU_RIGHTSIZER_REPORT_TOKEN": "sesame"}
    )
    server.wait_for_run("success")
    assert server.get("/report?token=sesame").status_code == 401
    assert server.get("/report", Authorization="Bearer sesame").json()["recommendations"]
    assert "ml0" not in server.get("/metrics").text
    assert 'name="web"' in server.get("/metrics", Authorization="Bearer sesame").text
    log = server.stop()
    assert "sesame" not in log and "No token is taken from another machine" in log


@pytest.mark.parametrize(
    ("flag", "status", "named"),
    [
        ("--schedule=0 0 30 2 *", 2, "never comes"),
        ("--yes", 2, "--yes is for --reconcile"),
        ("--email-domain=example.org", 2, "--email-domain is for --reconcile"),
        ("--reconcile", 2, "--store"),
        ("--port=70000", 2, "--port"),
        ("--deadline=soon", 2, "--deadline"),
        ("--tls-client-ca-file=ca.crt", 2, "needs both"),
        ("--address=", 2, "--address"),
        ("--report-token-file=/dev/null", 2, "does not hold a token"),
        ("--metrics-token-file=/dev/null", 2, "does not hold a token"),
        ("--report-token-file=absent", 1, "Cannot read absent"),
    ],
)
def test_a_bad_flag_stops_it_before_it_listens(recommend, flag, status, named):
    result = recommend("serve", "--demo", RARELY, flag, timeout_s=120)
    assert result.code == status
    assert named in result.stderr
