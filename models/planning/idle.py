"""The workloads that `--accept stop-idle` counts as stopped."""

from collections import defaultdict
from collections.abc import Mapping

from models.findings import FindingCode
from models.kube.kinds import Kind, find_kind
from models.report import Recommendation, Report

OwnerKey = tuple[str, str, str]
"""Namespace, kind and name."""


def idle_owners(report: Report, kinds: Mapping[str, Kind]) -> frozenset[OwnerKey]:
    """Those whose every GPU is idle, and that can be stopped and started again. Never a model server."""
    entries: dict[OwnerKey, list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        if entry.current.gpu:
            entries[entry.key[:3]].append(entry)
    return frozenset(
        owner
        for owner, own in entries.items()
        if (kind := find_kind(kinds, owner[1], own[0].api_group))
        and kind.stop
        and not kind.stop.final
        and all(map(_may_stop, own))
    )


def _may_stop(entry: Recommendation) -> bool:
    """Not a pool: it stands for later runs too, which need their cards whatever the present ones do."""
    return entry.should_stop and not entry.has(FindingCode.IGNORED) and entry.pool is None
