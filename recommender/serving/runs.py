"""Makes a report or a pass on a schedule, each in a child process, and remembers the last good report.

A child has new clients and freshly read credentials, gives its memory back, can be stopped at once,
and cannot take the server down with it. The store is written by rename, so stopping one loses nothing.
"""

import contextlib
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from apscheduler.events import EVENT_JOB_MAX_INSTANCES
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger
from pydantic import ValidationError

from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.outcomes import Pass
from models.report import Report
from recommender.formats.pass_text import render_pass
from recommender.serving.http import HttpServer
from recommender.serving.metrics import RunCounts, nameless_metrics, report_metrics
from recommender.serving.schedules import Schedule
from recommender.store.documents import DocumentStore

_CALL_MAIN = "from recommender.cli.main import main; raise SystemExit(main())"
# -P keeps a `models` package in the working folder from shadowing ours.
REPORT_COMMAND = (sys.executable, "-P", "-c", _CALL_MAIN)
_GRACE_SECONDS = 3
_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class State:
    """What the routes show. It is replaced whole, so a request never sees half of an update."""

    runs: RunCounts
    report_json: bytes | None = None
    report_metrics: bytes = b""
    nameless_metrics: bytes = b""


class Runner:
    """Runs `command`, which prints a report as JSON and its messages to our stderr.

    With `passes_in`, it prints a pass instead, and leaves its report in that store.
    """

    def __init__(
        self,
        command: Sequence[str],
        deadline_seconds: float,
        catalog: Catalog | None = None,
        passes_in: Path | None = None,
    ) -> None:
        self.state = State(RunCounts())
        self._command, self._catalog, self._passes_in = command, catalog, passes_in
        self._deadline_seconds = deadline_seconds
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._stopping = False

    def restore(self, report: Report) -> None:
        """Shows a stored report until a run succeeds."""
        made_at = report.generated_at.timestamp() if report.generated_at else None
        document = report.model_dump_json().encode()
        self.state = State(RunCounts(last_success=made_at), document, *self._metrics_of(report))

    def run(self) -> None:
        started = time.monotonic()
        try:
            document, has_failed = self._run_child()
            if self._passes_in and document:
                document = _report_of(Pass.model_validate_json(document), self._passes_in)
            elif has_failed:
                raise RightsizerError("The cause is above.")
            metrics = self._metrics_of(Report.model_validate_json(document))
        except (RightsizerError, ValidationError, OSError) as error:
            if self._stopping:
                return
            cause = "It printed no report." if isinstance(error, ValidationError) else error
            kept = " The last good report stays." if self.state.report_json else ""
            _LOG.error("The run failed. %s%s", cause, kept)
            self._count(failed=1)
            return
        seconds = time.monotonic() - started
        with self._lock:
            before = self.state.runs
            after = replace(
                before, succeeded=before.succeeded + (not has_failed), failed=before.failed + has_failed
            )
            self.state = State(replace(after, last_success=time.time(), seconds=seconds), document, *metrics)
        _LOG.info("The run took %.1f s.", seconds)

    def note_skipped(self) -> None:
        _LOG.warning("Skipped a run, because the one before is still going.")
        self._count(skipped=1)

    def _count(self, failed: int = 0, skipped: int = 0) -> None:
        with self._lock:
            before = self.state.runs
            after = replace(before, failed=before.failed + failed, skipped=before.skipped + skipped)
            self.state = replace(self.state, runs=after)

    def stop(self) -> None:
        """Ends the run in progress, and refuses later ones."""
        with self._lock:
            self._stopping, child = True, self._child
        if child:
            _end(child)

    def _metrics_of(self, report: Report) -> tuple[bytes, bytes]:
        return report_metrics(report, self._catalog), nameless_metrics(report)

    def _run_child(self) -> tuple[bytes, bool]:
        """Returns what it printed, and whether it failed."""
        with self._lock:
            if self._stopping:
                raise RightsizerError("The server is stopping.")
            child = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            self._child = child
        with child:
            try:
                document, _ = child.communicate(timeout=self._deadline_seconds)
            except subprocess.TimeoutExpired:
                _end(child)
                raise RightsizerError(
                    f"It was stopped after {self._deadline_seconds:g} s.",
                    "Raise --deadline, or pass --store so that a run fetches only what is new.",
                ) from None
        if child.returncode < 0:
            raise RightsizerError(f"It was killed by signal {-child.returncode}.", "Check the memory limit.")
        return document, bool(child.returncode)


def _report_of(record: Pass, store: Path) -> bytes:
    """Logs what the pass did or would do, since its own output went to us, and returns its report."""
    for line in filter(None, render_pass(record).splitlines()):
        _LOG.info("%s", line)
    documents = DocumentStore(store)
    for saved in documents.saved(Report):
        if saved.path.name == record.report and (report := documents.load(saved, Report)):
            return report.model_dump_json().encode()
    raise RightsizerError("The pass left no report in the store.")


def _end(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    child.kill()


class _Trigger(BaseTrigger):  # type: ignore[misc]
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        """Counts from now, so that the times missed while a machine slept come to one run."""
        return self._schedule.next_after(max(now, previous_fire_time or now))


def serve(schedule: Schedule, runner: Runner, server: HttpServer) -> None:
    """Runs the schedule and the routes until SIGTERM or Ctrl-C."""

    def run() -> None:
        runner.run()
        if not server.should_exit:
            _LOG.info("The next run is at %s.", f"{job.next_run_time:%Y-%m-%dT%H:%M:%SZ}")

    scheduler = BackgroundScheduler(timezone=UTC)
    scheduler.add_listener(lambda _: runner.note_skipped(), EVENT_JOB_MAX_INSTANCES)
    job = scheduler.add_job(
        run,
        _Trigger(schedule),
        next_run_time=datetime.now(UTC),
        max_instances=1,
        misfire_grace_time=None,  # by default a run that starts a second late is dropped
    )
    server.stop_on_signals()
    _LOG.info("Serving /healthz, /metrics and /report on %s", server.url)
    scheduler.start()
    try:
        server.serve_forever()
    finally:
        runner.stop()
        scheduler.shutdown()
    _LOG.info("Stopped.")
