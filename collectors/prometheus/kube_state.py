"""Whose each pod was and what it asked for, from kube-state-metrics, which remembers pods that are gone."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

from collectors.prometheus import names
from collectors.prometheus.discovery import pod_and_container
from collectors.prometheus.names import Labels, MetricNames
from collectors.prometheus.queries import LabelFilters, MetricQuery, SeriesKey, key_of
from collectors.prometheus.reader import ANY_METRIC, COARSE_STEP_BUCKETS, Reader
from models.devices.nvidia import resource_of_metric_label
from models.devices.requests import read_size
from models.kube.kinds import Ref
from models.sizes import Size

_RESOURCE = ("resource",)
_FAILURES = ("Error", "ContainerCannotRun", "StartError")


@dataclass
class ContainerFacts:
    size: Size | None = None
    image: str = ""
    init: bool = False
    restarts: int = 0
    exit_code: int | None = None
    waiting_reason: str | None = None
    failed: bool = False


@dataclass
class Facts:
    owners: dict[Ref, Ref | None] = field(default_factory=dict)  # None: known to have no owner
    labels: dict[Ref, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    nodes: dict[str, str] = field(default_factory=dict)
    containers: dict[SeriesKey, ContainerFacts] = field(default_factory=lambda: defaultdict(ContainerFacts))


def read_facts(reader: Reader) -> Facts:
    facts = Facts()
    _read_owners(reader, facts)
    _read_sizes(reader, facts)
    _read_statuses(reader, facts)
    return facts


def _read_sizes(reader: Reader, facts: Facts) -> None:
    for labels in reader.index.series(
        chain(names.CONTAINER_INFO, names.RESTARTS, names.REQUESTS, names.LIMITS)
    ):
        container = facts.containers[key_of(labels)]
        container.image = labels.get("image_spec") or labels.get("image") or container.image
        container.init = labels["__name__"].startswith("kube_pod_init_")
        if node := labels.get("exported_node") or labels.get("node"):
            facts.nodes.setdefault(pod_and_container(labels)[0], node)
    for labels in reader.index.series(names.CONTAINER_INFO):
        if labels.get("restart_policy") == "Always":  # a sidecar
            facts.containers[key_of(labels)].init = False
    amounts: dict[SeriesKey, list[tuple[str, str, float]]] = defaultdict(list)
    for side, metric_names in (("requests", names.REQUESTS), ("limits", names.LIMITS)):
        for key, amount in _last_values(reader, metric_names, _RESOURCE).items():
            amounts[key.of_container].append((side, key.extra[0], amount))
    if amounts:
        for key, container in facts.containers.items():
            container.size = _size(tuple(sorted(amounts.get(key, ()))))


@lru_cache(maxsize=1024)  # the pods of a workload ask for the same
def _size(amounts: tuple[tuple[str, str, float], ...]) -> Size | None:
    """Makes a Size of the amounts. One impossible amount makes the size unknown, not unlimited."""
    if not all(0 <= amount < 2**63 for _, _, amount in amounts):
        return None
    resources: dict[str, dict[str, str]] = defaultdict(dict)
    for side, resource, amount in amounts:
        resources[side][resource_of_metric_label(resource)] = f"{amount:.6f}"
    return read_size(resources)


def _read_statuses(reader: Reader, facts: Facts) -> None:
    for key, count in reader.latest(names.RESTARTS).items():
        facts.containers[key].restarts = max(int(count), 0)
    for key, code in _last_values(reader, names.EXIT_CODE).items():
        facts.containers[key].exit_code = int(code) if 0 <= code <= 255 else None
    for key, waits in reader.latest(names.WAITING_REASON, ("reason",)).items():
        if waits:
            facts.containers[key.of_container].waiting_reason = key.extra[0]
    for key, ended in _last_values(
        reader, names.END_REASON, ("reason",), (("reason", "!=", "Completed"),)
    ).items():
        if ended and key.extra[0] in _FAILURES:
            facts.containers[key.of_container].failed = True


@lru_cache(maxsize=4096)  # every pod repeats the same few keys
def label_name(key: str) -> str:
    """Returns a Kubernetes label's key as kube-state-metrics spells it, without `label_`."""
    return re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", re.sub(r"[^a-zA-Z0-9_]", "_", key)).lower()


def _read_owners(reader: Reader, facts: Facts) -> None:
    for labels in reader.index.series([names.POD_INFO]):
        pod = pod_and_container(labels)[0]
        if node := labels.get("exported_node") or labels.get("node"):
            facts.nodes[pod] = node
        if owner := _ref(labels, "created_by"):
            facts.owners["Pod", pod] = owner
    for metric in (names.POD_OWNER, names.REPLICA_SET_OWNER, names.JOB_OWNER):
        # An object can have several owners; its controller comes last, and stands.
        for labels in sorted(
            reader.index.series([metric]), key=lambda owner: owner.get("owner_is_controller") == "true"
        ):
            owned = _described_object(labels)
            owner = _ref(labels, "owner")
            if owner or not labels.get("owner_kind"):  # a garbled owner is unknown, and not none
                facts.owners[owned] = owner or facts.owners.get(owned)
    for labels in reader.index.series([names.POD_LABELS, names.JOB_LABELS]):
        facts.labels[_described_object(labels)].update(
            (key.removeprefix("label_").lower(), value)
            for key, value in labels.items()
            if key.startswith("label_")
        )


def _described_object(labels: Labels) -> Ref:
    if labels["__name__"].startswith("kube_job_"):
        return "Job", labels.get("job_name", "")
    if labels["__name__"] == names.REPLICA_SET_OWNER:
        return "ReplicaSet", labels.get("replicaset", "")
    return "Pod", pod_and_container(labels)[0]


def _ref(labels: Labels, prefix: str) -> Ref | None:
    kind, name = labels.get(f"{prefix}_kind", ""), labels.get(f"{prefix}_name", "")
    return (kind, name) if kind and name and kind.isalnum() else None


def _last_values(
    reader: Reader, metric_names: MetricNames, extra: tuple[str, ...] = (), filters: LabelFilters = ()
) -> dict[SeriesKey, float]:
    values = reader.latest(metric_names, extra)
    alive = {key[:2] for key in values}
    keys = reader.keys(metric_names, extra)
    gone = {key: None for key in keys if key[:2] not in alive}
    (found,) = reader.read(
        MetricQuery(
            ANY_METRIC,
            metric_names,
            labels=extra,
            filters=filters,
            wanted=gone,
            step_buckets=COARSE_STEP_BUCKETS,
        )
    )
    # A pod made anew under one name may ask for other things: only what was there last counts.
    ends: dict[tuple[str, str], int] = defaultdict(int)
    for key, usage in found.items():
        ends[key[:2]] = max(ends[key[:2]], usage.last_bucket)
    last = {
        key: usage.get(ANY_METRIC)[-1] for key, usage in found.items() if usage.last_bucket == ends[key[:2]]
    }
    return values | {key: float(value) for key, value in last.items() if math.isfinite(value)}
