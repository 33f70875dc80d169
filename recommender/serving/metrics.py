"""The text of /metrics. What was not measured, or is not set, has no series: it is never zero."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from models.report import Recommendation, Report
from models.sizes import MODEL_NAMES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "gpu_rightsizer_"
_ENTRY_LABELS = ("namespace", "kind", "name", "role", "container", "model")
_AMOUNTS = ("cpu_request_cores", "cpu_limit_cores", "memory_request_bytes", "memory_limit_bytes")

_Row = tuple[tuple[str, ...], float | None]


@dataclass(frozen=True)
class Progress:
    """How the runs have gone since the server started."""

    succeeded: int = 0
    failed: int = 0
    skipped: int = 0
    last_success: float | None = None  # epoch seconds
    seconds: float | None = None  # how long that run took


def progress_metrics(progress: Progress) -> bytes:
    runs = CounterMetricFamily(_PREFIX + "runs", "Runs since the server started.", labels=["result"])
    counts = {"success": progress.succeeded, "failure": progress.failed, "skipped": progress.skipped}
    for result, count in counts.items():
        runs.add_metric([result], count)
    return _render(
        runs,
        _gauge(
            "last_success_timestamp_seconds", "When the report was made.", (), [((), progress.last_success)]
        ),
        _gauge("last_success_duration_seconds", "How long that took.", (), [((), progress.seconds)]),
    )


def report_metrics(report: Report) -> bytes:
    about = [((report.source, report.policy), 1)]
    window = (report.window.end - report.window.start).total_seconds() if report.window else None
    return _render(
        _gauge("report_info", "The source demo is synthetic data.", ("source", "policy"), about),
        _gauge("window_seconds", "The length of the window that GPU-hours cover.", (), [((), window)]),
        *_hours(report),
        *_sizes(report.recommendations),
    )


def _hours(report: Report) -> Iterator[Metric]:
    totals = {summary.namespace: summary.totals for summary in report.namespaces}
    for what in ("held", "used", "idle"):
        rows = [((name,), getattr(each.spend, f"gpu_hours_{what}")) for name, each in totals.items()]
        yield _gauge(f"{what}_gpu_hours", f"Whole-card hours {what} in the window.", ("namespace",), rows)
    recoverable = [
        ((name, model), savings.gpu_hours + (each.spend.gpu_hours_idle or 0))
        for name, each in totals.items()
        for model, savings in each.savings.items()
        if each.spend.gpu_hours_used is not None
    ]
    about = "Whole-card hours in the window that resizing, and stopping what is idle, would free."
    yield _gauge("recoverable_gpu_hours", about, ("namespace", "model"), recoverable)


def _sizes(entries: Iterable[Recommendation]) -> Iterator[Metric]:
    sizes = [
        ((each.namespace, each.kind, each.name, each.role or "", each.container, model), each.size(model))
        for each in entries
        for model in MODEL_NAMES
    ]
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


def _gauge(name: str, about: str, labels: tuple[str, ...], rows: Iterable[_Row]) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, about, labels=labels)
    for values, amount in rows:
        if amount is not None:
            family.add_metric(values, amount)
    return family


@dataclass(frozen=True, eq=False)
class _Families(Collector):
    families: tuple[Metric, ...]

    def collect(self) -> Iterable[Metric]:
        return (family for family in self.families if family.samples)


def _render(*families: Metric) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Families(families))
    return generate_latest(registry)
