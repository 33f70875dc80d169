"""A connection that closes during the TLS handshake is an outage, not a bad certificate."""

import socket
import threading

import pytest
from kubernetes.client import ApiClient, Configuration

from collectors.kube.client import KubeClient
from models.errors import RightsizerError
from tests.servers.proxies import Proxy


def failure_at(url):
    configuration = Configuration(host=url)
    configuration.retries, configuration.proxy = False, None
    with pytest.raises(RightsizerError) as raised:
        KubeClient(ApiClient(configuration), timeout_seconds=30).get("/version")
    return raised.value.cause


def test_a_server_that_hangs_up_is_not_blamed_on_its_certificate():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def hang_up():
            with listener.accept()[0] as connection:
                connection.recv(65536)

        threading.Thread(target=hang_up, daemon=True).start()
        assert failure_at(f"https://127.0.0.1:{listener.getsockname()[1]}").startswith("Cannot reach")


def test_an_unknown_authority_is_named():
    with Proxy(upstream=None, tls=True) as server:
        assert "could not be verified" in failure_at(server.url)
