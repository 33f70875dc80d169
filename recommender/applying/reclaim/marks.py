"""The warning, as two annotations on the workload. They are all that one run leaves for the next.

They go on the object alone, never on a pod template, so they restart nothing. Kubeflow's controller copies a
Notebook's annotations only into a StatefulSet that it creates. KServe would start a new revision, but a model
server is never marked.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from models.kube.opt_outs import STOP_AT_ANNOTATION, annotation_time
from models.resize.edits import prune
from models.values import Json, put

WARNED_AT_ANNOTATION = "gpu-rightsizer/warned-at"
_ANNOTATIONS = ("metadata", "annotations")


@dataclass(frozen=True)
class Mark:
    stop_at: datetime
    warned_at: datetime | None  # None where someone else wrote `stop-at`

    @classmethod
    def starting(cls, now: datetime, grace: timedelta) -> "Mark":
        """In whole seconds, and never with less than the grace."""
        stop_at = now + grace + timedelta(microseconds=999_999)
        return cls(stop_at.replace(microsecond=0), now.replace(microsecond=0))


def read_mark(document: Json) -> Mark | None:
    """None also where `stop-at` is no time: then the owner is warned afresh."""
    stop_at = annotation_time(document, STOP_AT_ANNOTATION)
    return Mark(stop_at, annotation_time(document, WARNED_AT_ANNOTATION)) if stop_at else None


def write_mark(document: Json, mark: Mark | None) -> None:
    """None removes it."""
    times = (mark.stop_at, mark.warned_at) if mark else (None, None)
    for name, time in zip((STOP_AT_ANNOTATION, WARNED_AT_ANNOTATION), times, strict=True):
        put(document, (*_ANNOTATIONS, name), f"{time:%Y-%m-%dT%H:%M:%SZ}" if time else None)
    prune(document, _ANNOTATIONS, 1)
