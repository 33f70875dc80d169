"""Time and memory of `recommend --from` on synthetic files of growing size, sizing and `-o json` included.

python -m benchmarks.files [ROWS]
"""

import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from collectors.files.formats import COST_OPERATOR
from tests.servers.command import SCRIPT

END = 1_796_083_200
CARD = "NVIDIA A100-SXM4-40GB"
MOST_SECONDS, MOST_MIB, MOST_GROWTH = 15, 1024, 1.3


def samples(rows, names, step):
    """The time, the number of the workload or GPU, and two random shares for each row."""
    names, shares = max(names, 1), np.random.default_rng(1).random((2, rows)).tolist()
    for row, (first, second) in enumerate(zip(*shares, strict=True)):
        yield datetime.fromtimestamp(END - (rows - row) // names * step, UTC), row % names, first, second


def plain(rows):
    yield "timestamp,namespace,workload,cpu_cores,memory_mib,gpu_model,gpu_util_percent,gpu_memory_mib\n"
    for at, name, a, b in samples(rows, rows // 4000, 300):
        usage = f"{a * 4:.4f},{b * 8000:.2f},{CARD},{a * 30:.1f},{b * 9000:.0f}"
        yield f"{at.isoformat()},team-{name % 10},job-{name},{usage}\n"


def spreadsheet(rows):
    """Every slow path at once: day-first dates, decimal commas, and blank lines throughout."""
    yield "Timestamp;Workload;CPU cores;Memory MiB\r\n"
    for at, name, a, b in samples(rows, rows // 4000, 300):
        usage = f"{a * 4:.4f};{b * 8000:.2f}".replace(".", ",")
        yield f"{at:%d/%m/%Y %H:%M:%S};job-{name};{usage}\r\n" + "\r\n" * (name == 0)


def nvidia_smi(rows):
    yield "timestamp, index, name, utilization.gpu [%], utilization.memory [%], memory.used [MiB]\n"
    for at, gpu, a, b in samples(rows, 8, 5):
        usage = f"{a * 100:.0f} %, {b * 50:.0f} %, {b * 9000:.0f} MiB"
        yield f"{at:%Y/%m/%d %H:%M:%S}.{gpu:03}, {gpu}, {CARD}, {usage}\n"


def cost_operator(rows):
    """The columns that are read, which is about half of a real report's."""
    labels = "interval_end,namespace,workload,workload_type,pod,container_name"
    yield ",".join([labels, *COST_OPERATOR.measures]) + "\n"
    for at, name, a, b in samples(rows, rows // 1400, 900):
        names = f"team-{name % 10},web-{name},deployment,web-{name}-598477ccb6-dtnns,app"
        usage = f"{a:.6f}," * 6 + f"{b * 1e9:.0f}," * 7 + f"{a * 30:.2f}," * 3 + f"{b * 9000:.2f}"
        yield f"{at:%Y-%m-%d %H:%M:%S} +0000 UTC,{names},{usage}\n"


def measure(path):
    """Wall seconds, CPU seconds and peak MiB. A small launcher keeps this process's size out of the peak."""
    launcher = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, SCRIPT, "--from", path, "-o", "json"]
    began = time.perf_counter()
    cpu, peak = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()
    return (
        time.perf_counter() - began,
        float(cpu),
        int(peak) / (1024**2 if sys.platform == "darwin" else 1024),
    )


def main(rows=2_000_000):
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print(f"{'format':<14}{'rows':>11}{'wall s':>8}{'CPU s':>8}{'MiB':>7}")
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "usage.csv"
        for write in (plain, nvidia_smi, spreadsheet, cost_operator):
            costs = []
            for count in (rows // 4, rows):
                with path.open("w", newline="") as file:
                    file.writelines(write(count))
                wall, cpu, mib = measure(path)
                costs.append(cpu / count)
                print(f"{write.__name__:<14}{count:>11,}{wall:>8.1f}{cpu:>8.1f}{mib:>7.0f}", flush=True)
            if cpu > MOST_SECONDS or mib > MOST_MIB or costs[1] / costs[0] > MOST_GROWTH:
                missed.append(write.__name__)
    if missed:
        sys.exit(f"Over {MOST_SECONDS} s or {MOST_MIB} MiB, or not linear: {', '.join(missed)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
