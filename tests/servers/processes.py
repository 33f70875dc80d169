"""Starts a server as a child process, waits for it, and stops it by its process id."""

import os
import random
import socket
import subprocess
import time

import requests

# Tests share two cores with the servers; a healthy start takes seconds, a starved one far longer.
START_TIMEOUT_S = 240
WAIT_TIMEOUT_S = 90

_MOST_CLAIMS = 50
_claims = []


def free_port():
    """A free loopback port below the range that the kernel hands to outgoing connections.

    A server binds it only seconds later. A UDP socket of the same number keeps other tests from picking it.
    """
    while True:
        address = "127.0.0.1", random.SystemRandom().randrange(12_000, 32_000)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(address)
            with socket.socket() as probe:
                probe.bind(address)
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > _MOST_CLAIMS:
            _claims.pop(0).close()
        return address[1]


def direct_session():
    """A session that ignores the proxy and CA variables of the environment."""
    session = requests.Session()
    session.trust_env = False
    return session


def wait_for(condition, what="the condition", timeout_s=WAIT_TIMEOUT_S):
    """Calls `condition` until it returns something true, and returns that."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.02
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.2)  # Most waits are short, and a long one should cost little CPU.
    return result


class Process:
    """A child process whose output goes to `<folder>/<program>.log`. `env` is added to its variables."""

    def __init__(self, folder, program, *arguments, env=None):
        self.log = folder / f"{program.name}.log"
        with self.log.open("ab") as output:
            self._child = subprocess.Popen(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=os.environ | (env or {}),
            )
        self.pid = self._child.pid

    def wait_until_serving(self, session, url):
        """Waits for a 200 from `url`; fails at once, with the log's tail, if the process ends."""

        def serving():
            if self._child.poll() is not None:
                raise RuntimeError(f"{self.log.stem} exited:\n{self.log.read_text()[-2000:]}")
            try:
                return session.get(url, timeout=10).status_code == 200
            except OSError:
                return False

        wait_for(serving, f"{url} (see {self.log})", START_TIMEOUT_S)

    def stop(self):
        """Kills it: the data is disposable, and a graceful API server takes up to a minute."""
        self._child.kill()
        self._child.wait()
