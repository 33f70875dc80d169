"""kube-state-metrics' series for a pod and its owners."""

import re

import numpy as np

from tests.scenarios.signals import epoch, sample, scraped

TARGET = {"job": "kube-state-metrics", "instance": "kube-state-metrics:8080"}
_PHASES = ("Pending", "Running", "Succeeded", "Failed", "Unknown")
# The only owners of pods whose own owners kube-state-metrics exports.
_OWNER_METRICS = {
    "ReplicaSet": ("kube_replicaset_owner", "replicaset"),
    "Job": ("kube_job_owner", "job_name"),
}
_SUFFIXES = {"m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_UNITS = {"cpu": "core", "memory": "byte"}
_STATUS = "kube_pod_container_status"


def pod_series(pod, times, step, end, all_phases=True):
    identity = TARGET | {"namespace": pod.namespace, "pod": pod.name, "uid": pod.uid}
    for name, labels, values in _pod_rows(pod, times, all_phases):
        values = sample(values, times)
        present = times[~np.isnan(values)]
        if len(present):
            gone = present[-1] + step
            yield scraped(name, identity | labels, times, values, gone if gone <= end else None)


def owner_rows(pod):
    """(metric, labels) for each ReplicaSet and Job above the pod."""
    for (kind, name), owner in zip(pod.owners, [*pod.owners[1:], None], strict=False):
        if kind in _OWNER_METRICS:
            metric, label = _OWNER_METRICS[kind]
            yield metric, TARGET | {"namespace": pod.namespace, label: name} | _owner_labels(owner)


def restart_counts(container, times):
    return np.floor(sample(container.restarts, times)) + _oom_kills(container, times)


def _pod_rows(pod, times, all_phases):
    owner = pod.owners[0] if pod.owners else None
    creator = {"created_by_kind": owner[0], "created_by_name": owner[1]} if owner else {}
    yield "kube_pod_info", {"node": pod.node, "host_network": "false"} | creator, 1
    yield "kube_pod_owner", _owner_labels(owner), 1
    if pod.labels:
        yield "kube_pod_labels", {f"label_{_plain(key)}": value for key, value in pod.labels.items()}, 1
    last_phase = "Succeeded" if pod.ended == "Succeeded" else "Failed"
    phases = np.where(times < pod.start, "Pending", np.where(times <= pod.stop, "Running", last_phase))
    for phase in _PHASES:
        if all_phases or (phases == phase).any():
            yield "kube_pod_status_phase", {"phase": phase}, phases == phase
    for container in pod.containers:
        rows = (*_resource_rows(pod, container), *_status_rows(pod, container, times))
        for name, labels, values in rows:
            yield name, {"container": container.name} | labels, values


def _resource_rows(pod, container):
    limits = dict(container.limits)
    if not any("/" in resource for resource in limits | container.requests):
        for gpu in container.gpus:
            resource = f"nvidia.com/mig-{gpu.profile.replace('+', '.')}" if gpu.profile else "nvidia.com/gpu"
            limits[resource] = limits.get(resource, 0) + 1
    for side, amounts in (("requests", limits | container.requests), ("limits", limits)):
        for resource, amount in amounts.items():
            labels = {"node": pod.node, "resource": _plain(resource), "unit": _UNITS.get(resource, "integer")}
            yield f"kube_pod_container_resource_{side}", labels, _number(amount)


def _status_rows(pod, container, times):
    def only(when):
        return np.where(when, 1, np.nan)

    started = only(times >= pod.start)
    restarts = restart_counts(container, times)
    yield "kube_pod_container_info", {"image": container.image, "image_spec": container.image}, started
    yield f"{_STATUS}_restarts_total", {}, restarts * started
    # The newest restart decides the reason; a count from before the window is taken as errors.
    by_oom = _latest_rise(_oom_kills(container, times))
    killed = (by_oom >= 0) & (by_oom >= _latest_rise(restarts))
    restarted = only(restarts > 0) * started
    yield f"{_STATUS}_last_terminated_reason", {"reason": "OOMKilled"}, only(killed) * restarted
    yield f"{_STATUS}_last_terminated_reason", {"reason": "Error"}, only(~killed) * restarted
    yield f"{_STATUS}_last_terminated_exitcode", {}, np.where(killed, 137, container.exit_code) * restarted
    reason = {"Succeeded": "Completed", "Failed": "Error"}.get(pod.ended, pod.ended)
    yield f"{_STATUS}_terminated_reason", {"reason": reason}, only(times > pod.stop)
    if container.waiting:
        yield f"{_STATUS}_waiting_reason", {"reason": container.waiting}, only(times <= pod.stop) * started


def _oom_kills(container, times):
    moments = container.oom_at if isinstance(container.oom_at, list | tuple) else [container.oom_at]
    return np.searchsorted(sorted(map(epoch, moments)), times, side="right")


def _latest_rise(counts):
    """For each sample, the position at which the count last rose, or -1."""
    return np.maximum.accumulate(np.where(np.diff(counts, prepend=0) > 0, np.arange(len(counts)), -1))


def _owner_labels(owner):
    return {"owner_kind": owner[0], "owner_name": owner[1], "owner_is_controller": "true"} if owner else {}


def _plain(name):
    return re.sub(r"[^a-zA-Z0-9_]", "_", name)


def _number(amount):
    if isinstance(amount, str) and (match := re.fullmatch(r"([\d.]+)([a-zA-Z]+)", amount)):
        return round(float(match[1]) * _SUFFIXES[match[2]], 3)
    return float(amount) if isinstance(amount, str) else amount
