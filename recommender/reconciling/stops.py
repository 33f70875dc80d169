"""The stops of one pass, or of one run of `reclaim`."""

from collections.abc import Iterable
from datetime import datetime
from functools import cache

from collectors.kube.groups import LiveReader
from models.actions.hub_stops import SeeServerStopped
from models.actions.idle_candidates import Candidate, candidates_of
from models.actions.requeue import REQUEUED_EVENT, requeue_tasks
from models.actions.steps import Announce, Step, Task
from models.actions.stop_idle import StopIdle
from models.actions.stopping import STOPPED_EVENT, WARNED_EVENT
from models.actions.view import View
from models.devices.catalog import load_catalog
from models.kube.kinds import load_kinds
from models.outcomes import Phase
from models.report import Recommendation, Report, StoppedObject
from recommender.applying.clock import Clock
from recommender.applying.fresh_check import FreshCheck
from recommender.applying.hubs import LiveHubs
from recommender.applying.writer import Writer
from recommender.settings import Settings
from recommender.store.sent_notices import SentNotices, stop_key

_Times = tuple[datetime | None, datetime | None]
"""When an object is to be stopped, and when it was."""


def stop_tasks(report: Report, settings: Settings, client: Writer, clock: Clock) -> list[Task]:
    """Makes a task for each workload that is idle, warned, being stopped by its hub, or to be requeued."""
    policy, hubs = settings.automation, LiveHubs(settings)
    fresh = FreshCheck(client, settings.model_copy(update={"store": None}), clock)
    delivered = cache(lambda: SentNotices(settings.store).delivered() if settings.store else {})

    def delivered_at(each: Candidate, stop_at: datetime) -> datetime | None:
        return delivered().get(stop_key(each.namespace, each.kind, each.name, stop_at))

    heard = None if policy.warn_by_event else delivered_at
    idle = [
        StopIdle(each, policy.grace, fresh.objection, heard, hubs)
        for each in candidates_of(report, settings.namespaces)
    ]
    if not client.dry_run:
        hubs.forget_outdated(report)
    everywhere, taken = report.all_namespaces and not settings.namespaces, {task.subject for task in idle}
    namespaces = settings.namespaces or sorted({each.namespace for each in report.recommendations})
    stopping = (SeeServerStopped(hubs, *key) for key in hubs.stops if everywhere or key[0] in namespaces)
    view = View(LiveReader(client), load_kinds(settings.kinds), load_catalog(settings.gpus), clock.now())
    return [
        *requeue_tasks(view, namespaces, everywhere=everywhere),
        *(task for task in stopping if task.is_open and task.subject not in taken),
        *idle,
    ]


def with_stops(report: Report, steps: Iterable[Step]) -> Report:
    """Gives the report the warnings, cancellations and stops that these steps have made since."""
    news = {step.subject[1:]: times for step in steps if (times := _times_after(step))}
    entries = tuple(_updated(entry, news) for entry in report.recommendations)
    return report.model_copy(update={"recommendations": entries}) if news else report


def _times_after(step: Step) -> _Times | None:
    """Reads what a step has changed, or returns None if the report is still right."""
    said = {write.reason: write.at for write in step.writes if isinstance(write, Announce)}
    if step.subject.action == "undo" and step.phase == Phase.DONE and REQUEUED_EVENT in said:
        return None, None
    if step.subject.action != "stop-idle" or step.clears_the_way:
        return None
    if step.phase in (Phase.ANNOUNCED, Phase.WAITING) and WARNED_EVENT in said:
        return said[WARNED_EVENT], None
    if step.phase == Phase.DONE:
        return None, said.get(STOPPED_EVENT)
    ended = step.phase in (Phase.CANCELLED, Phase.REVERTED, Phase.FAILED) and step.writes
    return (None, None) if ended else None


def _updated(entry: Recommendation, news: dict[tuple[str | None, str, str], _Times]) -> Recommendation:
    names = entry.pool.members if entry.pool else (entry.name,)
    own = {name: times for name in names if (times := news.get((entry.namespace, entry.kind, name)))}
    if not own:
        return entry
    if not entry.pool:
        return entry.model_copy(update=dict(zip(("stop_at", "reclaimed_at"), own[entry.name], strict=True)))
    owners = {run.name: run.owner for run in entry.stopped_runs} | {
        run.name: run.owner for run in entry.idle_runs
    }
    stopped = [run for run in entry.stopped_runs if run.name not in own]
    stopped += (
        StoppedObject(name=name, owner=owners.get(name), at=at) for name, (_, at) in own.items() if at
    )
    idle = tuple(
        run.model_copy(update={"stop_at": own[run.name][0]}) if run.name in own else run
        for run in entry.idle_runs
        if not (run.name in own and own[run.name][1])
    )
    stop_at = min(filter(None, (run.stop_at for run in idle)), default=None)
    return entry.model_copy(update={"idle_runs": idle, "stopped_runs": tuple(stopped), "stop_at": stop_at})
