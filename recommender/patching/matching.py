"""Finds the report's entries for an object in a manifest, which has no uid and often no namespace."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from collectors.attribution.pooling import stems
from collectors.files.streams import DEFAULT_NAMESPACE
from models.kube.kinds import ContainerRef, Kind, kind_id, kind_id_of
from models.report import Recommendation, Report
from models.values import Json, dig

_LONGEST_NAME = 253


class UnmatchedError(Exception):
    """Why an object or a container is left as it is."""


def kind_of(document: Json, kinds: Mapping[str, Kind]) -> Kind | None:
    """Volcano's Job is not the built-in one, so the group must agree too."""
    name = kind_id_of(kinds, document)
    kind = kinds.get(name) or next((each for each in kinds.values() if name in each.aliases), None)
    group = str(document.get("apiVersion") or "").rpartition("/")[0]
    return kind if kind and (group == kind.group or not document.get("apiVersion")) else None


def name_of(document: Json) -> str:
    return str(dig(document, "metadata", "name") or dig(document, "metadata", "generateName") or "")


class Matcher:
    def __init__(self, report: Report, kinds: Mapping[str, Kind], namespace: str | None) -> None:
        """`namespace` is for objects that name none."""
        self._namespace, self._kinds = namespace, kinds
        self._named: dict[tuple[str | None, str], list[Recommendation]] = defaultdict(list)
        self._pools: dict[str, list[Recommendation]] = defaultdict(list)
        for entry in report.recommendations:
            # A usage file gives only a name, which may then be that of any kind.
            kind = kind_id(kinds, entry.kind, entry.api_group)
            self._named[None if report.source == "files" and kind not in kinds else kind, entry.name].append(
                entry
            )
            if entry.pool:
                self._pools[kind].append(entry)

    def entries(self, document: Json, kind: Kind, containers: Sequence[ContainerRef]) -> list[Recommendation]:
        namespace = dig(document, "metadata", "namespace") or self._namespace
        name = name_of(document).rstrip("-.")
        identifier = kind_id(self._kinds, kind.kind, kind.group)
        pools = self._pools[identifier]
        stem = stems([name]).get(name) if len(name) <= _LONGEST_NAME else None
        candidates = (
            self._named.get((identifier, name), []),
            [entry for entry in pools if entry.pool and name in entry.pool.members],
            [entry for entry in pools if _has_label(entry, document, containers)],
            [entry for entry in pools if entry.pool and not entry.pool.label and entry.name == stem],
            self._named.get((None, name), []),
        )
        for entries in candidates:
            if here := [entry for entry in entries if _may_be_in(entry, namespace, kind)]:
                if len(namespaces := sorted({entry.namespace for entry in here})) > 1:
                    raise UnmatchedError(f"the report has it in {', '.join(namespaces)}; choose with -n")
                return here
        if elsewhere := sorted({entry.namespace for entries in candidates for entry in entries}):
            raise UnmatchedError(f"the report has it in {', '.join(elsewhere)}, not in {namespace}")
        raise UnmatchedError("it is not in the report")


def _may_be_in(entry: Recommendation, namespace: str | None, kind: Kind) -> bool:
    unstated = entry.kind != kind.kind and entry.namespace == DEFAULT_NAMESPACE  # by a usage file
    return unstated or namespace in (None, entry.namespace)


def _has_label(entry: Recommendation, document: Json, containers: Sequence[ContainerRef]) -> bool:
    label = entry.pool.label if entry.pool else None
    holders = (document, *(container.pod for container in containers))
    return bool(label) and any(dig(each, "metadata", "labels", label or "") == entry.name for each in holders)


def entry_for(
    container: ContainerRef, containers: Sequence[ContainerRef], entries: Sequence[Recommendation], kind: Kind
) -> Recommendation | None:
    same_role = [entry for entry in entries if (entry.role or "").lower() == (container.role or "").lower()]
    if found := next((entry for entry in same_role if entry.container == container.name), None):
        _refuse_shared_template(found, containers, entries, kind)
        return found
    # A usage file has no roles, so a container's name will do if only one has it.
    named = [entry for entry in entries if entry.container == container.name and entry.kind != kind.kind]
    if len(named) == 1 == sum(other.name == container.name for other in containers):
        return named[0]
    # It need not name the container either. That is beyond doubt only if there is one of each.
    only = [each for each in containers if not each.init] == [container] and len(entries) == 1
    return entries[0] if only and entries[0].kind != kind.kind else None


def _refuse_shared_template(
    entry: Recommendation, containers: Sequence[ContainerRef], entries: Sequence[Recommendation], kind: Kind
) -> None:
    """Without a leaderTemplate, a LeaderWorkerSet makes its leader from the workers' template."""
    borrowing = {role for role, lender in kind.role_fallbacks.items() if lender == entry.role}
    borrowing -= {container.role for container in containers}
    for other in entries:
        differs = (other.cost, other.performance) != (entry.cost, entry.performance)
        if other.role in borrowing and other.container == entry.container and differs:
            raise UnmatchedError(f"its {other.role} is made from the same template and needs another size")
