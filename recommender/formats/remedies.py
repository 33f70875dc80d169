"""What to do about an entry, and the command for it. Every format, message and page takes them from here."""

import shlex
from collections.abc import Sequence
from datetime import date, datetime, timedelta

from models.findings import FindingCode
from models.kube.kinds import Kind
from models.kube.opt_outs import IGNORE_UNTIL_ANNOTATION, STOP_IDLE_AFTER_ANNOTATION
from models.report import Recommendation, Report
from models.reporting.priorities import FirstStep, better_alternative
from models.sizes import ModelName
from models.wording import length, moment
from recommender.formats import words

REPORT_FILE = "report.json"
RECLAIM_NOTE = f"`reclaim` warns owners, then stops what has opted in with {STOP_IDLE_AFTER_ANNOTATION}."
SNOOZE = timedelta(days=30)


def explain_command(entry: Recommendation, report: Report) -> str:
    source = {"demo": "--demo", "files": "--from FILE"}.get(
        report.source, f"-n {shlex.quote(entry.namespace)}"
    )
    return f"recommend explain {'NAME' if entry.name.startswith('-') else shlex.quote(entry.name)} {source}"


def snooze_command(namespace: str, objects: Sequence[str], today: date, length: timedelta = SNOOZE) -> str:
    annotation = f"{IGNORE_UNTIL_ANNOTATION}={today + length}"
    return shlex.join(["kubectl", "-n", namespace, "annotate", *objects, annotation, "--overwrite"])


def snooze_of(entry: Recommendation, kind: Kind | None, today: date) -> str | None:
    """Gives the command that keeps `reclaim` off an idle entry, unless annotating it would restart it."""
    if not (kind and entry.should_stop and entry.idle_objects) or kind.copies_annotations:
        return None
    resource = f"{kind.resource}.{kind.group}".rstrip(".")
    return snooze_command(entry.namespace, [f"{resource}/{each.name}" for each in entry.idle_objects], today)


def stop_time(stop_at: datetime, now: datetime | None) -> str:
    """Says when `reclaim` may stop a workload, or that the time has passed."""
    return f"{'stop overdue since' if now and stop_at < now else 'stops after'} {moment(stop_at)} UTC"


def what_to_do(entry: Recommendation, model: ModelName, now: datetime | None) -> str:
    if entry.should_stop:
        idle = f"idle for {length(hours * 3600)}" if (hours := entry.observed.gpu_idle_hours) else "idle"
        then = f"warned, {stop_time(entry.stop_at, now)}" if entry.stop_at else "stop it if its owner agrees"
        return f"{idle}; {then}"
    advised, availability = entry.size(model).gpu, entry.outcome(model).availability
    if option := better_alternative(entry, model):
        what, risk = f"weigh the alternative {option.type}", words.slower_requests(option.request_slowdown)
    elif entry.has(FindingCode.GPU_IDLE):
        return "let it sleep or share a card" if entry.waits_for_work else "restart it without its idle GPU"
    else:
        moves, risk = advised != entry.current.gpu, words.main_risk(entry, model)
        what = f"{words.gpu(entry.current.gpu)} -> {words.gpu(advised)}" if moves else "less CPU or memory"
        what += f", {words.AVAILABILITY[availability]}" if availability in ("repartition", "blocked") else ""
    return what + (", low confidence" if entry.confidence == "low" else "") + (f"; {risk}" if risk else "")


def command_for(step: FirstStep, report: Report, model: ModelName) -> str:
    """Gives a step's command: `explain`, where nothing else can take the step or `apply` would refuse it."""
    entry, source = step.entries[0], f"--report {REPORT_FILE}"
    option, explain = better_alternative(entry, model), explain_command(entry, report)
    choices = (" --model cost" if model == "cost" else "") + (
        f" --accept {option.accepted_as}" if option else ""
    )
    if step.shared:
        return f"recommend {step.shared} {source}{choices if step.shared == 'plan' else ''}"
    if entry.should_stop:  # a stop now would cut short the time that a warned owner was given
        return explain if entry.stop_at else entry.stop_command or explain
    if not option and (entry.has(FindingCode.GPU_IDLE) or entry.outcome(model).availability == "blocked"):
        return explain
    if report.source == "files" or entry.target is None or entry.lifecycle != "service" or entry.claim:
        like = f" --like={shlex.quote(entry.name)}" if report.source == "files" else ""
        return f"recommend patch {source} -f MANIFEST{like}{choices}"
    if entry.is_doubtful:
        return explain
    return f"recommend apply {source} {shlex.quote(f'{entry.namespace}/{entry.kind}/{entry.name}')}{choices}"
