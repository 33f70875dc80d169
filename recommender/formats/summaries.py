"""What a whole report comes to, in words and rows that every format for people shares."""

from models.findings import Finding, FindingCode
from models.report import NamespaceSummary, Recommendation, Report, Savings, span_of
from models.sizes import MODEL_NAMES
from recommender.formats import words

SYNTHETIC = "SYNTHETIC DATA: this is the built-in demo cluster, and nothing here was measured."
# True of most entries, and rarely a reason to act. JSON, YAML, CSV and `explain` keep them.
QUIET_CODES = frozenset({FindingCode.QOS_CHANGES, FindingCode.SLICE_LATENCY})
_NAMESPACES_NAMED = 5
_SHORTER_BY_SECONDS = 3600  # runs are only known to the nearest 15 minutes


def title(report: Report) -> str:
    names = [summary.namespace for summary in report.namespaces]
    names = names or sorted({entry.namespace for entry in report.recommendations})
    where = (
        ", ".join(names) if 0 < len(names) <= _NAMESPACES_NAMED else words.counted(len(names), "namespace")
    )
    return f"{words.counted(len(report.recommendations), 'container')} in {where}"


def heading_lines(report: Report) -> list[str]:
    """Where the data is from, and the time that it really covers."""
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
    elif (
        report.window.end - report.window.start - (seen.end - seen.start)
    ).total_seconds() > _SHORTER_BY_SECONDS:
        lines.append(f"Usage covers only {words.period(seen)}")
    return lines


def spend_line(report: Report) -> str:
    """`Held 7,469 GPU-hours and used 1,358. ...`, with what those figures leave out."""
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


def totals_rows(report: Report) -> list[tuple[str, str, str]]:
    """A label, then the figure for the cost and for the performance model. Rows of zeros are left out."""
    savings = [report.totals.savings.get(model, Savings()) for model in MODEL_NAMES]
    spend, rows = report.totals.spend, []
    parts = {
        "  available now": [saving.gpu_hours_now for saving in savings],
        "  after repartitioning": [saving.gpu_hours_after_repartitioning for saving in savings],
        "  blocked by a quota, limit or node": [blocked(saving) for saving in savings],
        "  not checked against nodes or queues": [saving.gpu_hours_unchecked for saving in savings],
    }
    if spend.gpu_hours_used is not None or any(saving.gpu_hours for saving in savings):
        rows.append(["GPU-hours saved by resizing", *(words.hours(saving.gpu_hours) for saving in savings)])
        rows += [[label, *map(words.hours, hours)] for label, hours in parts.items() if any(hours)]
    if spend.gpu_hours_idle:
        rows.append(["GPU-hours freed by releasing idle GPUs", *[words.hours(spend.gpu_hours_idle)] * 2])
    if any(accepted := [saving.gpu_hours_by_alternatives for saving in savings]):
        rows.append(["More GPU-hours with --accept", *map(words.hours, accepted)])
    if any(saving.money for saving in savings):
        rows.append(
            ["Money saved by resizing", *(words.money(saving.money, report.prices) for saving in savings)]
        )
    if spend.money_idle:
        rows.append(
            ["Money saved by releasing idle GPUs", *[words.money(spend.money_idle, report.prices)] * 2]
        )
    return [(label, cost, performance) for label, cost, performance in rows]


def blocked(savings: Savings) -> float:
    rest = savings.gpu_hours_now + savings.gpu_hours_after_repartitioning + savings.gpu_hours_unchecked
    return round(savings.gpu_hours - rest, 2)


def suggestions(summary: NamespaceSummary) -> list[tuple[str, str]]:
    """A label and its text, for each kind of default that the namespace has a suggestion for."""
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
    """The findings of an entry that are worth a line in the table, Markdown, HTML and the dashboard."""
    return [finding for finding in entry.findings if finding.code not in QUIET_CODES]


def listed_codes(entry: Recommendation) -> list[str]:
    return list(dict.fromkeys(finding.code for finding in listed_findings(entry)))


def report_findings(report: Report) -> list[tuple[Finding, str]]:
    """Each finding once, with where it holds: ` (in ml0, ml1)`, or nothing. The heading labels the demo."""
    places: dict[tuple[str, str], tuple[Finding, list[str]]] = {}
    for finding in report.findings:
        if not (finding.code == FindingCode.SYNTHETIC_DATA and report.source == "demo"):
            namespaces = places.setdefault((finding.code, finding.message), (finding, []))[1]
            namespaces += [finding.namespace] if finding.namespace else []
    return [(finding, f" (in {', '.join(names)})" if names else "") for finding, names in places.values()]
