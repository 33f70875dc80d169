"""Leaves a Kubernetes Event, so that `kubectl describe` tells an owner what happened."""

import hashlib
import logging
from datetime import UTC, datetime

from models.errors import RightsizerError
from models.values import Json
from recommender.applying.writer import Writer

_LOG = logging.getLogger(__name__)
_WARNINGS = ("RolledBack", "Reverted", "LayoutRestored", "GpuIdle", "StopScheduled", "StoppedIdle")
_MAX_MESSAGE = 1000


def record_event(client: Writer, about: Json, reason: str, message: str, at: datetime) -> None:
    """One Event for each `reason` and `at`, however often it is called. A failure is only a warning."""
    metadata = about["metadata"]
    namespace = metadata.get("namespace", "default")
    digest = hashlib.sha256(f"{metadata['uid']} {reason} {at.isoformat()}".encode()).hexdigest()[:16]
    stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    involved = {key: metadata[key] for key in ("namespace", "name", "uid") if key in metadata}
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{metadata['name'][:200].rstrip('.-')}.{digest}", "namespace": namespace},
        "involvedObject": {"apiVersion": about["apiVersion"], "kind": about["kind"], **involved},
        "type": "Warning" if reason in _WARNINGS else "Normal",
        "reason": reason,
        "message": message[:_MAX_MESSAGE],
        "source": {"component": "gpu-rightsizer"},
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    }
    try:
        client.create(f"/api/v1/namespaces/{namespace}/events", event)
    except RightsizerError as error:
        _LOG.warning("No Event was recorded for %s. %s", metadata["name"], error.cause)
