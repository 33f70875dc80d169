"""How long the dashboard's pages take to appear in Chromium, with 5,000 synthetic workloads.

    python -m benchmarks.dashboard [--workloads 5000] [--runs 3]

A page is reached by a link, by its address (which loads Streamlit again), or on a first visit with an
empty browser cache. Each figure is the median of the runs. Linux only.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from models.backtest.results import Backtest
from models.costs.totals import add_totals, totals_of
from models.plan import Plan
from models.report import NamespaceSummary, Period, Report
from recommender.dashboard_process.demo_store import fill_demo_store
from recommender.store.documents import DocumentStore
from tests.dashboards.clients import Dashboard, chromium
from tests.servers.command import Command

# For each page: its address, and what is on the screen once it has appeared, charts included.
PAGES = {
    "Overview": ("", ".st-key-page- .vega-embed svg.marks"),
    "Workloads": ("workloads", ".st-key-page-workloads .rows"),
    "One workload": ("workload?ns=ml0&name=embedder", ".st-key-page-workload .mark-area"),
    "Idle GPUs": ("idle", ".st-key-page-idle .rows"),
    "MIG plan": ("plan", ".st-key-page-plan .card"),
    "Changes": ("changes", ".st-key-page-changes .rs"),
    "Health": ("health", ".st-key-page-health .checks"),
}
APPEARED = "([shown, count]) => document.querySelectorAll(shown).length >= count"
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
    entries = tuple(copies(report.recommendations, workloads))
    times = workloads // len(report.recommendations)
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
    nodes = copies(plan.nodes, len(plan.nodes) * times, "name")
    moves = copies(plan.moves, len(plan.moves) * times)
    store.save(plan.model_copy(update={"nodes": tuple(nodes), "moves": tuple(moves)}), now)
    store.save(backtest.model_copy(update={"workloads": tuple(copies(backtest.workloads, workloads))}), now)


class Stopwatch:
    """Seconds on the clock, and of CPU in the server and the browser, which a busy machine distorts less."""

    def __init__(self, dashboard, browser):
        task = Path(f"/proc/{dashboard.process.pid}/task/{dashboard.process.pid}")
        self.server = Path("/proc", (task / "children").read_text().strip())
        self.session = browser.new_browser_cdp_session()

    def cpu_seconds(self):
        ticks = sum(map(int, (self.server / "stat").read_text().split()[13:15]))
        processes = self.session.send("SystemInfo.getProcessInfo")["processInfo"]
        return {"server": ticks / os.sysconf("SC_CLK_TCK")} | {
            each["id"]: each["cpuTime"] for each in processes
        }

    def peak_mib(self):
        return int(re.search(r"VmHWM:\s*(\d+)", (self.server / "status").read_text())[1]) // 1024

    def time(self, tab, go, shown):
        before, start = self.cpu_seconds(), time.perf_counter()
        go()
        count = 4 if shown.endswith(".mark-area") else 1
        tab.wait_for_function(APPEARED, arg=[shown, count], polling=20, timeout=60_000)
        clock = time.perf_counter() - start
        spent = {name: value - before.get(name, 0) for name, value in self.cpu_seconds().items()}
        return clock, sum(spent.values()), spent["server"]


def measure(dashboard, browser, runs):
    """For each way of arriving and each page: a row of the stopwatch's figures for each run."""
    watch, found = Stopwatch(dashboard, browser), defaultdict(list)
    for _ in range(runs):
        with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
            tab = context.new_page()

            def load(address, shown, tab=tab):
                return watch.time(
                    tab, lambda: tab.goto(f"{dashboard.url}/{address}", wait_until="commit"), shown
                )

            found["first visit", "Overview"].append(load(*PAGES["Overview"]))
            for title in (*list(PAGES)[1:], "Overview"):
                address, shown = PAGES[title]
                found["link", title].append(watch.time(tab, partial(tab.evaluate, CLICK, address), shown))
            for title, page in PAGES.items():
                tab.goto("about:blank")
                found["address", title].append(load(*page))
    return found, watch.peak_mib()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=5000, help="0 for the demo as it is")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        store = Path(folder, "store")
        fill_demo_store(store, datetime.now(UTC))
        if arguments.workloads:
            enlarge(store, arguments.workloads)
        with Dashboard(Command(Path(folder)), "--store", store) as dashboard:
            found, peak_mib = measure(dashboard, browser, arguments.runs)
    print(f"{f'Median seconds of {arguments.runs}':28}{'clock':>8}{'all CPU':>10}{'server CPU':>12}")
    for (way, title), rows in found.items():
        clock, cpu, server = (statistics.median(column) for column in zip(*rows, strict=True))
        print(f"{way:13}{title:15}{clock:8.2f}{cpu:10.2f}{server:12.2f}")
    print(
        f"Server's peak memory {peak_mib} MiB; {os.cpu_count()} cores; load average {os.getloadavg()[0]:.1f}"
    )


if __name__ == "__main__":
    main()
