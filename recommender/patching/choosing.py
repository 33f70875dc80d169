"""`patch --like` and `--at`: the user says which entry a manifest is to be sized like."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from models.errors import RightsizerError
from models.kube.kinds import ContainerRef, Kind
from models.report import Recommendation, Report
from models.resize.advice import ContainerResize, WorkloadRef
from models.resize.naming import find_named
from models.sizes import Size


def entries_like(
    report: Report, name: str | None, namespace: str | None, container: str | None, kinds: Mapping[str, Kind]
) -> list[Recommendation]:
    """Returns the entries of the named workload, or of the only one. `container` is `[ROLE/]NAME`."""
    workloads: dict[WorkloadRef, list[Recommendation]] = {}
    for entry in report.recommendations:
        if namespace in (None, entry.namespace) or report.source == "files":
            workloads.setdefault(WorkloadRef(*entry.key[:3]), []).append(entry)
    if name is None and len(workloads) != 1:
        raise RightsizerError(f"The report has {len(workloads)} workloads.", "Name one with --like.")
    entries = workloads[find_named(name, workloads, kinds) if name else next(iter(workloads))]
    chosen = [entry for entry in entries if container in (None, entry.container, _title(entry))]
    if not chosen:
        raise RightsizerError(f"{entries[0].name} has no container {container}.", _choose_among(entries))
    return chosen


def only_entry(entries: Sequence[Recommendation]) -> Recommendation:
    """Returns the workload's one container or, beside sidecars, the one with a GPU."""
    for candidates in (entries, [entry for entry in entries if entry.current.gpu and not entry.init]):
        if len(candidates) == 1:
            return candidates[0]
    raise RightsizerError(f"{entries[0].name} has {len(entries)} containers.", _choose_among(entries))


def entry_like(
    container: ContainerRef, containers: Sequence[ContainerRef], entries: Sequence[Recommendation]
) -> Recommendation | None:
    """Matches a container by role and name, then by name, and then as the only one on each side."""
    named = [entry for entry in entries if entry.container == container.name]
    in_role = [entry for entry in named if (entry.role or "").lower() == (container.role or "").lower()]
    if in_role or len(named) == 1 == sum(other.name == container.name for other in containers):
        return (in_role or named)[0]
    return only_entry(entries) if [other for other in containers if not other.init] == [container] else None


def as_change_from(held: Size, advice: ContainerResize) -> ContainerResize:
    """Makes the advice start from the manifest's own size, so that what the entry keeps is copied too."""
    stated = {
        name: getattr(held, name) for name, value in advice.wanted if value is not None and name != "gpu"
    }
    measured = advice.current.gpu
    # More GPUs than were measured stay a reason to refuse. A manifest does not show a slice's profile.
    if measured and (
        held.gpu is None or (held.gpu.count <= measured.count and held.gpu.resource != measured.resource)
    ):
        stated["gpu"] = held.gpu
    return replace(advice, current=advice.current.model_copy(update=stated), other_model=None)


def _title(entry: Recommendation) -> str:
    return "/".join(filter(None, (entry.role, entry.container)))


def _choose_among(entries: Sequence[Recommendation]) -> str:
    return f"Choose with --container: {', '.join(map(_title, entries[:8]))}."
