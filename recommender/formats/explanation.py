"""How each number of an entry came about, from the report alone."""

from collections.abc import Iterable, Iterator, Sequence

from models.quantities import MIB, describe_bytes
from models.report import TERM_DAYS, Recommendation, Report
from models.reporting.priorities import has_ended
from models.sizes import MODEL_NAMES, ModelName
from recommender.formats import summaries, words
from recommender.formats.blocks import Code, Item, Section, Table, to_terminal
from recommender.formats.entry_rows import (
    LABELS,
    changed_gpu,
    facts,
    resource_rows,
    resources_block,
    used_bytes,
    used_cores,
)
from recommender.formats.terminal import Page

_BY_MODEL = ("", "Cost", "Performance")
_LATEST = "latest {} (metrics.k8s.io)"


def explain_all(report: Report, entries: Sequence[Recommendation], encoding: str = "utf-8") -> str:
    """Explains each entry. What they share, such as the window and the queries, is said once."""
    namespaces = dict.fromkeys(entry.namespace for entry in entries)
    heading = summaries.heading_lines(report.model_copy(update={"recommendations": tuple(entries)}))
    general = (each for each in summaries.data_findings(report) if each.namespace in (None, *namespaces))
    document = [
        Section("", heading),
        *(section for entry in entries for section in _sections(report, entry)),
        Section("About the report", summaries.finding_items(general)),
        *(_queries(report, namespace) for namespace in namespaces),
    ]
    return to_terminal(document, Page(encoding))


def _sections(report: Report, entry: Recommendation) -> list[Section]:
    rows = [(row.label, row.now, row.cost, row.performance) for row in resource_rows(entry)]
    sizes = Table(("request/limit", "Now", "Cost", "Performance"), rows, capitals=True)
    terms = [
        (
            f"{term}, {words.counted(TERM_DAYS[term], 'day')}",
            words.size(each.cost),
            words.size(each.performance),
        )
        for term, each in entry.terms.items()
    ]
    advised = entry.performance != entry.current and not has_ended(entry, report)
    to_paste = resources_block(entry) if advised else []
    configs = [Code(option.config.splitlines()) for option in entry.alternatives if option.config]
    risks = [Item(risk, model) for model in MODEL_NAMES if (risk := words.main_risk(entry, model))]
    return [
        Section(f"== {words.full_name(entry)} ({facts(entry)})", [sizes, *risks]),
        measured(entry),
        *steps(entry),
        Section("Findings", [Item(finding.message, finding.code) for finding in entry.findings]),
        savings(report, entry),
        Section("Alternatives", [Item(option.message, option.type) for option in entry.alternatives]),
        Section("Config for the device plugin, if its nodes are time-sliced", configs),
        Section("By term", [Table(_BY_MODEL, terms, capitals=True)]),
        Section("To paste, by the performance model", [Code(to_paste)]),
    ]


def steps(entry: Recommendation) -> Iterator[Section]:
    """Gives each resource's steps: those that both models begin with, each model's own, then the rest."""
    for resource, label in LABELS.items():
        own = [step for step in entry.steps if step.resource == resource]
        split = next((index for index, step in enumerate(own) if step.model), len(own))
        by_model = (
            Section(f"{model or 'both'}:", [Item(step.text) for step in own[split:] if step.model == model])
            for model in (*MODEL_NAMES, None)
        )
        yield Section(f"Steps for {label}", [*(Item(step.text) for step in own[:split]), *by_model])


def measured(entry: Recommendation) -> Section:
    return Section("Measured", [Table((), list(_measured_rows(entry)))])


def _known(templates: Sequence[str], values: Iterable[str]) -> str:
    parts = zip(templates, values, strict=True)
    return ", ".join(template.format(value) for template, value in parts if value) or "not measured"


def _measured_rows(entry: Recommendation) -> Iterator[tuple[str, str]]:
    seen, reading = entry.observed, entry.observed.reading
    pods = words.counted(seen.pods, "pod")
    runs = f" in {words.counted(seen.runs, 'run')}" if seen.runs else ""
    now = (
        f", {entry.placement.replicas} of them now" if 0 < (entry.placement.replicas or 0) < seen.pods else ""
    )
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
        of = " of the device held at the time" if changed_gpu(entry) else ""
        labels = ("mean {}", "peak {}" + of, "memory peak {} MiB", "telemetry for {} of the time")
        yield "GPU", _known(labels, (mean, peak, mib, coverage))
    cpu = (seen.cpu_mean_cores, seen.cpu_peak_cores, reading.cpu_cores if reading else None)
    yield "CPU", _known(("mean {}", "peak {}", _LATEST), map(used_cores, cpu))
    memory = (seen.memory_peak_bytes, seen.rss_peak_bytes, reading.memory_bytes if reading else None)
    yield "memory", _known(("working-set peak {}", "RSS peak {}", _LATEST), map(used_bytes, memory))


def savings(report: Report, entry: Recommendation) -> Section:
    cost, performance = (_outcome_cells(report, entry, model) for model in MODEL_NAMES)
    rows = [(row, cost[row] or "-", performance[row] or "-") for row in cost if cost[row] or performance[row]]
    spend = _spend(report, entry) if entry.observed.held_hours else ""
    title = "Cost and savings, over the hours that it was on a node"
    return Section(title, [spend, Table(_BY_MODEL, rows, capitals=True)])


def _spend(report: Report, entry: Recommendation) -> str:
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
    moved, need = entry.size(model).gpu != entry.current.gpu, outcome.gpu_need
    needs = f"{describe_bytes(need.memory_mib * MIB)}, {words.percent(need.compute_share)}" if need else ""
    return {
        "GPU need": f"{needs} of a card" if needs else "",
        "run time": words.slowdown(outcome.slowdown) if outcome.slowdown and moved else "",
        "cost per run": "{:.0%} to {:.0%} of today's".format(*outcome.run_cost) if outcome.run_cost else "",
        "GPU-hours saved": words.hours(outcome.gpu_hours_saved) if moved else "",
        "money saved": words.money(outcome.money_saved, report.prices) if changed else "",
        "admission": words.AVAILABILITY[outcome.availability] if changed else "",
    }


def _queries(report: Report, namespace: str) -> Section:
    """Lists the queries unwrapped, so that each can be pasted into Prometheus or Grafana."""
    queries = [query for item in report.namespaces if item.namespace == namespace for query in item.queries]
    if queries:
        return Section(f"Queries used for {namespace}", [Code(queries)])
    origin = {"demo": "the demo needs no Prometheus", "files": "the usage is from files"}
    reason = origin.get(report.source, "the report holds none for this namespace")
    return Section("", [f"Queries used: none; {reason}."])
