"""Serves the webhook, and keeps what it knows current, until SIGTERM or Ctrl-C."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from recommender.serving.http import HttpServer, Limits, Tls
from recommender.webhook.decisions import Decider
from recommender.webhook.routes import webhook_routes

_LOG = logging.getLogger(__name__)
_LIMITS = Limits(body_bytes=4 * 1024 * 1024, connections=64)  # the API server takes objects of up to 3 MiB
_FIRST_LISTS_SECONDS = 10
_SWITCH_SECONDS = 0.0005  # the longest that reading a report keeps an answer waiting, each time that it does


def serve(decider: Decider, address: str, port: int, tls: Tls | None) -> None:
    cluster, runs, stopping = decider.cluster, decider.runs, threading.Event()
    watches = [*(cluster.watches if cluster else ()), *(runs.watches if runs else ())]
    sys.setswitchinterval(_SWITCH_SECONDS)
    with HttpServer(webhook_routes(decider, watches), address, port, tls, _LIMITS) as server:
        server.stop_on_signals()
        _repeat(lambda: decider.reports.refresh(datetime.now(UTC)), 2, stopping).wait()
        if cluster and runs:
            for watch in cluster.watches:
                watch.start()
            deadline = time.monotonic() + _FIRST_LISTS_SECONDS
            _repeat(runs.sync, 0.5, stopping).wait(_FIRST_LISTS_SECONDS)
            for watch in filter(threading.Thread.is_alive, watches):
                watch.tried.wait(max(deadline - time.monotonic(), 0))
            _repeat(cluster.index_nodes, 1, stopping).wait()
        _LOG.info("Serving /mutate, /healthz and /metrics on %s", server.url)
        try:
            server.serve_forever()
        finally:
            for event in (stopping, *(watch.stopping for watch in watches)):
                event.set()
    if runs:
        _repeat(runs.sync, 0, stopping).wait(5)
    _LOG.info("Stopped.")


def _repeat(task: Callable[[], None], seconds: float, stopping: threading.Event) -> threading.Event:
    """Runs the task in a thread, at least once. The event is set when the first run has ended."""
    ran = threading.Event()

    def loop() -> None:
        while not (ran.is_set() and stopping.wait(seconds)):
            try:
                task()
            except Exception as error:
                _LOG.error("A background task failed with a %s. Please report it.", type(error).__name__)
            ran.set()

    threading.Thread(target=loop, daemon=True).start()
    return ran
