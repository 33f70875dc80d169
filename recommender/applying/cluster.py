"""Reads the cluster's nodes and pods as they are now."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property

from collectors.kube.client import KubeClient
from collectors.kube.nodes import UNFINISHED_PODS
from models.kube.nodes import Node, read_node
from models.kube.objects import node_of
from models.kube.scheduling import ClusterState
from recommender.applying.session import Session, polls

_OVERDUE_SECONDS = 10


def read_cluster_state(client: KubeClient) -> ClusterState | None:
    """None where this account may not list nodes, or pods across the cluster."""
    nodes = client.try_list("/api/v1/nodes")
    pods = None if nodes is None else client.try_list("/api/v1/pods", fieldSelector=UNFINISHED_PODS)
    return None if nodes is None or pods is None else ClusterState(nodes, pods)


def await_departures(session: Session, state: ClusterState) -> bool:
    """Waits, within their grace periods, for pods that are stopping. True if any has gone.

    The last change often leaves such a pod on the one spare GPU that the next change needs.
    """
    departing = state.departing
    if not departing or session.client.dry_run:
        return False
    due = max(datetime.fromisoformat(pod["metadata"]["deletionTimestamp"]) for pod in departing)
    patience = (due - datetime.now(UTC)).total_seconds() + _OVERDUE_SECONDS
    left = {pod["metadata"]["uid"] for pod in departing}
    for _ in polls(min(patience, session.timeout_seconds)):
        left &= {
            pod["metadata"]["uid"]
            for node in {node_of(pod) for pod in departing if pod["metadata"]["uid"] in left}
            for pod in session.client.list("/api/v1/pods", fieldSelector=f"spec.nodeName={node}")
        }
        if not left:
            break
    return len(left) < len(departing)


class Cluster:
    """What is known of the nodes, read when first needed. Call `forget` after a change."""

    def __init__(self, client: KubeClient, reported: Sequence[Node] | None = None) -> None:
        self._client, self._reported = client, reported
        self.closed: set[str] = set()  # nodes that are about to be repartitioned

    def forget(self) -> None:
        for cached in ("nodes", "_state"):
            self.__dict__.pop(cached, None)

    @cached_property
    def nodes(self) -> Sequence[Node] | None:
        """Live, or else as the report saw them."""
        listed = self._client.try_list("/api/v1/nodes")
        return self._reported if listed is None else [read_node(raw) for raw in listed]

    @cached_property
    def _state(self) -> ClusterState | None:
        return read_cluster_state(self._client)

    def snapshot(self) -> ClusterState | None:
        """A copy to try things on."""
        return self._state and self._state.copy(self.closed)
