"""What the engine would refuse to stop or to evict, as far as a report can tell."""

from collections import defaultdict
from collections.abc import Mapping

from models.findings import FindingCode
from models.kube.disruption import Situation
from models.kube.kinds import Kind, find_kind
from models.kube.opt_outs import IGNORE_ANNOTATION
from models.kube.placement import QUEUE_LABEL
from models.report import Recommendation, Report

OwnerKey = tuple[str, str, str]
"""Namespace, kind and name."""


def protections_of(entry: Recommendation, kinds: Mapping[str, Kind]) -> Mapping[str, str]:
    """Returns the code that rules out an `evict` or a `stop` of a running entry.

    A report that read the live object has the answers. Otherwise the same rule judges what the entry shows.
    """
    if entry.protected_from:
        return entry.protected_from
    kind = find_kind(kinds, entry.kind, entry.api_group) or Kind(kind="Unknown")
    metadata = {
        "name": entry.name,
        "labels": {QUEUE_LABEL: entry.placement.queue} if entry.placement.queue else {},
        "annotations": {IGNORE_ANNOTATION: "true"} if entry.has(FindingCode.IGNORED) else {},
    }
    if kind.lifecycle != entry.lifecycle:
        kind = kind.model_copy(update={"lifecycle": entry.lifecycle})
    return Situation(kind, {"metadata": metadata}, [{"metadata": {}}]).lasting_objections()


def idle_owners(report: Report, kinds: Mapping[str, Kind]) -> dict[OwnerKey, str | None]:
    """Lists the workloads whose every GPU is idle, each with the code for which `reclaim` would not stop it.

    A pool is left out: it stands for later runs too, which need their cards whatever the present ones do.
    """
    entries: dict[OwnerKey, list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        if entry.current.gpu:
            entries[entry.key[:3]].append(entry)
    return {
        owner: next(filter(None, (protections_of(entry, kinds).get("stop") for entry in own)), None)
        for owner, own in entries.items()
        if all(entry.should_stop and entry.pool is None for entry in own)
    }
