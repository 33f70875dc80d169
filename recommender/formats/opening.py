"""How a report opens: cards held and cards that can be freed, what is at risk, and what to do first."""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from models.devices.catalog import load_catalog
from models.findings import FindingCode
from models.report import Recommendation, Report
from models.reporting.cards import Cards, accepted_hours, count_cards
from models.sizes import Gpu, ModelName
from recommender.formats import html_figures as figures
from recommender.formats import status_words, words

_MODEL: ModelName = "performance"
_MOST_RISKS, _MOST_STEPS = 3, 5
_REPORT = "report.json"
_APPLY = f"recommend apply --report {_REPORT}"
_PLAN = f"recommend plan --report {_REPORT}"


class NextStep(NamedTuple):
    text: str
    command: str


class Opening(NamedTuple):
    cards: list[str]
    sections: list[tuple[str, list[NextStep]]]
    closing: list[str]


def opening_of(report: Report) -> Opening:
    risks = figures.at_risk(report)
    useful = (
        entry
        for entry in report.recommendations
        if gain_of(entry) > (0, 0) and not figures.has_ended(entry, report)
    )
    more = f" (the first {_MOST_RISKS} of {len(risks)})" if len(risks) > _MOST_RISKS else ""
    sections = [
        (f"At risk{more}", [_risk(entry, report) for entry in risks[:_MOST_RISKS]]),
        ("Do this first", _steps(useful, report)),
    ]
    uses_file = any(_REPORT in action.command for _, actions in sections for action in actions)
    return Opening(
        _card_lines(count_cards(report, _MODEL, load_catalog())),
        [(title, actions) for title, actions in sections if actions],
        [f"To make {_REPORT}, run this with `-o json > {_REPORT}`. `apply` needs --yes to act."] * uses_file,
    )


def _steps(entries: Iterable[Recommendation], report: Report) -> list[NextStep]:
    """The biggest gains. All that the same plan serves share one step."""
    steps: list[NextStep] = []
    served: dict[str, list[float]] = defaultdict(list)  # by a plan's command, the GPU-hours of each entry
    for entry in sorted(entries, key=gain_of, reverse=True):
        step = _step(entry, report)
        if step.command not in served:
            steps.append(step)
        if step.command.startswith(_PLAN):
            served[step.command].append(gain_of(entry)[0])
    return [_with_others(step, served[step.command][1:]) for step in steps[:_MOST_STEPS]]


def _with_others(step: NextStep, hours: list[float]) -> NextStep:
    more = f" The same plan serves {len(hours):,} more ({words.hours(sum(hours))} GPU-hours)."
    return step._replace(text=step.text + more) if hours else step


def _card_lines(cards: Cards) -> list[str]:
    if not cards.held:
        return []
    ways = {
        "by stopping what is idle": cards.idle,
        "by resizing": cards.resizing,
        "by alternatives": cards.alternatives,
    }
    parts = ", ".join(
        f"{figures.card_count(amount)} {way}" for way, amount in ways.items() if abs(amount) >= 0.05
    )
    freed = (
        f"Can be freed: {figures.card_count(cards.can_be_freed)} ({parts})."
        if cards.can_be_freed >= 0.05
        else "This advice frees none."
    )
    unknown = f" Not counted: {words.counted(cards.uncounted, 'container')} with an unknown share." * bool(
        cards.uncounted
    )
    return [f"Cards held: {figures.card_count(cards.held)}. {freed}{unknown}"]


def gain_of(entry: Recommendation) -> tuple[float, float]:
    """GPU-hours, then money. An idle model server frees only what an alternative of its own does."""
    waits = entry.has(FindingCode.GPU_IDLE) and entry.model_server
    hours = 0 if waits else figures.recoverable(entry, _MODEL) or 0
    return max(hours, accepted_hours(entry)), 0 if waits else figures.money_recoverable(entry, _MODEL) or 0


def _name(entry: Recommendation) -> str:
    return f"{entry.namespace} {words.workload(entry)}"


def explain_command(entry: Recommendation, report: Report) -> str:
    source = {"demo": "--demo", "files": "--from FILE"}.get(
        report.source, f"-n {shlex.quote(entry.namespace)}"
    )
    return f"recommend explain {'NAME' if entry.name.startswith('-') else shlex.quote(entry.name)} {source}"


def _risk(entry: Recommendation, report: Report) -> NextStep:
    if harm := next((change for change in reversed(entry.changes) if change.needs_restoring), None):
        text = f"{_name(entry)}: regressed; it had {words.size(harm.before)}. {status_words.why(harm)}"
        return NextStep(text, harm.restore_command or explain_command(entry, report))
    return NextStep(f"{_name(entry)}: {figures.risk_of(entry)}.", explain_command(entry, report))


def _step(entry: Recommendation, report: Report) -> NextStep:
    hours, money = gain_of(entry)
    gain = f"{words.hours(hours)} GPU-hours" if hours else words.money(money, report.prices)
    advised, availability = entry.size(_MODEL), entry.outcome(_MODEL).availability
    if entry.stop_at:  # a command to stop it now would cut short the time that its owner was given
        what = f"warned; `reclaim` stops it after {words.moment(entry.stop_at)} UTC"
        command = explain_command(entry, report)
    elif entry.should_stop:
        what, command = "stop it if its owner agrees", entry.stop_command or explain_command(entry, report)
    elif hours and hours == accepted_hours(entry):
        best = max(entry.alternatives, key=lambda option: option.gpu_hours_saved or 0)
        how = _PLAN if _is_new_slice(best.gpu, report) else _change(entry, report)
        what, command = f"weigh the alternative {best.type}", f"{how} --accept {best.type}"
    elif entry.has(FindingCode.GPU_IDLE):
        what, command = "restart it without its idle GPU", explain_command(entry, report)
    else:
        moves = advised.gpu != entry.current.gpu
        what = (
            f"{words.gpu(entry.current.gpu)} -> {words.gpu(advised.gpu)}" if moves else "less CPU or memory"
        )
        command = _change(entry, report)
        if availability in ("repartition", "blocked"):
            what += f", {words.AVAILABILITY[availability]}"
            command = _PLAN if availability == "repartition" else explain_command(entry, report)
    doubt = ", low confidence" * (entry.confidence == "low" and not entry.should_stop)
    if doubt and command.startswith(_APPLY):  # which would refuse it
        command = explain_command(entry, report)
    return NextStep(f"{_name(entry)}: {what} ({gain}{doubt}).", command)


def _is_new_slice(gpu: Gpu | None, report: Report) -> bool:
    """Whether the nodes are known, and none offers it."""
    if not (gpu and gpu.profile and report.nodes):
        return False
    return not any(node.gpus.get(gpu.resource) for node in report.nodes)


def _change(entry: Recommendation, report: Report) -> str:
    """`apply` for a live service; `patch` for what only its next manifest can change."""
    if report.source == "files" or entry.target is None or entry.lifecycle != "service" or entry.claim:
        like = f" --like={shlex.quote(entry.name)}" if report.source == "files" else ""
        return f"recommend patch --report {_REPORT} -f MANIFEST{like}"
    return f"{_APPLY} {shlex.quote(f'{entry.namespace}/{entry.kind}/{entry.name}')}"
