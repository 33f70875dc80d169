"""Which pods `reconcile` may evict. It is stricter than `apply --plan`, which a person reviews."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from models.actions.plans.draining import require_cluster, what_protects
from models.actions.resize import may_be_resized
from models.actions.unattended.sizes import entries_by_workload
from models.actions.view import View
from models.actions.workloads import owners_of
from models.capacity.cards import whole_cards
from models.findings import FindingCode
from models.kube.disruption import kind_behind
from models.kube.objects import is_alive, pod_name
from models.kube.pod_resources import gpus_of
from models.refusals import Code, Refusal
from models.report import Recommendation, Report
from models.resize.advice import WorkloadRef
from models.values import Json

# A card that is this many times as busy at its peak as on average works in spells, such as a nightly run.
_IN_SPELLS = 3


class Evictions:
    def __init__(self, view: View, report: Report) -> None:
        self._view, self._entries = view, entries_by_workload(report)

    def objection_on(self, node: str) -> Refusal | None:
        """Judges a node's GPU pods, mostly by the report. Batch work is waited for, and never evicted."""
        pods = (pod for pod in require_cluster(self._view).pods_on(node) if gpus_of(pod) and is_alive(pod))
        kinds = ((pod, kind_behind(self._view.kinds, pod, holds_gpu=True)) for pod in pods)
        return self.objection_to(pod for pod, kind in kinds if not (kind and kind.lifecycle == "batch"))

    def objection_to(self, pods: Iterable[Json]) -> Refusal | None:
        for pod in pods:
            try:
                why = self._why_it_stays(pod)
            except Refusal as unread:
                why = unread
            if why:
                return why.explaining(f"Pod {pod_name(pod)} is not evicted.")
        return None

    @cached_property
    def _by_pod(self) -> dict[tuple[str, str], WorkloadRef]:
        return {
            (ref.namespace, run.pod): ref
            for ref, own in self._entries.items()
            for each in own
            for run in each.runs
        }

    def _why_it_stays(self, pod: Json) -> Refusal | None:
        namespace = pod["metadata"]["namespace"]
        ref = self._by_pod.get((namespace, pod["metadata"]["name"]))
        if not (ref and self._view.options.policy.covers(namespace)):
            owners = list(owners_of(self._view, pod))[-1:]
            opted_in = self._view.options.policy.covers(namespace) or any(map(may_be_resized, owners))
            if not opted_in:
                return Refusal(Code.NOT_OPTED_IN, "Neither the policy nor an annotation opts it in.")
            ref = ref or next((WorkloadRef(namespace, each.kind.kind, each.name) for each in owners), None)
        holders = [entry for entry in (self._entries.get(ref, ()) if ref else ()) if entry.current.gpu]
        if gpus_of(pod) and not holders:
            return Refusal(Code.TELEMETRY_GAP, "The report does not show what it does.")
        why = _why_its_work_stays(holders)
        is_by_owner = why and why.code in (Code.DISRUPTION_BUDGET, Code.DO_NOT_DISRUPT)
        return (what_protects(self._view, pod) if is_by_owner else None) or why


def _why_its_work_stays(entries: Sequence[Recommendation]) -> Refusal | None:
    for entry in entries:
        mean, peak = entry.observed.gpu_mean_share, entry.observed.gpu_peak_share
        if code := entry.protected_from.get("evict"):
            return Refusal(Code(code), "Its work would be lost, or its owner has protected it.")
        if entry.changed_by == "git":
            return Refusal(Code.GITOPS, "Git manages it, so it is left as it is.")
        if mean is None or peak is None:
            return Refusal(Code.TELEMETRY_GAP, "The report does not show what it does.")
        in_spells = whole_cards(entry.performance.gpu) and peak > _IN_SPELLS * mean
        if in_spells or entry.has(FindingCode.GPU_IDLE):
            return Refusal(
                Code.IN_USE, "It is idle or works in spells, and one may be under way or about to begin."
            )
    return None
