"""CPU time to appraise and render synthetic advice: python -m benchmarks.costs"""

import random
import subprocess
import sys
import time

from models.costs.evaluation import CostEvaluator
from models.costs.prices import built_in_prices
from models.costs.totals import add_totals
from models.devices.nvidia import WHOLE_GPU
from models.kube.admission import Constraints
from models.report import GpuNeed, Outcome, Period, Report
from models.usage.buckets import Window
from models.usage.workloads import Snapshot, Workload
from recommender.formats.render import render
from tests.models.costs.advice import END, OPTIONS, WHOLE, at, entry, mig, node, ran, size

HOURS = 360
FORMATS = ("table", "json", "yaml", "csv", "markdown")
IMPORTS = """
import time, models.sizing.workload
start = time.process_time()
import collectors.documents, models.costs.evaluation, recommender.formats.render, recommender.formats.table
collectors.documents.load_prices(None)
print(time.process_time() - start)
"""
RULES = Constraints(
    resource_quotas=({"metadata": {"name": "q"}, "spec": {"hard": {"cpu": "500", "limits.memory": "2Ti"}}},),
    limit_ranges=(
        {"metadata": {"name": "l"}, "spec": {"limits": [{"type": "Pod", "max": {"memory": "64Gi"}}]}},
    ),
)


def make_nodes(count):
    return tuple(
        node(
            {"nvidia.com/mig-1g.5gb": 28} if index % 4 == 0 else {WHOLE_GPU: 4},
            name=f"n{index}",
            gib=256 + index,
            labels={"kubernetes.io/hostname": f"n{index}", "pool": str(index % 10)},
        )
        for index in range(count)
    )


def make_entry(dice, namespace, name, nodes):
    selector = dice.choice(
        [{}, {"pool": str(dice.randrange(10))}, {"kubernetes.io/hostname": dice.choice(nodes).name}]
    )
    need = Outcome(gpu_need=GpuNeed(memory_mib=4000, compute_share=0.1))
    cost, performance = (
        size(dice.randint(1, 9), dice.randint(1, 40), mig(each)) for each in ("1g.5gb", "2g.10gb")
    )
    fields = {
        "performance": performance,
        "outcomes": {"performance": need},
        "where": {"node_selector": selector},
    }
    return entry(size(4, 16, WHOLE), cost, namespace=namespace, name=name, hours=HOURS, **fields)


def measure(entries, namespaces, node_count):
    dice, nodes, pods = random.Random(1), make_nodes(node_count), (ran(HOURS, HOURS),)
    inputs = []
    for space in map(str, range(namespaces)):
        advice = [make_entry(dice, space, f"w{index}", nodes) for index in range(entries // namespaces)]
        workloads = tuple(Workload(each.key, each.current, pods) for each in advice)
        inputs.append((Snapshot(space, Window(END - HOURS * 3600, END), workloads, nodes, RULES), advice))
    prices, start = built_in_prices(), time.process_time()
    evaluator = CostEvaluator(OPTIONS, prices)
    results = [evaluator.evaluate(*each) for each in inputs]
    seconds = [time.process_time() - start]
    report = Report(
        recommendations=tuple(each for done, _ in results for each in done),
        namespaces=tuple(summary for _, summary in results),
        totals=add_totals(summary.totals for _, summary in results),
        prices=prices.about,
        window=Period(start=at(HOURS), end=at(0)),
    )
    for output in FORMATS:
        start = time.process_time()
        render(report, output)
        seconds.append(time.process_time() - start)
    return seconds


def main():
    print("| Entries | Nodes | Appraise |", " | ".join(FORMATS), "|")
    for entries, namespaces, nodes in ((100, 1, 20), (1000, 20, 100), (10_000, 200, 1000)):
        cells = (f"{each * 1000:,.0f} ms" for each in measure(entries, namespaces, nodes))
        print(f"| {entries:,} | {nodes:,} |", " | ".join(cells), "|")
    imports = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True, check=True)
    print(f"Imports and the price file, beyond those of sizing: {float(imports.stdout) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
