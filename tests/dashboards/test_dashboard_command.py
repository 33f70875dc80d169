"""Starting and stopping `recommend dashboard`."""

import json
import signal
import socket
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus

from models.plan import Plan
from models.report import Report
from tests.dashboards.clients import Dashboard
from tests.servers.processes import free_port, wait_for

PLAN = Plan(gpus_before=3, gpus_after=1, nodes=(), mig_parted_config="")


@pytest.fixture
def report(tmp_path):
    path = tmp_path / "report.json"
    path.write_text(json.dumps({"schema_version": 1, "recommendations": []}))
    return path


def test_the_demo_is_built_served_and_removed_whatever_the_folder_holds(recommend, tmp_path):
    (recommend.cwd / "models").mkdir()
    (recommend.cwd / "models/__init__.py").write_text("raise SystemExit('the wrong package')")
    (recommend.cwd / ".streamlit").mkdir()
    (recommend.cwd / ".streamlit/config.toml").write_text("[browser]\ngatherUsageStats = true")
    env = {"TMPDIR": tmp_path, "STREAMLIT_SERVER_BASE_URL_PATH": "elsewhere", "GPU_RIGHTSIZER_STORE": "real"}
    with Dashboard(recommend, "--demo", "-n", "ml0", env=env) as dashboard:
        page = dashboard.visit()
        assert ("embedder" in page.text, "speech" in page.wire) == (True, False)
        assert (page.config.gather_usage_stats, page.config.toolbar_mode) == (False, page.config.MINIMAL)
        assert list(tmp_path.iterdir())
    assert (dashboard.code, dashboard.answers()) == (0, False)
    assert dashboard.url in dashboard.stderr
    assert [*tmp_path.iterdir(), *recommend.home.iterdir(), *recommend.cwd.glob("real")] == []


def test_it_runs_without_a_home_follows_its_files_and_stops_quietly_on_ctrl_c(recommend, report, tmp_path):
    del recommend.env["HOME"]
    (plan := tmp_path / "plan.json").write_text(PLAN.model_dump_json())
    files = ("--report", report, "--plan", plan, "--stale-after", "5d")
    with Dashboard(recommend, *files, env={"TMPDIR": "/nonexistent"}) as dashboard:
        assert "No workloads to show" in dashboard.visit().text
        assert "Freed 2 whole cards" in dashboard.visit("plan").text
        made = datetime.now(UTC) - timedelta(days=3)  # stale by default
        (later := tmp_path / "later.json").write_text(
            Report(recommendations=(), generated_at=made).model_dump_json()
        )
        later.replace(report)
        wait_for(lambda: "Report made 3 days ago" in dashboard.visit().text, "the later report")
        dashboard.process.send_signal(signal.SIGINT)
        dashboard.wait()
    assert (dashboard.code, dashboard.answers(), dashboard.stderr.count("\n")) == (0, False, 1)


def test_the_server_answers_only_named_hosts_on_loopback_and_ends_with_a_killed_command(recommend, report):
    with Dashboard(recommend, "--report", report, "--allowed-host", "gpus.test") as dashboard:
        for host in ("localhost", "gpus.test"):
            assert "No workloads" in visit_as(dashboard, host).text
        for host, origin in (("rebound.test", None), ("localhost", "http://other.test")):
            with pytest.raises(InvalidStatus):
                visit_as(dashboard, host, origin)
        if sys.platform == "linux":
            assert listening_addresses(dashboard.port) == [f"0100007F:{dashboard.port:04X}"]
        dashboard.process.kill()
        dashboard.wait()  # until the server, too, has closed standard error
        wait_for(lambda: not dashboard.answers(), "the server to stop")


def visit_as(dashboard, host, origin=None):
    """Over loopback, under another name."""
    connection = socket.create_connection(("127.0.0.1", dashboard.port))
    return dashboard.visit(url=f"ws://{host}", sock=connection, origin=origin)


def listening_addresses(port):
    tables = filter(Path.exists, map(Path, ("/proc/net/tcp", "/proc/net/tcp6")))
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    return [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]


def test_a_busy_port_is_named(recommend, report):
    with socket.create_server(("127.0.0.1", port := free_port())):
        result = recommend("dashboard", "--report", report, "--port", port)
    assert (result.code, f"Port {port} is already in use" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "Pass --store DIR, --report R or --demo"),
        (["--demo", "--store", "s"], 2, "--demo excludes"),
        (["--demo", "-n", "nowhere"], 1, "has no namespace 'nowhere'"),
        (["--report", "missing.json"], 1, "Cannot read missing.json"),
        (["--report", "table.txt"], 1, "is not JSON"),
        (["--store", "table.txt"], 2, "use --report"),
        (["--demo", "--port", "70000"], 2, "1 to 65535"),
        (["--demo", "--allowed-host", "https://gpus.test"], 2, "without a scheme"),
        (["--demo", "--groups-header", "X-Groups"], 2, "without --user-header"),
        (["--demo", "--user-header", "X-User"], 1, "No Kubernetes API server is configured"),
    ],
)
def test_a_mistake_is_named_before_anything_is_served(recommend, arguments, code, message):
    (recommend.cwd / "table.txt").write_text("NAME  GPU")
    result = recommend("dashboard", "--port", free_port(), *arguments, timeout_s=120)
    assert (result.code, message in result.stderr, "Traceback" in result.stderr) == (code, True, False)
