"""One entry's stored usage, ready to draw: in each bucket, its busiest pod or device."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from models.devices.catalog import Catalog
from models.quantities import MIB
from models.report import Recommendation, Run
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Array, Metric, Window, bucket_of
from models.usage.history import Track
from recommender.formats.html_figures import relative_compute

# For each gauge: whether a device has it, its mean and peak, and what brings them to the gauge's unit.
_SOURCES = {
    "gpu": (True, Metric.GPU_MEAN, Metric.GPU_PEAK, 1),
    "gpu-memory": (True, None, Metric.GPU_MEMORY_PEAK, MIB),
    "cpu": (False, Metric.CPU_MEAN, Metric.CPU_PEAK, 1),
    "memory": (False, None, Metric.MEMORY_PEAK, 1),
}


@dataclass(frozen=True)
class Series:
    """Value `i` covers `step` seconds from `start + i * step`. A gap is NaN."""

    start: float
    step: float
    peak: Array
    mean: Array | None = None

    @property
    def end(self) -> float:
        return self.start + len(self.peak) * self.step

    def thinned(self, most: int) -> "Series":
        """Reduces it to at most `most` values. Each peak is the highest of those that it stands for."""
        size = math.ceil(len(self.peak) / most)
        groups = np.arange(len(self.peak)) // size
        mean = None if self.mean is None else np.asarray(pd.Series(self.mean).groupby(groups).mean())
        return Series(
            self.start, self.step * size, np.asarray(pd.Series(self.peak).groupby(groups).max()), mean
        )

    def days(self) -> dict[float, list[float]]:
        """Gives the least, the quartiles and the greatest of each UTC day's peaks, by the day's start."""
        days = (self.start + np.arange(len(self.peak)) * self.step) // DAY_SECONDS * DAY_SECONDS
        quartiles = pd.Series(self.peak).groupby(days).quantile(np.linspace(0, 1, 5)).unstack().dropna()
        return dict(zip(quartiles.index, quartiles.to_numpy().tolist(), strict=True))


def series_of(
    entry: Recommendation, tracks: Iterable[Track], window: Window, catalog: Catalog
) -> dict[str, Series]:
    """Builds a series for each gauge, by the gauge's name. What was never measured is left out."""
    first, last = window.first_bucket, window.last_bucket
    runs: dict[str, list[Run]] = defaultdict(list)
    for run in entry.runs:
        runs[run.pod].append(run)
    rows = {metric: np.full(last - first + 1, np.nan) for metric in Metric}
    for track in tracks:
        # Some exporters name a device's pod but not its container.
        if track.pod in runs and track.container in (
            (entry.container, "") if track.device else (entry.container,)
        ):
            _keep_highest(rows, first, track, runs[track.pod], _compute_scale(entry, track, catalog))
    found = {}
    for name, (_, mean_metric, peak_metric, unit) in _SOURCES.items():
        mean = rows[mean_metric] if mean_metric and not np.isnan(rows[mean_metric]).all() else None
        peak = rows[peak_metric] if mean is None else np.fmax(rows[peak_metric], mean)
        if not np.isnan(peak).all():
            found[name] = Series((first - 1) * BUCKET_SECONDS, BUCKET_SECONDS, peak * unit, mean)
    return found


def _keep_highest(
    rows: Mapping[Metric, Array], first: int, track: Track, runs: Iterable[Run], scale: float
) -> None:
    """Raises `rows` to the track's values, but only while its pod ran.

    An exporter goes on naming a pod for a while after it ends.
    """
    for run in runs:
        span = Window(run.start.timestamp(), run.end.timestamp())
        part = track.usage.between(max(span.first_bucket, first), bucket_of(span.end))
        for name, (of_device, mean, peak, _) in _SOURCES.items():
            for metric in (mean, peak):
                if metric and metric in part.series and of_device == bool(track.device):
                    target = rows[metric][part.first_bucket - first :][: part.length]
                    values = part.series[metric][: len(target)] * (scale if name == "gpu" else 1)
                    np.fmax(target, values, out=target)


def _compute_scale(entry: Recommendation, track: Track, catalog: Catalog) -> float:
    """Gives the factor that turns activity on an earlier slice or card into that on the device held now."""
    held = entry.current.gpu
    if held is None or track.device is None:
        return 1
    then = held.model_copy(update={"profile": track.device.profile})
    return relative_compute(then, held, catalog.find(entry.gpu_model)) or 1
