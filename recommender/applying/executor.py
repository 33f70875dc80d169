"""Makes a step's writes. A dry run is the same executor with nothing after the server's check."""

import hashlib
import logging
from dataclasses import dataclass, field

from collectors.kube.client import ApiError
from models.actions.as_meant import require_as_meant
from models.actions.steps import Announce, Call, Create, Delete, Evict, Patch, Step, Write
from models.errors import RightsizerError
from models.kube.objects import timestamp, uid_of
from recommender.applying.clock import Clock
from recommender.applying.lease import Lease
from recommender.applying.writer import Writer

_LOG = logging.getLogger(__name__)
_WARNINGS = ("RolledBack", "Reverted", "LayoutRestored", "GpuIdle", "StopScheduled", "StoppedIdle")
_MAX_MESSAGE = 1000


@dataclass
class Executor:
    """Has the server check each write of a step, and stores nothing."""

    checker: Writer

    @property
    def dry_run(self) -> bool:
        return True

    def take(self, step: Step) -> bool:
        """Returns whether anything in the cluster has changed."""
        try:
            for write in (*step.writes, *step.checks):
                if not (isinstance(write, Patch) and write.insist):
                    _send(self.checker, write)
        except RightsizerError as error:
            if step.writes:
                raise
            _LOG.warning("%s would be refused. %s", step.subject.title, error.cause)  # nobody asked for it
        return False


@dataclass
class LiveExecutor(Executor):
    """Makes a step's writes once all have passed that check, and only while this run holds the Lease."""

    writer: Writer
    lease: Lease
    clock: Clock
    _announced: set[str] = field(default_factory=set)

    @property
    def dry_run(self) -> bool:
        return False

    def take(self, step: Step) -> bool:
        super().take(step)
        self.lease.renew()
        changed = False
        for write in step.writes:
            if isinstance(write, Announce):
                self._announce(write)
            else:
                changed |= _send(self.writer, write)
        return changed

    def _announce(self, said: Announce) -> None:
        """Leaves a Kubernetes Event, for `kubectl describe` to show. A failure is only a warning."""
        about, metadata = said.about, said.about["metadata"]
        digest = hashlib.sha256(f"{uid_of(about)} {said.reason} {said.at.timestamp()}".encode()).hexdigest()[
            :16
        ]
        if digest in self._announced:
            return
        self._announced.add(digest)
        namespace, stamp = metadata.get("namespace", "default"), timestamp(self.clock.now())
        involved = {key: metadata[key] for key in ("namespace", "name", "uid") if key in metadata}
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{metadata['name'][:200].rstrip('.-')}.{digest}", "namespace": namespace},
            "involvedObject": {"apiVersion": about["apiVersion"], "kind": about["kind"], **involved},
            "type": "Warning" if said.reason in _WARNINGS else "Normal",
            "reason": said.reason,
            "message": said.message[:_MAX_MESSAGE],
            "source": {"component": "gpu-rightsizer"},
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
        try:
            self.writer.create(f"/api/v1/namespaces/{namespace}/events", event)
        except RightsizerError as error:
            _LOG.warning("No Event was recorded for %s. %s", metadata["name"], error.cause)


def _send(client: Writer, write: Write) -> bool:
    """Sends one write, compares the answer with what was meant, and returns whether it changed anything."""
    match write:
        case Patch() if write.before != write.after:
            try:
                reply = client.patch(write.path, write.before, write.after, write.subresource)
            except ApiError as error:
                if write.optional and error.status == 403:
                    return False
                raise
            if not write.insist:
                require_as_meant(write, reply)
            return True
        case Create():
            if created := client.create(write.path, write.document):
                require_as_meant(Patch(write.path, {}, write.document), created)
            return created is not None
        case Delete():
            client.delete(write.path)
            return True
        case Call() if not client.dry_run:
            write.make()
            return True
        case Evict():
            try:
                return client.evict(write.pod) or (write.or_delete and client.delete_pod(write.pod))
            except ApiError:
                if not write.optional:
                    raise
    return False
