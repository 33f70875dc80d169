"""Thousands of twenty-minute Job pods over 14 days, all gone. `benchmarks.cluster` runs this part.

There is no API server. Short jobs cost by the series, about 23 to a pod, and not by the sample.
"""

import os

from benchmarks.runs import DAY, RESOURCES, run_command, run_floor, scaled, show, whole
from tests.scenarios.telemetry import GIB, Gpu, Telemetry, noise
from tests.servers.prometheus import Prometheus

FLOOR_METRICS = {
    "namespace": (
        *("container_cpu_usage_seconds_total", "container_memory_working_set_bytes"),
        *("kube_pod_owner", "kube_pod_container_resource_requests", "kube_pod_status_phase"),
    ),
    "exported_namespace": (
        *("DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_FB_USED"),
        *("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_PROF_DRAM_ACTIVE"),
    ),
}


def load(prometheus, namespace, pods, end):
    """That many runs of 20 kinds of Job, evenly spread, with a sample a minute."""
    cores = min(os.cpu_count() or 1, 8)
    parts = [Telemetry(end, hours=24 * 14, omit=("pod-level", "other-phases")) for _ in range(cores)]
    for run in range(pods):
        job, start = f"task{run % 20}-{run:08x}", end - 1800 - (14 * DAY - 3600) * run // pods
        gpu = Gpu(util=whole(noise(1, 30, run)), fb_mib=whole(noise(2000, 3000 + 500 * (run % 20), run)))
        usage = {"cpu": noise(0.2, 1.5, run), "memory": noise(2 * GIB, 3 * GIB, run), "gpus": [gpu]}
        life = {"start": start, "stop": start + 1200, "node": f"gpu-{run % 25}"}
        telemetry = parts[run % 25 % cores]  # a node's cards are numbered within one part
        telemetry.pod(namespace, f"{job}-x2k4q", owners=[("Job", job)], **life, **usage, **RESOURCES)
    prometheus.write_in_parallel(parts)


def floor(prometheus, namespace, end):
    """The raw samples of nine metrics."""
    forms = [
        {"query": f'{name}{{{label}="{namespace}"}}[14d]', "time": end}
        for label, names in FLOOR_METRICS.items()
        for name in names
    ]
    return run_floor(prometheus, "query", forms)


def short_jobs(folder, end, repeats, scale):
    """Yields each target's name, the figure measured and the most that it may be."""
    costs, floors = {}, {}
    for pods in (2000, 8000, 20_000):
        with Prometheus() as prometheus:
            load(prometheus, "jobs", scaled(pods, scale), end)
            turns = [
                (floor(prometheus, "jobs", end), run_command(prometheus, folder, "jobs", 14, end))
                for _ in range(repeats)
            ]
        floors[pods] = show(f"{pods:,} short pods: the floor", [turn[0] for turn in turns])
        costs[pods] = show(f"{pods:,} short pods", [turn[1] for turn in turns])
    yield "8,000 short pods: requests", costs[8000].requests, 150
    yield "Their cost, against 2,000", costs[8000].cpu_seconds / costs[2000].cpu_seconds, 4.5
    yield "20,000 short pods, against their floor", costs[20_000].cpu_seconds / floors[20_000].cpu_seconds, 3
    yield "Their memory in MiB", costs[20_000].mib, 1024
