"""Times the store on synthetic history: `python -m benchmarks.stored`.

First the store's share of an hourly run, in a new process and with pyarrow's import. Then the whole
command over a large store, with no Prometheus. The large store takes about 4 GiB in the temporary folder.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from models.quantities import GIB
from models.sizes import Gpu, Size
from models.usage.buckets import DAY_SECONDS, HOUR_SECONDS, Metric, Usage, Window
from models.usage.history import History, PodRecord, Track
from models.usage.workloads import Device
from tests.servers.command import SCRIPT

IDENTITY = {"prometheus": "http://prometheus.example"}
SIZE = Size(
    cpu_request_cores=8,
    memory_request_bytes=32 * GIB,
    memory_limit_bytes=32 * GIB,
    gpu=Gpu(resource="nvidia.com/gpu", count=1),
)


def synthetic(namespace, workloads, replicas, window):
    """Pods with one GPU each that run throughout. Values have the digits that real ones have."""
    random = np.random.default_rng(zlib.crc32(namespace.encode()))
    first, length = window.first_bucket, window.last_bucket - window.first_bucket + 1
    tracks, records = [], []
    for index in range(workloads * replicas):
        name, level = f"model-{index // replicas}", 0.05 + index // replicas % 10 / 11
        pod, node = f"{name}-5d9c7b-{index:05}", f"node-{index // 8}"
        cpu, busy = random.uniform(1, 3, length) * level, random.uniform(0.5, 1, length) * level
        own = {
            Metric.RUNNING_SECONDS: np.full(length, 900.0),
            Metric.CPU_MEAN: cpu,
            Metric.CPU_PEAK: cpu * 1.3,
            Metric.MEMORY_PEAK: np.round(random.uniform(15, 16, length) * level * GIB / 4096) * 4096,
        }
        gpu = {
            Metric.GPU_MEAN: np.round(busy * 1200) / 1500,
            Metric.GPU_PEAK: np.round(busy, 2),
            Metric.ENGINE_PEAK: np.round(busy * 0.95, 6),
            Metric.DRAM_PEAK: np.round(busy / 2, 6),
            Metric.GPU_MEMORY_PEAK: np.round(random.uniform(34000, 35000, length) * level),
        }
        card = Device(f"GPU-{namespace}-{index}", "", "NVIDIA A100-SXM4-40GB", None, node, str(index % 8))
        tracks += [
            Track(pod, "app", "app:1", None, Usage(first, own)),
            Track(pod, "app", "", card, Usage(first, gpu)),
        ]
        records.append(
            PodRecord(
                pod=pod, container="app", kind="Deployment", name=name, node=node, image="app:1", size=SIZE
            )
        )
    return History(tuple(tracks), tuple(records))


def fill(store, namespace, workloads, replicas, days, end):
    """One run. Returns its seconds and CPU seconds, less those spent making the data up."""
    began, making = clocks(), []
    from recommender.store.histories import HistoryStore

    def fetch(gap):
        before = clocks()
        history = synthetic(namespace, workloads, replicas, gap)
        making.append(clocks() - before)
        return history

    window = Window(end - days * DAY_SECONDS, end)
    HistoryStore(store, IDENTITY).history(namespace, window, datetime.fromtimestamp(end, UTC), fetch)
    return clocks() - began - sum(making)


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def new_processes(count, **options):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), **options)


def hourly(store, end):
    with new_processes(1, max_tasks_per_child=1) as pool:
        ends = [end + hour * HOUR_SECONDS for hour in range(-5, 1)]
        first, *later = (pool.submit(fill, store, "ml0", 100, 2, 14, each).result() for each in ends)
    print("The store's share of a run on 100 workloads of 2 pods, 14 days:")
    print("  first run       {:.2f} s, {:.2f} s of CPU".format(*first))
    print("  one hour later  {:.2f} s, {:.2f} s of CPU (median of 5)".format(*np.median(later, axis=0)))


def large(store, namespaces, end):
    if not store.exists():
        with new_processes(2) as pool:
            for task in [pool.submit(fill, store, f"team-{n}", 100, 1, 90, end) for n in range(namespaces)]:
                task.result()
    size = sum(file.stat().st_size for file in store.rglob("*.parquet"))
    flags = ["-A", "--store", store, "--window", "90d", "--prometheus-only", "-o", "json", "-q"]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        with subprocess.Popen([SCRIPT, *flags], stdout=output, cwd=home, env={"HOME": home}) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        assert status == 0, "the command failed"
        output.seek(0)
        entries = json.load(output)["recommendations"]
    sized = [
        each
        for each in entries
        if each["observed"]["running_hours"] > 89 * 24 and each["cost"] != each["current"]
    ]
    assert len(sized) == 100 * namespaces, f"only {len(sized)} containers were sized on 90 days"
    print(f"Sizing {len(sized):,} containers in {namespaces} namespaces from 90 days ({size / GIB:.1f} GiB):")
    print(f"  {seconds:.0f} s (target: under 120), {usage.ru_utime + usage.ru_stime:.0f} s of CPU")
    print(f"  {usage.ru_maxrss / 2**20:.2f} GiB of memory (target: under 2)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--namespaces", type=int, default=100, help="of 100 containers each; 0 for none")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build the large store here, or reuse it")
    arguments, end = parser.parse_args(), int(time.time())
    with tempfile.TemporaryDirectory() as folder:
        hourly(Path(folder) / "hourly", end)
        if arguments.namespaces:
            large((arguments.keep or Path(folder) / "large").resolve(), arguments.namespaces, end)


if __name__ == "__main__":
    main()
