"""What `plan` and `status` cost on a large cluster. Each must stay within 10 CPU-seconds and 1 GiB.

    python -m benchmarks.large_cluster [NODES [ENTRIES]]

The cluster is synthetic. Every card is held by a workload of its own, each with an entry in the ledger. The
other entries are jobs that wait.
"""

import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.planning import bulk
from models.capacity.reasons import WaitExplainer
from models.kube.waits import Waiting
from models.ledger import Account, LedgerEntry
from models.report import NamespaceSummary
from models.reporting.summing import with_totals
from models.size_changes import Baseline
from recommender.store.documents import DocumentStore
from recommender.store.ledger import save_ledger
from tests.models.planning import fleets
from tests.servers.command import SCRIPT, Command

RUNS, MOST_SECONDS, MOST_MIB = 3, 10, 1024


def write_cluster(folder, nodes, entries):
    rng, start, end = random.Random(1), fleets.at(0), fleets.at(fleets.HOURS)
    report = fleets.fleet(rng, nodes, replicas=(1,), counts=(1,), filled=(8,), jobs=0)
    running = report.recommendations
    jobs = [fleets.job(f"job-{n}", None, namespace=f"team-{n % 40}") for n in range(entries - len(running))]
    explainer, waits = WaitExplainer(report.nodes, fleets.CATALOG), []
    for job in jobs:
        cards = rng.choice([1, 1, 1, 2, 8])
        asks = {
            "resource": "nvidia.com/gpu",
            "count": cards,
            "devices_per_pod": cards,
            "cpu_cores": 4 * cards,
        }
        waits.append(explainer.explained(Waiting(**job.key._asdict(), **asks, since=start)))
    names = sorted({entry.namespace for entry in running})
    accounts = [
        Account(
            namespace=name,
            since=start,
            until=end,
            entries=[saved(each) for each in running if each.namespace == name],
        )
        for name in names
    ]
    padding = bulk(Command(folder))
    parts = {
        "recommendations": tuple(each.model_copy(update=padding) for each in (*running, *jobs)),
        "namespaces": tuple(NamespaceSummary(namespace=name) for name in names),
        "waiting": tuple(waits),
        "ledger": tuple(accounts),
    }
    report = with_totals(report.model_copy(update=parts), fleets.CATALOG)
    (folder / "report.json").write_text(report.model_dump_json(indent=2))
    DocumentStore(folder / "store").save(report, end)
    save_ledger(folder / "store", report)
    print(f"{nodes} nodes, {len(report.recommendations)} entries, of which {len(waits)} wait")


def saved(entry):
    times = {"at": fleets.at(0), "settled_until": fleets.at(fleets.HOURS)}
    figures = {"baseline": Baseline(size=entry.current), "cards_freed": 1, "gpu_hours": 300}
    return LedgerEntry(action="resize", **entry.key._asdict(), **times, **figures)


def cost_of(folder, arguments):
    """The CPU-seconds and the peak MiB of one command."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([SCRIPT, *arguments.split()], cwd=folder, env={"HOME": str(folder)}, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(nodes=1000, entries=10_000):
    with tempfile.TemporaryDirectory() as name:
        folder, over = Path(name), False
        # In a process of its own, or the commands would inherit its peak of memory.
        writer = multiprocessing.Process(target=write_cluster, args=(folder, int(nodes), int(entries)))
        writer.start()
        writer.join()
        for arguments in (
            "plan --report report.json -o json",
            "plan --report report.json --accept stop-idle -o json",
            "status --report report.json -o json",
            "status --store store --by team",
        ):
            seconds, mib = min(cost_of(folder, arguments) for _ in range(RUNS))
            over |= seconds > MOST_SECONDS or mib > MOST_MIB
            print(f"{arguments:<56}{seconds:5.1f} CPU s {mib:6.0f} MiB", flush=True)
    sys.exit("Over the limit." if over else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
