"""A back-test as a table for the terminal, as Markdown or as CSV."""

from collections.abc import Iterator

from models.backtest.results import RULE_TITLES, Backtest, Rule
from models.kube.job_identity import ENOUGH_RUNS
from models.sizes import MODEL_NAMES
from models.wording import counted, listed
from recommender.formats.blocks import Block, Section, Table, to_markdown, to_terminal
from recommender.formats.csv_rows import Cell, write_csv
from recommender.formats.render import render_value
from recommender.formats.terminal import Page

_WIDTH = 80
_MOST_OVERRUNS_NAMED = 10
_CSV_FIELDS = {
    "cpu": ("workloads", "cores", "unmet_share"),
    "memory": ("workloads", "gib", "overruns"),
    "gpu": ("workloads", "cards", "below_seen_peak", "overruns"),
}


def render_backtest(result: Backtest, output: str) -> str:
    if output in ("json", "yaml"):
        return render_value(result, output)
    if output == "csv":
        rows = [_csv_row(result, rule) for rule in result.totals]
        return write_csv(list(rows[0]), rows)
    document = [Section("", [block]) for block in _blocks(result)]
    return to_markdown("", document) if output == "markdown" else to_terminal(document, Page(width=_WIDTH))


def _csv_row(result: Backtest, rule: Rule) -> dict[str, Cell]:
    row: dict[str, Cell] = {"rule": rule}
    for resource, names in _CSV_FIELDS.items():
        score = getattr(result.totals[rule], resource)
        row |= {f"{resource}_{name}": getattr(score, name, None) for name in names}
    row["source"] = result.source
    return row | {f"batch_{name}": value for name, value in result.run_totals.get(rule) or ()}


def _blocks(result: Backtest) -> Iterator[Block]:
    yield from dict.fromkeys(
        f"In {finding.namespace}: {finding.message}" if finding.namespace else finding.message
        for finding in result.findings
    )
    yield from (_summary(result), _scores(result), " ".join(_legend(result)), _by_confidence(result))
    overrun = [trial for trial in result.workloads if trial.scores["performance"].overrun]
    if overrun:
        names = listed([f"{trial.namespace}/{trial.name}" for trial in overrun], _MOST_OVERRUNS_NAMED)
        yield f"Overrun under Performance: {names}. -o json has every workload."
    if any(score.moved for score in result.packing):
        yield from _packing(result)
    if result.run_totals:
        yield from (_run_summary(result), _run_scores(result))


def _summary(result: Backtest) -> str:
    left_out = "; ".join(f"{count:,} with {reason}" for reason, count in result.left_out.items())
    summary = f"Back-test of {counted(len(result.workloads), 'workload')}. {result.split}"
    return f"{summary} Left out: {left_out}." if left_out else summary


def _scores(result: Backtest) -> Table:
    ours, header, rows = result.totals["cost"], ["Rule"], []
    header += ["Cores", "Unmet"] if ours.cpu else []
    header += ["GiB", "Over"] if ours.memory else []
    header += ["Cards", "Below peak", "GPU over"] if ours.gpu else []
    for rule, score in result.totals.items():
        row = [RULE_TITLES[rule]]
        if cpu := score.cpu:
            row += [_amount(cpu.cores), f"{cpu.unmet_share:.2%}"]
        if memory := score.memory:
            row += [_amount(memory.gib), f"{memory.overruns:,}"]
        if gpu := score.gpu:
            row += [_amount(gpu.cards), f"{gpu.below_seen_peak:,}", f"{gpu.overruns:,}"]
        rows.append(row + ["-"] * (len(header) - len(row)))
    return Table(header, rows, numeric=True)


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


def _by_confidence(result: Backtest) -> Table:
    header = ["Confidence", "Workloads", *(f"{RULE_TITLES[model]} overrun" for model in MODEL_NAMES)]
    rows = []
    for level in result.by_confidence:
        counts = (level.overruns[model] for model in MODEL_NAMES)
        shares = (f"{count:,} ({count / level.workloads:.0%})" for count in counts)
        rows.append([level.confidence, f"{level.workloads:,}", *shares])
    return Table(header, rows, numeric=True)


def _packing(result: Backtest) -> Iterator[Block]:
    yield (
        f"Planned onto cards: {counted(result.packing[0].cards, 'service')} with one whole card each, all at "
        "once. Over: the moved pods that later used more GPU memory than they were given."
    )
    rows = [
        [
            f"{RULE_TITLES[score.model]}, {'MIG' if score.division == 'mig' else score.division}",
            f"{score.cards_freed:,}",
            f"{score.moved:,}",
            f"{score.overruns:,} ({score.overruns / (score.moved or 1):.0%})",
        ]
        for score in result.packing
    ]
    yield Table(("Plan", "Cards freed", "Pods moved", "Over"), rows, numeric=True)


def _run_summary(result: Backtest) -> str:
    sized, runs = result.run_totals["cost"].runs, sum(trial.runs for trial in result.run_by_run)
    return (
        f"Batch work, run by run: {sized:,} of the {runs:,} runs of "
        f"{counted(len(result.run_by_run), 'workload')}, each sized on the {ENOUGH_RUNS} or more "
        "that had finished before it began. A killed run is charged twice."
    )


def _run_scores(result: Backtest) -> Table:
    rows = []
    for rule, score in result.run_totals.items():
        saved = f"{1 - score.gib_hours / score.requested_gib_hours:.1%}" if score.requested_gib_hours else "-"
        killed = f"{score.killed:,} ({score.killed / score.runs:.2%})"
        rows.append([RULE_TITLES[rule], killed, _amount(score.gib_hours), saved])
    return Table(("Rule", "Killed", "GiB-hours", "Saved"), rows, numeric=True)
