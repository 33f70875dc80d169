"""The text of /metrics. What was not measured, or is not set, has no series: it is never zero."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from models.devices.catalog import Catalog, load_catalog
from models.followup.status import status_of
from models.kube.owners import OfContainer
from models.outcomes import Outcome, Pass
from models.planning.planner import outlook
from models.report import Recommendation, Report
from models.reporting.merging import failed_namespaces
from models.sizes import MODEL_NAMES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "gpu_rightsizer_"
_ENTRY_LABELS = ("namespace", "kind", "name", "role", "container", "model")
_STANDING_LABELS = ("action", "phase", "code")
_AMOUNTS = ("cpu_request_cores", "cpu_limit_cores", "memory_request_bytes", "memory_limit_bytes")

_LEDGER = {
    "cards_freed": "Physical cards that our own changes keep free now.",
    "gpu_hours": "Whole-card hours that our own changes have saved since the store began.",
    "cost": "The price of those hours.",
}
_Row = tuple[tuple[str, ...], float | None]


@dataclass(frozen=True)
class RunCounts:
    """How the runs have gone since the server started."""

    succeeded: int = 0
    failed: int = 0
    skipped: int = 0
    last_success: float | None = None  # epoch seconds
    seconds: float | None = None  # how long that run took


def run_metrics(runs: RunCounts) -> bytes:
    counter = CounterMetricFamily(_PREFIX + "runs", "Runs since the server started.", labels=["result"])
    counts = {"success": runs.succeeded, "failure": runs.failed, "skipped": runs.skipped}
    for result, count in counts.items():
        counter.add_metric([result], count)
    return _render(
        counter,
        _gauge("last_success_timestamp_seconds", "When the report was made.", (), [((), runs.last_success)]),
        _gauge("last_success_duration_seconds", "How long that took.", (), [((), runs.seconds)]),
    )


def nameless_metrics(report: Report) -> bytes:
    """Returns the part of `report_metrics` that tells nothing of any tenant."""
    about = [((report.source, report.policy), 1)]
    window = (report.window.end - report.window.start).total_seconds() if report.window else None
    return _render(
        _gauge("report_info", "The source demo is synthetic data.", ("source", "policy"), about),
        _gauge("window_seconds", "The length of the window that GPU-hours cover.", (), [((), window)]),
    )


def nameless_pass_metrics(last: Pass) -> bytes:
    """Returns the part of `pass_metrics` that names no namespace, workload or node."""
    facts = {
        "timestamp_seconds": ("When the last pass of reconcile began.", last.started_at.timestamp()),
        "dry_run": ("1 if it only showed what it would do.", last.dry_run),
        "errors": ("How many of its parts failed.", len(last.errors)),
        "stuck": ("How many of its actions need a person.", len(last.stuck)),
    }
    counts = Counter(map(_standing, last.outcomes))
    return _render(
        *(_gauge(f"last_pass_{name}", about, (), [((), fact)]) for name, (about, fact) in facts.items()),
        _gauge("last_pass_outcomes", "How many actions it left so.", _STANDING_LABELS, counts.items()),
    )


def pass_metrics(last: Pass) -> bytes:
    stuck = {
        (each.namespace or "", each.kind, each.name, *_standing(each)): each.since.timestamp()
        for each in last.stuck
        if each.since
    }
    about, labels = (
        "Since when this action has not gone on.",
        ("namespace", "kind", "name", *_STANDING_LABELS),
    )
    return nameless_pass_metrics(last) + _render(
        _gauge("stuck_since_timestamp_seconds", about, labels, stuck.items())
    )


def _standing(outcome: Outcome) -> tuple[str, ...]:
    return outcome.action, outcome.phase.value, outcome.code.value if outcome.code else ""


def withheld_metric() -> bytes:
    about = "The caller sent no token, so the series that name a namespace are left out."
    return _render(_gauge("names_withheld", about, (), [((), 1)]))


def report_metrics(report: Report, catalog: Catalog | None = None) -> bytes:
    failed = [((name,), 1) for name in sorted(failed_namespaces(report.findings))]
    return nameless_metrics(report) + _render(
        _gauge(
            "namespace_failed", "It could not be read, so it has no other series.", ("namespace",), failed
        ),
        *_cards(report, catalog or load_catalog()),
        *_hours(report),
        *_changes(report),
        *_sizes(report.recommendations),
    )


def _cards(report: Report, catalog: Catalog) -> Iterator[Metric]:
    """Yields the counts of physical cards, and the devices that are waited for."""
    for count in ("installed", "in_use", "needed_now", "needed_after_advice"):
        rows = [((each.model,), getattr(each, count)) for each in report.capacity or ()]
        yield _gauge(f"cards_{count}", f"Physical cards {count.replace('_', ' ')}.", ("gpu_model",), rows)
    plan = outlook(report, "performance", catalog) if report.nodes else None
    gain = dict(plan.gain) if plan and plan.gain else {}
    rows = [((who,), gain.get(f"by_{who}")) for who in ("engine", "git", "owners")]
    yield _gauge("cards_to_free", "Physical cards that a plan would free, by who must act.", ("by",), rows)
    waiting: Counter[tuple[str, ...]] = Counter()
    for wait in report.waiting:
        waiting[wait.namespace, wait.resource, wait.reason] += wait.count
    yield _gauge(
        "waiting_gpus", "Devices that are waited for.", ("namespace", "resource", "reason"), waiting.items()
    )


def _hours(report: Report) -> Iterator[Metric]:
    totals = {summary.namespace: summary.totals for summary in report.namespaces}
    for what in ("held", "used", "idle"):
        rows = [((name,), getattr(total.spend, f"gpu_hours_{what}")) for name, total in totals.items()]
        yield _gauge(f"{what}_gpu_hours", f"Whole-card hours {what} in the window.", ("namespace",), rows)
    waited = [((name,), total.gpu_hours_waiting) for name, total in totals.items()]
    yield _gauge("waiting_gpu_hours", "Whole-card hours waited for in the window.", ("namespace",), waited)
    recoverable = [
        ((name, model), savings.gpu_hours + (total.spend.gpu_hours_idle or 0))
        for name, total in totals.items()
        for model, savings in total.savings.items()
        if total.spend.gpu_hours_used is not None
    ]
    about = "Whole-card hours in the window that resizing, and stopping what is idle, would free."
    yield _gauge("recoverable_gpu_hours", about, ("namespace", "model"), recoverable)


def _changes(report: Report) -> Iterator[Metric]:
    status = status_of(report)
    regressed = {_labels(change): 1 for change in status.changes if change.needs_restoring}
    about = "A change of its size did harm, and has not been restored."
    yield _gauge("regressed", about, _ENTRY_LABELS[:-1], regressed.items())
    for name, about in _LEDGER.items():
        groups = [((group.name,), getattr(group, name)) for group in status.ledger.groups]
        yield _gauge(f"ledger_{name}", about, ("namespace",), groups)
    saved = [((name,), saving.gpu_hours) for name, saving in status.namespaces.items()]
    yield _gauge(
        "saved_gpu_hours", "Whole-card hours that changes in the window saved.", ("namespace",), saved
    )


def _sizes(entries: Iterable[Recommendation]) -> Iterator[Metric]:
    sizes = [((*_labels(entry), model), entry.size(model)) for entry in entries for model in MODEL_NAMES]
    about = "What to set. It repeats the present size where there is no advice."
    for amount in _AMOUNTS:
        rows = [(labels, getattr(size, amount)) for labels, size in sizes]
        yield _gauge(f"advised_{amount}", about, _ENTRY_LABELS, rows)
    gpus = [
        ((*labels, size.gpu.resource, size.gpu.profile or ""), size.gpu.count)
        for labels, size in sizes
        if size.gpu
    ]
    yield _gauge("advised_gpus", about, (*_ENTRY_LABELS, "resource", "profile"), gpus)


def _labels(entry: OfContainer) -> tuple[str, ...]:
    return entry.namespace, entry.kind, entry.name, entry.role or "", entry.container


def _gauge(name: str, about: str, labels: tuple[str, ...], rows: Iterable[_Row]) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, about, labels=labels)
    for values, amount in rows:
        if amount is not None:
            family.add_metric(values, amount)
    return family


def _render(*families: Metric) -> bytes:
    return generate_latest(_Families([family for family in families if family.samples]))


@dataclass(frozen=True)
class _Families(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
