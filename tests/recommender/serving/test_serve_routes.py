"""Who gets what from the routes. Every request goes to the test's own listener, over loopback."""

import contextlib

import pytest

from recommender.serving.metrics import RunCounts
from recommender.serving.routes import ReportAccess, is_loopback, report_routes
from recommender.serving.runs import State
from tests.recommender.serving.test_http_server import running
from tests.servers.processes import direct_session


@contextlib.contextmanager
def serving(access, report=b'{"recommendations": []}'):
    with (
        running(report_routes(access, lambda: State(RunCounts(), report))) as server,
        direct_session() as session,
    ):
        yield lambda path, **headers: session.get(server.url + path, headers=headers, timeout=60)


def test_before_a_report_it_is_healthy_and_says_that_there_is_none():
    with serving(ReportAccess(on_loopback=True), report=None) as get:
        statuses = [get(path).status_code for path in ("/healthz", "/metrics", "/report", "/other", "/")]
    assert statuses == [200, 200, 503, 404, 200]


def test_on_loopback_the_report_is_open_under_a_loopback_name_only():
    with serving(ReportAccess(on_loopback=True)) as get:
        assert get("/report").json() == {"recommendations": []}
        hosts = ("localhost:80", "[::1]:80", "rebound.invalid", "127.0.0.1.invalid", "[")
        assert [get("/report", Host=host).status_code for host in hosts] == [200, 200, 403, 403, 403]


def test_beyond_loopback_with_no_token_the_report_is_closed():
    with serving(ReportAccess(on_loopback=False)) as get:
        reply = get("/report", Authorization="Bearer ")
        assert (reply.status_code, get("/metrics").status_code) == (403, 200)
    assert "--report-token-file" in reply.text


@pytest.mark.parametrize("on_loopback", [True, False])
def test_with_a_token_only_that_token_opens_the_report(on_loopback):
    with serving(ReportAccess(on_loopback, token_text="sesame")) as get:
        for wrong in (
            "",
            "Bearer",
            "Bearer sesam",
            "Bearer sesame2",
            "Basic sesame",
            "sesame",
            "Bearer sésame",
        ):
            assert get("/report", Authorization=wrong).status_code == 401
        assert get("/report?token=sesame").headers["WWW-Authenticate"] == "Bearer"
        assert get("/report", Authorization="bearer sesame").status_code == 200


def test_a_rotated_token_counts_at_once_and_a_lost_one_closes_the_report(tmp_path):
    file = tmp_path / "token"
    file.write_text("old\n")
    with serving(ReportAccess(True, token_file=file)) as get:
        file.write_text("new\r\n", encoding="utf-16")
        assert [get("/report", Authorization=f"Bearer {t}").status_code for t in ("old", "new")] == [401, 200]
        file.write_text("\n")
        assert get("/report", Authorization="Bearer ").status_code == 503
        file.unlink()
        assert get("/report").status_code == 503


def test_only_loopback_addresses_count_as_loopback():
    assert all(map(is_loopback, ("127.0.0.1", "127.8.8.8", "::1", "LOCALHOST")))
    assert not any(map(is_loopback, ("", "0", "0.0.0.0", "::", "localhost.invalid", "192.0.2.1")))
