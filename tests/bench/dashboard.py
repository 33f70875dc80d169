"""How long the dashboard's pages take to appear in Chromium, with 5,000 synthetic workloads.

    python -m tests.bench.dashboard [--workloads 5000] [--runs 5]

The demo's own store is timed in the same run: the difference is what the size of the cluster costs.
"""

import argparse
import os
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from collectors.store.documents import DocumentStore
from models.backtest.results import Backtest
from models.costs.totals import add_totals, totals_of
from models.plan import Plan
from models.report import NamespaceSummary, Period, Report
from recommender.hosting.demo_store import fill_demo_store
from tests.dashboards.visiting import Dashboard, chromium
from tests.servers.command import Command

# For each page: its address, and what is on the screen once it has appeared, charts included.
PAGES = {
    "Overview": ("", ".st-key-page- .vega-embed svg.marks"),
    "Workloads": ("workloads", ".st-key-page-workloads .rows"),
    "One workload": ("workload?namespace=ml0&name=embedder", ".st-key-page-workload .mark-area >> nth=3"),
    "Idle GPUs": ("idle", ".st-key-page-idle .rows"),
    "MIG plan": ("plan", ".st-key-page-plan .card"),
    "Health": ("health", ".st-key-page-health .checks"),
}
CLICK = """address => {
    const link = document.querySelector('.brand').cloneNode();
    link.setAttribute('href', './' + address);
    document.querySelector('.top').append(link);
    link.click();
}"""


def copies(items, count, field="namespace"):
    """The originals, which have stored history, and then renamed copies of them."""
    for index in range(count):
        item, round_ = items[index % len(items)], index // len(items)
        yield item.model_copy(update={field: f"{getattr(item, field)}-{round_}"}) if round_ else item


def enlarge(path, workloads):
    store, now = DocumentStore(path), datetime.now(UTC)
    report, plan, backtest = (store.latest(shape) for shape in (Report, Plan, Backtest))
    entries, times = (
        tuple(copies(report.recommendations, workloads)),
        workloads // len(report.recommendations),
    )
    groups = {}
    for entry in entries:
        groups.setdefault(entry.namespace, []).append(entry)
    summaries = tuple(NamespaceSummary(namespace=name, totals=totals_of(own)) for name, own in groups.items())
    totals = add_totals(summary.totals for summary in summaries)
    large = report.model_copy(update={"recommendations": entries, "namespaces": summaries, "totals": totals})
    for days in (29, 0):
        start, end = (moment - timedelta(days=days) for moment in (report.window.start, report.window.end))
        store.save(
            large.model_copy(update={"window": Period(start=start, end=end)}), now - timedelta(days=days)
        )
    nodes, moves = (
        copies(plan.nodes, len(plan.nodes) * times, "name"),
        copies(plan.moves, len(plan.moves) * times),
    )
    store.save(plan.model_copy(update={"nodes": tuple(nodes), "moves": tuple(moves)}), now)
    store.save(backtest.model_copy(update={"workloads": tuple(copies(backtest.workloads, workloads))}), now)


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def measure(dashboard, browser, runs):
    """Medians by page: the server alone, a click, an address in a new tab, and that with nothing cached."""

    def arrive(tab, go, address, shown):
        go(address)
        tab.locator(shown).first.wait_for(state="attached", timeout=120_000)

    def open_anew(context, address, shown):
        tab = context.new_page()
        return tab, seconds(
            arrive, tab, lambda to: tab.goto(f"{dashboard.url}/{to}", wait_until="commit"), address, shown
        )

    found = {}
    for title, (address, shown) in PAGES.items():
        rows, other = [], PAGES["Idle GPUs" if title == "Health" else "Health"]
        for _ in range(runs):
            with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
                tab, cold = open_anew(context, address, shown)
                tab.close()
                tab, cached = open_anew(context, address, shown)
                clicks = [
                    seconds(arrive, tab, lambda to, tab=tab: tab.evaluate(CLICK, to), *page)
                    for page in (other, (address, shown))
                ]
            rows.append((seconds(dashboard.visit, address), clicks[1], cached, cold))
        found[title] = [statistics.median(column) for column in zip(*rows, strict=True)]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=5000)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        store, command, results = Path(folder, "store"), Command(Path(folder)), []
        fill_demo_store(store, datetime.now(UTC))
        for large in (False, True):
            if large:
                enlarge(store, arguments.workloads)
            with Dashboard(command, "--store", store) as dashboard:
                results.append(measure(dashboard, browser, arguments.runs))
    print(f"Median seconds of {arguments.runs}, with {arguments.workloads:,} workloads (and with the demo's)")
    print(f"{'':14}" + "".join(f"{name:>16}" for name in ("server", "click", "new tab", "empty cache")))
    for title in PAGES:
        pairs = zip(results[1][title], results[0][title], strict=True)
        print(f"{title:14}" + "".join(f"{f'{large:.2f} ({small:.2f})':>16}" for large, small in pairs))
    print(f"{os.cpu_count()} cores; load average {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
