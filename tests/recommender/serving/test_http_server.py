"""The shared HTTP server: limits and TLS. Every connection is to the listener that the test started."""

import asyncio
import contextlib
import shutil
import socket
import ssl
import threading
import time

import pytest
import requests
from starlette.routing import Route

from models.errors import RightsizerError
from recommender.serving.http import HttpServer, Limits, Tls, large_reply, text_reply
from tests.servers.certificates import Authority
from tests.servers.processes import direct_session, wait_for

LARGE = bytes(range(256)) * 100_000
POST = b"POST /length HTTP/1.1\r\nHost: localhost\r\nContent-Length: 60000\r\n\r\n"
HEALTHZ = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
UNFINISHED = b"GET /healthz HTTP/1.1\r\nX-Slow: "


async def length(request):
    return text_reply(len(await request.body()))


async def slow(_):
    await asyncio.sleep(1.5)
    return text_reply("done")


def broken(request):
    raise KeyError(request.url.query)


ROUTES = [
    Route("/healthz", lambda _: text_reply("ok")),
    Route("/large", lambda _: large_reply("text/plain", LARGE, b"end")),
    Route("/length", length, methods=["POST"]),
    Route("/slow", slow),
    Route("/broken", broken),
]


@contextlib.contextmanager
def running(routes=ROUTES, tls=None, **limits):
    with HttpServer(routes, "127.0.0.1", 0, tls, Limits(**limits)) as server:
        thread = threading.Thread(target=server.serve_forever, daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join(60)
            assert not thread.is_alive()


def call(server, path, method="GET", **options):
    with direct_session() as session:
        return session.request(method, server.url + path, timeout=60, **options)


def connect(server, opening=b""):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    client.sendall(opening)
    return client


def takes_a_byte(client):
    try:
        client.send(b"a")
    except OSError:
        return False
    return True


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ca")


@pytest.mark.parametrize(
    ("opening", "secure"),
    [
        pytest.param(UNFINISHED, False, id="headers"),
        pytest.param(POST, False, id="body"),
        pytest.param(HEALTHZ + UNFINISHED, False, id="second request"),
        pytest.param(b"\x16\x03\x01\x3f\xff", True, id="handshake"),
    ],
)
def test_64_clients_that_trickle_do_not_stop_healthz_and_are_dropped(authority, opening, secure, caplog):
    tls = Tls(*authority.issue("server")) if secure else None
    with running(tls=tls, request_seconds=1) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(server, opening)) for _ in range(64)]
        give_up = time.monotonic() + 40
        while clients := list(filter(takes_a_byte, clients)):
            assert call(server, "/healthz", verify=authority.certificate).text == "ok\n"
            assert time.monotonic() < give_up
            time.sleep(0.1)
    assert [record for record in caplog.records if not record.name.startswith("uvicorn")] == []


@pytest.mark.parametrize("secure", [False, True])
def test_at_the_limit_the_longest_waiting_client_makes_way(authority, secure):
    tls = Tls(*authority.issue("server")) if secure else None
    with running(tls=tls, connections=4, request_seconds=600) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(server)) for _ in range(12)]
        assert call(server, "/healthz", verify=authority.certificate).ok
        assert [client.recv(1) for client in clients[:9]] == [b""] * 9
        wait_for(lambda: len(server.clients) == 3)


def test_a_request_that_is_being_answered_outlasts_the_deadline_and_newcomers():
    request = b"GET /slow HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with running(connections=2, request_seconds=1) as server, connect(server, request) as first:
        wait_for(lambda: any(client.is_being_answered() for client in list(server.clients)))
        with connect(server), connect(server), connect(server):
            assert first.makefile("rb").read().endswith(b"done\n")


def test_a_large_reply_arrives_whole_and_a_client_that_does_not_read_is_dropped():
    with running() as server:
        assert call(server, "/large").content == LARGE + b"end"
        head = call(server, "/large", "HEAD")
        assert (head.content, int(head.headers["Content-Length"])) == (b"", len(LARGE) + 3)
        assert (head.headers["Server"], head.headers["Cache-Control"]) == ("gpu-rightsizer", "no-store")
    request = b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with running(request_seconds=1, reply_seconds=0.1) as server, connect(server, request) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: not server.clients)


def test_a_body_past_the_cap_is_refused_with_or_without_its_length():
    with running(body_bytes=100) as server:
        assert call(server, "/length", "POST", data=b"a" * 100).text == "100\n"
        for body in (b"a" * 101, iter([b"a" * 60] * 2)):
            assert call(server, "/length", "POST", data=body).status_code == 413
        with connect(server, POST) as client:  # before any of it is sent
            assert client.recv(12) == b"HTTP/1.1 413"


def test_a_route_that_fails_is_logged_without_the_request(caplog):
    with running() as server:
        assert call(server, "/broken?sesame").status_code == 500
    (logged,) = [record.getMessage() for record in caplog.records if record.name.startswith("recommender")]
    assert ("KeyError" in logged, "sesame" in logged) == (True, False)


def test_a_new_certificate_counts_at_once_and_half_of_one_is_not_used(authority, tmp_path, caplog):
    old, new = authority.issue("old"), authority.issue("new")
    served = Tls(
        shutil.copy(old.certificate, tmp_path / "tls.crt"), shutil.copy(old.key, tmp_path / "tls.key")
    )
    trusting = ssl.create_default_context(cafile=authority.certificate)

    def name():
        with trusting.wrap_socket(connect(server), server_hostname="localhost") as client:
            return client.getpeercert()["subject"][0][0][1]

    with running(tls=served) as server:
        assert name() == "old"
        shutil.copy(new.certificate, served.cert_file)
        assert name() == "old"
        shutil.copy(new.key, served.key_file)
        assert name() == "new"
        served.key_file.unlink()
        assert name() == "new"
    assert caplog.text.count("from before stay in use") == 2


def test_with_a_client_ca_only_healthz_is_open_and_the_ca_may_rotate(authority, tmp_path):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    client, stranger = (tuple(map(str, issuer.issue("client"))) for issuer in (ours, theirs))
    tls = Tls(*authority.issue("server"), shutil.copy(ours.certificate, tmp_path / "clients.crt"))

    def status(path, method, cert=None):
        with contextlib.suppress(requests.ConnectionError):
            return call(server, path, method, verify=authority.certificate, cert=cert).status_code

    with running(tls=tls) as server:
        assert [status("/length", "POST", cert) for cert in (client, None, stranger)] == [200, 403, None]
        assert [status(path, "GET") for path in ("/healthz", "/large", "/")] == [200, 403, 403]
        shutil.copy(theirs.certificate, tls.client_ca_file)
        assert [status("/length", "POST", cert) for cert in (client, stranger)] == [None, 200]


def test_unusable_certificates_and_a_port_in_use_are_named(authority):
    one, other = authority.issue("one"), authority.issue("other")
    for tls, named in ((Tls(one.certificate, other.key), "other.key"), (Tls(*one, one.key), "the CA")):
        with pytest.raises(RightsizerError, match=named):
            HttpServer(ROUTES, "127.0.0.1", 0, tls)
    with running() as server, pytest.raises(RightsizerError, match="already in use"):
        HttpServer(ROUTES, "127.0.0.1", server.port)
