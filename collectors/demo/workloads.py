"""Reads the synthetic cluster's workloads from workloads.toml, and gives each its pods and their usage."""

import math
import tomllib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources

import numpy as np
from pydantic import ConfigDict, Field

from collectors.demo import hardware
from collectors.demo.signals import (
    BUCKETS_PER_DAY,
    BUCKETS_PER_HOUR,
    TypicalUsage,
    container_series,
    device_series,
)
from models.devices.requests import read_size
from models.kube.job_identity import SUFFIX_CHARACTERS
from models.kube.owners import OfContainer
from models.sizes import Size
from models.usage.buckets import BUCKET_SECONDS, Usage, Window
from models.usage.workloads import DeviceUsage, PodUsage
from models.values import Value


class DemoPod(Value):
    """Where one pod runs."""

    node: str = "cpu-0"
    card: int | None = None
    gpu_share: float | None = None
    """Set where this replica differs from the others."""


class Schedule(Value):
    """One-off runs, each with a pod of its own."""

    every_hours: float
    seconds: float
    last_ended_hours_ago: float = 0


class EarlierForm(Value):
    """How a workload was before a change of size."""

    requests: dict[str, str]
    limits: dict[str, str]
    pods: tuple[DemoPod, ...] = (DemoPod(),)
    load: TypicalUsage


class DemoWorkload(OfContainer):
    """workloads.toml explains the fields."""

    model_config = ConfigDict(extra="forbid")

    kind: str = "Deployment"
    container: str = "main"
    owner: str | None = None
    image: str = "example/app:1.0"
    arguments: tuple[str, ...] = ()
    labels: dict[str, str] = Field(default_factory=dict)
    requests: dict[str, str] = Field(default_factory=dict)
    limits: dict[str, str] = Field(default_factory=dict)
    pods: tuple[DemoPod, ...] = (DemoPod(),)
    load: TypicalUsage = TypicalUsage(cpu_cores=0, memory_gib=0)
    started_days_ago: float | None = None
    replaced_days_ago: float | None = None
    earlier: EarlierForm | None = None
    schedule: Schedule | None = None
    running_seconds: float = 900
    since_days_ago: float = 1e6
    until_days_ago: float = -1
    stop_in_hours: float | None = None
    distributed: bool = False
    init: bool = False
    ignored: bool = False
    autoscaled: bool = False
    exit_code: int | None = None
    scraped: bool = True

    @property
    def size(self) -> Size:
        size = read_size({"requests": self.requests, "limits": self.limits})
        if size.gpu and size.gpu.share:  # only the node says how many share the card
            return size.model_copy(update={"gpu": hardware.node(self.pods[0].node, ()).resolve(size.gpu)})
        return size

    def before_rollout(self) -> "DemoWorkload":
        return self.model_copy(update={**dict(self.earlier or {}), "earlier": None})

    def as_of(self, days_ago: float) -> "DemoWorkload":
        """Returns the workload as it was then, when its change of size was more recent or still to come."""
        if not (self.earlier and self.replaced_days_ago):
            return self
        if self.replaced_days_ago <= days_ago:
            return self.before_rollout()
        return self.model_copy(update={"replaced_days_ago": self.replaced_days_ago - days_ago})


def load_workloads(days_ago: float) -> list[DemoWorkload]:
    """Returns the workloads that existed so many days before the end of the demo's history."""
    document = tomllib.loads(resources.files("collectors.demo").joinpath("workloads.toml").read_text("utf-8"))
    own = map(DemoWorkload.model_validate, document["workloads"])
    return [spec.as_of(days_ago) for spec in own if spec.until_days_ago < days_ago <= spec.since_days_ago]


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
