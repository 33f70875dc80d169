"""Which calls to the API server are repeated, and what a failed one is blamed on."""

import contextlib
import socket
import threading

import pytest

from collectors.kube import client
from collectors.kube.connection import KubeAccess, connect
from models.errors import RightsizerError
from tests.servers.proxies import DISCONNECT, HANG, Proxy, status

OK, UNAVAILABLE = status(200, {"kind": "List"}), status(503, {"kind": "Status"})


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.01)


def failure_at(url):
    with pytest.raises(RightsizerError) as raised:
        connect(KubeAccess(server=url, token="synthetic"), {}).get("/version")
    return raised.value.cause


def client_of(server, **access):
    return connect(
        KubeAccess(server=server.url, token="synthetic", ca_data=server.ca_file.read_text(), **access), {}
    )


@pytest.mark.parametrize("path", ["/api/v1/pods", "/apis/metrics.k8s.io/v1beta1/pods"])
@pytest.mark.parametrize("fault", [DISCONNECT, status(429), status(502), UNAVAILABLE])
def test_even_the_first_read_gets_over_a_passing_fault(path, fault):
    with Proxy(None, tls=True, faults=[fault, OK]) as server:
        assert client_of(server).get(path) == {"kind": "List"}


def test_an_outage_is_waited_out_but_not_that_of_an_add_on(monkeypatch, caplog):
    monkeypatch.setattr(client, "_BLIP_SECONDS", 0)
    with Proxy(None, tls=True, faults=[OK, UNAVAILABLE, UNAVAILABLE, OK, UNAVAILABLE, OK]) as server:
        api = client_of(server)
        assert api.get("/api/v1/pods") == api.get("/api/v1/pods")
        with pytest.raises(client.ApiError):
            api.get("/apis/metrics.k8s.io/v1beta1/pods")
    assert (len(server.requests), caplog.text.count("Trying again")) == (5, 1)


def test_a_first_call_that_times_out_is_not_repeated():
    with (
        Proxy(None, tls=True, faults=[HANG, OK]) as server,
        pytest.raises(RightsizerError, match="Timed out"),
    ):
        client_of(server, timeout_seconds=0.6).get("/version")


@pytest.mark.parametrize(
    ("fault", "sent"),
    [(UNAVAILABLE, 2), (status(503), 1), (status(429), 1), (status(504), 1), (DISCONNECT, 1)],
)
def test_a_write_is_repeated_only_if_it_was_surely_not_taken(fault, sent):
    with Proxy(None, tls=True, faults=[fault, OK]) as server:
        api = client_of(server)
        api.wait_out_outages(30)
        with pytest.raises(RightsizerError) if sent == 1 else contextlib.nullcontext():
            api._send("POST", "/api/v1/namespaces/ml0/events", {}, {})
    assert len(server.requests) == sent


def test_a_server_that_hangs_up_is_not_blamed_on_its_certificate():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def hang_up():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as connection:
                        connection.recv(65536)

        threading.Thread(target=hang_up, daemon=True).start()
        assert failure_at(f"https://127.0.0.1:{listener.getsockname()[1]}").startswith("Cannot reach")


def test_an_unknown_authority_is_named():
    with Proxy(upstream=None, tls=True) as server:
        assert "could not be verified" in failure_at(server.url)
