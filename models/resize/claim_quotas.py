"""Whether quotas would admit a claim for another class of device."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from models.devices.dra_driver import class_for
from models.kube.obstacles import Obstacle, blocked_by, not_checked
from models.kube.quotas import DEVICE_CLASS_SUFFIX, HardLimit
from models.resize.pods import Pod
from models.sizes import ModelName


def check_claims(limits: Iterable[HardLimit], owner: Sequence[Pod], model: ModelName) -> Iterator[Obstacle]:
    """`owner` has one Pod for each role of a workload."""
    added: Counter[str] = Counter()
    for pod in owner:
        for entry in pod.entries:
            old, new = entry.current.gpu, entry.size(model).gpu
            if old and new and new.is_claim and new != old:
                added[class_for(new.profile) + DEVICE_CLASS_SUFFIX] += pod.replicas * new.count
                added[class_for(old.profile) + DEVICE_CLASS_SUFFIX] -= pod.running * old.count
                if pod.placement.queue:  # only Kueue's own configuration maps a class to a quota
                    yield not_checked("Kueue", new.resource)
    for limit in limits:
        if added[limit.key] > max(limit.hard - limit.used, 0):
            text = (
                f"ResourceQuota {limit.quota} allows {limit.hard} of {limit.key}, of which {limit.used} are "
                f"used, and the advice needs {added[limit.key]} more"
            )
            yield blocked_by("ResourceQuota", limit.key, text)
