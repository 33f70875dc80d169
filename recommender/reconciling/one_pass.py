"""One pass: advance what is under way, report, start what the budget allows, and tell the owners.

A part that fails is noted, and the parts that do not need it go on. So a Prometheus that is down keeps no
node cordoned, and no failed change from being rolled back.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import datetime

from models.actions.effects import SeeThrough, open_work
from models.actions.plans.stages import tidy_tasks
from models.actions.unattended.sizes import UNDONE_FOR
from models.actions.unattended.tasks import FinishNode, nodes_under_way, still_failed
from models.actions.workloads import survey
from models.automation import Automated
from models.errors import RightsizerError
from models.followup.status import status_of
from models.outcomes import Outcome, Pass, Phase
from models.refusals import Code, Refusal
from models.report import Report
from models.reporting.merging import failed_namespaces
from models.usage.buckets import HOUR_SECONDS
from recommender import pipeline
from recommender.applying.clock import Clock
from recommender.applying.trust import require_trusted
from recommender.formats.status_words import ledger_line
from recommender.reconciling.actor import Actor
from recommender.reconciling.publishing import publish_tasks
from recommender.reconciling.sizes_and_nodes import SizesAndNodes, resizing_action
from recommender.reconciling.stops import stop_tasks, with_stops
from recommender.reconciling.windows import closed_actions
from recommender.settings import Settings
from recommender.sources.connections import named_namespaces
from recommender.sources.live_changes import with_resizes
from recommender.store.passes import last_pass, report_of, save_pass

_MAX_AGE_SECONDS = 24 * HOUR_SECONDS  # as for `apply`; only an old --end can come to that


def run_pass(settings: Settings, clock: Clock, lease_namespace: str, *, yes: bool) -> Pass:
    began, policy, store = clock.now(), settings.automation, settings.store
    last = (store and last_pass(store)) or Pass(dry_run=True, outcomes=(), started_at=began)
    routes, errors = None, list[str]()
    if settings.notify_url or settings.notify_routes:  # a bad URL is found before anything changes
        from recommender.notifying.routes import Routes

        routes = Routes(settings, os.environ)
    actor = Actor(
        settings, clock, lease_namespace, closed_actions(policy, began, last.last_acted_at), yes=yes
    )
    namespaces, report = named_namespaces(settings, actor.client), None

    with _noting(errors), actor.holding_the_lease():
        _go_on_with_workloads(actor, namespaces)
        _go_on_with_nodes(actor, last.last_changed)
        actor.decline(still_failed(actor.view, last.outcomes))
    with _noting(errors):
        report = _report(settings, clock.now(), errors)
    with _noting(errors), actor.holding_the_lease():
        if report:
            report = _begin(actor, report, settings, last.last_changed, errors)
        if "repartition" in policy.actions:  # last, so that a wait which has just ended is not lost
            _end_overdue_cordons(actor)
    if report and routes:
        from recommender.notifying.delivery import deliver

        with _noting(errors), redirect_stdout(sys.stderr):  # what is not sent is printed
            deliver(report, routes, settings, clock.now(), send=yes and "notify" not in policy.dry_run)

    last = (store and last_pass(store)) or last  # another pass may have ended meanwhile
    outcomes = _with_since(
        actor.outcomes, [each for each in last.outcomes if each.key not in actor.went_on], began
    )
    record = Pass(
        dry_run=not yes,
        outcomes=outcomes,
        summary=(ledger_line(status_of(report)),) if report else (),
        started_at=began,
        actions=policy.actions,
        errors=tuple(dict.fromkeys(errors)),
        report=report_of(store, report) if store and report else None,
        last_acted_at=began if yes and report else last.last_acted_at,
        last_changed=_last_changed(actor, last.last_changed, began),
    )
    if store:
        save_pass(store, record)
    return record


@contextmanager
def _noting(errors: list[str]) -> Iterator[None]:
    try:
        yield
    except RightsizerError as error:
        if error.exit_status != 1:  # wrong usage is for a person to see at once
            raise
        errors.append(f"{error.cause} {error.fix}".strip())


def _report(settings: Settings, now: datetime, errors: list[str]) -> Report:
    report = pipeline.run(settings, now)
    require_trusted(report, now, _MAX_AGE_SECONDS)
    if pipeline.exit_status(report.findings, settings):
        errors.append(f"Could not read {', '.join(sorted(failed_namespaces(report.findings)))}.")
    return report


def _go_on_with_workloads(actor: Actor, namespaces: Sequence[str]) -> None:
    """Takes on what earlier runs began. That comes before the report, which then shows its effect."""
    stops: Automated | None = "stop-idle" if "stop-idle" in actor.policy.actions else None
    if not ((resizes := resizing_action(actor)) or stops):
        return
    actor.look_again(tracked=survey(actor.view, namespaces))
    for workload, work in list(open_work(actor.view)):
        if (action := resizes if work.rollout else stops) and (
            not namespaces or workload.namespace in namespaces
        ):
            actor.advance(action, [SeeThrough(workload.subject(work.action), workload)], at_once=True)


def _go_on_with_nodes(actor: Actor, last_changed: Mapping[str, datetime]) -> None:
    """Takes on each node that is past its wait or, if the policy has since changed, gives ours back."""
    if actor.acts_on("repartition") or ("repartition" in actor.policy.actions and not actor.yes):
        busy = (name for name, work in nodes_under_way(actor.view).items() if work.phase != "waiting")
        actor.advance("repartition", map(FinishNode, busy), at_once=True)
    elif last_changed:
        why = Refusal(Code.NOT_OPTED_IN, "The policy no longer repartitions nodes.")
        tasks = (FinishNode(name, why) for name in nodes_under_way(actor.view))
        actor.advance(None, (task for task in tasks if task.subject.title in last_changed))


def _end_overdue_cordons(actor: Actor) -> None:
    """Gives back each node that has waited too long. The others keep what the pass has said of them."""
    said = dict(actor.steps)
    actor.advance("repartition", tidy_tasks(actor.view))
    actor.steps |= {key: step for key, step in said.items() if actor.steps[key].phase == Phase.UNCHANGED}


def _begin(
    actor: Actor, report: Report, settings: Settings, last_changed: Mapping[str, datetime], errors: list[str]
) -> Report:
    """Starts what the report calls for, and returns it with the warnings and stops that were made."""
    actor.look_again(reported_nodes=report.nodes)
    if "stop-idle" in actor.policy.actions:
        with _noting(errors):
            actor.advance("stop-idle", stop_tasks(report, settings, actor.client, actor.clock))
        report = with_stops(report, actor.steps_taken)
    if action := resizing_action(actor):
        with _noting(errors):
            SizesAndNodes(actor, action, report, settings.model, last_changed).run()
        report = with_resizes(report, actor.view, actor.steps_taken)
    if "publish" in actor.policy.actions:
        with _noting(errors):
            actor.advance(
                "publish", publish_tasks(actor.view, report, settings.model, actor.outcomes), at_once=True
            )
    return report


def _with_since(
    outcomes: Sequence[Outcome], earlier: Sequence[Outcome], now: datetime
) -> tuple[Outcome, ...]:
    def state(each: Outcome) -> object:
        return each.key, each.phase, each.code

    since = {state(each): each.since for each in earlier}
    return tuple(each.model_copy(update={"since": since.get(state(each)) or now}) for each in outcomes)


def _last_changed(actor: Actor, earlier: Mapping[str, datetime], now: datetime) -> dict[str, datetime]:
    changed = (
        step.subject.title
        for step in actor.steps_taken
        if step.subject.action in ("resize", "repartition")
        and not step.was_declined
        and step.phase != Phase.FAILED
    )
    return {title: at for title, at in earlier.items() if now - at < UNDONE_FOR} | dict.fromkeys(changed, now)
