"""Which workloads a command line names."""

import difflib
from collections.abc import Mapping, Sequence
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
    """The named ones or, with no names, all that have advice. Whether they opted in is read live."""
    scoped = [each for each in requests if not namespaces or each.workload.namespace in namespaces]
    if not names:
        return [each for each in scoped if any(advice.advised for advice in each.containers)]
    chosen = {}
    for text in names:
        found = [each for each in scoped if _called(each.workload, text, each.kind_in(kinds))]
        if len(found) > 1:
            options = ", ".join("/".join(each.workload) for each in found[:8])
            raise RightsizerError(f"{text} could be more than one workload.", f"Name one of: {options}.")
        if not found:
            near = difflib.get_close_matches(text.rpartition("/")[2], {each.workload.name for each in scoped})
            fix = f"Did you mean {' or '.join(near)}?" if near else "Check the name, and -n."
            raise RightsizerError(f"There is no advice for a workload called {text}.", fix)
        chosen[found[0].workload] = replace(found[0], named=True)
    return list(chosen.values())


def _called(workload: WorkloadRef, text: str, kind: Kind | None) -> bool:
    """`web`, `deploy/web`, `ml0/web` or `ml0/Deployment/web`."""
    *scope, name = text.lower().split("/")
    if name != workload.name.lower() or scope[:-1] not in ([], [workload.namespace]):
        return False
    if scope in ([], [workload.namespace]):
        return True
    return kind.is_called(scope[-1]) if kind else scope[-1] == workload.kind.lower()
