"""Holds back advice that is right for each container by itself, and wrong for the pod."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from models.findings import Finding, FindingCode
from models.kube.pod_resources import pod_total, resources_of, spell
from models.report import Outcome, Recommendation, Step, TermSizes
from models.sizes import MODEL_NAMES, Size, mixes_gpus
from models.usage.workloads import Workload


def reconcile_pods(workloads: Sequence[Workload], entries: Sequence[Recommendation]) -> list[Recommendation]:
    """Returns the entries, in the order given, each without the advice that its pod could not take."""
    pods: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        pods[entry.kind, entry.name, entry.role].append(index)
    result = list(entries)
    for indexes in pods.values():
        containers = [entries[index] for index in indexes]
        for finding in (*_mixed_gpus(containers), *_pod_budgets(workloads[indexes[0]], containers)):
            for index in indexes:
                result[index] = _kept(result[index], finding)
    return result


def _mixed_gpus(containers: Sequence[Recommendation]) -> Iterator[Finding]:
    """Keeps the GPUs of a pod that would hold two kinds, as when only its init container gets a slice."""
    holders = [entry for entry in containers if entry.current.gpu]
    if len(holders) < 2 or mixes_gpus(entry.current.gpu for entry in holders):
        return
    for model in MODEL_NAMES:
        advised = [entry.size(model).gpu for entry in holders]
        take_turns = (
            any(entry.init for entry in holders) and len({gpu and gpu.profile for gpu in advised}) > 1
        )
        if take_turns or mixes_gpus(advised):
            names = " and ".join(entry.container for entry in holders)
            moving = next(entry for entry in holders if entry.size(model).gpu != entry.current.gpu)
            profile = getattr(moving.size(model).gpu, "profile", None) or "another size of GPU"
            yield Finding(
                code=FindingCode.SEVERAL_GPU_CONTAINERS,
                message=f"The containers {names} each ask for a GPU, and only some could change. "
                f"The pod would then hold two kinds. {moving.container} would do with {profile}: give "
                "that to all of them by hand, or take the GPU from a container that does not use it.",
                keeps=("gpu",),
            )
            return


def _pod_budgets(workload: Workload, containers: Sequence[Recommendation]) -> Iterator[Finding]:
    """Keeps a resource that the pod sets in `spec.resources`, as that is what it reserves."""
    budget = workload.pod_budget
    resource: Literal["cpu", "memory"]
    for resource in ("cpu", "memory"):
        amount = budget.requests.get(resource) or budget.limits.get(resource)
        if workload.ignored or amount is None:
            continue
        asked = [(resources_of(entry.performance), entry.init) for entry in containers]
        advice = "Some of its containers have no advice, so none is given for the pod."
        if all(resource in resources.requests for resources, _ in asked):
            needed = pod_total(asked).requests[resource]
            advice = (
                f"By the performance model its containers need {spell(resource, needed)}; set that there."
            )
        yield Finding(
            code=FindingCode.POD_LEVEL_RESOURCES,
            message=f"The pod sets {resource} to {spell(resource, amount)} for all its containers, in "
            f"spec.resources, so theirs stay as they are. {advice}",
            keeps=(resource,),
        )


def _kept(entry: Recommendation, finding: Finding) -> Recommendation:
    (resource,) = finding.keeps
    if resource == "gpu" and entry.current.gpu is None:
        return entry

    def kept(size: Size) -> Size:
        return size.with_part(resource, entry.current)

    update = {
        "cost": kept(entry.cost),
        "performance": kept(entry.performance),
        "terms": {
            term: TermSizes(cost=kept(sizes.cost), performance=kept(sizes.performance))
            for term, sizes in entry.terms.items()
        },
        "findings": (*entry.findings, finding),
        "steps": (
            *entry.steps,
            Step(resource=resource, text=f"It stays as it is, because of {finding.code}."),
        ),
    }
    if resource == "gpu":
        update["outcomes"] = {
            model: Outcome(gpu_need=outcome.gpu_need) for model, outcome in entry.outcomes.items()
        }
    return entry.model_copy(update=update)
