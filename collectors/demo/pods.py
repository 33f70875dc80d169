"""Gives each workload of the cast its pods and their usage."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from collectors.demo import hardware
from collectors.demo.cast import Member, Schedule, Seat
from collectors.demo.signals import BUCKETS_PER_DAY, BUCKETS_PER_HOUR, container_series, device_series
from models.usage.buckets import BUCKET_SECONDS, Usage, Window
from models.usage.workloads import DeviceUsage, PodUsage

_SUFFIX_LETTERS = "bcdfghjklmnpqrstvwxz2456789"  # those of Kubernetes' generated names


@dataclass(frozen=True)
class _Life:
    """When a pod ran, in buckets before the window's end."""

    pod: str
    oldest: int
    newest: int
    running_seconds: float
    run: str | None = None


def pods_of(member: Member, window: Window) -> tuple[PodUsage, ...]:
    oldest = window.last_bucket - window.first_bucket
    return tuple(
        _pod(member, seat, life, window)
        for ordinal, seat in enumerate(member.seats)
        for life in _lives(member, ordinal, oldest)
        if life.newest <= life.oldest and member.scraped
    )


def pod_name(member: Member, ordinal: int) -> str:
    if member.kind in ("Deployment", "InferenceService", "Job"):
        return f"{member.name}-{_suffix(f'{member.name}{ordinal}')}"
    return "-".join(part for part in (member.name, member.role, str(ordinal)) if part).lower()


def _suffix(seed: str) -> str:
    number, base = zlib.crc32(seed.encode()), len(_SUFFIX_LETTERS)
    return "".join(_SUFFIX_LETTERS[number // base**place % base] for place in range(5))


def _lives(member: Member, ordinal: int, oldest: int) -> Iterator[_Life]:
    if member.schedule:
        yield from _runs(member.name, member.schedule, oldest)
        return
    started = (
        oldest if member.started_days_ago is None else round(member.started_days_ago * BUCKETS_PER_DAY) - 1
    )
    if member.replaced_days_ago is not None:
        replaced = round(member.replaced_days_ago * BUCKETS_PER_DAY)
        earlier = f"{member.name}-{_suffix(f'{ordinal} earlier {member.name}')}"
        yield _Life(earlier, min(started, oldest), replaced, member.running_seconds)
        started = replaced - 1
    newest = started if member.init else 0
    yield _Life(pod_name(member, ordinal), min(started, oldest), newest, member.running_seconds)


def _runs(name: str, schedule: Schedule, oldest: int) -> Iterator[_Life]:
    buckets = math.ceil(schedule.seconds / BUCKET_SECONDS)
    first, step = (
        round(hours * BUCKETS_PER_HOUR) for hours in (schedule.last_ended_hours_ago, schedule.every_hours)
    )
    for newest in reversed(range(first, oldest + 1, step)):
        run = f"{name}-{_suffix(f'{name}{newest}')}"
        pod = f"{run}-{_suffix(run)}"
        yield _Life(pod, min(newest + buckets - 1, oldest), newest, schedule.seconds / buckets, run)


def _pod(member: Member, seat: Seat, life: _Life, window: Window) -> PodUsage:
    load = member.load if seat.gpu_share is None else replace(member.load, gpu_share=seat.gpu_share)
    ages = np.arange(life.oldest, life.newest - 1, -1, dtype=np.int64)
    first_bucket, seed, size = window.last_bucket - life.oldest, life.pod + member.container, member.size
    devices: tuple[DeviceUsage, ...] = ()
    if size.gpu and seat.card is not None and load.gpu_share is not None:
        device = hardware.device(seat.node, seat.card, size.gpu.profile, zlib.crc32(seed.encode()) % 14 + 1)
        shared = size.gpu.share is not None  # then every pod on it is given the card's figures
        usage = Usage(first_bucket, device_series(load, device.uuid if shared else seed, ages))
        devices = (DeviceUsage(device, usage, shared),)
    series = container_series(load, seed, ages, life.running_seconds, size.memory_limit_bytes)
    crashes = round(load.restarts_per_hour * 24 * (member.started_days_ago or 0))
    return PodUsage(
        pod=life.pod,
        usage=Usage(first_bucket, series).trimmed(),
        devices=devices,
        node=seat.node,
        run=life.run or (member.name if member.kind == "Job" else None),
        size=size,
        restarts=crashes + (load.oom_hours_ago is not None),
        waiting_reason="CrashLoopBackOff" if crashes else None,
        exit_code=member.exit_code,
    )
