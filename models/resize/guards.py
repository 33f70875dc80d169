"""Reasons against a resize that the advice and the object show by themselves."""

import math
from collections.abc import Iterable, Iterator

from models.devices.requests import read_size
from models.kube.kinds import ContainerRef
from models.kube.obstacles import describe
from models.kube.pod_resources import pod_budget
from models.quantities import format_bytes, format_cores
from models.refusals import Code, Refusal
from models.resize.advice import ContainerResize
from models.resize.edits import Edit
from models.sizes import Size, mixes_gpus
from models.values import dig


def refuse_more_gpus(held: Size, advice: ContainerResize) -> None:
    asked, measured = (size.gpu.count if size.gpu else 0 for size in (held, advice.current))
    if asked > max(measured, 1):
        raise Refusal(
            Code.CANNOT_RESIZE,
            f"It asks for {asked} GPUs, and the report measured {measured}.",
            "Make a new report.",
        )


def refuse_inherited_gpu(held: Size, advice: ContainerResize) -> None:
    if advice.current.gpu and held.gpu is None:
        raise Refusal(
            Code.CANNOT_RESIZE,
            f"The GPU of {advice.container} is not in its template, so a patch could not take it away.",
            "Change it where it comes from, such as its serving runtime.",
        )


def refuse_mixed_gpus(
    container: ContainerRef, advice: ContainerResize, others: Iterable[ContainerResize]
) -> None:
    """`others` is the advice for the rest of the workload. A container without any keeps what it has."""
    advised = {
        other.container: other.wanted.gpu for other in others if other.role == advice.role and other.advised
    }
    for section in ("initContainers", "containers"):
        for spec in dig(container.pod, "spec", section) or ():
            name = str(dig(spec, "name"))
            held = read_size(dig(spec, "resources"), name, container.pod).gpu
            if held and name != container.name and mixes_gpus([advised.get(name) or held, advice.wanted.gpu]):
                raise Refusal(
                    Code.CANNOT_RESIZE,
                    f"Container {name} asks for a GPU too, so the pod would hold two kinds at once.",
                    "Change both by hand, or make a new report.",
                )


def pod_level_resources(container: ContainerRef, edits: Iterable[Edit]) -> dict[str, Refusal]:
    """By resource, where the pod sets it for all its containers: a container's own could then be invalid."""
    budget = pod_budget({} if container.pod_spec_path is None else container.pod)
    return {
        edit.resource: Refusal(
            Code.CANNOT_RESIZE,
            f"Its {edit.resource} is left as it is: the pod sets that for all its containers.",
            "Change spec.resources by hand; a new report says to what.",
        )
        for edit in edits
        if edit.resource in budget.requests | budget.limits
    }


def memory_lowered(held: Size, wanted: Size, advice: ContainerResize) -> list[str]:
    """The fields of `wanted` that give less memory. Without a limit, setting one lowers it."""
    now = {
        "memory_request_bytes": held.reserved_bytes or advice.current.reserved_bytes or 0,
        "memory_limit_bytes": held.memory_limit_bytes or advice.current.memory_limit_bytes or math.inf,
    }
    return [name for name, amount in now.items() if (getattr(wanted, name) or amount) < amount]


def raised_since(held: Size, wanted: Size, advice: ContainerResize) -> Iterator[str]:
    """Someone may have raised a size since the report, for a reason that it cannot know."""
    sizes = (held, advice.current, wanted, advice.other_model or wanted)
    for name, field, spell in (
        ("CPU", "reserved_cores", format_cores),
        ("memory", "reserved_bytes", format_bytes),
    ):
        own, seen, new, other = (getattr(size, field) for size in sizes)
        if own and seen and new and own > max(seen, new, other or 0):
            yield f"Its {name} is {spell(own)} here but was {spell(seen)} in the report; check why it rose."


def unavailable(advice: ContainerResize, wanted: Size) -> Iterator[str]:
    if advice.needs_repartition and wanted.gpu and wanted.gpu == advice.wanted.gpu:
        yield f"Its nodes have too few free {wanted.gpu.profile or 'such GPUs'} for it; see `recommend plan`."
    if advice.obstacles:
        yield f"The advice cannot run today: {describe(advice.obstacles)}."


def missing_scheduler(container: ContainerRef, wanted: Size) -> Iterator[str]:
    share = wanted.gpu.share if wanted.gpu else None
    if share and share.by in ("kai", "runai") and not dig(container.pod, "spec", "schedulerName"):
        yield f"A fraction also needs `schedulerName: {share.by}-scheduler` and a queue label."
