"""A namespace's ResourceQuotas, against what one top owner would ask for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from models.kube.pod_resources import Obstacle, Resources, kind_of, read_amount, spell
from models.values import Json, dig

# Other scopes turn on a pod's priority class or deadline, which a report does not hold.
_USUAL_SCOPES = {"NotBestEffort", "NotTerminating"}


@dataclass(frozen=True)
class _Cap:
    quota: str
    key: str
    on_limits: bool
    resource: str
    hard: int
    used: int

    def of(self, resources: Resources) -> int | None:
        return (resources.limits if self.on_limits else resources.requests).get(self.resource)


class Quotas:
    def __init__(self, objects: Iterable[Json]) -> None:
        self._caps = [cap for each in objects if _applies(each) for cap in _caps(each)]

    def __bool__(self) -> bool:
        return bool(self._caps)

    def check_container(self, name: str, before: Resources, after: Resources) -> Iterator[Obstacle]:
        """Under a quota on CPU or memory, every container must state that amount."""
        for cap in self._caps:
            kind = kind_of(cap.resource)
            if kind and kind != "gpu" and cap.of(after) is None and cap.of(before) is not None:
                text = f"ResourceQuota {cap.quota} counts {cap.key}, so each container must set it"
                yield Obstacle("blocked", kind, text, name)

    def check_owner(self, running: Resources, before: Resources, after: Resources) -> Iterator[Obstacle]:
        """`running` is its part of the quota's use now; the other two are for all of its pods."""
        for cap in self._caps:
            wanted = cap.of(after) or 0
            others = max(cap.used - (cap.of(running) or 0), 0)
            grows = wanted > (cap.of(before) or 0)
            if wanted > cap.hard or (grows and others + wanted > cap.hard):
                taken = f", of which others use {spell(cap.resource, others)}" if others else ""
                text = (
                    f"ResourceQuota {cap.quota} allows {spell(cap.resource, cap.hard)} of {cap.key}{taken}, "
                    f"and the advice needs {spell(cap.resource, wanted)}"
                )
                yield Obstacle("blocked", kind_of(cap.resource) or "gpu", text)


def _applies(quota: Json) -> bool:
    rules = dig(quota, "spec", "scopeSelector", "matchExpressions") or ()
    return {
        *(dig(quota, "spec", "scopes") or ()),
        *(rule.get("scopeName") for rule in rules),
    } <= _USUAL_SCOPES


def _caps(quota: Json) -> Iterator[_Cap]:
    for key, quantity in (dig(quota, "spec", "hard") or {}).items():
        resource = key.removeprefix("requests.").removeprefix("limits.")
        kind = kind_of(resource)
        # Kubernetes enforces a quota on an extended resource only under the prefix `requests.`.
        if kind is None or (kind == "gpu" and not key.startswith("requests.")):
            continue
        if (hard := read_amount(resource, str(quantity))) is not None:
            used = read_amount(resource, str(dig(quota, "status", "used", key))) or 0
            yield _Cap(dig(quota, "metadata", "name"), key, key.startswith("limits."), resource, hard, used)
