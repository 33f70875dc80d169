"""Builds the synthetic series that cAdvisor, kube-state-metrics and dcgm-exporter would leave in Prometheus.

    telemetry = Telemetry(hours=48)
    telemetry.pod(
        namespace, "web-5d9-abcde", owners=[("ReplicaSet", "web-5d9"), ("Deployment", "web")],
        cpu=0.5, memory=spike(2 * GIB, 6 * GIB, at=telemetry.ago(hours=30), seconds=120),
        requests={"cpu": 4, "memory": "16Gi"}, gpus=[Gpu(util=5, fb_mib=3000)],
    )
    prometheus.write(telemetry)
    recommend("-n", namespace, "--prometheus-url", prometheus.url, "--end", telemetry.end_rfc3339)

`pods.py` lists every keyword with its unit and default; `signals.py` has the shapes. Series are made
one at a time while they are written, so a large cluster needs little memory.
"""

import dataclasses
import datetime
import time

import numpy as np

from tests.scenarios import cadvisor, dcgm, kube_state
from tests.scenarios.pods import Container, Gpu, Pod, stable_id
from tests.scenarios.signals import change, epoch, noise, sample, scraped, spike
from tests.servers.prometheus import Series

__all__ = ["GIB", "MIB", "Gpu", "Telemetry", "change", "noise", "spike"]

MIB = 2**20
GIB = 2**30


class Telemetry:
    """An iterable of Series, scraped every `step` seconds for the `hours` up to and including `end`.

    end          by default now, rounded down to the step. Times are epoch seconds, datetimes or RFC 3339
    label_style  DCGM's workload labels: "exported" (the plain ones name the exporter), "plain" or "legacy"
    generation   DCGM's names: "old" (up to 4.8), "new", or "legacy" (lower case, the legacy style's default)
    renamed_at   the time at which old names give way to new ones
    duplicate    a second job scrapes every target too
    labels       added to every series, such as {"cluster": "east"}
    omit         metric names, or the families "cadvisor", "pod-level" (cAdvisor's total and sandbox),
                 "kube-state", "other-phases" (those a pod was never in) and "dcgm"
    """

    def __init__(
        self,
        end=None,
        hours=48,
        step=60,
        *,
        label_style="exported",
        generation=None,
        renamed_at=None,
        duplicate=False,
        labels=None,
        omit=(),
    ):
        self.end = time.time() // step * step if end is None else epoch(end)
        self.start, self.step = self.end - hours * 3600, step
        self.end_rfc3339 = datetime.datetime.fromtimestamp(self.end, datetime.UTC).isoformat()[:-6] + "Z"
        self._style, self._renamed_at = label_style, epoch(renamed_at)
        self._generation = generation or ("legacy" if label_style == "legacy" else "old")
        self._duplicate, self._labels = duplicate, labels or {}
        self._omit = {omit} if isinstance(omit, str) else set(omit)
        self._pods, self._raw, self._unallocated = {}, [], []
        self._cards_by_node = {}

    def ago(self, **duration):
        """The time before `end`: `ago(hours=6)`, `ago(days=2, minutes=5)`."""
        return self.end - datetime.timedelta(**duration).total_seconds()

    def times(self, start=None, stop=None):
        """The scrape times between the two, both included, and never past `end`."""
        first = np.floor((self.end - epoch(self.start if start is None else start)) / self.step)
        last = max(np.ceil((self.end - epoch(self.end if stop is None else stop)) / self.step), 0)
        return self.end - self.step * np.arange(first, last - 1, -1, dtype=float)

    def pod(self, namespace, name, container="app", *, start=None, stop=None, **details):
        """Adds a pod that runs from `start` to `stop`, by default throughout. Returns self.

        `details` are the fields of `pods.Pod` and `pods.Container`. Call it again with the same name and
        `start` for another container, or with a later `start` for a pod that was created anew.
        """
        start, stop = epoch(self.start if start is None else start), epoch(self.end if stop is None else stop)
        of_pod = {
            each.name: details.pop(each.name) for each in dataclasses.fields(Pod) if each.name in details
        }
        of_pod |= {
            "created": epoch(of_pod.get("created", start)),
            "deleted": epoch(of_pod.get("deleted", stop)),
        }
        pod = self._pods.setdefault((namespace, name, start), Pod(namespace, name, start, stop, **of_pod))
        gpus = [self._place(gpu, pod.node, namespace, name) for gpu in details.pop("gpus", ())]
        pod.containers.append(Container(container, gpus=gpus, **details))
        return self

    def unallocated_gpu(self, node, gpu=None, *, start=None, stop=None):
        """Adds a device that no pod holds. On the shared Prometheus, give it a node name of your own."""
        self._unallocated.append(
            (self._place(gpu or Gpu(util=0, fb_mib=0), node), node, self.times(start, stop))
        )
        return self

    def raw(self, name, labels, value, *, start=None, stop=None):
        """Adds any other series. Unlike elsewhere, a NaN is written as a sample."""
        self._raw.append(({"__name__": name, **labels}, value, start, stop))
        return self

    def __iter__(self):
        for series in self._scraped_once():
            if len(series.times) and series.labels["__name__"] not in self._omit:
                labels = series.labels | self._labels
                yield series._replace(labels=labels)
                if self._duplicate:
                    yield series._replace(labels=labels | {"job": f"{labels.get('job', 'raw')}-again"})

    def _scraped_once(self):
        # In order of start, because a pod created anew under its old name continues the same DCGM series.
        for pod in sorted(self._pods.values(), key=lambda pod: pod.start):
            yield from self._pod_series(pod)
        if "kube-state" not in self._omit:
            yield from self._owner_series()
        for gpu, node, times in self._unallocated:
            yield from self._device_series(gpu, node, (), times)
        for labels, value, start, stop in self._raw:
            times = self.times(start, stop)
            yield Series(labels, times, sample(value, times))

    def _pod_series(self, pod):
        running = self.times(pod.start, pod.stop)
        if "cadvisor" not in self._omit:
            yield from cadvisor.container_series(pod, running)
            if "pod-level" not in self._omit:
                yield from cadvisor.pod_level_series(pod, running)
        if "kube-state" not in self._omit:
            listed = self.times(pod.created, pod.deleted)
            yield from kube_state.pod_series(
                pod, listed, self.step, self.end, "other-phases" not in self._omit
            )
        for container in pod.containers:
            for gpu in container.gpus:
                holder = (pod.namespace, pod.name, container.name)
                yield from self._device_series(
                    gpu, pod.node, holder, self.times(pod.start, pod.stop + gpu.linger)
                )

    def _owner_series(self):
        """One series for each ReplicaSet and Job, from its first pod's creation to its last one's end."""
        spans = {}
        for pod in self._pods.values():
            for metric, labels in kube_state.owner_rows(pod):
                spans.setdefault((metric, tuple(labels.items())), []).extend([pod.created, pod.deleted])
        for (metric, labels), moments in spans.items():
            times = self.times(min(moments), max(moments))
            yield scraped(metric, dict(labels), times, 1, self._stale_at(times))

    def _device_series(self, gpu, node, holder, times):
        if "dcgm" in self._omit:
            return
        parts = {self._generation: times}
        if self._renamed_at is not None:
            parts = {"old": times[times < self._renamed_at], "new": times[times >= self._renamed_at]}
        for generation, part in parts.items():
            yield from dcgm.device_series(
                gpu, node, holder, part, generation, self._style, self._stale_at(part)
            )

    def _stale_at(self, times):
        """Just before the next scrape, which leaves that scrape free for a successor with the same labels."""
        return times[-1] + self.step - 0.001 if len(times) and times[-1] < self.end else None

    def _place(self, gpu, node, *holder):
        """The Gpu with a uuid and an index. Devices that share a uuid share an index."""
        cards = self._cards_by_node.setdefault(node, {})
        uuid = gpu.uuid or f"GPU-{stable_id(node, *holder, len(cards))}"
        position = cards.setdefault(uuid, len(cards))
        index = position if gpu.index is None else gpu.index
        return dataclasses.replace(gpu, uuid=uuid, index=index)
