"""Keeps two runs from changing a cluster at once, with one Lease that they all use.

An account that may not hold it goes on without. Each write still holds only for the version of the object
that was judged, so two such runs cannot corrupt a journal; together they can exceed the budget.
"""

import logging
import secrets
import socket
from contextlib import suppress
from datetime import datetime, timedelta

from collectors.kube.client import ApiError
from models.errors import RightsizerError
from models.kube.objects import time_at
from models.values import Json, dig
from recommender.applying.clock import Clock
from recommender.applying.writer import Writer

NAME = "gpu-rightsizer"
# Kubernetes' own controllers use as much. A killed run holds up the next for this long.
DURATION = timedelta(seconds=15)

_RENEW_AFTER = timedelta(seconds=5)
_LOG = logging.getLogger(__name__)


class LeaseLost(Exception):
    """Another run has taken over. This ends the whole run, and not just one task."""


class Lease:
    def __init__(self, client: Writer, namespace: str, clock: Clock) -> None:
        self._client, self._namespace, self._clock = client, namespace, clock
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{NAME}"
        self._holder = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._held: tuple[Json, datetime] | None = None  # the Lease as we last wrote it, and when

    def acquire(self, patience: timedelta) -> None:
        """Takes the Lease, and waits that long for another run to end."""
        give_up_at, said = self._clock.now() + max(patience, DURATION), False
        while holder := self._try_to_take():
            if self._clock.now() > give_up_at:
                cause = f"Another run ({holder}) holds the Lease {self._namespace}/{NAME}."
                raise RightsizerError(cause, "Run the command again once that has ended.")
            if not said:
                _LOG.info("Waiting for another run (%s) to end.", holder)
            said = True
            self._clock.sleep(1)

    def renew(self) -> None:
        """Extends the Lease when that is due. It raises LeaseLost if another run has taken it meanwhile."""
        if self._held and self._clock.now() - self._held[1] >= _RENEW_AFTER:
            try:
                self._write(self._held[0], self._holder)
            except ApiError as error:
                if error.status != 409:
                    raise
                self._held = None
                raise LeaseLost from error

    def release(self) -> None:
        with suppress(RightsizerError):  # it then expires by itself
            if self._held:
                self._write(self._held[0], None)
        self._held = None

    def _try_to_take(self) -> str | None:
        """Returns the name of the run that is in the way, if one is."""
        try:
            lease = self._client.find(self._path) or {
                "metadata": {"name": NAME, "namespace": self._namespace}
            }
            holder, renewed = dig(lease, "spec", "holderIdentity"), time_at(lease, "spec", "renewTime")
            if holder and renewed and self._clock.now() < renewed + DURATION:
                return str(holder)
            self._write(lease, self._holder)
        except ApiError as error:
            if error.status in (409, 422):  # another run has just taken it, or made it
                return "which has just begun"
            if error.status == 404:
                cause = f"There is no namespace {self._namespace} to hold the Lease."
                raise RightsizerError(cause, "Check --lease-namespace.") from error
            if error.status != 403:
                raise
            _LOG.info("Going on without the Lease in %s, which this account may not hold.", self._namespace)
        return None

    def _write(self, lease: Json, holder: str | None) -> None:
        """Writes with PUT, which also creates a Lease, so that a role can be limited to this one name."""
        now = self._clock.now()
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": DURATION.seconds,
            "renewTime": f"{now:%Y-%m-%dT%H:%M:%S.%fZ}",
        }
        document = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": lease["metadata"],
            "spec": spec,
        }
        self._held = self._client.put(self._path, document), now
