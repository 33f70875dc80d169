"""A short menu of notebook sizes on which every notebook seen would fit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from models.devices.catalog import GpuModel
from models.devices.nvidia import WHOLE_GPU
from models.devices.shares import cards_held
from models.findings import FindingCode
from models.kube.owners import WorkloadKey
from models.quantities import GIB
from models.report import Recommendation
from models.resize.pods import Pod
from models.sizes import Gpu, Size

_MOST_SIZES = 4
_MEMORY_HEADROOM = 1.25
_CORES_PER_CARD, _GIB_PER_CORE = 64, 8  # only to weigh one kind of waste against another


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
    while len(menu) > _MOST_SIZES:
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
    size_bytes = seen.memory_peak_bytes * _MEMORY_HEADROOM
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
