"""Runs the dashboard's server as a child process, and makes sure that it ends when this one does."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from models.errors import RightsizerError
from recommender.dashboard_process.launch import Launch
from recommender.serving.listening import url_of

_LOG = logging.getLogger(__name__)
_SERVER = Path(__file__).parents[2] / "dashboards" / "server.py"
_STOP_SECONDS = 5
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """Lets SIGTERM, SIGHUP and Ctrl-C leave the block quietly, running every clean-up on the way out."""
    numbers = [signal.SIGTERM, signal.SIGINT]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)

    def stop(*_: object) -> None:
        for number in numbers:  # a second signal must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_server(launch: Launch) -> None:
    """Serves until interrupted. Raises if the server ends first."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STREAMLIT_")}
    # -P keeps a `models` folder in the working directory from shadowing ours. The server stops when
    # its standard input closes, which happens even if this process is killed outright.
    server = subprocess.Popen(
        [sys.executable, "-P", _SERVER, launch.model_dump_json()],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,
    )
    try:
        address = _WILDCARDS.get(launch.address, launch.address)
        while server.poll() is None and not _answers(address, launch.port):
            time.sleep(0.1)
        if server.poll() is None:
            _LOG.info("The dashboard is at %s (Ctrl-C stops it).", url_of(address, launch.port))
        # A supervisor may signal every process in the group, and so reach the server first.
        if status := server.wait():
            raise RightsizerError(
                f"The dashboard's server ended with status {status}.",
                "Any cause is printed above; if there is none, check the memory limit.",
            )
    finally:
        server.terminate()
        try:
            server.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _answers(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError:
        return False
    return True
