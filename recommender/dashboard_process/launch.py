"""Runs the dashboard's server as a child process, and makes sure that it ends when this one does.

A `Launch` tells it what to show. That travels as an argument, so it holds no secrets.
"""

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
from typing import Any

from pydantic import Field

from models.errors import RightsizerError
from models.usage.buckets import HOUR_SECONDS
from models.values import Value
from recommender.serving.listening import url_of

# A daily run may be half a day late before anyone needs to know.
STALE_AFTER_SECONDS = 36 * HOUR_SECONDS
_LOG = logging.getLogger(__name__)
_SERVER = Path(__file__).parents[2] / "dashboards" / "server.py"
_STOP_SECONDS = 5
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Login(Value):
    """Where a login proxy says who the viewer is."""

    user_header: str
    groups_header: str | None = None
    user_prefix: str = ""
    group_prefix: str = ""


class Launch(Value):
    address: str = "127.0.0.1"
    port: int = 8501
    allowed_hosts: tuple[str, ...] = ()
    store: Path | None = None
    report: Path | None = None
    """Shown in place of the store's latest, as is `plan`."""
    plan: Path | None = None
    namespaces: tuple[str, ...] = ()
    stale_after_seconds: float = STALE_AFTER_SECONDS
    login: Login | None = None
    flags: dict[str, Any] = Field(default_factory=dict)
    """With `config` and the environment, these give the server the command's own Settings."""
    config: Path | None = None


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
