"""All that Prometheus knows of one namespace in a window."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from collectors.prometheus import names
from collectors.prometheus.client import Prometheus
from collectors.prometheus.containers import read_containers, read_failures
from collectors.prometheus.dcgm import read_devices
from collectors.prometheus.discovery import mixed_clusters_problem
from collectors.prometheus.kube_state import Facts, read_facts
from collectors.prometheus.latency import read_latency
from collectors.prometheus.queries import SeriesByContainer, SeriesKey, joined, merged
from collectors.prometheus.reader import Reader
from collectors.prometheus.running import with_running_time
from collectors.prometheus.waiting import pending_tracks
from models.devices.catalog import Catalog
from models.findings import Finding, FindingCode
from models.sizes import RESOURCES
from models.usage.buckets import Metric, Usage, Window
from models.usage.history import Track
from models.usage.latency import LatencyLimit


@dataclass(frozen=True)
class Measurements:
    tracks: tuple[Track, ...]
    facts: Facts
    queries: tuple[str, ...]
    warnings: tuple[str, ...]
    findings: tuple[Finding, ...] = ()


def measure(
    prometheus: Prometheus,
    namespace: str,
    window: Window,
    catalog: Catalog,
    latency_limits: Sequence[LatencyLimit] = (),
) -> Measurements:
    """Reads a namespace. No finished bucket depends on the window, so stored and fresh history agree."""
    prometheus.take_warnings()
    reader = Reader(prometheus, namespace, window)
    facts = read_facts(reader)
    limits = {
        key: float(container.size.memory_limit_bytes)
        for key, container in facts.containers.items()
        if container.size and container.size.memory_limit_bytes
    }
    knows_limits = bool(limits or reader.index.sources(names.REQUESTS))
    with ThreadPoolExecutor(1) as pool:  # keeps the server busy while the other thread works on a reply
        pending = pool.submit(read_devices, reader, catalog)
        measured = read_containers(reader, limits if knows_limits else None)
        devices = pending.result()
    usage, instances = measured.usage, measured.instances
    containers = _containers(facts, instances)
    holders = _GpuHolders(facts, containers)
    devices = merged(
        ((pod, holders.resolve(pod, name), device), held) for (pod, name, device), held in devices.items()
    )
    for pod, name, _ in devices:
        holders.seen.setdefault(pod, name)
    usage = merged(
        (SeriesKey(key.pod, holders.resolve(key.pod, key.container)), part) for key, part in usage.items()
    )
    long_running = {
        pod: [name for name in named if not facts.containers[SeriesKey(pod, name)].init]
        for pod, named in containers.items()
    }
    usage = joined(
        with_running_time(reader, replace(measured, usage=usage), long_running), read_failures(reader)
    )
    pending_cards = pending_tracks(reader, facts, catalog)
    latency, broken = read_latency(reader, latency_limits)  # last, since a slow query shortens all later ones
    served = {key: latency[key.pod] for key in usage if key.pod in latency and holders.serves(key)}
    tracks = [
        *_by_image(joined(usage, served), instances),
        *(Track(pod, name, "", device, held) for (pod, name, device), held in devices.items()),
        *pending_cards,
    ]
    cut = (Track(*track.key, track.usage.within(window).trimmed()) for track in tracks)
    return Measurements(
        tracks=tuple(track for track in cut if track.usage.length),
        facts=facts,
        queries=tuple(sorted(reader.queries)),
        warnings=tuple(prometheus.take_warnings()),
        findings=(*_findings(reader), *broken),
    )


def _findings(reader: Reader) -> Iterator[Finding]:
    if clusters := reader.index.mixed_clusters():
        message = " ".join(mixed_clusters_problem(clusters))
        yield Finding(code=FindingCode.MIXED_CLUSTERS, message=message, keeps=RESOURCES)


def _containers(facts: Facts, instances: SeriesByContainer) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    for pod, container in sorted({key[:2] for key in (*facts.containers, *instances)}):
        found[pod].append(container)
    return found


class _GpuHolders:
    """Finds the container for a GPU's or a model server's series that names only the pod."""

    def __init__(self, facts: Facts, containers: dict[str, list[str]]) -> None:
        self._facts, self._containers = facts, containers
        self.seen: dict[str, str] = {}

    def resolve(self, pod: str, container: str) -> str:
        known = self._containers.get(pod, [])
        if container in known:
            return container
        if holders := self._asking(pod):
            return holders[0]
        return container or self.seen.get(pod) or (known[0] if len(known) == 1 else "")

    def serves(self, key: SeriesKey) -> bool:
        """Tells whether its pod's latency is the container's: it has a GPU, or no other has one."""
        holders = [*self._asking(key.pod), *filter(None, [self.seen.get(key.pod)])]
        return key.container in holders or not holders

    def _asking(self, pod: str) -> list[str]:
        sizes = {
            name: self._facts.containers[SeriesKey(pod, name)].size for name in self._containers.get(pod, [])
        }
        return [name for name, size in sizes.items() if size and size.gpu]


def _by_image(usage: SeriesByContainer, instances: SeriesByContainer) -> Iterator[Track]:
    """Gives each bucket to the image that ran in it, so that a change of image shows."""
    images: dict[SeriesKey, dict[str, Usage]] = defaultdict(dict)
    named = (((key.of_container, key.extra[0]), seen) for key, seen in instances.items() if key.extra[0])
    for (key, image), seen in merged(named).items():
        images[key][image] = seen
    for key, whole in usage.items():
        span = whole.first_bucket, whole.last_bucket
        masks = {
            image: ~np.isnan(seen.over(Metric.MEMORY_PEAK, *span)) for image, seen in images[key].items()
        }
        masks[""] = ~np.logical_or.reduce([np.zeros(whole.length, dtype=bool), *masks.values()])
        for image, mask in masks.items():
            if mask.all():
                yield Track(key.pod, key.container, image, None, whole)
            elif mask.any():
                series = {metric: np.where(mask, row, np.nan) for metric, row in whole.series.items()}
                yield Track(key.pod, key.container, image, None, Usage(whole.first_bucket, series))
