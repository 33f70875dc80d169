"""Gives each workload its pods and their usage."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from collectors.demo import hardware
from collectors.demo.signals import BUCKETS_PER_DAY, BUCKETS_PER_HOUR, container_series, device_series
from collectors.demo.workloads import DemoWorkload, Schedule
from models.kube.run_names import SUFFIX_CHARACTERS
from models.usage.buckets import BUCKET_SECONDS, Usage, Window
from models.usage.workloads import DeviceUsage, PodUsage


@dataclass(frozen=True)
class _Lifetime:
    """When a pod ran, in buckets before the window's end."""

    pod: str
    oldest: int
    newest: int
    running_seconds: float
    run: str | None = None
    replaced: bool = False


def pods_of(spec: DemoWorkload, window: Window) -> tuple[PodUsage, ...]:
    oldest = window.last_bucket - window.first_bucket
    forms = {False: spec, True: spec.before_rollout()}
    return tuple(
        _pod(forms[lifetime.replaced], ordinal, lifetime, window)
        for ordinal in range(len(spec.pods))
        for lifetime in _lifetimes(spec, ordinal, oldest)
        if lifetime.newest <= lifetime.oldest and spec.scraped
    )


def pod_name(spec: DemoWorkload, ordinal: int) -> str:
    if spec.kind in ("Deployment", "InferenceService", "Job"):
        return f"{spec.name}-{_suffix(f'{spec.name}{ordinal}')}"
    return "-".join(part for part in (spec.name, spec.role, str(ordinal)) if part).lower()


def _suffix(seed: str) -> str:
    number, base = zlib.crc32(seed.encode()), len(SUFFIX_CHARACTERS)
    return "".join(SUFFIX_CHARACTERS[number // base**place % base] for place in range(5))


def _lifetimes(spec: DemoWorkload, ordinal: int, oldest: int) -> Iterator[_Lifetime]:
    if spec.schedule:
        yield from _runs(spec.name, spec.schedule, oldest)
        return
    started = oldest if spec.started_days_ago is None else round(spec.started_days_ago * BUCKETS_PER_DAY) - 1
    if spec.replaced_days_ago is not None:
        replaced = round(spec.replaced_days_ago * BUCKETS_PER_DAY)
        earlier = f"{spec.name}-{_suffix(f'{ordinal} earlier {spec.name}')}"
        yield _Lifetime(earlier, min(started, oldest), replaced, spec.running_seconds, replaced=True)
        started = replaced - 1
    newest = started if spec.init else 0
    yield _Lifetime(pod_name(spec, ordinal), min(started, oldest), newest, spec.running_seconds)


def _runs(name: str, schedule: Schedule, oldest: int) -> Iterator[_Lifetime]:
    buckets = math.ceil(schedule.seconds / BUCKET_SECONDS)
    first, step = (
        round(hours * BUCKETS_PER_HOUR) for hours in (schedule.last_ended_hours_ago, schedule.every_hours)
    )
    for newest in reversed(range(first, oldest + 1, step)):
        run = f"{name}-{_suffix(f'{name}{newest}')}"
        pod = f"{run}-{_suffix(run)}"
        yield _Lifetime(pod, min(newest + buckets - 1, oldest), newest, schedule.seconds / buckets, run)


def _pod(spec: DemoWorkload, ordinal: int, lifetime: _Lifetime, window: Window) -> PodUsage:
    pod = spec.pods[ordinal]
    load = spec.load if pod.gpu_share is None else replace(spec.load, gpu_share=pod.gpu_share)
    ages = np.arange(lifetime.oldest, lifetime.newest - 1, -1, dtype=np.int64)
    first_bucket, seed, size = window.last_bucket - lifetime.oldest, lifetime.pod + spec.container, spec.size
    devices: tuple[DeviceUsage, ...] = ()
    if size.gpu and pod.card is not None and load.gpu_share is not None:
        device = hardware.device(pod.node, pod.card, size.gpu.profile, zlib.crc32(seed.encode()) % 14 + 1)
        shared = size.gpu.share is not None  # then every pod on it is given the card's figures
        usage = Usage(first_bucket, device_series(load, device.uuid if shared else seed, ages))
        devices = (DeviceUsage(device, usage, shared),)
    series = container_series(load, seed, ages, lifetime.running_seconds, size.memory_limit_bytes)
    crashes = round(load.restarts_per_hour * 24 * (spec.started_days_ago or 0))
    return PodUsage(
        pod=lifetime.pod,
        usage=Usage(first_bucket, series).trimmed(),
        devices=devices,
        node=pod.node,
        run=lifetime.run or (spec.name if spec.kind == "Job" else None),
        size=size,
        restarts=crashes + (load.oom_hours_ago is not None),
        waiting_reason="CrashLoopBackOff" if crashes else None,
        exit_code=spec.exit_code,
    )
