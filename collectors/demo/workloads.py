"""Reads the synthetic cluster's workloads from workloads.toml, and gives each its pods and their usage.

Each value depends only on a seed and on its age, the buckets left until the end. So the clock changes no
answer, and a longer window only adds to the start of a shorter one.
"""

import math
import tomllib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from collectors.demo import hardware
from models.devices.requests import read_size
from models.kube.job_identity import SUFFIX_CHARACTERS
from models.kube.owners import OfContainer
from models.quantities import GIB
from models.sizes import Size
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Array, Metric, Usage, Window
from models.usage.workloads import DeviceUsage, PodUsage
from models.values import Json, Value

BUCKETS_PER_HOUR = HOUR_SECONDS // BUCKET_SECONDS
BUCKETS_PER_DAY = DAY_SECONDS // BUCKET_SECONDS
_KV_CACHE_TOKENS = 440_000.0  # of an 8B model on an H100

Ages = NDArray[np.int64]


@dataclass(frozen=True)
class TypicalUsage:
    """What one pod typically uses when it is busy."""

    cpu_cores: float
    memory_gib: float
    gpu_share: float | None = None  # None: no GPU telemetry
    gpu_memory_mib: float = 0
    daily_swing: float = 0  # how far the load falls at night, as a share
    idle_hours: float = 0  # nothing has used the GPU for this long
    throttled_share: float | None = None
    kv_cache_share: float | None = None  # a vLLM server, whose GPU memory is a flat reservation
    spike: tuple[float, float] | None = None  # hours ago, and the GPU memory in MiB reached then
    oom_hours_ago: float | None = None
    restarts_per_hour: float = 0
    unscraped: tuple[float, float] | None = None  # a gap: from so many hours ago, for so many hours
    faulty_exporter: bool = False  # its profiling metric sticks at 0, and some samples are impossible


def container_series(
    load: TypicalUsage, seed: str, ages: Ages, running_seconds: float, limit_bytes: int | None
) -> dict[Metric, Array]:
    busy = np.maximum(_activity(load, ages), 0.02)
    steadiness = 0.02 if load.throttled_share else 0.25
    cpu = load.cpu_cores * busy * _noise(seed + "cpu", ages, steadiness)
    series = {
        Metric.RUNNING_SECONDS: np.full(len(ages), float(running_seconds)),
        Metric.CPU_MEAN: cpu,
        Metric.CPU_PEAK: cpu if load.throttled_share else cpu * 1.2,
        Metric.MEMORY_PEAK: np.round(
            load.memory_gib * GIB * (0.85 + 0.15 * busy) * _noise(seed + "memory", ages, 0.04)
        ),
        Metric.RESTARTS: np.full(len(ages), load.restarts_per_hour / BUCKETS_PER_HOUR),
    }
    if load.throttled_share:
        series[Metric.CPU_THROTTLED] = load.throttled_share * _noise(seed + "throttled", ages, 0.2)
    if load.kv_cache_share:
        series[Metric.KV_CACHE_PEAK] = load.kv_cache_share * busy * _noise(seed + "kv", ages, 0.3)
        series[Metric.KV_CACHE_TOKENS] = np.full(len(ages), _KV_CACHE_TOKENS)
        series[Metric.QUEUE_PEAK] = np.zeros(len(ages))
    if load.oom_hours_ago is not None and limit_bytes:
        killed = ages == round(load.oom_hours_ago * BUCKETS_PER_HOUR)
        series[Metric.OOM_LIMIT] = np.where(killed, float(limit_bytes), np.nan)
        series[Metric.MEMORY_PEAK][killed] = limit_bytes
        series[Metric.RESTARTS][killed] = 1
    return _with_gap(series, load, ages)


def device_series(load: TypicalUsage, seed: str, ages: Ages) -> dict[Metric, Array]:
    busy = _activity(load, ages)
    share = load.gpu_share or 0
    mean = share * busy * _noise(seed + "gpu", ages, 0.04 if share > 0.8 else 0.25)
    peak = np.minimum(mean * 1.25 * _noise(seed + "peak", ages, 0.1), 1)
    memory = np.full(len(ages), float(load.gpu_memory_mib))
    if load.kv_cache_share is None:
        memory = np.round(memory * (0.8 + 0.2 * busy * _noise(seed + "framebuffer", ages, 0.15)))
    if load.spike:
        memory[ages == round(load.spike[0] * BUCKETS_PER_HOUR)] = load.spike[1]
    series = {
        Metric.GPU_MEAN: mean,
        Metric.GPU_PEAK: peak,
        Metric.DRAM_PEAK: peak * 0.5,
        Metric.GPU_MEMORY_PEAK: memory,
    }
    if load.faulty_exporter:
        series[Metric.ENGINE_PEAK] = np.zeros(len(ages))
        series[Metric.DROPPED_SAMPLES] = (ages % BUCKETS_PER_DAY == 7).astype(np.float64)
    return _with_gap(series, load, ages)


def _with_gap(series: dict[Metric, Array], load: TypicalUsage, ages: Ages) -> dict[Metric, Array]:
    if load.unscraped:
        start, length = (hours * BUCKETS_PER_HOUR for hours in load.unscraped)
        for values in series.values():
            values[(ages <= start) & (ages > start - length)] = np.nan
    return series


def _activity(load: TypicalUsage, ages: Ages) -> Array:
    """Returns the load from 0 to 1, which follows the daily cycle and is 0 while idle."""
    night = (1 - np.cos(2 * np.pi * ages / BUCKETS_PER_DAY)) / 2
    return np.where(ages < load.idle_hours * BUCKETS_PER_HOUR, 0.0, 1 - load.daily_swing * night)


def _noise(seed: str, ages: Ages, depth: float) -> Array:
    """Hashes each age (SplitMix64) to between `1 - depth` and 1. A generator would depend on the length."""
    mixed = (ages.astype(np.uint64) + np.uint64(zlib.crc32(seed.encode()))) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform: Array = (mixed >> np.uint64(11)).astype(np.float64) / 2.0**53
    return 1 - depth * uniform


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
    applied: bool = False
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


def tables(name: str) -> list[Json]:
    text = resources.files("collectors.demo").joinpath("workloads.toml").read_text("utf-8")
    return list(tomllib.loads(text)[name])


def load_workloads(days_ago: float) -> list[DemoWorkload]:
    """Returns the workloads that existed so many days before the end of the demo's history."""
    own = map(DemoWorkload.model_validate, tables("workloads"))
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
        bound=not (lifetime.replaced or spec.schedule),
    )
