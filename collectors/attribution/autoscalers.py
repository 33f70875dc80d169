"""Which resources an autoscaler scales on. Changing those would change the number of replicas."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

from collectors.attribution.owners import Owners
from models.kube.kinds import Ref
from models.kube.objects import scale_target
from models.sizes import Resource
from models.values import Json, dig

_GPU_METRIC = re.compile("dcgm|gpu_util|gpu_usage|duty_cycle|gpu_mem|nvidia", re.I)
_HOST: tuple[Resource, ...] = ("cpu", "memory")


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
            for resource in _scaled_on(document, container)
        }


def _scaled_on(document: Json, container: str) -> Iterator[Resource]:
    spec = document["spec"]
    if document["kind"] == "VerticalPodAutoscaler":
        policies = {
            item.get("containerName"): item for item in dig(spec, "resourcePolicy", "containerPolicies") or ()
        }
        policy = policies.get(container) or policies.get("*") or {}
        if "Off" not in (dig(spec, "updatePolicy", "updateMode"), policy.get("mode")):
            yield from (item for item in _HOST if item in policy.get("controlledResources", _HOST))
        return
    for rule in spec.get("metrics") or spec.get("triggers") or ():
        about = rule.get("resource") or rule.get("containerResource") or {}
        name = about.get("name") or rule.get("type")
        only = about.get("container") or dig(rule, "metadata", "containerName")
        if name in _HOST:
            if only in (None, container):
                yield name
        elif _GPU_METRIC.search(json.dumps(rule)):
            yield "gpu"
