"""Finds who waits for a GPU: unscheduled pods, Kueue's Workloads, and pods that a quota forbids."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from collectors.attribution.cluster_view import ClusterView
from collectors.attribution.owners import Owners
from models.kube.kinds import ContainerRef, Ref, kind_id_of, split_kind_id
from models.kube.kueue import Queues, has_finished, holds_quota
from models.kube.objects import condition, is_alive, node_of, owner_reference, time_at
from models.kube.placement import placement_of
from models.kube.pod_resources import gpus_of, pod_requests, pod_resources, scaled_sum, spell
from models.kube.quotas import hard_limits
from models.kube.waits import Waiting
from models.usage.buckets import BUCKET_SECONDS
from models.usage.history import Track
from models.values import Json, dig

# The reasons of `QuotaReserved=False` for which freed quota would not let a Workload in.
_QUEUE_MUST_CHANGE = ("ExceedsMaxQuota", "NoMatchingFlavor", "Suspended", "Misconfigured", "Inadmissible")
_LONGEST_QUOTE = 300


def waits_in(namespace: str, view: ClusterView, pending: Iterable[Track]) -> list[Waiting]:
    """Lists one wait for each top owner, resource and holder, still without the reason that nodes give."""
    finder = _Finder(namespace, view, pending)
    queued = list(finder.queued())
    others = [*finder.unscheduled(), *finder.forbidden()]
    in_a_queue = {(wait.kind, wait.name) for wait in queued}
    gated = {(wait.kind, wait.name) for wait in others if wait.has_pods} & in_a_queue
    queued = [wait.model_copy(update={"has_pods": (wait.kind, wait.name) in gated}) for wait in queued]
    groups = defaultdict(list)
    for wait in (*queued, *(wait for wait in others if (wait.kind, wait.name) not in in_a_queue)):
        groups[wait.kind, wait.name, wait.resource, wait.held_by].append(wait)
    return [_joined(groups[key]) for key in sorted(groups)]


def _joined(waits: Sequence[Waiting]) -> Waiting:
    largest = max(waits, key=lambda wait: (wait.devices_per_pod, wait.cpu_cores, wait.memory_bytes))
    return largest.model_copy(
        update={"count": sum(wait.count for wait in waits), "since": min(wait.since for wait in waits)}
    )


class _Finder:
    def __init__(self, namespace: str, view: ClusterView, pending: Iterable[Track]) -> None:
        self._namespace, self._view = namespace, view
        self._objects, self._owners = view.inventory.objects, Owners(view.kinds, view.inventory, {})
        self._pending_since = {track.container: _last_stretch_began(track) for track in pending}

    def unscheduled(self) -> Iterator[Waiting]:
        for ref, pod in self._objects.items():
            if ref[0] != "Pod" or node_of(pod) or not is_alive(pod):
                continue
            scheduled = condition(pod, "PodScheduled")
            times = (_created(pod), time_at(scheduled, "lastTransitionTime"), self._pending_since.get(ref[1]))
            said = _quoted("The scheduler", scheduled)
            gpus = (gpu for container in self._view.containers(ref) if (gpu := container.size().gpu))
            asked = gpus_of(pod) or {gpu.resource: gpu.count for gpu in gpus}
            yield from self._waits(
                self._top(ref), pod, asked, 1, min(filter(None, times)), message=said, has_pods=True
            )

    def queued(self) -> Iterator[Waiting]:
        queues = Queues(self._view.inventory.constraints)
        for workload in self._view.inventory.kueue_workloads:
            if holds_quota(workload) or has_finished(workload) or dig(workload, "spec", "active") is False:
                continue
            owner, reserved = owner_reference(workload), condition(workload, "QuotaReserved")
            top = ("Workload", workload["metadata"]["name"])
            if owner:
                top = self._top((kind_id_of(self._view.kinds, owner), owner["name"]))
            requeued, queue = condition(workload, "Requeued"), dig(workload, "spec", "queueName")
            since = time_at(requeued, "lastTransitionTime") if requeued.get("status") == "True" else None
            for pods in dig(workload, "spec", "podSets") or ():
                template, count = pods.get("template") or {}, pods.get("count", 1)
                placement = placement_of(template).model_copy(update={"queue": queue})
                found = queues.admit(placement, {}, scaled_sum([(gpus_of(template), count)]))
                blocked = any(obstacle.availability == "blocked" for obstacle in found.obstacles)
                yield from self._waits(
                    top,
                    template,
                    gpus_of(template),
                    count,
                    since or _created(workload),
                    queue,
                    held_by="Kueue",
                    beyond_quota=blocked or reserved.get("reason") in _QUEUE_MUST_CHANGE,
                    flavors=tuple(each for each in found.placements if each is not placement),
                    message=_quoted("Kueue", reserved),
                )

    def forbidden(self) -> Iterator[Waiting]:
        """Yields the pods that a controller wants and cannot create, since a ResourceQuota is used up."""
        limits = hard_limits(self._view.inventory.constraints.resource_quotas or ())
        for ref, template, missing in self._missing_pods() if limits else ():
            asked, placement, document = (
                pod_resources(template.pod),
                placement_of(template.pod),
                self._objects[ref],
            )
            charged = ((limit, limit.charge(asked) or 0) for limit in limits if limit.counts(placement))
            full = [
                (limit, charge) for limit, charge in charged if charge and limit.used + charge > limit.hard
            ]
            for limit, charge in sorted(full, key=lambda pair: pair[1] <= pair[0].hard)[:1]:
                used, hard = (spell(limit.resource, amount) for amount in (limit.used, limit.hard))
                since = time_at(condition(document, "ReplicaFailure"), "lastTransitionTime")
                yield from self._waits(
                    self._top(ref),
                    template.pod,
                    gpus_of(template.pod),
                    missing,
                    since or time_at(document, "status", "startTime") or _created(document),
                    held_by="ResourceQuota",
                    beyond_quota=charge > limit.hard,
                    message=f"ResourceQuota {limit.quota} has {used} of {hard} {limit.key} in use.",
                )

    def _missing_pods(self) -> Iterator[tuple[Ref, ContainerRef, int]]:
        """Yields each object that makes GPU pods itself, with a template and how many it lacks."""
        pods, parents = Counter[Ref](), set[Ref]()
        for ref, document in self._objects.items():
            for parent in self._owners.chain(ref)[1:2]:
                if ref[0] != "Pod":
                    parents.add(parent)
                elif is_alive(document) and gpus_of(document):
                    pods[parent] += 1
        for ref, document in self._objects.items():
            kind = self._view.kinds.get(ref[0])
            if ref[0] == "Pod" or ref in parents or not kind or kind.runs_as or not kind.is_running(document):
                continue
            roles = {each.role: each for each in self._view.containers(ref) if gpus_of(each.pod)}
            running = pods[ref]  # they are taken to be those of the first roles
            for template in roles.values():
                wanted = _pods_wanted(ref, document, template)
                if wanted > running:
                    yield ref, template, wanted - running
                running = max(running - wanted, 0)

    def _top(self, ref: Ref) -> Ref:
        return self._owners.chain(ref, self._view.labels(ref))[-1]

    def _waits(
        self,
        owner: Ref,
        pod: Json,
        gpus: dict[str, int],
        pods: int,
        since: datetime,
        queue: str | None = None,
        **details: object,
    ) -> Iterator[Waiting]:
        requests, placement = pod_requests(pod), placement_of(pod, self._objects.get(owner))
        for resource, count in gpus.items() if pods > 0 else ():
            yield Waiting(
                namespace=self._namespace,
                kind=split_kind_id(owner[0])[0],
                name=owner[1],
                resource=resource,
                count=count * pods,
                since=since,
                devices_per_pod=count,
                cpu_cores=requests.get("cpu", 0) / 1000,
                memory_bytes=requests.get("memory", 0),
                placement=placement.model_copy(update={"queue": queue or placement.queue}),
            ).model_copy(update=details)


def _pods_wanted(ref: Ref, document: Json, template: ContainerRef) -> int:
    wanted = 1 if template.replicas is None else template.replicas
    if ref[0] != "Job":
        return wanted
    done, completions = dig(document, "status", "succeeded") or 0, dig(document, "spec", "completions")
    return min(wanted, completions - done) if completions else 0 if done else wanted


def _created(document: Json) -> datetime:
    return datetime.fromisoformat(document["metadata"]["creationTimestamp"])


def _quoted(who: str, stated: Json) -> str:
    text = str(stated.get("message") or "")[:_LONGEST_QUOTE].rstrip(".")
    return f"{who} says: {text}." if text else ""


def _last_stretch_began(track: Track) -> datetime:
    """Dates a pod's latest unbroken wait by metrics, from the first bucket that it filled."""
    (cards,) = track.usage.series.values()
    gaps = (~(cards > 0)).nonzero()[0]
    first = track.usage.first_bucket + (int(gaps[-1]) + 1 if len(gaps) else 0)
    return datetime.fromtimestamp((first - 1) * BUCKET_SECONDS, UTC)
