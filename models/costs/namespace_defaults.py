"""A ResourceQuota and LimitRange defaults for a namespace that has taken the performance model's advice."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from models.kube.kinds import Kind, find_kind
from models.kube.owners import WorkloadKey
from models.kube.pod_resources import Amounts, Resources, kind_of, only_gpus, resources_of, scaled_sum, spell
from models.quantities import GIB, MIB, format_bytes
from models.report import Recommendation
from models.resize.pods import Pod
from models.sizes import Size
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Window, summed

_HEADROOM = 1.2  # on CPU and memory; arbitrary, for growth between two reports
_LEAST_HOURS = 1  # as for advice
_LEAST_LIMIT_BYTES = GIB  # the default limit also binds containers that nobody has measured yet


def suggest_limit_range(entries: Iterable[Recommendation]) -> dict[str, dict[str, str]]:
    """Suggests the median request, a memory limit that no container here would hit, and no CPU limit."""
    defaults, most = _default_requests(list(entries))
    suggested = {
        "defaultRequest": {name: _quantity(name, amount) for name, amount in defaults.items()},
        "default": {"memory": format_bytes(most)} if most else {},
    }
    return {section: values for section, values in suggested.items() if values}


def _default_requests(entries: Sequence[Recommendation]) -> tuple[Amounts, int]:
    measured = [entry for entry in entries if entry.observed.running_hours >= _LEAST_HOURS]
    requests = [resources_of(entry.performance).requests for entry in measured]
    defaults = {
        name: statistics.median_low(amounts)
        for name in ("cpu", "memory")
        if (amounts := [asked[name] for asked in requests if asked.get(name)])
    }
    if "memory" not in defaults:
        return defaults, 0
    advised = (
        max(amounts.get("memory", 0) for amounts in resources_of(entry.performance)) for entry in entries
    )
    peaks = ((entry.observed.memory_peak_bytes or 0) * _HEADROOM for entry in entries)
    return defaults, _round_up("memory", max(*advised, *peaks, _LEAST_LIMIT_BYTES))


def suggest_quota(
    owners: Sequence[Sequence[Pod]],
    window: Window,
    kinds: Mapping[str, Kind],
    notebooks: Mapping[WorkloadKey, Size],
) -> dict[str, str]:
    """Suggests room for the most that ran at once plus one rollout, and enough for any one owner."""
    entries = [entry for owner in owners for pod in owner for entry in pod.entries]
    if not any(entry.observed.running_hours >= _LEAST_HOURS for entry in entries):
        return {}
    defaults = _default_requests(entries)[0]
    load: dict[str, Array] = {}
    surge: Counter[str] = Counter()  # `|=` keeps the higher of each amount
    least: Counter[str] = Counter()
    for owner in owners:
        asked = [(pod, _requests(pod, defaults, notebooks)) for pod in owner]
        least |= Counter(scaled_sum((requests, pod.replicas) for pod, requests in asked))
        for pod, requests in asked:
            running = _running_at_once(pod, window)
            for name, amount in requests.items():
                load[name] = load.get(name, 0) + running * amount
            kind = find_kind(kinds, pod.entries[0].kind, pod.entries[0].api_group)
            if pod.running and kind and kind.rollout.surge != "opt-in":
                surge |= Counter(requests)
    # A kind of GPU that the advice gives up is capped at 0: left out, it would have no cap at all.
    hard = {name: 0.0 for entry in entries for name in only_gpus(resources_of(entry.current).requests)}
    for name, amounts in load.items():
        peak = float(amounts.max())
        room = 0 if kind_of(name) == "gpu" else peak * (_HEADROOM - 1)
        hard[name] = max(peak + max(room, surge[name]), least[name])
    return {f"requests.{name}": _quantity(name, _round_up(name, hard[name])) for name in sorted(hard)}


def _requests(pod: Pod, defaults: Amounts, notebooks: Mapping[WorkloadKey, Size]) -> Amounts:
    """Returns the pod's requests. A notebook gets the larger of its advice and its size on the menu."""
    containers = []
    for entry in pod.entries:
        advised = Counter(defaults | resources_of(entry.performance).requests)
        offered = Counter(resources_of(notebooks.get(entry.key, Size())).requests)
        containers.append(Resources(dict(advised | offered), {}))
    return pod.total(containers).requests


def _running_at_once(pod: Pod, window: Window) -> Array:
    """Counts the pods in each bucket by running time: thirty 30-second pods in a row count as one."""
    main = max(range(len(pod.entries)), key=lambda index: pod.entries[index].observed.running_hours)
    usages = (ran.usage for ran in workload.pods) if (workload := pod.workloads[main]) else ()
    span = window.first_bucket, max(window.last_bucket, window.first_bucket)
    seconds = np.nan_to_num(summed(usages, Metric.RUNNING_SECONDS).over(Metric.RUNNING_SECONDS, *span))
    running = np.ceil(seconds / BUCKET_SECONDS - 1e-6)
    running[-1] = max(running[-1], pod.placement.replicas or 0)
    return running


def _round_up(name: str, amount: float) -> int:
    if name == "cpu":
        step = 1000 if amount > 1000 else 100
    else:
        step = 1 if name != "memory" else GIB if amount > GIB else 64 * MIB
    return math.ceil(round(amount / step, 9)) * step


def _quantity(name: str, amount: int) -> str:
    return format_bytes(amount) if name == "memory" else spell(name, amount)
