"""Finds the workload that a person names on a command line."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from models.errors import RightsizerError
from models.kube.kinds import Kind
from models.resize.advice import WorkloadRef, WorkloadResize


def choose(
    requests: Sequence[WorkloadResize],
    names: Sequence[str],
    namespaces: Sequence[str],
    kinds: Mapping[str, Kind],
) -> list[WorkloadResize]:
    """Picks the named ones or, with no names, all that have advice. Whether they opted in is read live."""
    scoped = [request for request in requests if not namespaces or request.workload.namespace in namespaces]
    if not names:
        return [request for request in scoped if request.has_advice]
    by_ref = {request.workload: request for request in scoped}
    chosen = dict.fromkeys(find_named(text, by_ref, kinds) for text in names)
    return [replace(by_ref[workload], named=True) for workload in chosen]


def find_named(text: str, workloads: Collection[WorkloadRef], kinds: Mapping[str, Kind]) -> WorkloadRef:
    found = [workload for workload in workloads if _called(workload, text, kinds.get(workload.kind))]
    if len(found) > 1:
        options = ", ".join("/".join(workload[:3]) for workload in found[:8])
        raise RightsizerError(f"{text} could be more than one workload.", f"Name one of: {options}.")
    if not found:
        near = difflib.get_close_matches(text.rpartition("/")[2], {workload.name for workload in workloads})
        fix = f"Did you mean {' or '.join(near)}?" if near else "Check the name, and -n."
        raise RightsizerError(f"There is no advice for a workload called {text}.", fix)
    return found[0]


def _called(workload: WorkloadRef, text: str, kind: Kind | None) -> bool:
    """Tells whether the text names the workload: `web`, `deploy/web`, `ml0/web` or `ml0/Deployment/web`."""
    *scope, name = text.lower().split("/")
    if name != workload.name.lower() or scope[:-1] not in ([], [workload.namespace]):
        return False
    if scope in ([], [workload.namespace]):
        return True
    return kind.is_called(scope[-1]) if kind else scope[-1] == workload.kind.lower()
