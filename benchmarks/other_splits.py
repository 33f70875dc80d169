"""The back-test on other weeks and halves than the published ones, as ratios to the peers' results.

    python -m benchmarks.other_splits ../shared/data

docs/evidence.md credits the traces.
"""

import sys
from dataclasses import replace
from pathlib import Path

from models.backtest.splitting import Split
from models.backtest.trials import backtest
from models.sizing.policy import Options
from models.usage.buckets import DAY_SECONDS, HOUR_SECONDS, Window
from recommender.settings import Settings
from recommender.sources.files import collect_files


def snapshot_of(path):
    (snapshot,) = collect_files(Settings(files=(path,)), whole=True).snapshots
    return snapshot


def cpu_and_memory(snapshot, options):
    for skipped in (0, 3, 6, 9):
        window = Window(snapshot.window.start + skipped * DAY_SECONDS, snapshot.window.end)
        totals = backtest([replace(snapshot, window=window)], options).totals
        cost, performance = totals["cost"], totals["performance"]
        krr, kruize, vpa = totals["krr"], totals["kruize-performance"], totals["vpa"]
        print(
            f"From day {skipped}: cost CPU {cost.cpu.cores / krr.cpu.cores:.3f} of KRR's cores, "
            f"unmet {cost.cpu.unmet_share:.2%} (VPA {vpa.cpu.unmet_share:.2%}); "
            f"performance CPU {performance.cpu.cores / kruize.cpu.cores:.3f} of Kruize's, "
            f"unmet {performance.cpu.unmet_share:.2%} ({kruize.cpu.unmet_share:.2%}); "
            f"cost memory {cost.memory.gib / krr.memory.gib:.3f} of KRR's, "
            f"over {cost.memory.overruns} ({krr.memory.overruns})"
        )


def gpu(snapshot, options):
    cases = {f"First {hours} h": (snapshot, Split(hours * HOUR_SECONDS)) for hours in (9, 14)}
    for offset in (0, 1):
        half = replace(snapshot, workloads=snapshot.workloads[offset::2])
        cases[f"Every other pod, from pod {offset + 1}"] = (half, Split())
    for title, (chosen, split) in cases.items():
        totals = backtest([chosen], options, split).totals
        kruize = totals["kruize-performance"].gpu
        ours = (
            f"{name} {totals[name].gpu.cards / kruize.cards:.3f} of Kruize's cards, "
            f"over {totals[name].gpu.overruns}, below a seen peak {totals[name].gpu.below_seen_peak}"
            for name in ("cost", "performance")
        )
        print(f"{title}: {'; '.join(ours)} (Kruize over {kruize.overruns})")


def main(folder):
    options = Options()
    cpu_and_memory(snapshot_of(folder / "bitbrains-cpu-memory.csv.gz"), options)
    gpu(snapshot_of(folder / "alibaba-genai-gpu.csv.gz"), options)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/data"))
