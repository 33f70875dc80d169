"""A synthetic stand-in for Prometheus, whose answers depend on the clock as a real one's do."""

import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np

from models.findings import Finding
from models.sizes import Size
from models.usage.buckets import Metric, Usage, Window
from models.usage.history import History, PodRecord, Track
from models.usage.workloads import Device
from recommender.store.histories import HistoryStore

HOUR, DAY = 3600, 86400
START = int(datetime(2026, 9, 1, tzinfo=UTC).timestamp())
IDENTITY = {"prometheus": "http://prometheus.example:9090"}
LATE_SECONDS = 600  # how long samples take to arrive
WARNING = Finding(code="partial-data", message="One store did not answer.")


def at(seconds):
    return datetime.fromtimestamp(START + seconds, UTC)


def span(start, end):
    return Window(START + start, START + end)


@dataclass
class Source:
    """`pods` maps names to their start and stop. Like every time here, those are seconds after START."""

    pods: dict = field(default_factory=lambda: {"web-0": (0, 1000 * DAY)})
    now: float = 1000 * DAY
    remembers: float = 2000 * DAY
    failing: tuple = ()  # pods left out of an answer, which is then partial
    record: dict = field(default_factory=dict)
    late: float = LATE_SECONDS
    card: str = "GPU"
    asked: list = field(default_factory=list)

    def __call__(self, window):
        self.asked.append(window)
        ends = np.arange(window.first_bucket, window.last_bucket + 1) * 900.0 - START
        tracks, records = [], []
        for pod, (start, stop) in self.pods.items():
            until = np.minimum(ends, min(window.end - START, self.now - self.late, stop))
            seconds = until - np.maximum(ends - 900, max(start, self.now - self.remembers))
            seconds[seconds <= 0] = np.nan
            if pod not in self.failing and not np.isnan(seconds).all():
                tracks += self._tracks(pod, window.first_bucket, ends, seconds)
                known = {"kind": "Deployment", "name": pod[:-2], "size": Size(cpu_request_cores=2)}
                records.append(PodRecord(pod=pod, container="app", **known | self.record))
        findings = (WARNING,) if self.failing else ()
        return History(tuple(tracks), tuple(records), findings, ("up",), complete=not self.failing)

    def _tracks(self, pod, first, ends, seconds):
        noise = (ends * 7919 + zlib.crc32(pod.encode())) % 1009 / 1009
        # A mean that falls as the bucket fills, and a series that only an unfinished bucket has.
        own = {
            Metric.RUNNING_SECONDS: seconds,
            Metric.CPU_MEAN: noise * 900 / seconds,
            Metric.MEMORY_PEAK: 2.0**40 + seconds,
        }
        gpu = {
            Metric.GPU_PEAK: noise * seconds / 900,
            Metric.POWER_MEAN: np.where(seconds < 900, 0.0, np.nan),
        }
        device = Device(f"{self.card}-{pod}", model_name="NVIDIA A100-SXM4-40GB", node="node-0", index="0")
        return [
            Track(pod, "app", "app:1", None, Usage(first, own)),
            Track(pod, "app", "", device, Usage(first, gpu)),
        ]


def run(path, source, window, identity=IDENTITY, namespace="ml0", retention=None, **options):
    """One run at the source's time."""
    return HistoryStore(path, identity, retention, **options).history(
        namespace, window, at(source.now), source
    )


def plain(history):
    """What sizing reads of a History, in a form that compares bit for bit."""
    usages = {track.key: track.usage.trimmed() for track in history.tracks}
    series = {
        (key, metric): (usage.first_bucket, np.where(np.isnan(row), -1.0, row).tobytes())
        for key, usage in usages.items()
        for metric, row in usage.series.items()
    }
    return series, sorted(history.records, key=lambda each: each.pod), history.findings, history.complete


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}
