"""The kubelet's cAdvisor series: each container, the sandbox (`POD`), and the pod's total.

cAdvisor's samples carry their own timestamps, so Prometheus never marks them stale.
"""

import numpy as np

from tests.scenarios import kube_state
from tests.scenarios.pods import stable_id
from tests.scenarios.signals import epoch, sample, scraped

_CPU = "container_cpu_usage_seconds_total"
_WORKING_SET = "container_memory_working_set_bytes"
_RSS = "container_memory_rss"
_PERIODS = "container_cpu_cfs_periods_total"
_THROTTLED = "container_cpu_cfs_throttled_periods_total"
_PERIODS_PER_SECOND = 10
_SANDBOX = {_CPU: 0, _WORKING_SET: 2**19, _RSS: 2**16}


def container_series(pod, times):
    for container in pod.containers:
        readings = _readings(container, times)
        restarts = kube_state.restart_counts(container, times)
        for run in np.split(np.arange(len(times)), np.flatnonzero(np.diff(restarts)) + 1):
            if len(run):
                labels = _labels(pod, container.name, container.image, restarts[run[0]])
                yield from _export(labels, times[run], {name: each[run] for name, each in readings.items()})
                kills = np.searchsorted(sorted(map(epoch, container.oom_events_at)), times[run], side="right")
                seen = np.where(np.isnan(readings[_WORKING_SET][run]), np.nan, kills - kills[0])
                yield scraped("container_oom_events_total", labels, times[run], seen)


def pod_level_series(pod, times):
    """What doubles a sum that forgets to leave it out."""
    readings = [_readings(container, times) for container in pod.containers]
    totals = {name: sum(each[name] for each in readings) + extra for name, extra in _SANDBOX.items()}
    yield from _export(_labels(pod), times, totals)
    yield from _export(_labels(pod, "POD", "example.invalid/pause:3.10"), times, _SANDBOX)


def _readings(container, times):
    """Gauges as they are, and counters as rates a second."""
    memory = sample(container.memory, times)
    rss = memory if isinstance(container.rss, str) else sample(container.rss, times)
    readings = {_CPU: sample(container.cpu, times), _WORKING_SET: np.rint(memory), _RSS: np.rint(rss)}
    if "cpu" in container.limits:
        throttled = sample(container.throttled, times) * _PERIODS_PER_SECOND
        readings |= {_PERIODS: throttled * 0 + _PERIODS_PER_SECOND, _THROTTLED: throttled}
    return readings


def _export(labels, times, readings):
    for name, values in readings.items():
        if name.endswith("_total"):
            values = _counter(times, sample(values, times))
        yield scraped(name, labels | ({"cpu": "total"} if name == _CPU else {}), times, values)


def _counter(times, rates):
    """Each rate holds over the interval that ends at its time. Use goes on during a gap in scraping."""
    known = ~np.isnan(rates)
    if not known.any():
        return rates
    filled = np.interp(times, times[known], rates[known])
    return np.where(known, np.cumsum(filled * np.diff(times, prepend=times[0])), np.nan)


def _labels(pod, container="", image="", restart=0):
    cgroup = f"/kubepods.slice/kubepods-pod{pod.uid.replace('-', '_')}.slice"
    runtime_id = stable_id(pod.uid, container, int(restart)).replace("-", "") * 2 if container else ""
    return {
        "job": "kubelet",
        "metrics_path": "/metrics/cadvisor",
        "instance": f"{pod.node}:10250",
        "node": pod.node,
        "namespace": pod.namespace,
        "pod": pod.name,
        "container": container,
        "image": image,
        "name": runtime_id,
        "id": f"{cgroup}/cri-containerd-{runtime_id}.scope" if container else cgroup,
    }
