"""How long `recommend plan` takes, start-up and files included, and how close to the bound it comes.

    python -m benchmarks.planning [NODES]

The clusters are synthetic. "Bound" is the fewest cards for the same slices with no other constraint.
By default there are 1,000 nodes of 8 cards, and each time is the best of three runs. Planning takes longer
where workloads do not fit.
"""

import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from scipy.optimize import LinearConstraint, milp

from models.plan import Plan
from models.report import Report
from tests.models.planning import fleets
from tests.servers.command import Command

RUNS = 3
CASES = {
    "varied: jobs, replicas, selectors, anti-affinity": {},
    "full: one workload on each card": {"replicas": (1,), "counts": (1,), "filled": (8,), "jobs": 0},
}


def bulk(command):
    """The steps, terms and findings of a real entry, so that the file is as large as a real report."""
    entries = Report.model_validate(command("--demo", "-n", "ml0", "-o", "json").json).recommendations
    typical = sorted(
        (each for each in entries if each.current.gpu), key=lambda each: len(each.model_dump_json())
    )
    fields = ("steps", "terms", "findings", "observed", "spend", "outcomes", "alternatives")
    return {field: getattr(typical[len(typical) // 2], field) for field in fields}


def timed(command, path):
    """The plan, and the best wall and CPU time of a few runs."""
    times = []
    for _ in range(RUNS):
        start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        result = command("plan", "--report", path, "-o", "json")
        times.append(
            (time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)
        )
    return Plan.model_validate(result.json), *np.min(times, axis=0)


def bound(report):
    running = defaultdict(lambda: np.zeros(fleets.HOURS + 1))
    for entry in report.recommendations:
        for run in entry.runs:
            first, last = (
                int((time - fleets.START).total_seconds() // 3600) for time in (run.start, run.end)
            )
            running[entry.gpu_model, entry.performance.gpu.profile][first:last] += entry.performance.gpu.count
    cards = sum(sum(each.gpus.values()) for node in report.nodes for each in node.occupants if not each.pod)
    for model in {model for model, _ in running}:
        peaks = {profile: pods.max() for (own, profile), pods in running.items() if own == model}
        cards += peaks.pop(None, 0)
        matrix = [[Counter(layout)[profile] for layout in fleets.legal_layouts(model)] for profile in peaks]
        ones = np.ones(len(matrix[0]))
        cards += milp(ones, constraints=LinearConstraint(matrix, list(peaks.values())), integrality=ones).fun
    return round(cards)


def main(nodes=1000):
    with tempfile.TemporaryDirectory() as name:
        command, path = Command(Path(name)), Path(name) / "report.json"
        padding = bulk(command)
        for case, options in CASES.items():
            report = fleets.fleet(random.Random(1), int(nodes), **options)
            entries = tuple(each.model_copy(update=padding) for each in report.recommendations)
            path.write_text(report.model_copy(update={"recommendations": entries}).model_dump_json(indent=2))
            plan, wall, cpu = timed(command, path)
            figures = {
                "nodes": len(report.nodes),
                "workloads": len(entries),
                "report MiB": round(path.stat().st_size / 2**20),
                "wall s": round(wall, 2),
                "CPU s": round(cpu, 2),
                "cards in use": plan.gpus_before,
                "after the plan": plan.gpus_after,
                "at the peak": plan.gpus_at_peak,
                "bound": bound(report),
                "nodes changed": len(plan.order),
                "do not fit": sum(finding.code == "does-not-fit" for finding in plan.findings),
            }
            path.write_text(fleets.carried_out(report, plan).model_dump_json())
            figures["changed by a second plan"] = len(
                command("plan", "--report", path, "-o", "json").json["order"]
            )
            print(case, json.dumps(figures), sep="\n  ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
