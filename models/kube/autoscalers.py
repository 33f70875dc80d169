"""Which resources an autoscaler scales on. Changing those would change the number of replicas."""

import json
import re
from collections.abc import Iterator

from models.sizes import Resource
from models.values import Json, dig

AUTOSCALERS = (
    ("autoscaling", ("v2",), "horizontalpodautoscalers"),
    ("autoscaling.k8s.io", ("v1",), "verticalpodautoscalers"),
    ("keda.sh", ("v1alpha1",), "scaledobjects"),
)
_GPU_METRIC = re.compile("dcgm|gpu_util|gpu_usage|duty_cycle|gpu_mem|nvidia", re.I)
_HOST: tuple[Resource, ...] = ("cpu", "memory")


def scaled_on(document: Json, container: str) -> Iterator[Resource]:
    """Yields the container's resources that this HPA, VPA or ScaledObject steers or scales on."""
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
