"""How a job under Kueue is stopped and queued again: by `spec.active` of its Workload.

The label on the Workload says that the stop is ours. A tenant can write their job's journal but not the
Workload, so nobody can have us reactivate what an admin or Kueue has deactivated.
"""

import copy
import shlex
from collections.abc import Iterable

from models.kube.kinds import Kind
from models.kube.objects import labels_of
from models.kube.opt_outs import annotation_text
from models.values import Json, dig, put

STOPPED_LABEL = "gpu-rightsizer/stopped"
REQUEUE_ANNOTATION = "gpu-rightsizer/requeue"


def is_suspendable(kind: Kind) -> bool:
    """Tells whether the field that stops the kind is the one which Kueue takes over."""
    return kind.stop is not None and kind.stop.path[-1] == "suspend"


def is_active(workload: Json) -> bool:
    return dig(workload, "spec", "active") is not False


def marked_among(workloads: Iterable[Json]) -> Json | None:
    """Finds the Workload that has our label, which stays for a moment after it is reactivated."""
    return next((workload for workload in workloads if STOPPED_LABEL in labels_of(workload)), None)


def switched(workload: Json, *, active: bool, marked: bool) -> Json:
    after = copy.deepcopy(workload)
    put(after, ("spec", "active"), active)
    put(after, ("metadata", "labels", STOPPED_LABEL), "true" if marked else None)
    return after


def asks_for_requeue(job: Json) -> bool:
    return annotation_text(job, REQUEUE_ANNOTATION).lower() == "true"


def requeue_command(namespace: str, kind: Kind, name: str) -> str:
    job = f"{kind.resource}.{kind.group}/{name}"
    return shlex.join(
        ["kubectl", "-n", namespace, "annotate", job, f"{REQUEUE_ANNOTATION}=true", "--overwrite"]
    )
