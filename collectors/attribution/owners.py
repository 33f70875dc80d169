"""Finds a pod's top owner, its role there and its autoscalers, even when the objects between are gone."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from collectors.kube.inventory import Inventory
from collectors.prometheus.kube_state import label_name
from models.kube.autoscalers import scaled_on
from models.kube.job_identity import RANDOM
from models.kube.kinds import Kind, Ref, kind_id_of
from models.kube.objects import owner_reference, scale_target
from models.sizes import Resource
from models.usage.buckets import DAY_SECONDS
from models.values import Json

_LONGEST_WAIT = 30 * DAY_SECONDS  # from a CronJob's schedule to a run's first sample in the window; arbitrary
_HASH = f"{RANDOM}{{8,10}}"
_RUN = re.compile(rf"((.+)-([0-9a-f]{{6,}}|\d{{4,}}|{RANDOM}{{5}}))-{RANDOM}{{5}}")


class Owners:
    def __init__(
        self,
        kinds: Mapping[str, Kind],
        inventory: Inventory,
        remembered: Mapping[Ref, Ref | None],
        guessed: Mapping[Ref, Ref] | None = None,
    ) -> None:
        """Trusts the API server first, then what kube-state-metrics `remembered`, and last a guess."""
        self._guessed = guessed or {}
        self._kinds, self._objects = kinds, inventory.objects
        self._namesakes = [
            (identifier, kind) for identifier, kind in kinds.items() if identifier != kind.kind
        ]
        self._parents = {
            child: owner and self._with_group(owner, child) for child, owner in remembered.items()
        }
        for ref, document in inventory.objects.items():
            if owner := owner_reference(document):
                self._parents[ref] = kind_id_of(kinds, owner), owner["name"]
            else:
                self._parents.setdefault(ref, None)

    def chain(
        self, ref: Ref, labels: Mapping[str, str] | None = None, seen: float | None = None
    ) -> list[Ref]:
        """Returns the object and its owners, up to the top one.

        For a pod, `labels` are spelt by `label_name`, and `seen` is the time of its first sample.
        """
        chain = self._climb([ref], seen)
        if chain[-1] in self._objects and len(chain) > 1:
            return chain
        for identifier, kind in self._kinds.items():
            name = (labels or {}).get(label_name(kind.owner_label)) if kind.owner_label else None
            if name and identifier not in dict(chain):
                return self._climb([*chain, (identifier, name)], seen)
        return chain

    def _with_group(self, owner: Ref, child: Ref) -> Ref:
        """Adds the group that kube-state-metrics omits. A Volcano Job is told by its pods' names."""
        for identifier, kind in self._namesakes:
            if kind.kind == owner[0] and kind.role_in_name(owner[1], child[1]):
                return identifier, owner[1]
            if (
                kind.kind == owner[0]
                and owner not in self._objects
                and (identifier, owner[1]) in self._objects
            ):
                return identifier, owner[1]
        return owner

    def _climb(self, chain: list[Ref], seen: float | None) -> list[Ref]:
        while (parent := self._parent(chain[-1], seen)) and parent not in chain and parent[0] != "Node":
            chain.append(parent)
        return chain

    def _parent(self, ref: Ref, seen: float | None) -> Ref | None:
        if ref in self._parents:
            return self._parents[ref]
        existing = (owner for owner in self._named_in(ref, seen, distinctive=False) if owner in self._objects)
        nearest = max(existing, key=lambda owner: len(owner[1]), default=None)  # a ReplicaSet, not its owner
        return nearest or self._guessed.get(ref) or next(self._named_in(ref, seen, distinctive=True), None)

    def _named_in(self, child: Ref, seen: float | None, *, distinctive: bool) -> Iterator[Ref]:
        for identifier, kind in self._kinds.items():
            for found in kind.match_child(child, distinctive=distinctive):
                minute = found.groupdict().get("minute")
                if minute is None or seen is None or -DAY_SECONDS < seen - 60 * int(minute) < _LONGEST_WAIT:
                    yield identifier, found[1]


def owners_by_siblings(pods: Iterable[str]) -> dict[Ref, Ref]:
    """Guesses owners that nothing recorded from the names of a Job's pods and of a training job's ranks."""
    names = set(pods)
    runs = [found for name in names if (found := _RUN.fullmatch(name))]
    # An id can happen to look like a ReplicaSet's hash, but not every id of a series.
    stems = {found[2] for found in runs if not re.fullmatch(_HASH, found[3])}
    guessed: dict[Ref, Ref] = {("Pod", found[0]): ("Job", found[1]) for found in runs if found[2] in stems}
    for name in names:
        if rank := re.fullmatch(r"(.+)-(?:master|chief|ps|worker)-\d+", name):
            for leader, kind in (("master", "PyTorchJob"), ("chief", "TFJob")):
                if {f"{rank[1]}-{leader}-0", f"{rank[1]}-worker-0"} <= names:
                    guessed["Pod", name] = kind, rank[1]
    return guessed


def role_of(
    kind: Kind | None, owner: str, pod: str, labels: Mapping[str, str], roles: set[str]
) -> str | None:
    """Finds a pod's role by its label, or else its name. `roles` are those in the owner's spec, if read."""
    if kind is None:
        return None
    role = kind.role_in_name(owner, pod)
    if value := labels.get(label_name(kind.role_label or "")):
        labelled = kind.role_values.get(value.lower()) or kind.role_values.get("*", value)
        if not (role and role in kind.distributed_roles and role.startswith(f"{labelled}-")):
            role = labelled  # but KServe labels a `predictor-worker` as `predictor`
    if role is None:
        return next(iter(roles)) if len(roles) == 1 else None
    return next((known for known in sorted(roles) if known.lower() == role.lower()), role)


class Autoscalers:
    def __init__(self, documents: list[Json], owners: Owners) -> None:
        self._by_owner: dict[Ref, list[Json]] = defaultdict(list)
        for document in documents:
            if (target := scale_target(document))[1]:
                self._by_owner[owners.chain(target)[-1]].append(document)

    def targeting(self, owner: Ref) -> list[Json]:
        return self._by_owner.get(owner, [])

    def of(self, owner: Ref, container: str) -> dict[Resource, str]:
        return {
            resource: f"{document['kind']} {document['metadata']['name']}"
            for document in self._by_owner.get(owner, ())
            for resource in scaled_on(document, container)
        }
