"""Whether Prometheus has what sizing needs for a namespace, and in which form."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import chain

from collectors.attribution.cluster_view import ClusterView
from collectors.attribution.gaps import HIDDEN_GPU_METRICS_FIX
from collectors.prometheus import names
from collectors.prometheus.client import Prometheus, RangeQuery
from collectors.prometheus.dcgm import device_of
from collectors.prometheus.discovery import mixed_clusters_problem, pod_and_container
from collectors.prometheus.kube_state import read_facts
from collectors.prometheus.reader import Reader
from collectors.prometheus.shared_cards import card_of
from models.reporting.diagnosis import Check
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Window
from models.values import dig
from models.wording import counted

_GENERATIONS = ("dcgm-exporter 4.8 or older", "dcgm-exporter 4.9 or newer", "the exporter's legacy mode")
_STYLES = {
    "exported_pod": "exported_* (the plain labels name the exporter)",
    "pod": "plain (namespace, pod, container)",
    "pod_name": "legacy (pod_namespace, pod_name, container_name)",
}
_MAX_INTERVAL_SECONDS = 120  # a five-minute rate needs two samples
_LOOK_BACK_DAYS = 100


class TelemetryChecks:
    def __init__(self, prometheus: Prometheus, namespace: str, window: Window) -> None:
        self._prometheus, self._namespace, self._window = prometheus, namespace, window
        self._reader = Reader(prometheus, namespace, window)
        self._index = self._reader.index
        self._check = partial(Check, namespace=namespace)

    @property
    def is_empty(self) -> bool:
        return not self._index.sources(chain(*names.CADVISOR, *names.DCGM, *names.KUBE_STATE))

    def run(self, view: ClusterView) -> Iterator[Check]:
        yield self._containers()
        if clusters := self._index.mixed_clusters():
            yield self._warning("clusters", *mixed_clusters_problem(clusters))
        yield self._kube_state()
        yield from self._dropped_metrics()
        yield from self._gpu_metrics()
        yield self._gpus_seen(view)
        yield from self._sampling()

    def _ok(self, name: str, detail: str) -> Check:
        return self._check(name=name, status="ok", detail=detail)

    def _warning(self, name: str, detail: str, fix: str) -> Check:
        return self._check(name=name, status="warning", detail=detail, fix=fix)

    def _containers(self) -> Check:
        needed = (*names.CPU_SECONDS, *names.WORKING_SET)
        if missing := [name for name in needed if not self._index.sources([name])]:
            query = self._prometheus.selector(missing[0], f'namespace="{self._namespace}"', 'container!=""')
            return self._check(
                name="container metrics",
                status="failed",
                detail=f"No {' or '.join(missing)} in the window: {query} is empty.",
                fix="Scrape the kubelet's /metrics/cadvisor with its namespace, pod and container labels. "
                "Check the namespace's name, --end and --cluster-label.",
            )
        pods = {pod_and_container(labels)[0] for labels in self._index.series(names.WORKING_SET)}
        return self._ok("container metrics", f"cAdvisor has CPU and memory for {counted(len(pods), 'pod')}.")

    def _kube_state(self) -> Check:
        needed = {names.POD_OWNER: [names.POD_OWNER], next(iter(names.RESTARTS)): list(names.RESTARTS)}
        if missing := [name for name, spellings in needed.items() if not self._index.sources(spellings)]:
            return self._warning(
                "kube-state-metrics",
                f"No {' or '.join(missing)}, so owners, requests and OOM kills of pods that are gone may be "
                "unknown.",
                "Install kube-state-metrics and scrape it.",
            )
        detail = "Owners, requests and restarts are there."
        if not any(
            key.startswith("label_") for labels in self._index.series([names.POD_LABELS]) for key in labels
        ):
            detail += (
                " Pod labels are not: to pool deleted Jobs by label, add it to --metric-labels-allowlist."
            )
        return self._ok("kube-state-metrics", detail)

    def _dropped_metrics(self) -> Iterator[Check]:
        """Names the kube-state-metrics series that are missed, as a managed service keeps only some."""
        owned = self._index.series([names.POD_OWNER])
        job_pods = {pod_and_container(labels)[0] for labels in owned if labels.get("owner_kind") == "Job"}
        running = {key.pod for key in self._reader.latest(names.WORKING_SET)}
        restarted = any(self._reader.latest(names.RESTARTS).values())
        expected = (
            (
                bool(job_pods),
                [names.JOB_OWNER],
                "which CronJob a deleted Job belonged to is inferred from its name",
            ),
            (
                bool(job_pods - running),
                list(names.END_REASON),
                "a Job's pod that failed or was OOM-killed looks like one that succeeded, once it is deleted",
            ),
            (
                restarted,
                list(names.LAST_REASON),
                "OOM kills look like other restarts, once the pod is deleted",
            ),
        )
        lost = [
            f"No {spellings[0]}: {loss}."
            for is_expected, spellings, loss in expected
            if is_expected and not self._index.sources(spellings)
        ]
        if lost:
            fix = "Add what is missing to the metrics that your collector keeps."
            yield self._warning("dropped metrics", " ".join(lost), fix)

    def _gpu_metrics(self) -> Iterator[Check]:
        sources = self._index.sources(chain(*names.DCGM))
        if not sources:
            return
        found = {source.name for source in sources}
        # In lower case, the profiling metrics of the legacy mode and of AKS are the same.
        telling = {name for name in found if not name.startswith("dcgm_fi_")} or found
        generations = {
            list(family).index(name) for family in names.DCGM for name in family if name in telling
        }
        detail = f"DCGM names of {' and '.join(_GENERATIONS[number] for number in sorted(generations))}."
        yield self._ok("metric generation", detail)
        styles = sorted({_STYLES[source.style.pod] for source in sources})
        yield self._ok("label style", f"DCGM labels are {' and '.join(styles)}.")
        sliced = any(labels.get("GPU_I_PROFILE") for source in sources for labels in source.series)
        activity = (*names.ENGINE_ACTIVE, *names.SM_ACTIVE, *(() if sliced else names.GPU_UTIL))
        missing = [next(iter(family)) for family in (names.FRAMEBUFFER, activity) if found.isdisjoint(family)]
        if missing:
            fix = "Add it to dcgm-exporter's list of counters."
            yield self._warning("GPU signals", f"No {' or '.join(missing)}: GPUs cannot be sized.", fix)
        else:
            optional = (names.DRAM_ACTIVE, names.SM_ACTIVE)
            absent = " and ".join(next(iter(family)) for family in optional if found.isdisjoint(family))
            more = f" {absent} would sharpen the advice." if absent else ""
            yield self._ok("GPU signals", f"Activity and framebuffer use are there.{more}")

    def _gpus_seen(self, view: ClusterView) -> Check:
        """Checks that DCGM, HAMi or KAI shows the GPUs of the pods that ran in the window or run now."""
        ran = {pod_and_container(labels)[0] for labels in self._index.series(names.WORKING_SET)}
        requested: dict[str, int] = defaultdict(int)
        for key, container in read_facts(self._reader).containers.items():
            if key.pod in ran and container.size and container.size.gpu and not container.init:
                requested[key.pod] += container.size.gpu.count
        for ref, document in view.inventory.objects.items():
            if ref[0] == "Pod" and (ref[1] in ran or dig(document, "status", "phase") == "Running"):
                gpus = (container.size().gpu for container in view.containers(ref) if not container.init)
                requested[ref[1]] = sum(gpu.count for gpu in gpus if gpu)
        seen: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for labels in self._index.series(chain(*names.DCGM, names.POD_MEMORY)):
            device = device_of(labels)
            seen[pod_and_container(labels)[0]].add((card_of(labels) or device.uuid, device.instance))
        wanted = sum(requested.values())
        if not wanted:
            detail = f"DCGM names {counted(len(seen), 'pod')}; no pod is known to request a GPU."
            return self._check(name="GPUs seen", status="ok" if seen else "skipped", detail=detail)
        unseen = sorted(pod for pod, count in requested.items() if len(seen[pod]) < count)
        covered = sum(min(len(seen[pod]), count) for pod, count in requested.items())
        source = "The metrics show" if self._index.sources(names.POD_MEMORY) else "DCGM shows"
        detail = f"{source} {covered} of the {wanted} GPUs requested by pods that ran."
        if not unseen:
            return self._ok("GPUs seen", detail)
        detail += f" Not seen: {', '.join(unseen[:5])}{' and more' if len(unseen) > 5 else ''}."
        fix = "Check dcgm-exporter on those pods' nodes. It misses brief pods, and all under HAMi or KAI."
        if covered:
            return self._warning("GPUs seen", detail, fix)
        return self._check(name="GPUs seen", status="failed", detail=detail, fix=HIDDEN_GPU_METRICS_FIX)

    def _sampling(self) -> Iterator[Check]:
        families = {"cAdvisor": names.WORKING_SET, "DCGM": names.FRAMEBUFFER}
        spans = {label: span for label, family in families.items() if (span := self._span(family))}
        intervals = {
            label: seconds
            for label, (_, last) in spans.items()
            if (seconds := self._reader.interval_seconds(families[label], None, last))
        }
        if intervals:
            detail = ", ".join(f"{label} every {seconds:g} s" for label, seconds in intervals.items()) + "."
            if max(intervals.values()) > _MAX_INTERVAL_SECONDS:
                yield self._warning(
                    "scrape interval", f"{detail} Peaks may be missed.", "Scrape every 60 s or less."
                )
            else:
                yield self._ok("scrape interval", detail)
        if spans:
            yield self._retention(
                max(first for first, _ in spans.values()), min(last for _, last in spans.values())
            )

    def _span(self, family: names.MetricNames) -> tuple[int, int] | None:
        """Finds the first and last bucket with samples, by a look at each hour and at the window's end."""
        end = int(self._window.end)
        start = (
            end - int(max(self._window.seconds, _LOOK_BACK_DAYS * DAY_SECONDS)) // HOUR_SECONDS * HOUR_SECONDS
        )
        counts = [
            RangeQuery(f"count({self._reader.selector(source)})", start, end, 1, HOUR_SECONDS)
            for source in self._index.sources(family)
        ]
        seen = [
            bucket
            for row in chain(*self._prometheus.query_ranges(counts, self._namespace))
            for bucket in (row.first_bucket, row.first_bucket + len(row.values) - 1)
        ]
        return (min(seen), max(seen)) if seen else None

    def _retention(self, first_bucket: int, last_bucket: int) -> Check:
        first, window = (first_bucket - 1) * BUCKET_SECONDS, self._window
        days = (window.end - first) / DAY_SECONDS
        detail = f"Metrics go back {'at least ' if days >= _LOOK_BACK_DAYS else ''}{days:.1f} days."
        if last_bucket < window.last_bucket - 4:
            last = datetime.fromtimestamp(last_bucket * BUCKET_SECONDS, UTC)
            detail += f" Some stop at about {last:%Y-%m-%d %H:%M} UTC."
            return self._warning("retention", detail, "If pods still run here, check the scrape targets.")
        if first > window.start + 0.1 * window.seconds:
            detail += f" The window is {window.seconds / DAY_SECONDS:g} days."
            fix = "Reports use what there is. For more, run daily with --store, or raise the retention."
            return self._warning("retention", detail, fix)
        return self._ok("retention", detail)
