"""Which workloads a command line names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from models.kube.kinds import Kind
from models.resize.advice import WorkloadResize
from models.resize.naming import find_named


def choose(
    requests: Sequence[WorkloadResize],
    names: Sequence[str],
    namespaces: Sequence[str],
    kinds: Mapping[str, Kind],
) -> list[WorkloadResize]:
    """The named ones or, with no names, all that have advice. Whether they opted in is read live."""
    scoped = [request for request in requests if not namespaces or request.workload.namespace in namespaces]
    if not names:
        return [request for request in scoped if request.has_advice]
    by_ref = {request.workload: request for request in scoped}
    chosen = dict.fromkeys(find_named(text, by_ref, kinds) for text in names)
    return [replace(by_ref[workload], named=True) for workload in chosen]
