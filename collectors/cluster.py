"""A cluster as a source: Prometheus, the API server and a store, of which any one is enough."""

import difflib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Protocol

from collectors.attribution.assembly import assemble
from collectors.attribution.cluster_view import ClusterView, StopFacts
from collectors.attribution.gaps import blind_spots, has_evidence, shows_waiting
from collectors.attribution.records import history_of
from collectors.failures import NamespaceError, confined_to
from collectors.kube.client import ApiError
from collectors.kube.groups import Groups
from collectors.kube.inventory import (
    Inventory,
    read_cluster_wide,
    read_gpu_quotas,
    read_inventory,
    read_nodes,
    with_dra_gpus,
    with_kai,
)
from collectors.prometheus.client import Prometheus
from collectors.prometheus.dcgm import busy_without_pod
from collectors.prometheus.discovery import namespaces_with_metrics
from collectors.prometheus.namespace import measure
from collectors.prometheus.transport import RefusedError
from collectors.prometheus.waiting import queued_history
from collectors.sources import Collection
from models.capacity.reasons import WaitExplainer
from models.devices.catalog import Catalog
from models.devices.schedulers import RESERVATION_NAMESPACES
from models.errors import RightsizerError
from models.findings import Finding, FindingCode
from models.kube.admission import Constraints
from models.kube.kinds import Kind
from models.kube.kueue import KUEUE, KUEUE_VERSIONS
from models.kube.nodes import Node
from models.usage.buckets import Usage, Window
from models.usage.history import QUEUES, History
from models.usage.latency import LatencyLimit
from models.usage.workloads import Snapshot
from models.wording import listed


class HistoryCache(Protocol):
    def history(
        self, namespace: str, window: Window, now: datetime, fetch: Callable[[Window], History] | None
    ) -> History:
        """Returns a namespace's history from a store, fetching what that lacks."""


_LOG = logging.getLogger(__name__)

_MOST_OUTAGES = 3  # namespaces in a row that may wait for a server that is down; the rest are not tried

_NO_API_SERVER = Finding(
    code=FindingCode.NOT_CHECKED,
    message="The Kubernetes API server was not read, so these were not checked: opt-out annotations, "
    "autoscalers, arguments, nodes, GPU sharing and quota. Current sizes come from kube-state-metrics. "
    "Give --kubeconfig to check them, and to be able to apply the report.",
)
_NO_NODES = Finding(
    code=FindingCode.NOT_CHECKED,
    message="This account may not list nodes, so the advice is not checked against what they offer, and a "
    "time-sliced GPU may look like a whole one. Ask an admin which slices exist.",
)
_NO_PROMETHEUS = Finding(
    code=FindingCode.NOT_CHECKED,
    message="No Prometheus was read, so there is no fresh history. Give --prometheus-url.",
)


def list_namespaces(prometheus: Prometheus | None, api: Groups | None, window: Window) -> set[str]:
    """Returns the namespaces that exist, or else those that have metrics, but none of a scheduler's own."""
    listed = api.client.try_list("/api/v1/namespaces") if api else None
    if listed is not None:
        return {namespace["metadata"]["name"] for namespace in listed} - {*RESERVATION_NAMESPACES}
    if prometheus:
        return set(namespaces_with_metrics(prometheus, window)) - {*RESERVATION_NAMESPACES}
    if api:
        raise RightsizerError("This account may not list namespaces.", "Name them with --namespace.")
    return set()


def read_view(
    api: Groups | None, namespace: str, kinds: Mapping[str, Kind], cluster_wide: Constraints
) -> ClusterView:
    """Returns what the API server shows of a namespace, or nothing if there is no API server."""
    return (
        ClusterView(kinds, read_inventory(api, namespace, kinds, cluster_wide)) if api else ClusterView(kinds)
    )


def namespace_list_warning(prometheus: Prometheus | None) -> Finding | None:
    """Returns a finding if Prometheus warned during `list_namespaces`, which must be the last call made."""
    if not (warnings := prometheus.take_warnings() if prometheus else []):
        return None
    message = (
        f"Prometheus warned as it listed namespaces, so some may be missing: {'; '.join(warnings[:3])}. "
        "Rerun when it is whole, or name them with --namespace."
    )
    return Finding(code=FindingCode.PARTIAL_DATA, message=message)


def _malformed_object(pending: Future[ClusterView], window: Window) -> str | None:
    """Finds the first object that cannot be read even by itself, as one of a schemaless kind may be."""
    if pending.exception():
        return None
    view = pending.result()
    for ref, document in view.inventory.objects.items():
        try:
            assemble("", window, History(), ClusterView(view.kinds, Inventory(objects={ref: document})))
        except Exception:
            return "/".join(ref)
    return None


@dataclass(frozen=True)
class ClusterReader:
    prometheus: Prometheus | None
    api: Groups | None
    cache: HistoryCache | None
    now: datetime
    kinds: Mapping[str, Kind]
    catalog: Catalog
    group_by_label: str | None = None
    owner_keys: Sequence[str] = ()
    stop_facts: Callable[[str], StopFacts] = field(default=lambda _: StopFacts(), kw_only=True)
    latency_limits: Sequence[LatencyLimit] = ()

    def collect(
        self, scope: Sequence[str], in_shard: Sequence[str], window: Window, named: bool
    ) -> Collection:
        """Reads this shard's part of `scope`. `named` says that the user typed the namespaces."""
        nodes = read_nodes(self.api.client, set(scope)) if self.api else None
        cluster_wide = read_cluster_wide(self.api) if self.api else Constraints()
        if self.api and nodes:
            nodes = with_kai(self.api, with_dra_gpus(self.api, nodes, cluster_wide.dra))
        findings = [] if self.prometheus else [_NO_PROMETHEUS]
        if nodes is None:
            findings.append(_NO_NODES if self.api else _NO_API_SERVER)
        else:
            nodes, found = self._with_unattributed(nodes, window)
            findings += found
        kueue = self.api.versions(KUEUE, KUEUE_VERSIONS) if self.api else []
        return Collection(
            source="cluster",
            window=window,
            snapshots=self._snapshots(
                in_shard, window, nodes, cluster_wide, named, whole=len(in_shard) == len(scope)
            ),
            nodes=nodes,
            cluster=self.api.client.server if self.api else None,
            kueue_version=next(iter(kueue), None),
            gpu_quotas=read_gpu_quotas(self.api, set(scope), named) if self.api and nodes else None,
            queued=self._queued(window) if kueue and nodes and not named else None,
            findings=tuple(findings),
        )

    def _queued(self, window: Window) -> Usage | None:
        """Returns the cards that waited in Kueue's queues, or None where its metrics show none."""
        fetch = partial(queued_history, self.prometheus, catalog=self.catalog) if self.prometheus else None
        try:
            history = (
                self.cache.history(QUEUES, window, self.now, fetch) if self.cache else fetch and fetch(window)
            )
        except RefusedError:  # a tenant's view of Prometheus
            return None
        return next((track.usage for track in history.tracks), None) if history else None

    def _snapshots(
        self,
        namespaces: Sequence[str],
        window: Window,
        nodes: tuple[Node, ...] | None,
        cluster_wide: Constraints,
        named: bool,
        whole: bool,
    ) -> Iterator[Snapshot]:
        failures: list[NamespaceError] = []
        measured, outages, waits = False, 0, WaitExplainer(nodes, self.catalog)
        for done, namespace in enumerate(namespaces):
            progress = {"progress": (done, len(namespaces))}
            _LOG.info("Reading %s (%d of %d)", namespace, done + 1, len(namespaces), extra=progress)
            try:
                if outages >= _MOST_OUTAGES:
                    raise NamespaceError(
                        namespace, "A server had stopped answering.", "Rerun when it is back."
                    )
                snapshot = self._snapshot(namespace, window, nodes, cluster_wide, waits, named)
            except NamespaceError as error:
                if whole and len(namespaces) == 1:
                    raise
                if outages < _MOST_OUTAGES and not self._servers_answer(window):
                    if not measured:
                        raise
                    outages += 1
                failures.append(error)
                yield Snapshot(
                    namespace=namespace, window=window, workloads=(), findings=(error.logged_finding(),)
                )
                continue
            measured, outages = measured or has_evidence(snapshot), 0
            if named or snapshot.workloads or snapshot.waiting:
                yield snapshot
        _LOG.info("", extra={"progress": (len(namespaces), len(namespaces))})
        if whole and not measured:  # one shard's namespaces may well all be empty
            raise failures[0] if failures else self._no_metrics(namespaces if named else ())

    def _snapshot(
        self,
        namespace: str,
        window: Window,
        nodes: tuple[Node, ...] | None,
        cluster_wide: Constraints,
        waits: WaitExplainer,
        named: bool,
    ) -> Snapshot:
        """Reads one namespace. A failure of the store is the whole run's; any other is a NamespaceError."""
        with ThreadPoolExecutor(1) as pool:  # the API server is read while Prometheus works
            pending = pool.submit(read_view, self.api, namespace, self.kinds, cluster_wide)
            confined = partial(confined_to, namespace, partial(_malformed_object, pending, window))

            def fetch(part: Window) -> History:
                assert self.prometheus
                with confined():
                    measured = measure(self.prometheus, namespace, part, self.catalog, self.latency_limits)
                    return history_of(measured, pending.result())

            if self.cache:
                history = self.cache.history(namespace, window, self.now, fetch if self.prometheus else None)
            else:
                history = fetch(window) if self.prometheus else History()
        with confined():
            view = replace(
                pending.result(), owner_keys=self.owner_keys, stop_facts=self.stop_facts(namespace)
            )
            if named:
                self._check_scope(namespace, view.inventory, history, window)
            snapshot = assemble(namespace, window, history, view, nodes, self.group_by_label, waits.explained)
            history = history.without_waiting()
            findings = list(blind_spots(snapshot, history, view))
        if why := view.stop_facts.hub and view.stop_facts.hub.unavailable:
            message = f"{why.cause} So its users' activity was not checked. {why.fix}"
            findings.append(Finding(code=FindingCode.NOT_CHECKED, message=message))
        if (
            not history.tracks
            and self.prometheus
            and (named or snapshot.workloads)
            and not shows_waiting(snapshot)
        ):
            findings.append(
                Finding(code=FindingCode.PARTIAL_DATA, message=str(self._no_metrics([namespace])))
            )
        return replace(snapshot, findings=(*snapshot.findings, *findings))

    def _servers_answer(self, window: Window) -> bool:
        """Says whether both servers still answer a call that concerns no namespace."""
        try:
            if self.api:
                self.api.client.get("/version")
            if self.prometheus:
                self.prometheus.instant("vector(1)", window.end, None)
        except (RefusedError, ApiError) as error:
            return error.status in (400, 403)  # a tenant may ask only about a namespace
        except RightsizerError:
            return False
        return True

    def _check_scope(self, namespace: str, inventory: Inventory, history: History, window: Window) -> None:
        if self.api and not inventory.objects and "Pod" not in inventory.listed_kinds:
            raise RightsizerError(
                f"The Kubernetes API server denied this account the pods of namespace {namespace} (403).",
                "Check the name, ask an admin for the `view` role there, or add --prometheus-only.",
            )
        if history.tracks or inventory.exists or inventory.objects:
            return
        known = self._known_namespaces(window)
        if inventory.exists is False or (known and not self.api):
            close = difflib.get_close_matches(namespace, known, n=1)
            cause = (
                "does not exist" if self.api else "is unknown to Prometheus in this window: it has no metrics"
            )
            raise RightsizerError(
                f"Namespace {namespace} {cause}.",
                f"Did you mean {close[0]}?" if close else "Check the name, or use -A for every namespace.",
            )

    def _known_namespaces(self, window: Window) -> list[str]:
        try:
            return sorted(list_namespaces(self.prometheus, self.api, window))
        except RightsizerError:
            return []

    def _no_metrics(self, namespaces: Sequence[str]) -> RightsizerError:
        where = f"namespace {', '.join(namespaces)}" if namespaces else "any namespace"
        if self.prometheus is None:
            return RightsizerError(
                f"Found no metrics for {where}: no Prometheus is set, and there is no stored history or "
                "metrics.k8s.io reading.",
                "Give --prometheus-url, or set PROMETHEUS_URL.",
            )
        scope = f'namespace="{namespaces[0]}"' if namespaces else 'namespace!=""'
        query = self.prometheus.selector("container_memory_working_set_bytes", scope, 'container!=""')
        return RightsizerError(
            f"Prometheus has no metrics for {where} in this window: "
            f"{query} and DCGM_FI_DEV_FB_USED are empty.",
            "Check that it scrapes cAdvisor and dcgm-exporter, and --end and --cluster-label. "
            "`recommend doctor` tells more.",
        )

    def _with_unattributed(
        self, nodes: tuple[Node, ...], window: Window
    ) -> tuple[tuple[Node, ...], list[Finding]]:
        """Marks the nodes whose GPUs were busy with no pod attributed, and names those GPUs in a finding."""
        with_gpus = any(node.gpus or node.dra_gpus for node in nodes)
        try:
            busy = busy_without_pod(self.prometheus, window.end) if self.prometheus and with_gpus else []
        except RefusedError:  # a tenant's view of Prometheus
            return nodes, []
        named = list(dict.fromkeys(f"{gpu.node} GPU {gpu.index}" for gpu in busy))
        if not named:
            return nodes, []
        cards = {node.name: sorted({gpu.index for gpu in busy if gpu.node == node.name}) for node in nodes}
        nodes = tuple(
            node.model_copy(update={"unattributed_gpus": tuple(cards[node.name])}) for node in nodes
        )
        message = (
            f"Busy in the last hour with no pod named: {listed(named)}. "
            "A pod may be using a GPU that it did not ask for, or the exporter cannot map shared GPUs to "
            "pods. Do not count them as free."
        )
        return nodes, [Finding(code=FindingCode.UNATTRIBUTED_GPU, message=message)]
