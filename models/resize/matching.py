"""Finds the report's entries for an object in a manifest, which has no uid and often no namespace."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from models.kube.kinds import ContainerRef, Kind, kind_id, kind_id_of
from models.kube.owners import DEFAULT_NAMESPACE
from models.kube.run_names import stems
from models.report import Recommendation, Report
from models.values import Json, dig

_LONGEST_NAME = 253


class UnmatchedError(Exception):
    """Why an object or a container is left as it is."""


class _Clue(NamedTuple):
    kind: str | None
    by: str
    value: str


def kind_of(document: Json, kinds: Mapping[str, Kind]) -> Kind | None:
    """Volcano's Job is not the built-in one, so the group must agree too."""
    name = kind_id_of(kinds, document)
    kind = kinds.get(name) or next((each for each in kinds.values() if name in each.aliases), None)
    group = str(document.get("apiVersion") or "").rpartition("/")[0]
    return kind if kind and (group == kind.group or not document.get("apiVersion")) else None


def name_of(document: Json) -> str:
    return str(dig(document, "metadata", "name") or dig(document, "metadata", "generateName") or "")


class Matcher:
    """Indexes a report once; a lookup then costs the same whatever the report's size."""

    def __init__(self, report: Report, kinds: Mapping[str, Kind], namespace: str | None) -> None:
        """`namespace` is for objects that name none."""
        self._namespace, self._kinds = namespace, kinds
        self._index: dict[_Clue, dict[str, list[Recommendation]]] = {}
        self._labels: set[str] = set()
        for entry in report.recommendations:
            kind = kind_id(kinds, entry.kind, entry.api_group)
            # A usage file gives only a name, which may then be that of any kind.
            clues = [
                _Clue(None if report.source == "files" and kind not in kinds else kind, "name", entry.name)
            ]
            if pool := entry.pool:
                clues += (_Clue(kind, "member", member) for member in pool.members)
                clues.append(_Clue(kind, f"label {pool.label}" if pool.label else "stem", entry.name))
                self._labels.update([pool.label] if pool.label else ())
            for clue in clues:
                self._index.setdefault(clue, {}).setdefault(entry.namespace, []).append(entry)

    def entries(self, document: Json, kind: Kind, containers: Sequence[ContainerRef]) -> list[Recommendation]:
        """The entries of this object, or of its earlier runs. Raises UnmatchedError with the reason.

        The reason can name other namespaces, so it is not for a tenant's eyes.
        """
        namespace = dig(document, "metadata", "namespace") or self._namespace
        found = [self._index.get(clue, {}) for clue in self._clues(document, kind, containers)]
        for by_namespace in found:
            places = by_namespace if namespace is None else dict.fromkeys((str(namespace), DEFAULT_NAMESPACE))
            entries = (entry for place in places for entry in by_namespace.get(place, ()))
            if here := [entry for entry in entries if _may_be_in(entry, namespace, kind)]:
                if len(namespaces := sorted({entry.namespace for entry in here})) > 1:
                    raise UnmatchedError(f"the report has it in {', '.join(namespaces)}; choose with -n")
                return here
        if elsewhere := sorted({place for by_namespace in found for place in by_namespace}):
            raise UnmatchedError(f"the report has it in {', '.join(elsewhere)}, not in {namespace}")
        raise UnmatchedError("it is not in the report")

    def _clues(self, document: Json, kind: Kind, containers: Sequence[ContainerRef]) -> Iterator[_Clue]:
        """What the object may be known by, the surest first."""
        name = name_of(document).rstrip("-.")
        identifier = kind_id(self._kinds, kind.kind, kind.group)
        yield _Clue(identifier, "name", name)
        yield _Clue(identifier, "member", name)
        for label in sorted(self._labels):
            for holder in (document, *(container.pod for container in containers)):
                if isinstance(value := dig(holder, "metadata", "labels", label), str):
                    yield _Clue(identifier, f"label {label}", value)
        if len(name) <= _LONGEST_NAME:
            yield _Clue(identifier, "stem", stems([name]).get(name, name))
        yield _Clue(None, "name", name)


def _may_be_in(entry: Recommendation, namespace: str | None, kind: Kind) -> bool:
    unstated = entry.kind != kind.kind and entry.namespace == DEFAULT_NAMESPACE  # by a usage file
    return unstated or namespace in (None, entry.namespace)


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
