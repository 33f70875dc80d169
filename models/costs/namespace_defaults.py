"""The quota, LimitRange and notebook sizes that suit a namespace once it takes the performance advice."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from models.devices.catalog import GpuModel, cards_held
from models.devices.nvidia import WHOLE_GPU
from models.findings import FindingCode
from models.kube.kinds import Kind, find_kind
from models.kube.owners import WorkloadKey
from models.kube.pod_resources import Amounts, Resources, kind_of, only_gpus, resources_of, scaled_sum, spell
from models.quantities import GIB, MIB, format_bytes
from models.report import Recommendation
from models.resize.pods import Pod
from models.sizes import Gpu, Size
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Window, summed

_HEADROOM = 1.2  # on CPU and memory; arbitrary, for growth between two reports
_LEAST_HOURS = 1  # as for advice
_LEAST_LIMIT_BYTES = GIB  # the default limit also binds containers that nobody has measured yet
_MOST_NOTEBOOK_SIZES = 4
_NOTEBOOK_MEMORY_HEADROOM = 1.25
_CORES_PER_CARD, _GIB_PER_CORE = 64, 8  # only to weigh one kind of waste against another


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
        wanted = (pod for pod in owner if not any(entry.was_given_up for entry in pod.entries))
        asked = [(pod, _requests(pod, defaults, notebooks)) for pod in wanted]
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


class _NotebookSize(NamedTuple):
    cards: float
    gib: int
    cores: int
    gpu: Gpu | None
    card_id: str | None

    @property
    def weight(self) -> float:
        return self.cards * _CORES_PER_CARD + self.cores + self.gib / _GIB_PER_CORE


def suggest_notebook_sizes(pods: Iterable[Pod], cards: Mapping[str, GpuModel]) -> dict[WorkloadKey, Size]:
    """Gives each notebook a size on a short menu, merging the least wasteful neighbours first."""
    users: dict[_NotebookSize, list[WorkloadKey]] = defaultdict(list)
    for pod in pods:
        entry = max(pod.entries, key=_importance)
        if entry.lifecycle == "interactive" and (size := _size_for(entry, cards)):
            users[size].append(entry.key)
    menu = sorted(users.items(), key=lambda item: item[0][:3])
    while len(menu) > _MOST_NOTEBOOK_SIZES:
        merges = []
        for index, ((low, lows), (high, highs)) in enumerate(pairwise(menu)):
            if (low.gpu is None) == (high.gpu is None):
                both = _covering(low, high, cards)
                waste = len(lows) * (both.weight - low.weight) + len(highs) * (both.weight - high.weight)
                merges.append((waste, index, (both, lows + highs)))
        _, index, merged = min(merges)
        menu[index : index + 2] = [merged]
    return {
        key: Size(
            cpu_request_cores=cores, memory_request_bytes=gib * GIB, memory_limit_bytes=gib * GIB, gpu=gpu
        )
        for (_, gib, cores, gpu, _), keys in menu
        for key in keys
    }


def _importance(entry: Recommendation) -> tuple[bool, int]:
    """Tells the notebook from its sidecars."""
    return entry.current.gpu is not None, entry.observed.memory_peak_bytes or 0


def _size_for(entry: Recommendation, cards: Mapping[str, GpuModel]) -> _NotebookSize | None:
    seen, advised = entry.observed, entry.performance
    if seen.running_hours < 1 or seen.cpu_peak_cores is None or seen.memory_peak_bytes is None:
        return None
    size_bytes = seen.memory_peak_bytes * _NOTEBOOK_MEMORY_HEADROOM
    if entry.has(FindingCode.OOM_KILLED):  # its peak is only the limit that it hit
        size_bytes = max(size_bytes, advised.memory_limit_bytes or 0)
    held = (cards_held(advised.gpu, cards.get(entry.gpu_model or "")) or 1) if advised.gpu else 0
    gib, cores = _power_of_two(size_bytes / GIB), _power_of_two(seen.cpu_peak_cores)
    return _NotebookSize(held, gib, cores, advised.gpu, entry.gpu_model)


def _power_of_two(amount: float) -> int:
    return 1 << math.ceil(math.log2(max(amount, 1)))


def _covering(low: _NotebookSize, high: _NotebookSize, cards: Mapping[str, GpuModel]) -> _NotebookSize:
    both = high._replace(gib=max(low.gib, high.gib), cores=max(low.cores, high.cores))
    if low.gpu is None or high.gpu is None or low.gpu == high.gpu:
        return both
    card = cards.get(high.card_id or "") if low.card_id == high.card_id else None
    small, large = (card.profile(gpu.profile) if card else None for gpu in (low.gpu, high.gpu))
    plain = low.gpu.count == high.gpu.count and not (low.gpu.share or high.gpu.share)
    if plain and small and large and large.sms >= small.sms and large.usable_mib >= small.usable_mib:
        return both
    count = max(low.gpu.count, high.gpu.count)
    return both._replace(cards=count, gpu=Gpu(resource=WHOLE_GPU, count=count))
