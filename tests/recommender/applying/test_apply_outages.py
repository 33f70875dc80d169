"""A change that was begun is watched to its end, whatever happens to the output or to the API server."""

import contextlib
import select
import socket
import subprocess
import threading
from types import SimpleNamespace

import pytest

from tests.recommender.applying.rig import fails, on_servers
from tests.servers import kubelet
from tests.servers.command import SCRIPT

pytestmark = on_servers


@pytest.fixture
def doomed(rig):
    """A Deployment whose smaller pods will be OOM-killed."""
    rig.node()
    web = rig.service()
    rig.doom(kubelet.OOM_KILLED)
    return web


def test_a_closed_pipe_does_not_keep_a_failed_rollout_from_being_rolled_back(rig, doomed):
    words = ["apply", "--report", rig.report(doomed), "web", "--yes", "--kubeconfig", rig.api.kubeconfig]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([SCRIPT, *words], env={"HOME": str(rig.folder)}, **pipes) as process:
        assert b"web" in process.stdout.readline()
        process.stdout.close()
        assert process.wait(300) == 1
    assert rig.has_spec_of(doomed)
    assert rig.reasons() == ["Rightsized", "RolledBack"]


class Relay:
    """Passes TCP on to the API server. Going down drops every connection, and refuses new ones."""

    def __init__(self, port):
        self._target, self._sockets, self.port = ("127.0.0.1", port), [], 0
        self.up()

    def up(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def down(self):
        while self._sockets:
            with self._sockets.pop(0) as one, contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(self._target)
                self._sockets += pair
                threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, left, right):
        with contextlib.suppress(OSError, ValueError):
            while data := (ready := select.select([left, right], [], [])[0][0]).recv(65536):
                (right if ready is left else left).sendall(data)


@pytest.mark.parametrize("when", ["during the watch", "at the rollback"])
def test_an_outage_of_the_api_server_is_waited_out(rig, doomed, when):
    port = rig.api.url.rpartition(":")[2]
    relay, account = Relay(int(port)), SimpleNamespace(kubeconfig=rig.folder / "relayed")
    account.kubeconfig.write_text(rig.api.kubeconfig.read_text().replace(f":{port}", f":{relay.port}"))
    recovery = threading.Timer(1.5, relay.up)

    def outage():
        if recovery.ident is None:  # only once: a rollback that meets a conflict is written again
            relay.down()
            recovery.start()

    if when == "during the watch":  # after the change and its Event
        rig.kill_after = lambda writes: len(writes) == 2 and outage()
    else:
        rig.before_write = lambda *_: len(rig.writes) == 2 and outage()
    try:
        assert (
            "Trying again"
            in fails(rig.apply(rig.report(doomed), "web", "--yes", account=account), "oom-killed").stderr
        )
    finally:
        recovery.cancel()
        relay.down()
    assert rig.has_spec_of(doomed)
