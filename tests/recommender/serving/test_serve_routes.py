"""Who gets what from the routes. Every request goes to the test's own listener, over loopback."""

import contextlib

import pytest
from starlette.requests import Request

from recommender.serving.access import ReportAccess
from recommender.serving.listening import is_loopback
from recommender.serving.metrics import RunCounts
from recommender.serving.routes import report_routes
from recommender.serving.runs import State
from tests.recommender.serving.test_http_server import running
from tests.servers.processes import direct_session


@contextlib.contextmanager
def serving(access, report=b'{"recommendations": []}', last_pass=lambda: None):
    with (
        running(
            report_routes(access, lambda: State(RunCounts(), report, b"tenant 1\n"), last_pass)
        ) as server,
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


def test_without_a_token_the_metrics_name_tenants_only_on_loopback_or_behind_a_client_certificate():
    with serving(ReportAccess(on_loopback=True)) as get:
        assert "tenant" in get("/metrics").text
        assert "tenant" not in get("/metrics", Host="rebound.invalid").text
    with serving(ReportAccess(on_loopback=False)) as get:
        text = get("/metrics").text
        assert "tenant" not in text and "runs_total" in text and "names_withheld 1" in text
    with serving(ReportAccess(on_loopback=False, demands_certificate=True)) as get:
        assert "tenant" in get("/metrics").text


@pytest.mark.parametrize("on_loopback", [True, False])
def test_either_token_opens_the_metrics_but_only_its_own_opens_the_report(tmp_path, on_loopback):
    (file := tmp_path / "token").write_text("scraper")
    with serving(ReportAccess(on_loopback, token_text="reader", metrics_token_file=file)) as get:
        for token in ("scraper", "reader"):
            text = get("/metrics", Authorization=f"Bearer {token}").text
            assert "tenant" in text and "names_withheld" not in text
        assert "tenant" not in get("/metrics").text
        assert get("/metrics", Authorization="Bearer stale").status_code == 401
        assert get("/report", Authorization="Bearer scraper").status_code == 401


@pytest.mark.parametrize(
    ("scheme", "caller", "status"),
    [("https", "192.0.2.1", None), ("http", "127.0.0.6", None), ("http", "192.0.2.1", 403)],
)
def test_a_token_that_crossed_the_network_in_the_clear_opens_nothing(scheme, caller, status):
    headers = [(b"authorization", b"Bearer sesame"), (b"x-forwarded-proto", b"https")]
    request = Request({"type": "http", "scheme": scheme, "client": (caller, 1), "headers": headers})
    access = ReportAccess(on_loopback=False, token_text="sesame")
    for refusal in (access.report_refusal(request), access.metrics_refusal(request)):
        assert (refusal and refusal.status_code) == status


def test_only_loopback_addresses_count_as_loopback():
    assert all(map(is_loopback, ("127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1", "LOCALHOST")))
    assert not any(
        map(is_loopback, ("", "0", "0.0.0.0", "::", "localhost.invalid", "192.0.2.1", "::ffff:192.0.2.1"))
    )
