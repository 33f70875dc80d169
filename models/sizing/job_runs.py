"""A batch workload's runs: their GPUs, which have finished, and which of their arguments moved their use."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from models.kube.fingerprints import HARMLESS, Fingerprint
from models.kube.job_identity import JobIdentity
from models.quantities import MIB
from models.sizes import Gpu
from models.sizing.statistics import highest
from models.sizing.timeline import Timeline
from models.usage.buckets import Metric
from models.usage.workloads import PodUsage, Workload, gpu_then

# What the next run may add to the highest peak so far. Runs that differ by no more have the same use.
NEXT_RUN_HEADROOM, NEXT_RUN_CUSHION_MIB = 0.25, 256

_MOST_VARIANTS = 50  # the newest; it bounds an entry's size
_MOST_SPLITS = 4  # arguments that together may explain why use moved
_MOST_RUNS = 0.6  # an argument with more values than this share of the runs is new in most of them
_ONE_IN = 20  # so many runs may hold one whose peak fell between two scrapes


class _Run(NamedTuple):
    fingerprint: Fingerprint
    settings: dict[str, str]
    peaks_mib: tuple[float | None, float | None]  # of host memory and of GPU memory


def pods_by_run(pods: Iterable[PodUsage]) -> dict[str, list[PodUsage]]:
    runs: dict[str, list[PodUsage]] = defaultdict(list)
    for pod in pods:
        runs[pod.run or pod.pod].append(pod)
    return runs


def gpu_of_pod(workload: Workload, pod: PodUsage) -> Gpu | None:
    """Returns the GPUs that a pod holds. A pool's current size is only that of its newest run.

    While that run asks for no GPU, the others' GPUs are not read, and none is stopped.
    """
    if not (workload.pool and pod.size):
        return workload.current.gpu
    return pod.size.gpu or gpu_then(pod, None, workload.current.gpu)


def gpu_of_run(workload: Workload, name: str) -> Gpu | None:
    """Returns the GPUs of each pod of one run, or of its last pod once they have gone.

    It is None where the run has no such container, or has it without a GPU.
    """
    if not workload.pool:
        return workload.current.gpu
    if not (pods := [pod for pod in workload.pods if (pod.run or pod.pod) == name]):
        return workload.current.gpu if name in workload.members else None
    held = (gpu_of_pod(workload, pod) for pod in [pod for pod in pods if pod.bound] or pods[-1:])
    return max(filter(None, held), key=lambda gpu: gpu.count, default=None)


def finished_runs(timeline: Timeline) -> list[list[PodUsage]]:
    """Returns the pods of each run that has ended without failing. A failed one never showed its peak."""
    sampled_lately = {pod.pod for pod in timeline.running_pods}
    return [
        pods
        for pods in pods_by_run(timeline.pods).values()
        if all(pod.pod not in sampled_lately if pod.ended is None else pod.ended for pod in pods)
        and not max(pods, key=lambda pod: (pod.usage.last_bucket, not pod.failed)).failed
    ]


def identity_of(timeline: Timeline, finished: Sequence[Sequence[PodUsage]]) -> JobIdentity | None:
    """Identifies the job by its finished runs, or by all while none has. With no image it is None.

    A run that has only begun must not vouch for its image or arguments: its peak is still to come. Nor does
    one that ended between two scrapes, while others were measured.
    """
    runs = [run for pods in finished or pods_by_run(timeline.pods).values() if (run := _run(pods))]
    runs = [run for run in runs if any(run.peaks_mib)] or runs
    seen = [run for run in runs if run.fingerprint.spec is not None]
    if not seen:
        images = sorted({run.fingerprint.image for run in runs[-_MOST_VARIANTS:]})
        return JobIdentity(variants=tuple(Fingerprint(image=image) for image in images)) if images else None
    shared = dict(sorted(set.intersection(*(set(run.settings.items()) for run in seen))))
    varied = sorted({key for run in seen for key in run.settings} - shared.keys())
    # Any number of values that used the same memory say nothing of the next, unless the name does.
    free = {key for key in _free_names(seen, varied) if key.startswith(HARMLESS)}
    variants: dict[object, Fingerprint] = {}
    for run in reversed(seen):
        rest = {key: run.settings[key] for key in sorted(run.settings.keys() - shared.keys() - free)}
        alike = (run.fingerprint.image, run.fingerprint.command, *rest.items())
        if alike not in variants and len(variants) < _MOST_VARIANTS:
            variants[alike] = run.fingerprint.model_copy(update={"arguments": None, "spec": rest})
    return JobIdentity(shared=shared, free=tuple(sorted(free)), variants=tuple(variants.values()))


def _run(pods: Sequence[PodUsage]) -> _Run | None:
    known = [pod.fingerprint for pod in pods if pod.fingerprint]
    if not known:
        return None
    fingerprint = max(reversed(known), key=lambda found: found.spec is not None)
    host = (highest(pod.usage.series.get(Metric.MEMORY_PEAK)) for pod in pods)
    gpu = (highest(held.usage.series.get(Metric.GPU_MEMORY_PEAK)) for pod in pods for held in pod.devices)
    host_peak, gpu_peak = (max(filter(None, peaks), default=None) for peaks in (host, gpu))
    return _Run(fingerprint, fingerprint.spec or {}, (host_peak and host_peak / MIB, gpu_peak))


def _free_names(runs: list[_Run], varied: Sequence[str]) -> set[str]:
    """Finds the arguments that do not affect memory: those that vary among runs of the same use.

    Where nothing explains the moves, any of the arguments may have caused them, and none is free.
    """
    groups = _split([runs], None)
    for _ in range(_MOST_SPLITS):
        if not any(map(_excess_mib, groups)):
            break
        # One that is new in most runs, as a seed is, parts them all and so explains nothing.
        most = len(runs) * _MOST_RUNS
        splits = (parts for name in varied if len(groups) < len(parts := _split(groups, name)) <= most)
        groups = min(splits, key=lambda parts: (_unexplained_mib(parts), len(parts)), default=groups)
    if any(map(_excess_mib, groups)):
        return set()
    return {name for name in varied if len(_split(groups, name)) > len(groups)}


def _split(groups: list[list[_Run]], name: str | None) -> list[list[_Run]]:
    """Splits each group by image, command and the value of that argument."""
    parts: dict[object, list[_Run]] = defaultdict(list)
    for index, group in enumerate(groups):
        for run in group:
            program = run.fingerprint.image, run.fingerprint.command
            parts[index, program, run.settings.get(name or "")].append(run)
    return list(parts.values())


def _unexplained_mib(groups: list[list[_Run]]) -> float:
    return sum(_excess_mib(group) * len(group) for group in groups)


def _excess_mib(runs: Sequence[_Run]) -> float:
    """Returns how far the largest of the runs would have passed a size made for the smallest."""
    excess = 0.0
    for column in zip(*(run.peaks_mib for run in runs), strict=True):
        if peaks := sorted(filter(None, column)):
            covered = peaks[len(peaks) // _ONE_IN] * (1 + NEXT_RUN_HEADROOM) + NEXT_RUN_CUSHION_MIB
            excess += max(peaks[-1] - covered, 0)
    return excess
