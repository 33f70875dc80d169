"""What in a pod decides where it may run: selectors, affinity and tolerations."""

from collections.abc import Iterable, Mapping

from pydantic import Field

from models.devices.nvidia import WHOLE_GPU, without_slice_labels
from models.devices.schedulers import HAMI_PACKING
from models.kube.objects import labels_of
from models.values import Json, Value, dig

HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
APART_LABEL = "gpu-rightsizer/shares-within"
"""On a pod that we gave a fraction of a card. Its value is the pod's namespace."""


class Placement(Value):
    """What decides where a workload's pods may run, and which quotas count them."""

    replicas: int | None = None
    """The number of pods that the owner asks for now; 0 if it is suspended, finished or deleted."""
    scheduler: str | None = None
    queue: str | None = None
    """The Kueue LocalQueue."""
    pods_per_job: int | None = Field(default=None, exclude_if=lambda pods: pods is None)
    """Under Kueue, how many of these pods one object asks for, even while it waits or after it has ended."""
    labels: dict[str, str] = Field(default_factory=dict)
    node_selector: dict[str, str] = Field(default_factory=dict)
    affinity: Json = Field(default_factory=dict)
    tolerations: tuple[Json, ...] = ()
    priority_class: str | None = Field(default=None, exclude_if=lambda name: name is None)
    has_deadline: bool = Field(default=False, exclude_if=lambda stated: not stated)
    """Whether its pods set `activeDeadlineSeconds`."""
    gpu_taint_tolerated: bool = Field(default=False, exclude_if=lambda seen: not seen)
    """Whether a live pod tolerates the taint of GPU nodes, as admission arranges where nodes have it."""
    spread_by: str | None = Field(default=None, exclude_if=lambda setting: setting is None)
    """The annotation or field with which its owner has its pods spread over cards or nodes."""
    selector_may_be_kueues: bool = Field(default=False, exclude_if=lambda unsure: not unsure)
    """Whether Kueue may have added a flavor's labels to `node_selector`, and no Workload could tell."""

    def for_any_slice(self) -> "Placement":
        """Returns the placement without the selector that picks a MIG slice, which a resize rewrites."""
        return self.model_copy(update={"node_selector": without_slice_labels(self.node_selector)})

    def node_terms(self) -> list[Json]:
        """Returns the terms of its required node affinity, of which a node must match one."""
        return dig(self.affinity, "nodeAffinity", REQUIRED, "nodeSelectorTerms") or []


def placement_of(
    pod: Json, owner: Json | None = None, replicas: int | None = None, live_pod: Json | None = None
) -> Placement:
    """Reads the placement of a pod or a pod template."""
    labels = labels_of(pod)
    # A CronJob's Jobs get the labels of its jobTemplate, and not its own.
    job = dig(owner, "spec", "jobTemplate")
    queues = (dig(each, "metadata", "labels", QUEUE_LABEL) for each in (job, owner, pod, live_pod))
    return Placement(
        replicas=replicas,
        scheduler=dig(pod, "spec", "schedulerName"),
        queue=next(filter(None, queues), None),
        labels={key: str(value) for key, value in labels.items()},
        node_selector={key: str(value) for key, value in (dig(pod, "spec", "nodeSelector") or {}).items()},
        affinity=dig(pod, "spec", "affinity") or {},
        tolerations=tuple(dig(pod, "spec", "tolerations") or ()),
        priority_class=dig(pod, "spec", "priorityClassName") or None,
        has_deadline=dig(pod, "spec", "activeDeadlineSeconds") is not None,
        gpu_taint_tolerated=any(
            dig(toleration, "key") == WHOLE_GPU for toleration in dig(live_pod, "spec", "tolerations") or ()
        ),
        spread_by=_spread_by(pod, replicas),
    )


def _spread_by(pod: Json, replicas: int | None) -> str | None:
    for key, packing in HAMI_PACKING.items():
        if dig(pod, "metadata", "annotations", key) not in (None, packing):
            return key
    rules = dig(pod, "spec", "topologySpreadConstraints") or ()
    is_hard = any(dig(rule, "whenUnsatisfiable") == "DoNotSchedule" for rule in rules)
    return "topologySpreadConstraints" if is_hard and replicas != 1 else None


def label_keys(placement: Placement) -> frozenset[str]:
    """Lists the node labels that a placement looks at. A match on the node's name counts as the hostname."""
    keys = set(placement.node_selector)
    for term in placement.node_terms():
        keys.update(rule.get("key") for rule in term.get("matchExpressions") or ())
        keys.update([HOSTNAME] if term.get("matchFields") else [])
    return frozenset(keys)


def anti_affinity_terms(affinity: Json | None) -> list[Json]:
    return dig(affinity, "podAntiAffinity", REQUIRED) or []


def keeping_apart(namespace: object) -> Json:
    """Makes the anti-affinity that keeps a pod off the nodes where another namespace's pods share cards."""
    rules = [
        {"key": APART_LABEL, "operator": "Exists"},
        {"key": APART_LABEL, "operator": "NotIn", "values": [namespace]},
    ]
    return {"labelSelector": {"matchExpressions": rules}, "namespaceSelector": {}, "topologyKey": HOSTNAME}


def kept_apart_for(term: object) -> str | None:
    """Returns the namespace for which `keeping_apart` made this term, or None for any other term."""
    namespace = dig(term, "labelSelector", "matchExpressions", 1, "values", 0)
    return str(namespace) if term == keeping_apart(namespace) else None


def owners_anti_affinity(affinity: Json | None) -> list[Json]:
    """Returns the required anti-affinity that the owner wrote, without ours."""
    return [term for term in anti_affinity_terms(affinity) if not kept_apart_for(term)]


def term_selects(term: Json, own_namespace: str, namespace: str, labels: Mapping[str, str]) -> bool:
    """Tells whether a pod affinity term, stated in `own_namespace`, selects a pod in `namespace`.

    The labels of namespaces are not read, so a selector on them is taken to match every one.
    """
    in_scope = term.get("namespaceSelector") is not None or namespace in (
        term.get("namespaces") or [own_namespace]
    )
    return in_scope and term.get("labelSelector") is not None and selects(term["labelSelector"], labels)


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    """Tells whether a Kubernetes label selector, or a node selector term, matches these labels."""
    return (selector.get("matchLabels") or {}).items() <= labels.items() and all(
        _holds(rule, labels.get(rule.get("key"))) for rule in selector.get("matchExpressions") or ()
    )


def _holds(rule: Json, value: str | None) -> bool:
    values = rule.get("values") or []
    match rule.get("operator"):
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator if value and value.isdecimal() and values and values[0].isdecimal():
            return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])
    return False


def is_tolerated(taint: Json, tolerations: Iterable[Json]) -> bool:
    """Tells whether a taint lets a pod in. The GPU taint does: admission or a resize adds its toleration."""
    added = taint.get("key") == WHOLE_GPU and taint.get("effect") != "NoExecute"
    return added or taint.get("effect") == "PreferNoSchedule" or tolerates(tolerations, taint)


def tolerates(tolerations: Iterable[Json], taint: Json) -> bool:
    return any(
        toleration.get("effect") in (None, "", taint.get("effect"))
        and toleration.get("key") in (None, "", taint.get("key"))
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
        for toleration in tolerations
    )
