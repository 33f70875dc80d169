"""Reports by namespace: the shards' parts joined into one, and the part that a tenant may see."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from operator import attrgetter

from models.costs.totals import add_totals
from models.devices.catalog import Catalog, load_catalog
from models.errors import RightsizerError
from models.findings import Finding, FindingCode
from models.kube.gpu_quotas import merge_quotas
from models.kube.nodes import BoundPod, Node
from models.kube.waits import PodInTheWay, Waiting
from models.ledger import Account
from models.report import Period, Report
from models.reporting.priorities import biggest_saving_first
from models.reporting.summing import with_totals

# What the parts must agree on, and the fix where they do not.
_SHARED = {
    "source": "Merge the reports of one run.",
    "cluster": "Merge the reports of one cluster.",
    "policy": "Give every shard the same --policy.",
    "window": "Give every shard the same --store, or the same --end and --window.",
    "prices": "Give every shard the same --prices.",
}
_NAMESPACE = attrgetter("namespace")
_WHOLE = {"shard": None, "shard_settings": None}
_SAME_SETTINGS = "the same N, namespaces (-A or -n), window and sizing settings"
# Findings on the whole report that name nothing of any namespace. Others may, so tenants do not get them.
_PUBLIC_CODES = (FindingCode.SYNTHETIC_DATA,)


def merge_reports(reports: Iterable[Report], catalog: Catalog | None = None) -> Report:
    """Joins the parts, in any order, into the report of one run over all their namespaces."""
    parts = sorted(reports, key=lambda part: (part.shard or (0, 0), sorted(_namespaces(part))))
    _check_agreement(parts)
    _check_each_shard_once(parts)
    if parts[0].shard and not any(part.recommendations for part in parts):
        failed = sorted(failed_namespaces(finding for part in parts for finding in part.findings))
        unread = f" Namespace {failed[0]} could not be read." if failed else ""
        raise RightsizerError(f"No shard found any metrics.{unread}", "`recommend doctor` tells why.")
    if len(parts) == 1:
        return parts[0].model_copy(update=_WHOLE)
    summaries = sorted((summary for part in parts for summary in part.namespaces), key=_NAMESPACE)
    merged = {
        "generated_at": max((part.generated_at for part in parts if part.generated_at), default=None),
        "waiting": tuple(wait for part in parts for wait in part.waiting),
        "ledger": _ledger(parts),
        "findings": _findings(parts),
        "recommendations": biggest_saving_first(entry for part in parts for entry in part.recommendations),
        "namespaces": tuple(summaries),
        "nodes": _nodes(parts),
        "gpu_quotas": merge_quotas([part.gpu_quotas for part in parts if part.gpu_quotas]),
        "kueue_version": next((part.kueue_version for part in parts if part.kueue_version), None),
    }
    return with_totals(parts[0].model_copy(update=merged | _WHOLE), catalog or load_catalog())


def restrict(report: Report, namespaces: Container[str]) -> Report:
    """Returns those namespaces' report, with no nodes or queues, which tell of other tenants.

    Fields are copied one by one, so that a new one stays out until someone has thought about it.
    """

    def may_see(finding: Finding) -> bool:
        return finding.code in _PUBLIC_CODES if finding.namespace is None else finding.namespace in namespaces

    summaries = tuple(summary for summary in report.namespaces if summary.namespace in namespaces)
    return Report(
        generated_at=report.generated_at,
        source=report.source,
        cluster=report.cluster,
        policy=report.policy,
        window=report.window,
        shard=report.shard,
        prices=report.prices,
        totals=add_totals(summary.totals for summary in summaries),
        findings=tuple(filter(may_see, report.findings)),
        recommendations=tuple(entry for entry in report.recommendations if entry.namespace in namespaces),
        namespaces=summaries,
        kueue_version=report.kueue_version,
        waiting=tuple(
            _for_tenant(wait, namespaces) for wait in report.waiting if wait.namespace in namespaces
        ),
        ledger=tuple(each for each in report.ledger if each.namespace and each.namespace in namespaces),
    )


def _for_tenant(wait: Waiting, namespaces: Container[str]) -> Waiting:
    pods = (
        PodInTheWay(namespace=pod.namespace, pod=pod.pod) if pod.namespace in namespaces else PodInTheWay()
        for pod in wait.in_the_way
    )
    return wait.model_copy(update={"in_the_way": tuple(pods)})


def _ledger(parts: Sequence[Report]) -> tuple[Account, ...]:
    """Joins the accounts. Every shard has that of the nodes, and the latest stands."""
    accounts = sorted(
        (each for part in parts for each in part.ledger), key=lambda each: (each.namespace or "", each.until)
    )
    return tuple({each.namespace: each for each in accounts}.values())


def failed_namespaces(findings: Iterable[Finding]) -> frozenset[str]:
    """Returns the namespaces that a run could not read, and of which its report says nothing."""
    failed = (finding for finding in findings if finding.code == FindingCode.NAMESPACE_FAILED)
    return frozenset(finding.namespace for finding in failed if finding.namespace)


def _namespaces(report: Report) -> set[str]:
    return set(map(_NAMESPACE, (*report.namespaces, *report.recommendations)))


def _check_agreement(parts: Sequence[Report]) -> None:
    if not parts:
        raise RightsizerError("There is no report to merge.", "Name the shards' reports.")
    for name, fix in _SHARED.items():
        first, *others = (getattr(part, name) for part in parts)
        if different := [_spelt(other) for other in others if other != first]:
            raise RightsizerError(f"The reports differ in {name}: {_spelt(first)} and {different[0]}.", fix)


def _spelt(value: object) -> str:
    if isinstance(value, Period):
        return f"{value.start.isoformat()} to {value.end.isoformat()}"
    return "none" if value is None else str(value)


def _check_each_shard_once(parts: Sequence[Report]) -> None:
    counts = {part.shard and part.shard[1] for part in parts}
    if len(counts) > 1:
        raise RightsizerError("The reports are not shards of one run.", "Give every shard the same N in I/N.")
    if len({part.shard_settings for part in parts}) > 1:
        raise RightsizerError(
            "The shards ran with different settings.", f"Give every shard {_SAME_SETTINGS}."
        )
    if count := counts.pop():
        given = Counter(part.shard[0] for part in parts if part.shard)
        if twice := [index for index, times in given.items() if times > 1]:
            raise RightsizerError(f"Shard {twice[0]}/{count} is given twice.", "Name each report once.")
        if missing := [
            f"{index}/{count}" for index in range(min(count, len(parts) + 10)) if index not in given
        ]:
            raise RightsizerError(
                f"{count - len(given)} of {count} shards are missing: {', '.join(missing)}.",
                "Wait for them or rerun them. If they have finished, they count as another run: "
                f"give every shard {_SAME_SETTINGS}, and any --shard-run.",
            )
    seen = Counter(name for part in parts for name in _namespaces(part))
    if overlap := sorted(name for name, times in seen.items() if times > 1):
        raise RightsizerError(
            f"Namespace {overlap[0]} is in more than one report, and would be counted twice.",
            "Merge reports that have no namespace in common.",
        )


def _findings(parts: Sequence[Report]) -> tuple[Finding, ...]:
    """Joins the findings: those on the whole cluster once, as every shard makes them, then the rest."""
    findings = [finding for part in parts for finding in part.findings]
    general = dict.fromkeys(finding for finding in findings if finding.namespace is None)
    own = (finding for finding in findings if finding.namespace is not None)
    return (*general, *sorted(own, key=_NAMESPACE))


def _nodes(parts: Sequence[Report]) -> tuple[Node, ...] | None:
    """Returns the nodes as the last shard saw them, with the pod names that only another shard knew."""
    seeing = [part for part in parts if part.nodes is not None]
    if not seeing:
        return None
    seeing.sort(key=lambda part: part.generated_at.timestamp() if part.generated_at else 0)
    views = defaultdict(list)
    for node in (node for part in seeing[:-1] for node in part.nodes or ()):
        views[node.name].append(node.occupants or ())
    return tuple(_with_pod_names(node, views[node.name]) for node in seeing[-1].nodes or ())


def _with_pod_names(node: Node, views: Iterable[Sequence[BoundPod]]) -> Node:
    if node.occupants is None:
        return node
    occupants = list(node.occupants)
    for view in views:
        for place, occupant in enumerate(view):
            if occupant.namespace is None or occupant in occupants:
                continue
            # Its own place, unless pods came or went between the two shards; then the nearest like it.
            nameless = occupant.model_copy(update={"namespace": None, "pod": None})
            if alike := [
                (abs(index - place), index) for index, pod in enumerate(occupants) if pod == nameless
            ]:
                occupants[min(alike)[1]] = occupant
    return node.model_copy(update={"occupants": tuple(occupants)})
