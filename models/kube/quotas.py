"""A namespace's ResourceQuotas: which pods each one counts, and whether it has room for them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from models.kube.obstacles import Obstacle, blocked_by
from models.kube.placement import Placement
from models.kube.pod_resources import Resources, kind_of, read_amount, spell
from models.values import Json, dig

DEVICE_CLASS_SUFFIX = ".deviceclass.resource.k8s.io/devices"


@dataclass(frozen=True)
class HardLimit:
    """One entry of a quota's `spec.hard`."""

    quota: str
    key: str
    resource: str
    hard: int
    used: int
    scopes: tuple[Json, ...]

    def counts(self, placement: Placement) -> bool:
        """Tells whether the quota counts a pod that states sizes. With an unknown scope, it does not."""
        return all(_in_scope(scope, placement) for scope in self.scopes)

    def charge(self, pod: Resources) -> int | None:
        """Returns what a pod adds to this limit's use, or None if the pod does not state the resource."""
        if self.resource == "pods":
            return 1
        return (pod.limits if self.key.startswith("limits.") else pod.requests).get(self.resource)


class PodsResized(NamedTuple):
    """The pods of one role. The amounts are for one pod."""

    placement: Placement
    before: Resources
    after: Resources
    running: int = 1  # these are a part of the quota's use now
    replicas: int = 1


def hard_limits(quotas: Iterable[Json]) -> list[HardLimit]:
    limits = []
    for quota in quotas:
        named = ({"scopeName": name} for name in dig(quota, "spec", "scopes") or ())
        scopes = (*named, *(dig(quota, "spec", "scopeSelector", "matchExpressions") or ()))
        for key, quantity in (dig(quota, "spec", "hard") or {}).items():
            resource = key.removeprefix("requests.").removeprefix("limits.").replace("count/pods", "pods")
            # Kubernetes enforces a quota on an extended resource only under the prefix `requests.`.
            enforced = "/" not in resource or key.startswith("requests.") or key.endswith(DEVICE_CLASS_SUFFIX)
            if enforced and (hard := read_amount(resource, str(quantity))) is not None:
                used = read_amount(resource, str(dig(quota, "status", "used", key))) or 0
                limits.append(HardLimit(dig(quota, "metadata", "name"), key, resource, hard, used, scopes))
    return limits


def check_container(
    limits: Iterable[HardLimit], placement: Placement, name: str, before: Resources | None, after: Resources
) -> Iterator[Obstacle]:
    """Yields each quota on CPU or memory that refuses a container for not stating that amount.

    A container that did not state it `before` either is passed: admission must have filled it in.
    """
    for limit in limits:
        dropped = limit.charge(after) is None and (before is None or limit.charge(before) is not None)
        if dropped and limit.resource in ("cpu", "memory") and limit.counts(placement):
            text = f"ResourceQuota {limit.quota} counts {limit.key}, so each container must set it"
            yield blocked_by("ResourceQuota", limit.resource, text, name)


def check_owner(limits: Iterable[HardLimit], roles: Sequence[PodsResized]) -> Iterator[Obstacle]:
    """Yields each limit that an owner's pods would exceed once they have all been replaced."""
    for limit in (candidate for candidate in limits if kind_of(candidate.resource)):
        counted = [role for role in roles if limit.counts(role.placement)]
        wanted = sum((limit.charge(role.after) or 0) * role.replicas for role in counted)
        earlier = sum((limit.charge(role.before) or 0) * role.replicas for role in counted)
        own = sum((limit.charge(role.before) or 0) * role.running for role in counted)
        others = max(limit.used - own, 0)
        if wanted > limit.hard or (wanted > earlier and others + wanted > limit.hard):
            taken = f", of which others use {spell(limit.resource, others)}" if others else ""
            hard = spell(limit.resource, limit.hard)
            text = (
                f"ResourceQuota {limit.quota} allows {hard} of {limit.key}{taken}, "
                f"and the advice needs {spell(limit.resource, wanted)}"
            )
            yield blocked_by("ResourceQuota", limit.resource, text)


def exceeded_by_rollout(
    limits: Iterable[HardLimit], pods: Sequence[PodsResized], *, surges: bool, all_at_once: bool
) -> HardLimit | None:
    """Finds the first limit that would forbid a new pod, as pods are replaced singly or all at once."""
    for limit in limits:
        counted = [pod for pod in pods if limit.counts(pod.placement)]
        charges = [(limit.charge(pod.before) or 0, limit.charge(pod.after) or 0) for pod in counted]
        used = limit.used - sum(old for old, _ in charges if all_at_once)
        for old, new in charges:
            freed = 0 if all_at_once else old
            if new and used + new - (0 if surges else freed) > limit.hard:
                return limit
            used += new - freed
    return None


def _in_scope(scope: Json, placement: Placement) -> bool:
    if scope.get("scopeName") != "PriorityClass":
        ends = placement.has_deadline
        usual = {"NotBestEffort": True, "Terminating": ends, "NotTerminating": not ends}
        return usual.get(scope.get("scopeName", ""), False)
    listed, stated = placement.priority_class in (scope.get("values") or ()), bool(placement.priority_class)
    return {"In": listed, "NotIn": not listed, "DoesNotExist": not stated}.get(
        scope.get("operator", ""), stated
    )
