"""Measures whole commands against a real Prometheus and API server, beside floors from the same run.

The usage is synthetic. Costs are CPU-seconds, ours and Prometheus's together, which other work on the
machine disturbs less than it does the clock: `python -m benchmarks.cluster`. Each figure is the median
of three runs.

A Deployment has two steady GPU pods with no CPU limit, and a sample a minute.
A first run is bound by Prometheus, which spends about as long on each query that reads every sample,
whatever the step: the floor's seven, and two that keep a card from being shrunk by mistake (the graphics
engine and the video decoder). What Prometheus spends on recording rules as time passes is not counted.
"""

import argparse
import contextlib
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.runs import DAY, RESOURCES, printed, run_command, run_floor, scaled, show, show_targets, whole
from benchmarks.short_jobs import short_jobs
from tests.deploy.recording import record
from tests.scenarios import manifests
from tests.scenarios.telemetry import GIB, Gpu, Telemetry, noise
from tests.servers.control_plane import ControlPlane
from tests.servers.nodes import gpu_node
from tests.servers.prometheus import Prometheus


def load(prometheus, api, namespace, workloads, days, end):
    """That many Deployments of two GPU pods, with a sample a minute."""
    api.create_namespace(namespace)
    for index in range(workloads):
        api.create(manifests.deployment(namespace, f"model-{index}", 2, **RESOURCES))
    api.wait_for(lambda: len(api.list("Pod", namespace)) == 2 * workloads, "the pods", timeout_s=600)
    telemetry = Telemetry(end, hours=24 * days + 2, omit=("pod-level", "other-phases"))
    for seed, pod in enumerate(api.list("Pod", namespace)):
        metadata = pod["metadata"]
        owners = [
            ("ReplicaSet", metadata["ownerReferences"][0]["name"]),
            ("Deployment", metadata["labels"]["app"]),
        ]
        gpu = Gpu(
            util=whole(noise(1, 5 + seed % 60, seed)),
            fb_mib=whole(noise(2000, 2500 + 150 * (seed % 200), seed)),
        )
        usage = {"cpu": noise(0.2, 1.5, seed), "memory": noise(2 * GIB, 3 * GIB, seed), "gpus": [gpu]}
        telemetry.pod(
            namespace, metadata["name"], owners=owners, node=f"gpu-{seed // 8}", **usage, **RESOURCES
        )
    prometheus.write(telemetry)


def floor(prometheus, namespace, end):
    """The least that any tool must fetch: seven reductions to 15 minutes, two at a time."""
    host = f'{{namespace="{namespace}",container!="",container!="POD"}}'
    gpu = f'{{exported_namespace="{namespace}"}}'
    queries = [
        f"rate(container_cpu_usage_seconds_total{host}[15m])",
        f"max_over_time(rate(container_cpu_usage_seconds_total{host}[5m])[15m:5m])",
        f"avg_over_time(DCGM_FI_DEV_GPU_UTIL{gpu}[15m])",
        f"max_over_time(container_memory_working_set_bytes{host}[15m])",
        *(
            f"max_over_time(DCGM_FI_{name}{gpu}[15m])"
            for name in ("DEV_GPU_UTIL", "PROF_DRAM_ACTIVE", "DEV_FB_USED")
        ),
    ]
    forms = [{"query": query, "start": end - 14 * DAY, "end": end, "step": 900} for query in queries]
    return run_floor(prometheus, "query_range", forms)


@contextlib.contextmanager
def servers(folder):
    """A Prometheus, an API server with 25 GPU nodes, and a function that measures a report on them."""
    with ControlPlane() as api, Prometheus() as prometheus:
        for index in range(25):
            api.create(gpu_node(f"gpu-{index}"))

        def run(*arguments):
            return run_command(prometheus, folder, *arguments, "--kubeconfig", api.kubeconfig)

        yield prometheus, api, run


def fourteen_days(folder, end, repeats, scale):
    with servers(folder) as (prometheus, api, run):
        load(prometheus, api, "bench", scaled(100, scale), 14, end)
        stored, store = folder / "stored", folder / "store"
        run("bench", 14, end - 3600, "--store", stored)
        floors, firsts, laters = [], [], []
        for _ in range(repeats):  # in turn, so that a slow spell of the machine touches all alike
            floors.append(floor(prometheus, "bench", end))
            firsts.append(run("bench", 14, end))
            shutil.rmtree(store, ignore_errors=True)
            shutil.copytree(stored, store)
            laters.append(run("bench", 14, end, "--store", store))
        advice = printed(folder)["recommendations"]
        record(prometheus, "bench", end - 14 * DAY - 3600, end)
        turns = [(floor(prometheus, "bench", end), run("bench", 14, end)) for _ in range(repeats)]
        assert printed(folder)["recommendations"] == advice
    least = show("100 Deployments: the floor", floors).cpu_seconds
    first = show("100 Deployments, first run", firsts).cpu_seconds
    later = show("100 Deployments, with a store, an hour on", laters).cpu_seconds
    beside = show("The floor again", [turn[0] for turn in turns]).cpu_seconds
    recorded = show("A first run with recording rules", [turn[1] for turn in turns]).cpu_seconds
    yield "100 Deployments, first run, against its floor", first / least, 1.2
    yield "The same with recording rules", recorded / beside, 0.6
    yield "The same with a store", later / least, 0.2


def two_days(folder, end, repeats, scale):
    with servers(folder) as (prometheus, api, run):
        load(prometheus, api, "hundred", scaled(100, scale), 2, end)
        load(prometheus, api, "thousand", scaled(1000, scale), 2, end)
        hundred = show("100 Deployments, 2 days", [run("hundred", 2, end) for _ in range(repeats)])
        thousand = show("1,000 Deployments, 2 days", [run("thousand", 2, end) for _ in range(repeats)])
    yield "1,000 Deployments, against 100", thousand.cpu_seconds / hundred.cpu_seconds, 11
    yield "Their memory in MiB", thousand.mib, 1024


def main():
    parts = {"jobs": short_jobs, "14d": fourteen_days, "2d": two_days}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--scale", type=float, default=1, help="of each cluster, such as 0.01 for a trial")
    options = parser.parse_args()
    if options.scale != 1:
        print(f"Each cluster is {options.scale:g} times its stated size, so the targets do not apply.")
    end = time.time() // 60 * 60
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder), end, options.repeats, options.scale
        targets = [row for name in options.only for row in parts[name](*arguments)]
    show_targets(targets)


if __name__ == "__main__":
    main()
