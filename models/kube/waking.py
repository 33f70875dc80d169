"""What can start a model server again on a request, and the values that let it sleep until then."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from models.kube.objects import annotations_of, labels_of, owner_reference
from models.values import Json, dig

AWAKE_SECONDS = 1800  # after the last request; Knative allows up to an hour

_KSERVE_COMPONENTS = ("predictor", "transformer", "explainer")
_RETENTION = "autoscaling.knative.dev/scale-to-zero-pod-retention-period"
_BLIND_TRIGGERS = ("cpu", "memory", "cron", "kubernetes-workload")  # none of them sees a request
_SERVER_METRIC = re.compile(r"vllm[:_]|sglang[:_]|tgi_|nv_inference|nv_gpu|dcgm_", re.IGNORECASE)


@dataclass(frozen=True)
class Waker:
    by: Literal["knative", "keda"]
    api_version: str
    kind: str
    name: str
    values: dict[tuple[str, ...], int | str]  # by path, what to set on that object
    allows_zero: bool  # it may sleep already


def knative_waker(owner: Json, role: str | None, pods: Iterable[Json]) -> Waker | None:
    """Returns the waker of an InferenceService that runs on Knative, under Knative's own autoscaler."""
    role = role or "predictor"
    component = dig(owner, "spec", role)
    if owner.get("kind") != "InferenceService" or role not in _KSERVE_COMPONENTS or not component:
        return None
    annotations = annotations_of(owner) | (dig(component, "annotations") or {})
    mode = dig(owner, "status", "deploymentMode") or annotations.get("serving.kserve.io/deploymentMode")
    labelled = any(label.startswith("serving.knative.dev/") for pod in pods for label in labels_of(pod))
    if not (mode in ("Serverless", "Knative") if mode else labelled):
        return None
    by_hpa = str(annotations.get("autoscaling.knative.dev/class")).startswith("hpa.")
    if by_hpa or dig(component, "scaleMetric") in ("cpu", "memory"):
        return None
    values: dict[tuple[str, ...], int | str] = {
        ("spec", role, "minReplicas"): 0,
        ("spec", role, "annotations", _RETENTION): f"{AWAKE_SECONDS // 60}m",
    }
    name, allows_zero = owner["metadata"]["name"], dig(component, "minReplicas") == 0
    return Waker("knative", owner["apiVersion"], "InferenceService", name, values, allows_zero)


def keda_waker(autoscalers: Iterable[Json]) -> Waker | None:
    """Finds a ScaledObject that is not paused, not another object's child, and sees work at zero pods."""
    for scaler in autoscalers:
        marks = annotations_of(scaler)
        paused = "autoscaling.keda.sh/paused-replicas" in marks
        paused = paused or marks.get("autoscaling.keda.sh/paused") == "true"
        if scaler["kind"] != "ScaledObject" or paused or owner_reference(scaler):
            continue
        if any(map(_sees_requests, dig(scaler, "spec", "triggers") or ())):
            values: dict[tuple[str, ...], int | str] = {
                ("spec", "minReplicaCount"): 0,
                ("spec", "cooldownPeriod"): AWAKE_SECONDS,
            }
            least, idle = (dig(scaler, "spec", key) for key in ("minReplicaCount", "idleReplicaCount"))
            name = scaler["metadata"]["name"]
            return Waker("keda", scaler["apiVersion"], "ScaledObject", name, values, not least or idle == 0)
    return None


def _sees_requests(trigger: Json) -> bool:
    """Tells whether a trigger sees requests at zero pods. The server's own metrics vanish with them."""
    kind = dig(trigger, "type")
    if not kind or kind in _BLIND_TRIGGERS:
        return False
    metadata = dig(trigger, "metadata") or {}
    return not _SERVER_METRIC.search(
        json.dumps([metadata.get(key) for key in metadata if "query" in key.lower()])
    )
