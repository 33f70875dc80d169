"""What Kueue's live Workloads need of their ClusterQueues. Some may be newer than the plan."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from models.kube.kueue import has_finished
from models.kube.kueue_quotas import Holder
from models.kube.objects import controller_of
from models.kube.placement import placement_of
from models.kube.pod_resources import gpus_of
from models.plan import Plan, QueueNeed
from models.planning.queue_flavors import QueueFlavors
from models.values import Json, dig


def live_needs(workloads: Iterable[Json], flavors: QueueFlavors, plan: Plan) -> Iterator[QueueNeed]:
    """Yields each group's largest unfinished Workload, and as its peak what is admitted beyond the plan's."""
    jobs: dict[tuple[str, tuple[str, ...], str], Counter[str]] = defaultdict(Counter)
    admitted: Counter[tuple[str, tuple[str, ...], str]] = Counter()
    titles = {}
    for workload in workloads:
        namespace, holding = workload["metadata"]["namespace"], dig(workload, "status", "admission")
        queue = flavors.queues.get((namespace, dig(workload, "spec", "queueName")))
        queue = Holder("ClusterQueue", holding["clusterQueue"]) if holding else queue
        if queue is None or has_finished(workload):
            continue
        key = f"{namespace}/{workload['metadata']['name']}"
        owner = controller_of(workload)
        titles[key] = f"{owner['kind']} {namespace}/{owner['name']}" if owner else f"Workload {key}"
        for pod_set in dig(workload, "spec", "podSets") or ():
            template, pods = pod_set["template"], pod_set.get("count", 1)
            for resource, count in gpus_of(template).items():
                usable = flavors.usable(queue, placement_of(template), resource, count)
                group = queue.name, tuple(usable), resource
                jobs[group][key] += count * pods
                admitted[group] += count * pods if holding else 0
    foreseen = _foreseen(plan, flavors)
    for (name, names, resource), sizes in sorted(jobs.items()):
        ((key, largest),) = sizes.most_common(1)
        more = max(admitted[name, names, resource] - foreseen[name, resource], 0)
        foreseen[name, resource] -= admitted[name, names, resource] - more
        yield QueueNeed(
            queue=name, flavors=names, resource=resource, peak=more, largest=largest, workload=titles[key]
        )


def _foreseen(plan: Plan, flavors: QueueFlavors) -> Counter[tuple[str | None, str]]:
    """Counts, by ClusterQueue and resource, the devices that the plan keeps and those that its moves free."""
    counts: Counter[tuple[str | None, str]] = Counter()
    for need in plan.queue_needs:
        counts[need.queue, need.resource] += need.peak
    for move in plan.moves:
        if queue := flavors.queues.get((move.namespace, move.queue)):
            counts[queue.name, move.current.resource] += move.current.count * move.pods
    return counts
