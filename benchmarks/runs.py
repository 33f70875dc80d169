"""Measures a whole command, or a floor of plain queries, with what it costs Prometheus."""

import datetime
import multiprocessing
import os
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

import orjson

from tests.servers import processes
from tests.servers.command import SCRIPT

DAY = 86400
RESOURCES = {"requests": {"cpu": "4", "memory": "16Gi"}, "limits": {"memory": "16Gi", "nvidia.com/gpu": 1}}


class Cost(NamedTuple):
    client_seconds: float  # of CPU, as is `server_seconds`
    server_seconds: float
    wall_seconds: float
    requests: float
    mib: float

    @property
    def cpu_seconds(self):
        return self.client_seconds + self.server_seconds


def scaled(count, scale):
    return max(round(count * scale), 1)


def whole(signal):
    return lambda times: signal(times).round()


def measure(prometheus, folder, days, end, *arguments):
    """The cost of one command, which must succeed, and the JSON that it prints."""
    ending = datetime.datetime.fromtimestamp(end, datetime.UTC).isoformat()
    command = [SCRIPT, *arguments, "--window", f"{days}d", "--end", ending, "-q", "-o", "json"]
    command += ["--prometheus-url", prometheus.url, "--timeout", "600"]  # as patient as the floor
    before, started = _counters(prometheus), time.perf_counter()
    with (folder / "output.json").open("wb") as output:
        process = subprocess.Popen(command, stdout=output, cwd=folder, env={"HOME": str(folder)})
        _, status, usage = os.wait4(process.pid, 0)
    cost = _cost(prometheus, before, started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return cost, printed(folder)


def printed(folder):
    """The JSON that the last command printed."""
    return orjson.loads((folder / "output.json").read_bytes())


def run_command(prometheus, folder, namespace, days, end, *flags):
    """The cost of one report, in which every entry must have its GPU's memory."""
    cost, report = measure(prometheus, folder, days, end, "-n", namespace, *flags)
    entries = report["recommendations"]
    assert entries
    assert all(entry["observed"]["gpu_memory_peak_mib"] for entry in entries)
    return cost


def run_floor(prometheus, endpoint, forms):
    """The cost of fetching and parsing those queries, two at a time and uncompressed."""
    before, started = _counters(prometheus), time.perf_counter()
    # In a process of its own, or the commands started later would inherit its peak of memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        seconds = pool.submit(_fetch_all, f"{prometheus.url}/api/v1/{endpoint}", forms).result()
    return _cost(prometheus, before, started, seconds, 0)


def show(label, costs):
    """Prints and returns the median of each figure."""
    cost = Cost(*map(statistics.median, zip(*costs, strict=True)))
    print(
        f"{label:<42}{cost.cpu_seconds:6.1f} CPU-s ({cost.client_seconds:4.1f} + {cost.server_seconds:4.1f} "
        f"in Prometheus) {cost.wall_seconds:6.1f} s {cost.requests:4.0f} requests"
        + (f" {cost.mib:4.0f} MiB" if cost.mib else ""),
        flush=True,
    )
    return cost


def show_targets(targets):
    """Prints each label with what was measured, and the most that it may be."""
    print(f"\n{'':<48}{'Measured':>9}{'At most':>9}")
    for label, measured, most in targets:
        print(f"{label:<48}{round(measured, 2):>9g}{most:>9g}  {'met' if measured <= most else 'MISSED'}")


def _fetch_all(url, forms):
    def fetch(form):
        with processes.direct_session() as session:
            reply = session.post(url, form, headers={"Accept-Encoding": "identity"}, timeout=600)
            return len(orjson.loads(reply.content)["data"]["result"])

    started = time.process_time()
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(fetch, forms))
    return time.process_time() - started


def _cost(prometheus, before, started, client_seconds, mib):
    wall_seconds = time.perf_counter() - started
    server_seconds, requests = (now - then for now, then in zip(_counters(prometheus), before, strict=True))
    return Cost(client_seconds, server_seconds, wall_seconds, requests, mib)


def _counters(prometheus):
    """The CPU-seconds that Prometheus has used, and the API requests that it has answered."""
    with processes.direct_session() as session:
        lines = session.get(f"{prometheus.url}/metrics", timeout=60).text.splitlines()
    return [
        sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(prefix) and part in line)
        for prefix, part in (
            ("process_cpu_seconds_total", ""),
            ("prometheus_http_requests_total", "/api/v1/"),
        )
    ]
