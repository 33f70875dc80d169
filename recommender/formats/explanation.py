"""How each number of an entry came about, from the report alone."""

from collections.abc import Iterable, Iterator, Sequence

from models.quantities import MIB, describe_bytes
from models.report import TERM_DAYS, Outcome, Recommendation, Report, Step
from models.sizes import MODEL_NAMES, ModelName
from recommender.formats import summaries, words
from recommender.formats.entry_rows import LABELS, facts, resource_rows, used_bytes, used_cores
from recommender.formats.layout import Page
from recommender.formats.resources_block import resources_block

_LATEST = "latest {} (metrics.k8s.io)"


def explain(report: Report, entry: Recommendation) -> str:
    return explain_all(report, [entry])


def explain_all(report: Report, entries: Sequence[Recommendation], encoding: str = "utf-8") -> str:
    """The explanation of each entry. What they share, such as the window and the queries, is said once."""
    page = Page(encoding)
    namespaces = dict.fromkeys(entry.namespace for entry in entries)
    heading = summaries.heading_lines(report.model_copy(update={"recommendations": tuple(entries)}))
    blocks = [[line for text in heading for line in page.wrap(text)]]
    for entry in entries:
        blocks += _blocks(report, entry, page)
    general = (finding for finding in report.findings if finding.namespace in (None, *namespaces))
    findings = summaries.report_findings(report.model_copy(update={"findings": tuple(general)}))
    blocks.append(_listed("About the report", [f"{item.code}: {item.message}" for item, _ in findings], page))
    blocks += (_queries(report, namespace, page) for namespace in namespaces)
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _blocks(report: Report, entry: Recommendation, page: Page) -> Iterator[list[str]]:
    yield page.wrap(f"{entry.namespace} {words.workload(entry)} ({facts(entry)})", "== ")
    sizes = [(row.label, row.now, row.cost, row.performance) for row in resource_rows(entry)]
    yield page.grid([("request/limit", "NOW", "COST", "PERFORMANCE"), *sizes], 2)
    yield ["Measured", *page.grid(list(measured_rows(entry)), 2)]
    for resource, label in LABELS.items():
        yield _steps(label, [step for step in entry.steps if step.resource == resource], page)
    yield _listed("Findings", [f"{item.code}: {item.message}" for item in entry.findings], page)
    yield _outcomes(report, entry, page)
    yield _listed("Alternatives", [f"{other.type}: {other.message}" for other in entry.alternatives], page)
    terms = [
        (
            f"{term}, {words.counted(TERM_DAYS[term], 'day')}",
            *map(words.size, (sizes.cost, sizes.performance)),
        )
        for term, sizes in entry.terms.items()
    ]
    yield ["By term", *page.grid([("", "COST", "PERFORMANCE"), *terms], 2)] if terms else []
    block = resources_block(entry) if entry.performance != entry.current else []
    yield ["To paste, by the performance model", *(f"  {line}" for line in block)] if block else []


def step_groups(steps: Sequence[Step]) -> dict[str, list[str]]:
    """Each model's steps together, between the shared ones before them (untitled) and after (`both`)."""
    first = next((index for index, step in enumerate(steps) if step.model), len(steps))
    groups = {"": [step.text for step in steps[:first]]} | {
        model or "both": [step.text for step in steps[first:] if step.model == model]
        for model in (*MODEL_NAMES, None)
    }
    return {whose: texts for whose, texts in groups.items() if texts}


def _steps(label: str, steps: Sequence[Step], page: Page) -> list[str]:
    lines = []
    for whose, texts in step_groups(steps).items():
        lines += [f"  {whose}:"] if whose else []
        lines += (line for text in texts for line in page.wrap(text, "    - " if whose else "  - "))
    return [f"Steps for {label}", *lines] if lines else []


def _listed(title: str, items: Sequence[str], page: Page) -> list[str]:
    return [title, *(line for item in items for line in page.wrap(item, "  - "))] if items else []


def _known(templates: Sequence[str], values: Iterable[str]) -> str:
    parts = zip(templates, values, strict=True)
    return ", ".join(template.format(value) for template, value in parts if value) or "not measured"


def measured_rows(entry: Recommendation) -> Iterator[tuple[str, str]]:
    seen, reading = entry.observed, entry.observed.reading
    pods = words.counted(seen.pods, "pod")
    runs = f" in {words.counted(seen.runs, 'run')}" if seen.runs else ""
    now = f", {entry.placement.replicas} of them now" * (0 < (entry.placement.replicas or 0) < seen.pods)
    start = "a start was seen" if seen.start_seen else "no start was seen"
    running = f"{words.hours(seen.running_hours)} hours over {pods}{runs}{now}; {start}"
    yield "running", running if seen.running_hours else "not seen running in the window"
    if seen.waiting_hours:
        yield "waiting", f"{words.hours(seen.waiting_hours)} hours on a node, without running"
    if entry.current.gpu:
        mean, peak, coverage = (
            "" if share is None else words.percent(share)
            for share in (seen.gpu_mean_share, seen.gpu_peak_share, seen.gpu_coverage)
        )
        mib = "" if seen.gpu_memory_peak_mib is None else f"{seen.gpu_memory_peak_mib:,.0f}"
        labels = ("mean {}", "peak {}", "memory peak {} MiB", "telemetry for {} of the time")
        yield "GPU", _known(labels, (mean, peak, mib, coverage))
    cpu = (seen.cpu_mean_cores, seen.cpu_peak_cores, reading.cpu_cores if reading else None)
    yield "CPU", _known(("mean {}", "peak {}", _LATEST), map(used_cores, cpu))
    memory = (seen.memory_peak_bytes, seen.rss_peak_bytes, reading.memory_bytes if reading else None)
    yield "memory", _known(("working-set peak {}", "RSS peak {}", _LATEST), map(used_bytes, memory))


def outcome_rows(report: Report, entry: Recommendation) -> list[tuple[str, str, str]]:
    """Each row has its title, the cost model's cell and the performance model's."""
    cost, performance = (_outcome_cells(report, entry, model) for model in MODEL_NAMES)
    return [(row, cost[row] or "-", performance[row] or "-") for row in cost if cost[row] or performance[row]]


def _outcomes(report: Report, entry: Recommendation, page: Page) -> list[str]:
    rows = outcome_rows(report, entry)
    lines = page.wrap(spend_text(report, entry), "  ") if entry.observed.held_hours else []
    lines += page.grid([("", "COST", "PERFORMANCE"), *rows], 2) if rows else []
    return ["Cost and savings, over the hours that it was on a node", *lines] if lines else []


def spend_text(report: Report, entry: Recommendation) -> str:
    spend, prices, sentences = entry.spend, report.prices, []
    if entry.current.gpu and spend.gpu_hours_held is None:
        sentences.append("Its share of a card is unknown, and so are its GPU-hours.")
    elif spend.gpu_hours_held is not None:
        cards = spend.gpu_hours_held / entry.observed.held_hours
        used = (
            "" if spend.gpu_hours_used is None else f", of which it used {words.hours(spend.gpu_hours_used)}"
        )
        sentences.append(
            f"{words.hours(entry.observed.held_hours)} hours x {cards:.3g} of a card is "
            f"{words.hours(spend.gpu_hours_held)} GPU-hours{used}."
        )
    if spend.money is None or prices is None:
        sentences.append("Its cost is unknown.")
    else:
        rate = words.money(spend.money / entry.observed.held_hours, prices)
        sentences.append(
            f"At {rate} an hour ({prices.source}, {prices.date}) it cost {words.money(spend.money, prices)}."
        )
    if spend.gpu_hours_idle:
        money = f" and {words.money(spend.money_idle, prices)}" if spend.money_idle else ""
        sentences.append(
            f"{'Stopped' if entry.should_stop else 'Without its GPU'} while idle, it would have saved "
            f"{words.hours(spend.gpu_hours_idle)} GPU-hours{money}."
        )
    return " ".join(sentences)


def _outcome_cells(report: Report, entry: Recommendation, model: ModelName) -> dict[str, str]:
    outcome, changed = entry.outcome(model), entry.size(model) != entry.current
    moved = entry.size(model).gpu != entry.current.gpu
    return {
        "GPU need": _need(outcome),
        "run time": words.slowdown(outcome.slowdown) if outcome.slowdown and moved else "",
        "cost per run": "{:.0%} to {:.0%} of today's".format(*outcome.run_cost) if outcome.run_cost else "",
        "GPU-hours saved": words.hours(outcome.gpu_hours_saved) if moved else "",
        "money saved": words.money(outcome.money_saved, report.prices) if changed else "",
        "admission": words.AVAILABILITY[outcome.availability] if changed else "",
    }


def _need(outcome: Outcome) -> str:
    if (need := outcome.gpu_need) is None:
        return ""
    return f"{describe_bytes(need.memory_mib * MIB)}, {words.percent(need.compute_share)} of a card"


def _queries(report: Report, namespace: str, page: Page) -> list[str]:
    """Never wrapped, so that each can be pasted into Prometheus or Grafana."""
    queries = [query for item in report.namespaces if item.namespace == namespace for query in item.queries]
    if queries:
        return [*page.wrap(f"Queries used for {namespace}"), *(f"  {page.safe(query)}" for query in queries)]
    origin = {"demo": "the demo needs no Prometheus", "files": "the usage is from files"}
    return [f"Queries used: none; {origin.get(report.source, 'the report holds none for this namespace')}."]
