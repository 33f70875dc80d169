"""A back-test as a table for the terminal, as Markdown or as CSV."""

import textwrap
from collections.abc import Iterator, Sequence

from models.backtest.results import RULE_TITLES, Backtest, RunScore, Score
from models.findings import Finding
from models.kube.job_identity import ENOUGH_RUNS
from models.sizes import MODEL_NAMES
from recommender.formats import words
from recommender.formats.csv_rows import Cell, write_csv
from recommender.formats.markdown import escape, markdown_table
from recommender.formats.render import render_value
from recommender.formats.terminal import printable

_WIDTH = 80
_MOST_OVERRUNS_NAMED = 10
_CSV_FIELDS = {
    "cpu": ("workloads", "cores", "unmet_share"),
    "memory": ("workloads", "gib", "overruns"),
    "gpu": ("workloads", "cards", "below_seen_peak", "overruns"),
}

Rows = list[list[str]]


def render_backtest(result: Backtest, output: str) -> str:
    if output in ("json", "yaml"):
        return render_value(result, output)
    if output == "csv":
        rows = [
            {
                "rule": rule,
                **_cells(score),
                "source": result.source,
                **_run_cells(result.run_totals.get(rule)),
            }
            for rule, score in result.totals.items()
        ]
        return write_csv(list(rows[0]), rows)
    paragraph, table = (escape, _markdown_table) if output == "markdown" else (_wrapped, _plain_table)
    parts = [paragraph(text) for text in dict.fromkeys(map(_noted, result.findings))]
    parts += [paragraph(_summary(result)), table(_score_rows(result))]
    parts.append(paragraph(" ".join(_legend(result))))
    if result.by_confidence:
        parts.append(table(_confidence_rows(result)))
    parts += map(paragraph, _overrun_names(result))
    if result.run_totals:
        parts += [paragraph(_run_summary(result)), table(_run_rows(result))]
    return "\n\n".join(parts) + "\n"


def _cells(score: Score) -> dict[str, Cell]:
    return {
        f"{resource}_{name}": getattr(getattr(score, resource), name, None)
        for resource, names in _CSV_FIELDS.items()
        for name in names
    }


def _run_cells(score: RunScore | None) -> dict[str, Cell]:
    return {f"batch_{name}": value for name, value in score or ()}


def _noted(finding: Finding) -> str:
    return f"In {finding.namespace}: {finding.message}" if finding.namespace else finding.message


def _summary(result: Backtest) -> str:
    left_out = "; ".join(f"{count:,} with {reason}" for reason, count in result.left_out.items())
    summary = f"Back-test of {words.counted(len(result.workloads), 'workload')}. {result.split}"
    return f"{summary} Left out: {left_out}." if left_out else summary


def _score_rows(result: Backtest) -> Rows:
    ours = result.totals["cost"]
    rows = [["Rule"]]
    rows[0] += ["Cores", "Unmet"] if ours.cpu else []
    rows[0] += ["GiB", "Over"] if ours.memory else []
    rows[0] += ["Cards", "Below peak", "GPU over"] if ours.gpu else []
    for rule, score in result.totals.items():
        row = [RULE_TITLES[rule]]
        if cpu := score.cpu:
            row += [_amount(cpu.cores), f"{cpu.unmet_share:.2%}"]
        if memory := score.memory:
            row += [_amount(memory.gib), f"{memory.overruns:,}"]
        if gpu := score.gpu:
            row += [_amount(gpu.cards), f"{gpu.below_seen_peak:,}", f"{gpu.overruns:,}"]
        rows.append(row + ["-"] * (len(rows[0]) - len(row)))
    return rows


def _amount(value: float) -> str:
    return f"{value:,.1f}" if value >= 10 else f"{value:.3f}"


def _legend(result: Backtest) -> Iterator[str]:
    ours = result.totals["cost"]
    if ours.cpu:
        yield "Unmet: CPU demand above the request, as a share of all demand."
    if ours.memory:
        yield f"Over: workloads, of {ours.memory.workloads:,}, whose memory passed the limit."
    if ours.gpu:
        yield f"Below peak: workloads, of {ours.gpu.workloads:,}, given less GPU memory than they had used."
        yield "GPU over: those that later used more than they were given. KRR and VPA do not size GPUs."
    yield "Amounts are for one replica of each workload."
    yield "The peers' rows restate their rules; their programs were not run."
    if ours.cpu and result.source != "files":
        yield "Each 15 minutes has only a mean and a peak here, so Unmet is a lower bound."


def _confidence_rows(result: Backtest) -> Rows:
    rows = [["Confidence", "Workloads", *(f"{RULE_TITLES[model]} overrun" for model in MODEL_NAMES)]]
    for level in result.by_confidence:
        counts = (level.overruns[model] for model in MODEL_NAMES)
        shares = (f"{count:,} ({count / level.workloads:.0%})" for count in counts)
        rows.append([level.confidence, f"{level.workloads:,}", *shares])
    return rows


def _run_summary(result: Backtest) -> str:
    sized, runs = result.run_totals["cost"].runs, sum(trial.runs for trial in result.run_by_run)
    return (
        f"Batch work, run by run: {sized:,} of the {runs:,} runs of "
        f"{words.counted(len(result.run_by_run), 'workload')}, each sized on the {ENOUGH_RUNS} or more "
        "that had finished before it began. A killed run is charged twice."
    )


def _run_rows(result: Backtest) -> Rows:
    rows = [["Rule", "Killed", "GiB-hours", "Saved"]]
    for rule, score in result.run_totals.items():
        saved = f"{1 - score.gib_hours / score.requested_gib_hours:.1%}" if score.requested_gib_hours else "-"
        killed = f"{score.killed:,} ({score.killed / score.runs:.2%})"
        rows.append([RULE_TITLES[rule], killed, _amount(score.gib_hours), saved])
    return rows


def _overrun_names(result: Backtest) -> Iterator[str]:
    overrun = [trial for trial in result.workloads if trial.scores["performance"].overrun]
    names = [f"{trial.namespace}/{trial.name}" for trial in overrun[:_MOST_OVERRUNS_NAMED]]
    if names:
        more = f" and {len(overrun) - len(names):,} more" if len(overrun) > len(names) else ""
        yield f"Overrun under Performance: {', '.join(names)}{more}. -o json has every workload."


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, break_on_hyphens=False, break_long_words=False)


def _plain_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        rest = (cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))
        return "  ".join((row[0].ljust(widths[0]), *rest))

    return "\n".join(map(line, rows))


def _markdown_table(rows: Rows) -> str:
    return "\n".join(markdown_table(rows[0], rows[1:]))
