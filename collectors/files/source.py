"""Files as a source: the same Snapshots that a cluster gives, for the same sizing code."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from collectors.files.assembly import format_time, older_rows, workload_of
from collectors.files.rows import Hints, check_series, read_rows
from collectors.files.streams import Stream, name_gpus, streams_of
from collectors.files.text import MAX_LINES, TextFile
from collectors.sources import Collection
from models.errors import RightsizerError
from models.findings import Finding, FindingCode
from models.kube.kinds import Kind
from models.kube.owners import WorkloadKey
from models.samples.series import Signal
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Window
from models.usage.workloads import Snapshot
from models.wording import listed

MAX_WORKLOADS = 20_000
MAX_SERIES_DAYS = 150_000  # buckets take memory from a series' first sample to its last, gaps included

# A few samples this far from all the others are a wrong clock or a typing slip.
_OUTLIER_SECONDS = 15 * DAY_SECONDS
_MOST_OUTLIERS, _MOST_OUTLIER_SHARE = 10, 0.05

log = logging.getLogger(__name__)


def read_files(
    paths: Sequence[Path],
    hints: Hints,
    kinds: Mapping[str, Kind],
    *,
    namespaces: Sequence[str] = (),
    seconds: float | None = None,
    end: float | None = None,
    by_default: bool = False,
) -> Collection:
    """Reads the files. With no `end` the window ends at the last sample; with no `seconds` it holds all.

    `by_default` means that the user did not choose `seconds`, and so is told what they leave out.
    """
    streams, findings = _read(paths, hints, kinds)
    streams = _in_namespaces(name_gpus(streams), namespaces)
    first, last, outliers = _extent(streams)
    end = last if end is None else end
    window = Window(min(first, end) - 1 if seconds is None else end - seconds, end)
    findings += (_outlier(moment, streams) for moment in outliers if not window.start < moment <= window.end)
    older = Window(first - 1, window.start) if by_default and first <= window.start else None
    findings += older_rows(streams, older, window) if older else ()
    _check_window([stream for stream in streams if stream.has_samples(window)], window, first, last)
    if any(stream.device and not stream.device.model_name for stream in streams):
        log.warning("Some rows do not name their GPU. Give --gpu-model, such as --gpu-model A100-40GB.")
    by_key: dict[WorkloadKey, list[Stream]] = defaultdict(list)
    for stream in streams:
        by_key[stream.key].append(stream)

    def snapshots() -> Iterator[Snapshot]:
        for namespace, keys in groupby(sorted(by_key), lambda key: key.namespace):
            found = (workload_of(by_key.pop(key), window, kinds, older) for key in keys)
            if workloads := tuple(filter(None, found)):
                yield Snapshot(namespace, window, workloads)

    return Collection("files", window, snapshots(), findings=tuple(findings))


def _read(
    paths: Sequence[Path], hints: Hints, kinds: Mapping[str, Kind]
) -> tuple[list[Stream], list[Finding]]:
    streams: list[Stream] = []
    findings: list[Finding] = []
    lines_left = MAX_LINES
    for path in dict.fromkeys(paths):
        source = TextFile(path, lines_left)
        rows = read_rows(source, hints)
        lines_left -= source.lines
        check_series(len(streams) + len(rows.labels), source.name)
        if not rows.values.keys() - {Signal.DROPPED}:
            fix = "Check what wrote it, and that each column holds what its name says."
            raise RightsizerError(f"{source.name} has no usage: every value is missing or impossible.", fix)
        if 0 < np.fmax.reduce(rows.values.get(Signal.GPU, [0])) <= 0.01 and rows.format.name == "plain":
            log.warning(
                "%s: GPU use never passes 1%%. If it is a share of 1, multiply it by 100.", source.name
            )
        streams += streams_of(rows, kinds, hints.gpu_model)
        findings += rows.findings
        del rows  # the streams hold copies, and the next file needs the room
    return streams, findings


def _in_namespaces(streams: list[Stream], namespaces: Sequence[str]) -> list[Stream]:
    held = sorted({stream.key.namespace for stream in streams})
    if absent := [name for name in namespaces if name not in held]:
        cause = f"The files have no rows for namespace {', '.join(map(repr, absent))}."
        if len(absent) == len(namespaces):
            raise RightsizerError(cause, f"They have {listed(held, 20)}. Leave out -n for all of them.")
        log.warning(cause)
    return [stream for stream in streams if not namespaces or stream.key.namespace in namespaces]


def _extent(streams: Sequence[Stream]) -> tuple[float, float, list[float]]:
    """Returns the first and last times, and the outliers that would move the window off the data."""
    times = np.sort(np.concatenate([stream.samples.times for stream in streams]))
    few = min(_MOST_OUTLIERS, max(int(_MOST_OUTLIER_SHARE * len(times)), int(len(times) >= 5)))
    breaks = np.flatnonzero(np.diff(times) > _OUTLIER_SECONDS) + 1
    start = int(breaks[breaks <= few].max(initial=0))
    stop = int(breaks[breaks >= len(times) - few].min(initial=len(times)))
    outliers = sorted({*times[:start].tolist(), *times[stop:].tolist()})
    return float(times[start]), float(times[stop - 1]), outliers


def _outlier(moment: float, streams: Sequence[Stream]) -> Finding:
    stream = next(stream for stream in streams if moment in stream.samples.times)
    return Finding(
        code=FindingCode.BAD_SAMPLES,
        message=f"{stream.file}: a sample of {stream.key.name} at {format_time(moment)} is over 15 days "
        "from the rest, and was left out. Give --end and --window if it is right.",
    )


def _check_window(streams: Sequence[Stream], window: Window, first: float, last: float) -> None:
    """Refuses a window that holds no sample, or more than fits in memory."""
    if not streams:
        fix = f"The samples run from {format_time(first)} to {format_time(last)}. Change --end or --window."
        raise RightsizerError(f"No sample lies in the window, which ends at {format_time(window.end)}.", fix)
    fix = "Choose namespaces with -n, or a shorter --window."
    if (count := len({stream.key for stream in streams})) > MAX_WORKLOADS:
        raise RightsizerError(f"The files hold {count:,} workloads; the limit is {MAX_WORKLOADS:,}.", fix)
    spans: dict[object, tuple[float, float]] = {}
    for stream in streams:
        times = stream.samples.within(window).times
        for series in {(stream.key, stream.pod, None), (stream.key, stream.pod, stream.device)}:
            start, end = spans.get(series, (np.inf, -np.inf))
            spans[series] = min(start, times[0]), max(end, times[-1])
    days = sum(end - start + BUCKET_SECONDS for start, end in spans.values()) / DAY_SECONDS
    if days > MAX_SERIES_DAYS:
        cause = f"The histories of all containers and GPUs add up to {days:,.0f} days"
        raise RightsizerError(f"{cause}; the limit is {MAX_SERIES_DAYS:,}.", fix)
