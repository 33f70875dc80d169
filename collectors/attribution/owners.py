"""Finds a pod's top owner and its role there, even when the pod and the objects between are gone."""

import re
from collections.abc import Iterable, Mapping

from collectors.kube.inventory import Inventory
from collectors.prometheus.kube_state import label_name
from models.kube.kinds import Kind, Ref
from models.kube.objects import (
    owner_reference,
)

SUFFIX_CHARACTERS = "bcdfghjklmnpqrstvwxz2456789"
"""Those of the suffixes that Kubernetes generates."""
RANDOM = f"[{SUFFIX_CHARACTERS}]"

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
        """The API server's word stands over what kube-state-metrics `remembered`, and that over a guess."""
        self._guessed = guessed or {}
        self._kinds, self._objects = kinds, inventory.objects
        self._parents = dict(remembered)
        for ref, document in inventory.objects.items():
            if owner := owner_reference(document):
                self._parents[ref] = (owner["kind"], owner["name"])
            else:
                self._parents.setdefault(ref, None)

    def chain(self, ref: Ref, labels: Mapping[str, str] | None = None) -> list[Ref]:
        """From the object up to its top owner. `labels` are a pod's, spelt by `label_name`."""
        chain = self._climb([ref])
        if chain[-1] in self._objects and len(chain) > 1:
            return chain
        for kind in self._kinds.values():
            name = (labels or {}).get(label_name(kind.owner_label)) if kind.owner_label else None
            if name and kind.kind not in dict(chain):
                return self._climb([*chain, (kind.kind, name)])
        return chain

    def _climb(self, chain: list[Ref]) -> list[Ref]:
        while (parent := self._parent(chain[-1])) and parent not in chain and parent[0] != "Node":
            chain.append(parent)
        return chain

    def _parent(self, ref: Ref) -> Ref | None:
        if ref in self._parents:
            return self._parents[ref]
        named = [owner for kind in self._kinds.values() for owner in kind.owners_named_in(ref)]
        if existing := [owner for owner in named if owner in self._objects]:
            return max(
                existing, key=lambda owner: len(owner[1])
            )  # the nearest: a ReplicaSet, not its Deployment
        certain = (
            owner for kind in self._kinds.values() for owner in kind.owners_named_in(ref, distinctive=True)
        )
        return self._guessed.get(ref) or next(certain, None)


def owners_by_siblings(pods: Iterable[str]) -> dict[Ref, Ref]:
    """For when nothing recorded the owners: a Job's pods and a training job's ranks show in their names."""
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
    """By the pod's label, else by its name. `roles` are those that the owner's spec has, if it was read."""
    if kind is None:
        return None
    role = None
    if value := labels.get(label_name(kind.role_label or "")):
        role = kind.role_values.get(value.lower()) or kind.role_values.get("*", value)
    elif pod.startswith(f"{owner}-"):
        for pattern, template in kind.role_patterns:
            if found := pattern.search(pod.removeprefix(f"{owner}-")):
                role = found.expand(template)
                break
    if role is None:
        return next(iter(roles)) if len(roles) == 1 else None
    return next((known for known in sorted(roles) if known.lower() == role.lower()), role)
