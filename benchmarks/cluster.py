"""Times whole commands against a real Prometheus and API server, beside two references in the same run.

The usage is synthetic. Run it on a quiet machine: `python -m benchmarks.cluster`.
"""

import argparse
import datetime
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import orjson

from tests.scenarios import manifests
from tests.scenarios.telemetry import GIB, Gpu, Telemetry, noise
from tests.servers import processes
from tests.servers.command import SCRIPT
from tests.servers.control_plane import ControlPlane
from tests.servers.nodes import gpu_node
from tests.servers.prometheus import Prometheus

DAY = 86400
ASKS = {"requests": {"cpu": "4", "memory": "16Gi"}, "limits": {"memory": "16Gi", "nvidia.com/gpu": 1}}


def load(prometheus, api, namespace, workloads, days, end):
    """That many Deployments of two GPU pods, with a sample a minute."""
    api.create_namespace(namespace)
    for index in range(workloads):
        api.create(manifests.deployment(namespace, f"model-{index}", 2, **ASKS))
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
        telemetry.pod(namespace, metadata["name"], owners=owners, node=f"gpu-{seed // 8}", **usage, **ASKS)
    prometheus.write(telemetry)


def whole(signal):
    return lambda times: signal(times).round()


def ask_all(prometheus, endpoint, forms, workers):
    def ask(form):
        with processes.direct_session() as session:
            url, headers = f"{prometheus.url}/api/v1/{endpoint}", {"Accept-Encoding": "identity"}
            return len(
                orjson.loads(session.post(url, form, headers=headers, timeout=600).content)["data"]["result"]
            )

    started = time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        assert all(pool.map(ask, forms))
    return time.perf_counter() - started


def floor(prometheus, namespace, end):
    """The least that any tool must fetch: seven reductions to 15 minutes, two at a time."""
    host, gpu = (
        f'{{namespace="{namespace}",container!="",container!="POD"}}',
        f'{{exported_namespace="{namespace}"}}',
    )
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
    return ask_all(prometheus, "query_range", forms, 2)


def per_workload(prometheus, namespace, workloads, end):
    """Seven queries for each workload from ten workers, in KRR's manner: CPU and memory only."""
    queries = []
    for name in (f"model-{index}" for index in range(workloads)):
        pods = f'namespace="{namespace}",pod=~"{name}-.*"'
        seconds = f'container_cpu_usage_seconds_total{{{pods},container="app"}}'
        cpu = f"max(rate({seconds}[75s])) by (container, pod, job)"
        memory = f'max(container_memory_working_set_bytes{{{pods},container="app"}}) by (container, pod, job)'
        queries += [
            f'last_over_time(kube_replicaset_owner{{namespace="{namespace}",owner_name="{name}"}}[14d])',
            f"last_over_time(kube_pod_owner{{{pods}}}[14d])",
            f'kube_pod_status_phase{{{pods},phase="Running"}} == 1',
            f"quantile_over_time(0.95, {cpu}[14d:75s])",
            f"max_over_time({memory}[14d:75s])",
            f"count_over_time(max({seconds}) by (container, pod, job)[14d:75s])",
            f"count_over_time({memory}[14d:75s])",
        ]
    return ask_all(prometheus, "query", [{"query": query, "time": end} for query in queries], 10)


class Runner:
    def __init__(self, prometheus, api, folder):
        self._prometheus, self._api, self._folder = prometheus, api, folder

    def __call__(self, namespace, days, end, *more):
        """Seconds, peak MiB and the number of requests to Prometheus."""
        flags = [
            "-n",
            namespace,
            "--window",
            f"{days}d",
            "--end",
            datetime.datetime.fromtimestamp(end, datetime.UTC).isoformat(),
        ]
        flags += [
            "--prometheus-url",
            self._prometheus.url,
            "--kubeconfig",
            self._api.kubeconfig,
            "-q",
            "-o",
            "json",
        ]
        before, report = self._requests(), self._folder / "report.json"
        with report.open("wb") as output:
            started = time.perf_counter()
            process = subprocess.Popen(
                [SCRIPT, *flags, *more], stdout=output, cwd=self._folder, env={"HOME": str(self._folder)}
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == 0
        assert all(
            entry["observed"]["gpu_memory_peak_mib"]
            for entry in orjson.loads(report.read_bytes())["recommendations"]
        )
        return seconds, usage.ru_maxrss / 1024, self._requests() - before

    def _requests(self):
        with processes.direct_session() as session:
            lines = session.get(f"{self._prometheus.url}/metrics", timeout=60).text.splitlines()
        counted = (
            line for line in lines if line.startswith("prometheus_http_requests_total") and "/api/v1/" in line
        )
        return round(sum(float(line.rpartition(" ")[2]) for line in counted))


def show(label, runs, reference=None, target=""):
    seconds, mib, requests = (statistics.median(column) for column in zip(*runs, strict=True))
    ratio = f"{seconds / reference:6.2f}x" if reference else " " * 7
    size = f"{mib:6.0f} MiB" if mib else " " * 10
    print(
        f"{label:<34}{seconds:7.2f} s {ratio} {requests:5.0f} queries {size}  {target}".rstrip(), flush=True
    )
    return seconds


def fourteen_days(api, folder, end, repeats):
    with Prometheus() as prometheus:
        load(prometheus, api, "bench", 100, 14, end)
        run, stored, store = Runner(prometheus, api, folder), folder / "stored", folder / "store"
        run("bench", 14, end - 3600, "--store", stored)
        floors, firsts, laters = [], [], []
        for _ in range(repeats):  # in turn, so that a slow spell of the machine touches all alike
            floors.append((floor(prometheus, "bench", end), 0, 7))
            firsts.append(run("bench", 14, end))
            shutil.rmtree(store, ignore_errors=True)
            shutil.copytree(stored, store)
            laters.append(run("bench", 14, end, "--store", store))
        print("100 Deployments of 2 GPU pods, 14 days; ratios are to the floor")
        reference = show("The floor", floors)
        show("Per-workload queries", [(per_workload(prometheus, "bench", 100, end), 0, 700)], reference)
        show("First run", firsts, reference, "target: at most 1.6x")
        show("With the store, one hour later", laters, reference, "target: at most 0.45x")


def two_days(api, folder, end, repeats):
    with Prometheus() as prometheus:
        load(prometheus, api, "hundred", 100, 2, end)
        load(prometheus, api, "thousand", 1000, 2, end)
        run = Runner(prometheus, api, folder)
        print("2 days; the ratio is to 100 workloads")
        reference = show("100 workloads", [run("hundred", 2, end) for _ in range(repeats)])
        runs = [run("thousand", 2, end) for _ in range(repeats)]
        show("1,000 workloads", runs, reference, "target: at most 11x, under 1024 MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="the median is shown")
    parser.add_argument("--only", choices=["14d", "2d"])
    options = parser.parse_args()
    end = time.time() // 60 * 60
    with ControlPlane() as api, tempfile.TemporaryDirectory() as folder:
        for index in range(25):
            api.create(gpu_node(f"gpu-{index}"))
        for name, part in {"14d": fourteen_days, "2d": two_days}.items():
            if options.only in (None, name):
                part(api, Path(folder), end, options.repeats)


if __name__ == "__main__":
    main()
