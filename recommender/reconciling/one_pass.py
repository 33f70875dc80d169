"""One pass: report, advance what is under way, start what the budget allows, and tell the owners."""

import os
from datetime import timedelta

from collectors.kube.groups import LiveReader
from models.actions.budget import Budget
from models.actions.effects import SeeThrough, open_work
from models.actions.view import Options, View
from models.actions.workloads import survey
from models.devices.catalog import load_catalog
from models.kube.kinds import load_kinds
from models.outcomes import Pass
from models.refusals import Code
from recommender import pipeline
from recommender.applying.clock import Clock
from recommender.applying.engine import Engine
from recommender.applying.executor import Executor, LiveExecutor
from recommender.applying.lease import Lease
from recommender.applying.outcomes import outcome_of
from recommender.applying.writer import Writer
from recommender.notifying.delivery import deliver
from recommender.notifying.routes import Routes
from recommender.reconciling.publishing import publish_tasks
from recommender.reconciling.stops import stop_tasks, with_stops
from recommender.settings import Settings
from recommender.sources.connections import require_kube
from recommender.store.passes import save_pass


def run_pass(settings: Settings, clock: Clock, lease_namespace: str, *, yes: bool) -> Pass:
    now, policy = clock.now(), settings.automation
    report = pipeline.run(settings, now)
    client = Writer(require_kube(settings), dry_run=not yes)
    checker, lease = Writer(client, dry_run=True), Lease(client, lease_namespace, clock)
    executor = LiveExecutor(checker, client, lease, clock) if yes else Executor(checker)
    options = Options(frozenset([Code.GITOPS] if policy.stop_gitops else []), policy=policy)
    view = View(
        LiveReader(client),
        load_kinds(settings.kinds),
        load_catalog(settings.gpus),
        now,
        options,
        report.nodes,
    )
    engine = Engine(
        view.at(now, tracked=survey(view, [each.namespace for each in report.namespaces])),
        executor,
        clock,
        Budget(policy.max_pods),
    )
    if yes:
        lease.acquire(timedelta())
    engine.advance([SeeThrough(each.subject(work.action), each) for each, work in open_work(engine.view)])
    if "stop-idle" in policy.actions:
        engine.advance(stop_tasks(report, settings, client, clock))
        report = with_stops(report, engine.results.values()) if yes else report
    if "publish" in policy.actions:
        so_far = [outcome_of(step, not yes) for step in engine.results.values()]
        engine.advance(publish_tasks(engine.view, report, settings.model, so_far))
    lease.release()
    if yes and settings.store and (routes := Routes(settings, os.environ)):
        deliver(report, routes, settings, clock.now(), send=True)
    outcomes = (
        outcome_of(step, not yes).model_copy(update={"since": now}) for step in engine.results.values()
    )
    record = Pass(dry_run=not yes, outcomes=tuple(outcomes), started_at=now, actions=policy.actions)
    if settings.store:
        save_pass(settings.store, record)
    return record
