"""Parts a workload's history into the periods that it spent at each size."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from models.devices.nvidia import WHOLE_GPU, mig_resource
from models.followup.amounts import differing, identity
from models.followup.remade import Holding, arrivals, holdings_of, profile_ends
from models.sizes import FIELDS, RESOURCES, Resource, Size
from models.sizing.job_runs import pods_by_run
from models.sizing.timeline import bucket_end, pod_within
from models.usage.buckets import Usage, Window
from models.usage.workloads import PodUsage, RecordedChange, Workload, gpu_then

_MOST_PERIODS = 20  # the newest; it bounds an entry's size
_MOST_RETURNS = 2  # a size that comes back more often runs beside the others
_NO_SIZE = Size()

_Arrivals = Sequence[tuple[RecordedChange, int]]


@dataclass(frozen=True)
class SizePeriod:
    size: Size
    start: float
    pods: tuple[PodUsage, ...]
    """None of them has any use where the size is set but nothing has run with it yet."""


def periods_of(workload: Workload, window: Window) -> list[SizePeriod]:
    """Splits the history into periods, oldest first. A size that never changed gives none, or one."""
    if not workload.recorded_changes and _never_changed(workload):
        return []
    parts = sorted(
        sized_parts(workload, window), key=lambda pod: (pod.usage.first_bucket, pod.usage.last_bucket)
    )
    groups = [(key, list(pods)) for key, pods in groupby(parts, key=_key_of)]
    if workload.lifecycle == "batch" and not workload.recorded_changes and _alternates(groups):
        return []
    if groups and max(Counter(key for key, _ in groups).values()) > _MOST_RETURNS:
        together: dict[object, list[PodUsage]] = {}
        for key, pods in groups:
            together.setdefault(key, []).extend(pods)
        groups = list(together.items())
    periods = [
        SizePeriod(
            pods[0].size or _NO_SIZE,
            max(bucket_end(pods[0].usage.first_bucket - 1), window.start),
            tuple(pods),
        )
        for _, pods in groups
    ]
    if not periods:
        return []
    if _is_pending(workload, periods[-1].size):
        record = record_of(workload.recorded_changes, periods[-1].size, workload.current)
        periods.append(SizePeriod(workload.current, record.at.timestamp() if record else window.end, ()))
    # A pod that dies at once has no sample, and is the plainest sign of all.
    last = periods[-1]
    alike = (pod for pod in _unsampled(workload, parts) if not differing(_held(pod, workload), last.size))
    periods[-1] = replace(last, pods=(*last.pods, *alike))
    return periods[-_MOST_PERIODS:]


def _alternates(groups: Sequence[tuple[object, Sequence[PodUsage]]]) -> bool:
    """Tells whether runs of several sizes take turns, with no sign yet that the last has come to stay."""
    if len(groups) <= len({key for key, _ in groups}) + 1:
        return False
    (size, last), earlier = groups[-1], groups[:-1]
    turns = [len(pods_by_run(pods)) for key, pods in earlier if key == size]
    return bool(turns) and len(pods_by_run(last)) <= 2 * max(turns)


def record_of(records: Sequence[RecordedChange], before: Size, after: Size) -> RecordedChange | None:
    """Finds a change's record by its sizes, not its time: a CronJob's first run may come days later."""
    changed = set(differing(before, after))
    for record in reversed(records):
        edited = differing(record.before, record.after)
        if changed.intersection(edited) and all(_as_asked(record.after, after, name) for name in edited):
            return record
    return None


def _as_asked(asked: Size, held: Size, resource: Resource) -> bool:
    if resource == "gpu" and asked.gpu and held.gpu:  # a request need not name the slice that it gets
        one, other = ((gpu.resource, gpu.count, gpu.scheduler and gpu.share) for gpu in (asked.gpu, held.gpu))
        return one == other
    return identity(asked, resource) == identity(held, resource)


def _never_changed(workload: Workload) -> bool:
    """Tells quickly whether every pod had today's size, which is the usual case."""
    current = workload.current
    profile = current.gpu.profile if current.gpu else None
    return all(
        (pod.size is None or pod.size == current)
        and all(held.device.profile == profile for held in pod.devices)
        for pod in workload.pods
    )


def _key_of(pod: PodUsage) -> object:
    return tuple(identity(pod.size or _NO_SIZE, resource) for resource in RESOURCES)


def _held(pod: PodUsage, workload: Workload) -> Size:
    size = pod.size or workload.current
    return size.model_copy(update={"gpu": gpu_then(pod, size.gpu, workload.current.gpu)})


def sized_parts(workload: Workload, window: Window) -> Iterator[PodUsage]:
    """Yields each pod with the size that it held. A pod that was resized is cut at each change."""
    any_known = any(pod.size and pod.usage.length for pod in workload.pods)
    for whole in workload.pods:
        if not (pod := pod_within(whole, window)).usage.length:
            continue
        several = len({held.device.profile for held in pod.devices}) > 1
        holdings = holdings_of(pod) if several or workload.recorded_changes else []
        changes = arrivals(pod, holdings, workload.recorded_changes)
        for start, end in pairwise(_edges(pod, holdings, changes)):
            part = _part_of(pod, start, end, holdings)
            size = _size_of_part(part, pod, workload, changes)
            replaced = pod.size and changes and differing(size, _size_of_part(part, pod, workload, ()))
            if end < pod.usage.last_bucket or replaced:  # its state now is of the pod that has the name now
                part = replace(
                    part,
                    restarts=0,
                    waiting_reason=None,
                    waiting_since=None,
                    exit_code=None,
                    failed=False,
                    ended=True,
                    bound=False,
                )
            guessed = pod.size is None and any_known and not differing(size, workload.current)
            # No size at all may only mean that the metrics of requests were missing.
            unset = size == _NO_SIZE and not any(
                record.before == size for record in workload.recorded_changes
            )
            if part.usage.length and not (guessed or unset):
                yield replace(part, size=size)


def _unsampled(workload: Workload, parts: Sequence[PodUsage]) -> Iterator[PodUsage]:
    """Yields the pods without a sample, with those whose samples are all of an earlier pod of their name."""
    newest = {part.pod: part.size for part in parts}
    for pod in workload.pods:
        last = newest.get(pod.pod)
        if pod.size and not pod.usage.length:
            yield pod
        elif pod.size and last and record_of(workload.recorded_changes, last, pod.size):
            yield replace(pod, usage=Usage(), devices=())


def _edges(pod: PodUsage, holdings: Sequence[Holding], changes: _Arrivals) -> list[int]:
    """Lists where to cut a pod: before its first bucket, before each change in its life, and at its end."""
    first, last = pod.usage.first_bucket, pod.usage.last_bucket
    inside = {at - 1 for record, at in changes if pod.size is None or differing(pod.size, record.before)}
    inside.update(profile_ends(holdings))
    return [first - 1, *sorted(edge for edge in inside if first <= edge < last), last]


def _part_of(pod: PodUsage, start: int, end: int, holdings: Sequence[Holding]) -> PodUsage:
    """Cuts out the buckets after `start` and up to `end`, without the devices of the parts around them."""
    part = pod_within(pod, Window(bucket_end(start), bucket_end(end)))
    if profile_ends(holdings):
        profiles = {held.profile for held in holdings if held.first <= end and start < held.last}
        own = (
            replace(gpu, usage=gpu.usage.trimmed()) for gpu in part.devices if gpu.device.profile in profiles
        )
        part = replace(part, devices=tuple(gpu for gpu in own if gpu.usage.length))
    return replace(part, usage=part.usage.trimmed())


def _size_of_part(part: PodUsage, pod: PodUsage, workload: Workload, changes: _Arrivals) -> Size:
    """Works out a part's size: its pod's last size, less the recorded changes that came after the part."""
    size = _held(pod, workload)
    for record, arrived in reversed(changes):
        edited = differing(record.before, record.after)
        if part.usage.last_bucket < arrived and all(_as_asked(record.after, size, name) for name in edited):
            for resource in edited:
                size = size.with_part(resource, record.before)
    if size.gpu and part.devices and not size.gpu.is_claim and (part.size is None or len(pod.devices) > 1):
        profile = max(part.devices, key=lambda held: held.usage.length).device.profile
        if profile != size.gpu.profile and (profile or part.size is None or _saw(pod, size.gpu.profile)):
            name = mig_resource(profile) if profile and size.gpu.resource != WHOLE_GPU else WHOLE_GPU
            size = size.model_copy(
                update={"gpu": size.gpu.model_copy(update={"resource": name, "profile": profile})}
            )
    return size


def _saw(pod: PodUsage, profile: str | None) -> bool:
    return any(held.device.profile == profile for held in pod.devices)


def _is_pending(workload: Workload, last: Size) -> bool:
    """Tells whether the owner asks for a size that no pod has had, defaults and autoscalers aside."""
    current = workload.current
    if record_of(workload.recorded_changes, last, current):
        return True
    if any(record.after == last for record in workload.recorded_changes):  # the template never had it
        return False
    return any(
        getattr(current, field) is not None and getattr(current, field) != getattr(last, field)
        for resource in differing(last, current)
        if resource not in workload.autoscalers
        for field in FIELDS[resource]
    )
