"""What a whole report comes to, in words and rows that every format for people shares."""

from collections.abc import Iterable
from datetime import timedelta

from models.findings import Finding, FindingCode
from models.report import NamespaceSummary, Recommendation, Report, Savings, span_of
from models.sizes import MODEL_NAMES
from recommender.formats import words
from recommender.formats.blocks import Item, Table

SYNTHETIC = "SYNTHETIC DATA: this is the built-in demo cluster, and nothing here was measured."
# True of most entries, and rarely a reason to act. JSON, YAML, CSV and `explain` keep them.
QUIET_CODES = frozenset({FindingCode.QOS_CHANGES, FindingCode.SLICE_LATENCY})
_NAMESPACES_NAMED = 5
_SHORTER_BY = timedelta(hours=1)  # runs are only known to the nearest 15 minutes


def title(report: Report) -> str:
    names = [summary.namespace for summary in report.namespaces]
    names = names or sorted({entry.namespace for entry in report.recommendations})
    where = (
        ", ".join(names) if 0 < len(names) <= _NAMESPACES_NAMED else words.counted(len(names), "namespace")
    )
    return f"{words.counted(len(report.recommendations), 'container')} in {where}"


def heading_lines(report: Report) -> list[str]:
    """Says where the data is from, and what time it really covers."""
    lines = [SYNTHETIC] if report.source == "demo" else []
    if report.policy == "kruize":
        lines.append("Sized by Kruize's rules, for comparison only: `apply` refuses this report.")
    if report.shard:
        lines.append(f"Only shard {report.shard[0]}/{report.shard[1]}: `recommend merge` joins the others.")
    if report.window is None:
        return lines
    lines.append(f"Window: {words.period(report.window)}")
    seen = span_of(report.recommendations)
    if seen is None:
        lines.append("No running time was seen in it.")
    elif (report.window.end - report.window.start) - (seen.end - seen.start) > _SHORTER_BY:
        lines.append(f"Usage covers only {words.period(seen)}")
    return lines


def spend_line(report: Report) -> str:
    """Says how many GPU-hours were held and used, what they cost, and what those figures leave out."""
    spend, sentences = report.totals.spend, []
    ran = [entry for entry in report.recommendations if entry.observed.running_hours]
    holders = [entry.spend for entry in ran if entry.current.gpu]
    if spend.gpu_hours_held is not None and spend.gpu_hours_used is None:
        sentences.append(f"Held {words.hours(spend.gpu_hours_held)} GPU-hours; their use is unknown.")
    elif spend.gpu_hours_held is not None:
        unmeasured = sum(holder.gpu_hours_held or 0 for holder in holders if holder.gpu_hours_used is None)
        rest = f"; use is unknown for {words.hours(unmeasured)} of those held" if unmeasured else ""
        held, used = words.hours(spend.gpu_hours_held), words.hours(spend.gpu_hours_used)
        sentences.append(f"Held {held} GPU-hours and used {used}{rest}.")
    if unshared := sum(holder.gpu_hours_held is None for holder in holders):
        sentences.append(
            f"Not counted: {words.counted(unshared, 'container')} with an unknown share of a GPU."
        )
    if spend.money is not None and report.prices:
        unpriced = [entry for entry in ran if entry.spend.money is None]
        cards = sorted(
            {entry.gpu_model for entry in unpriced if entry.gpu_model and entry.spend.gpu_hours_held}
        )
        without = f", without {words.counted(len(unpriced), 'container')} of unknown cost" if unpriced else ""
        without += f", there being no price for {', '.join(cards)}" if cards else ""
        sentences.append(
            f"The bill comes to {words.money(spend.money, report.prices)}{without} "
            f"(prices: {report.prices.source}, {report.prices.date})."
        )
    elif ran:
        sentences.append("The cost is unknown: give your rates with --prices.")
    return " ".join(sentences)


def totals_table(report: Report, part_of: str) -> Table:
    """Gives each model's savings, without rows of zeros. `part_of` marks a row as part of the one above."""
    savings = [report.totals.savings.get(model, Savings()) for model in MODEL_NAMES]
    spend, rows = report.totals.spend, []
    if spend.gpu_hours_used is not None or any(saving.gpu_hours for saving in savings):
        rows.append(["GPU-hours saved by resizing", *(words.hours(saving.gpu_hours) for saving in savings)])
    hours: dict[str, list[float]] = {
        f"{part_of}available now": [saving.gpu_hours_now for saving in savings],
        f"{part_of}after repartitioning": [saving.gpu_hours_after_repartitioning for saving in savings],
        f"{part_of}blocked by a quota, limit or node": [blocked(saving) for saving in savings],
        f"{part_of}not checked against nodes or queues": [saving.gpu_hours_unchecked for saving in savings],
        "GPU-hours freed by releasing idle GPUs": [spend.gpu_hours_idle or 0] * 2,
        "More GPU-hours with --accept": [saving.gpu_hours_by_alternatives for saving in savings],
    }
    money = {
        "Money saved by resizing": [saving.money for saving in savings],
        "Money saved by releasing idle GPUs": [spend.money_idle] * 2,
    }
    rows += ([label, *map(words.hours, amounts)] for label, amounts in hours.items() if any(amounts))
    for label, amounts in money.items():
        if any(amounts):
            rows.append([label, *(words.money(amount, report.prices) for amount in amounts)])
    return Table(("Over the hours that they ran", "Cost", "Performance"), rows, numeric=True, capitals=True)


def blocked(savings: Savings) -> float:
    rest = savings.gpu_hours_now + savings.gpu_hours_after_repartitioning + savings.gpu_hours_unchecked
    return round(savings.gpu_hours - rest, 2)


def suggestions(summary: NamespaceSummary) -> list[tuple[str, str]]:
    """Gives a label and a text for each kind of default that the namespace has a suggestion for."""
    defaults = (
        f"{section} " + " ".join(f"{name}={amount}" for name, amount in values.items())
        for section, values in summary.limit_range.items()
    )
    rows = [
        ("ResourceQuota", " ".join(f"{name}={amount}" for name, amount in summary.resource_quota.items())),
        ("LimitRange", "; ".join(defaults)),
        ("Notebook sizes", "; ".join(map(words.size, summary.notebook_sizes))),
    ]
    return [(label, text) for label, text in rows if text]


def listed_findings(entry: Recommendation) -> list[Finding]:
    """Lists the findings of an entry that are worth a line in the table, Markdown, HTML and the dashboard."""
    return [finding for finding in entry.findings if finding.code not in QUIET_CODES]


def listed_codes(entry: Recommendation) -> list[str]:
    return list(dict.fromkeys(finding.code for finding in listed_findings(entry)))


def withholding(entry: Recommendation) -> list[Finding]:
    """Lists the findings because of which some resource gets no advice."""
    return [finding for finding in entry.findings if finding.keeps]


def data_findings(report: Report) -> list[Finding]:
    """Lists the findings on the whole report, without the one that the demo's heading already gives."""
    said = FindingCode.SYNTHETIC_DATA if report.source == "demo" else None
    return [finding for finding in report.findings if finding.code != said]


def finding_items(findings: Iterable[Finding], marker: str = "- ") -> list[Item]:
    """Gives each finding once, with the namespaces that have it."""
    places: dict[tuple[str, str], list[str]] = {}
    for finding in findings:
        places.setdefault((finding.code, finding.message), []).extend(filter(None, [finding.namespace]))
    return [
        Item(message, f"{code} (in {', '.join(names)})" if names else code, marker=marker)
        for (code, message), names in places.items()
    ]
