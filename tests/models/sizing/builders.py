"""Workloads with known usage. A series is a number, or one value for each 15 minutes, oldest first."""

from dataclasses import replace

import numpy as np

from models.devices.catalog import load_catalog
from models.devices.nvidia import WHOLE_GPU, mig_resource
from models.kube.owners import WorkloadKey
from models.quantities import GIB
from models.sizes import Gpu, Size
from models.sizing.policy import Options
from models.sizing.workload import size_workload
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Metric, Usage, Window
from models.usage.workloads import Device, DeviceUsage, PodUsage, Snapshot, Workload

LAST = 2_000_000  # the window's last bucket, which ends on 2027-01-15 at 08:00 UTC
END = LAST * BUCKET_SECONDS
HOUR, DAY = 4, 96
A100 = "NVIDIA A100-SXM4-40GB"
WHOLE = Gpu(resource=WHOLE_GPU, count=1)
ROOMY = Size(cpu_request_cores=8, memory_request_bytes=32 * GIB, memory_limit_bytes=32 * GIB)
CATALOG = load_catalog()


def mig(profile):
    return Gpu(resource=mig_resource(profile), count=1, profile=profile)


def spike(base, peak, at=50, buckets=2 * DAY):
    values = np.full(buckets, float(base))
    values[at] = peak
    return values


def usage(buckets, ended, **series):
    rows = {
        Metric[name.upper()]: np.broadcast_to(np.asarray(values, dtype=float), buckets).copy()
        for name, values in series.items()
        if values is not None
    }
    return Usage(LAST - ended - buckets + 1, rows)


def card(busy=0.05, mib=3000, *, model=A100, profile=None, index=0, shared=False, **series):
    """A device, for a pod's `cards`. Other series go by their Metric's name, such as `dram_peak`."""
    device = Device(f"GPU-{index}", model_name=model, profile=profile, index=str(index))
    return device, shared, {"gpu_mean": busy, "gpu_peak": busy, "gpu_memory_peak": mib, **series}


def pod(*cards, name="app-0", cores=1.0, gib=4.0, buckets=2 * DAY, ended=0, series=None, **fields):
    """`ended` is how many buckets before the window's end it stopped."""
    memory = None if gib is None else np.asarray(gib) * GIB
    own = {"running_seconds": BUCKET_SECONDS, "cpu_mean": cores, "memory_peak": memory, **(series or {})}
    devices = tuple(DeviceUsage(each, usage(buckets, ended, **rows), shared) for each, shared, rows in cards)
    return PodUsage(name, usage(buckets, ended, **own), devices, **fields)


def workload(*pods, current=ROOMY, gpu=None, kind="Deployment", name="app", role=None, **fields):
    gpu = gpu or current.gpu or (WHOLE if any(each.devices for each in pods) else None)
    key = WorkloadKey("ml0", kind, name, role, "main")
    return Workload(key, current.model_copy(update={"gpu": gpu}), pods, **fields)


def size(subject, *others, days=15, nodes=None, **options):
    snapshot = Snapshot("ml0", Window(END - days * DAY_SECONDS, END), (subject, *others), nodes)
    return size_workload(subject, snapshot, Options(catalog=CATALOG, **options))


def advise(*pods, **fields):
    return size(workload(*pods, **fields))


def applied(subject, new):
    """The workload after its template is changed: its past pods still say what they had then."""
    pods = tuple(replace(each, size=each.size or subject.current) for each in subject.pods)
    return replace(subject, current=new, pods=pods)


def codes(entry):
    return {finding.code for finding in entry.findings}


def message(entry, code):
    return next(finding.message for finding in entry.findings if finding.code == code)


def profiles(entry):
    return entry.cost.gpu.profile, entry.performance.gpu.profile


def gpu_is_kept(entry, code):
    keeps = any(finding.code == code and "gpu" in finding.keeps for finding in entry.findings)
    return keeps and entry.cost.gpu == entry.performance.gpu == entry.current.gpu
