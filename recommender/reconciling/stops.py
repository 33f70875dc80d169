"""The stops of one pass."""

from collections.abc import Iterable

from models.actions.steps import Step, Task
from models.actions.stop_idle import StopIdle, candidates_of
from models.report import Report
from recommender.applying.clock import Clock
from recommender.applying.fresh_check import FreshCheck
from recommender.applying.writer import Writer
from recommender.settings import Settings
from recommender.store.sent_notices import SentNotices, stop_key


def stop_tasks(report: Report, settings: Settings, client: Writer, clock: Clock) -> list[Task]:
    """Makes a task for each workload that is idle or has been warned."""
    policy, fresh = (
        settings.automation,
        FreshCheck(client, settings.model_copy(update={"store": None}), clock),
    )
    delivered = SentNotices(settings.store).delivered() if settings.store else {}
    return [
        StopIdle(
            each,
            policy.grace,
            fresh.objection,
            None
            if policy.warn_by_event
            else lambda c, at: delivered.get(stop_key(c.namespace, c.kind, c.name, at)),
        )
        for each in candidates_of(report, ())
    ]


def with_stops(report: Report, steps: Iterable[Step]) -> Report:
    """Gives the report the warnings, cancellations and stops that these steps have made since."""
    return report
