"""One run: collect, size, price, and keep the result if there is a store."""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial

from collectors.failures import NamespaceError, confined_to
from collectors.price_files import load_prices
from collectors.sources import Collection
from models.capacity.over_time import Steps
from models.costs.evaluation import CostEvaluator
from models.devices.catalog import load_catalog
from models.errors import UsageError
from models.findings import Finding
from models.followup.changes import follow_up
from models.kube.kinds import load_kinds
from models.kube.waits import Waiting
from models.report import NamespaceSummary, Period, Recommendation, Report
from models.reporting.merging import failed_namespaces
from models.reporting.priorities import biggest_saving_first
from models.reporting.summing import with_history, with_totals
from models.runtimes.catalog import load_runtimes
from models.sizes import ModelName
from models.sizing.policy import Options, policies_of
from models.sizing.whole_pod import reconcile_pods
from models.sizing.workload import size_workload
from models.usage.buckets import HOUR_SECONDS, Window
from models.usage.workloads import Snapshot, Workload
from recommender.bookkeeping import RunLedger
from recommender.settings import Settings
from recommender.store.ledger import save_ledger
from recommender.store.persistence import save_report, settings_digest, shard_end, window_length
from recommender.store.regressions import Remembered, recall, remember


def run(settings: Settings, now: datetime) -> Report:
    as_part = {}
    if settings.shard:
        settings = settings.model_copy(update={"end": shard_end(settings, now)})
        as_part["shard_settings"] = settings_digest(settings)
    report = build_report(collect(settings, now), settings, now).model_copy(update=as_part)
    if settings.store:
        save_report(report, settings, now)
        if report.source == "cluster" and report.policy == "default":
            remember(settings.store, report, now)
            save_ledger(settings.store, report)
    return report


def options_of(settings: Settings) -> Options:
    tuning: dict[ModelName, dict[str, float]] = {"cost": settings.cost, "performance": settings.performance}
    policies_of(tuning)  # refuses a bad key before any namespace is read
    catalog = load_catalog(settings.gpus)
    if (settings.target_gpu or settings.min_history) and not (
        settings.files and settings.policy == "default"
    ):
        raise UsageError(
            "--target-gpu and --min-history are for a trial run's log.",
            "Give it with --from, and no --policy.",
        )
    if settings.target_gpu and not catalog.find(settings.target_gpu):
        known = ", ".join(model.id for model in catalog.models)
        raise UsageError(
            f"--target-gpu {settings.target_gpu} is not in the catalogue.", f"Name one of: {known}."
        )
    return Options(
        catalog=catalog,
        target_gpu=catalog.find(settings.target_gpu),
        min_history_seconds=settings.min_history or HOUR_SECONDS,
        kinds=load_kinds(settings.kinds),
        runtimes=load_runtimes(settings.runtimes),
        policy=settings.policy,
        max_slowdown=settings.max_slowdown,
        latency_limits=settings.latency_limits,
        sharing=settings.sharing,
        mig_strategy=settings.mig_strategy,
        tuning=tuning,
    )


def window_of(settings: Settings, now: datetime) -> Window:
    end = int((settings.end or now).timestamp())
    return Window(end - window_length(settings), end)


def collect(settings: Settings, now: datetime) -> Collection:
    """Collects usage from the one source that the settings name. The demo is never a fallback."""
    if settings.shard and (settings.demo or settings.files):
        raise UsageError("--shard splits a cluster's namespaces, not files or the demo.", "Drop it.")
    if settings.demo:
        from collectors.demo.cluster import collect_demo

        return collect_demo(settings.namespaces, window_of(settings, now))
    if settings.files:
        from recommender.sources.files import collect_files

        return collect_files(settings)
    from recommender.sources.cluster import collect_cluster

    return collect_cluster(settings, window_of(settings, now), now)


def size_snapshot(
    snapshot: Snapshot, options: Options, remembered: Remembered | None = None
) -> list[Recommendation]:
    """Sizes each workload, and returns the entries in the snapshot's order."""
    size: Callable[[Workload, Snapshot, Options], Recommendation] = size_workload
    if options.policy == "kruize":
        from models.peers.kruize import size_like_kruize

        size = size_like_kruize
    entries, remembered = [], remembered or {}
    for workload in snapshot.workloads:
        with confined_to(snapshot.namespace, partial("/".join, (workload.key.kind, workload.key.name))):
            entry = size(workload, snapshot, options)
            if options.policy != "kruize":
                entry = follow_up(entry, workload, snapshot.window, options, remembered.get(workload.key, ()))
            entries.append(entry)
    return entries if options.policy == "kruize" else reconcile_pods(snapshot.workloads, entries)


def exit_status(findings: Iterable[Finding], settings: Settings) -> int:
    """Returns 1 if a namespace that the user named could not be read, even if the others were."""
    return int(not failed_namespaces(findings).isdisjoint(settings.namespaces))


def build_report(collection: Collection, settings: Settings, now: datetime) -> Report:
    options, prices = options_of(settings), load_prices(settings.prices)
    findings = list(collection.findings)
    recommendations: list[Recommendation] = []
    namespaces: list[NamespaceSummary] = []
    failures: list[NamespaceError] = []
    evaluator = CostEvaluator(options, prices)
    store = settings.store if collection.source == "cluster" else None
    ledger, waiting = RunLedger(collection, settings, now, options.catalog, prices), list[Waiting]()
    for snapshot in collection.snapshots:
        ledger.add(snapshot, None)
        if failed_namespaces(snapshot.findings):  # it gets no summary, which would count as zero
            findings += snapshot.findings
            continue
        try:
            with confined_to(snapshot.namespace):
                remembered = recall(store, snapshot.namespace, collection.window.end) if store else {}
                evaluated, summary = evaluator.evaluate(
                    snapshot, size_snapshot(snapshot, options, remembered)
                )
                summary = with_history(summary, snapshot, evaluated, options.catalog)
                ledger.add(snapshot, evaluated)
        except NamespaceError as error:
            failures.append(error)
            findings.append(error.logged_finding())
            continue
        recommendations += evaluated
        namespaces.append(summary)
        waiting += snapshot.waiting
        findings += (
            finding.model_copy(update={"namespace": snapshot.namespace}) for finding in snapshot.findings
        )
    if failures and not namespaces and not settings.shard:
        raise failures[0]
    report = Report(
        generated_at=now.replace(microsecond=0),
        source=collection.source,
        cluster=collection.cluster,
        policy=settings.policy,
        window=Period.model_validate({"start": collection.window.start, "end": collection.window.end}),
        prices=prices.about,
        findings=tuple(findings),
        recommendations=biggest_saving_first(recommendations),
        namespaces=tuple(namespaces),
        all_namespaces=settings.all_namespaces or not (settings.namespaces or collection.source == "cluster"),
        nodes=None
        if collection.nodes is None
        else tuple(node for node in collection.nodes if node.gpus or node.dra_gpus),
        kueue_version=collection.kueue_version,
        gpu_quotas=collection.gpu_quotas,
        shard=settings.shard,
        waiting=tuple(waiting),
        queued=collection.queued and Steps(collection.window).of_queues(collection.queued),
        ledger=ledger.accounts() if collection.source != "files" else (),
    )
    return with_totals(report, options.catalog)
