"""Runs the schedule and the routes until SIGTERM or Ctrl-C. The only module that imports APScheduler."""

import logging
from datetime import UTC, datetime

from apscheduler.events import EVENT_JOB_MAX_INSTANCES
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from recommender.serving.http import HttpServer
from recommender.serving.runs import Runner
from recommender.serving.schedules import Schedule

_LOG = logging.getLogger(__name__)


class _Trigger(BaseTrigger):  # type: ignore[misc]
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        """Counts from now, so that the times missed while a machine slept come to one run."""
        return self._schedule.next_after(max(now, previous_fire_time or now))


def serve(schedule: Schedule, runner: Runner, server: HttpServer) -> None:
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
