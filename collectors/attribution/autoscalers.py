"""Finds the autoscalers of each top owner, also where they target something that it made."""

from collections import defaultdict

from collectors.attribution.owners import Owners
from models.kube.autoscalers import scaled_on
from models.kube.kinds import Ref
from models.kube.objects import scale_target
from models.sizes import Resource
from models.values import Json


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
