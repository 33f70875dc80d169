"""A namespace's past, by pod: what Prometheus gave and what the store keeps.

Nothing here is pooled or sized, so history stored with one set of options serves any other.
"""

from dataclasses import dataclass, replace

from pydantic import Field

from models.findings import Finding
from models.kube.fingerprints import Fingerprint
from models.sizes import Size
from models.usage.buckets import Usage
from models.usage.workloads import Device
from models.values import Value

QUEUES = "/queues"
"""Stands in for a namespace in the history of Kueue's ClusterQueues."""


@dataclass(frozen=True)
class Track:
    """The usage of one container, or of one of its devices. Tracks with the same key are merged."""

    pod: str
    container: str
    image: str  # empty where unknown, and on a device; a StatefulSet's pod can have several in turn
    device: Device | None
    usage: Usage

    @property
    def is_of_waiting(self) -> bool:
        """Whether it has what waited, and no usage. Its `container` then names a pod that waited long."""
        return not self.pod

    @property
    def key(self) -> tuple[str, str, str, Device | None]:
        return self.pod, self.container, self.image, self.device


class PodRecord(Value):
    """Whose a container was and what it asked for. It outlives the pod, its owner and the metrics."""

    pod: str
    container: str
    kind: str
    """Of the top owner, as is `name`, before one-off runs are pooled."""
    api_group: str | None = Field(default=None, exclude_if=lambda group: group is None)
    """Only where another group has a kind of the same name."""
    name: str
    role: str | None = None
    run: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    """Keys as kube-state-metrics spells them, without `label_`."""
    node: str | None = None
    image: str = ""
    arguments_digest: str = Field(default="", exclude_if=lambda digest: not digest)
    """Only in records of the first release, which have no `fingerprint`."""
    fingerprint: Fingerprint | None = Field(default=None, exclude_if=lambda found: found is None)
    """Null where the API server showed no spec."""
    size: Size | None = None
    init: bool = False
    restarts: int = 0
    exit_code: int | None = None
    waiting_reason: str | None = None
    failed: bool = False
    confirmed: bool = False
    """The API server showed this pod. A record made from metrics alone never replaces such a one."""

    @property
    def owner(self) -> tuple[str, str]:
        """Returns the top owner's kind, as `kind_id` spells it, and its name."""
        return f"{self.kind}.{self.api_group}" if self.api_group else self.kind, self.name


@dataclass(frozen=True)
class History:
    tracks: tuple[Track, ...] = ()
    records: tuple[PodRecord, ...] = ()  # one for each pod and container
    findings: tuple[Finding, ...] = ()
    queries: tuple[str, ...] = ()
    complete: bool = True  # False if the server warned that its answer may be partial

    def without_waiting(self) -> "History":
        """Returns it with only the tracks of usage."""
        return replace(self, tracks=tuple(track for track in self.tracks if not track.is_of_waiting))
