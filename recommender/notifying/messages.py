"""What each owner is told: the few workloads that matter, in words that a researcher would read."""

import heapq
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime

from models.findings import FindingCode
from models.kube.kinds import find_kind, load_kinds
from models.kube.owners import undo_command
from models.quantities import GIB
from models.report import IdleObject, Recommendation, Report
from models.reporting.priorities import gain_of, has_ended, risk_of
from models.usage.buckets import HOUR_SECONDS
from models.wording import length, moment
from recommender.formats import summaries, words
from recommender.formats.entry_rows import needs_reading, resource_rows, resources_block
from recommender.formats.remedies import snooze_command
from recommender.formats.terminal import printable
from recommender.store.sent_notices import notice_key, stop_key

_MOST_ADVICE = 3  # workloads in one message, beside stops and regressions
_MOST_NOTICES = 10  # so that a message stays well within Slack's and Teams' limits
_LONGEST_TEXT = 600
_LEAST_GPU_HOURS = 1.0
_RISKS_OF_LESS_MEMORY = (FindingCode.NO_START_OBSERVED, FindingCode.SHARED_MEMORY)
# A mention, a tag or a link in a chat program: `<!channel>`, `@all`, `[text](url)`, `https://`, `www.`.
_ACTIVE = {"<": "(", "@": "(at)", "](": "] (", "://": ": //", "www.": "www(.)"}
_ACTIVE_PATTERN = re.compile("|".join(map(re.escape, _ACTIVE)), re.IGNORECASE)


@dataclass(frozen=True)
class Notice:
    """One thing to say about one workload. Notices with the same key say the same thing."""

    key: str
    lines: tuple[str, ...]
    annotating_restarts: str | None = None
    """The workload's kind, where any annotation replaces its pods."""


@dataclass(frozen=True)
class Message:
    namespace: str
    owner: str | None
    notices: tuple[Notice, ...]

    @property
    def title(self) -> str:
        count = len(self.notices)
        return as_text(f"gpu-rightsizer: {words.counted(count, 'workload')} to look at in {self.namespace}")

    def body(self, report: Report, today: date) -> str:
        whom = f"For {self.owner}, about" if self.owner else "About"
        period = f", from {words.period(report.window)}" if report.window else ""
        paragraphs = [
            [summaries.SYNTHETIC] if report.source == "demo" else [],
            [as_text(f"{whom} the namespace {self.namespace}{period}.")],
            *(notice.lines for notice in self.notices),
            [
                *self._snoozes(today),
                as_text(f"For the reasons behind a figure: recommend explain NAME -n {self.namespace}"),
            ],
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def _snoozes(self, today: date) -> Iterator[str]:
        """Yields how to snooze the workloads of this message without restarting any."""
        kinds = {notice.annotating_restarts for notice in self.notices}
        if None in kinds:
            yield "To snooze a workload, which also cancels a stop:"
            yield as_text(f"  {snooze_command(self.namespace, ['KIND', 'NAME'], today)}")
        if restarting := sorted(filter(None, kinds)):
            yield f"Annotating any {' or '.join(restarting)} restarts it, so snooze its namespace instead:"
            yield as_text(f"  {snooze_command(self.namespace, ['namespace', self.namespace], today)}")


def as_text(line: str) -> str:
    """Makes one line of it, in which nothing that a user wrote can mention, link or start a header."""
    return _ACTIVE_PATTERN.sub(lambda found: _ACTIVE[found[0].lower()], printable(line)[:_LONGEST_TEXT])


def messages_of(
    report: Report, namespaces: Sequence[str], already_sent: Container[str], ever_sent: Container[str] = ()
) -> list[Message]:
    """Makes one message for each namespace and owner that has something new to hear.

    Nothing about a stop is said twice, since its grace period runs from the delivery.
    """
    by_owner: dict[tuple[str, str | None], list[Recommendation]] = defaultdict(list)
    stops: dict[tuple[str, str | None], list[Notice]] = defaultdict(list)
    for entry in report.recommendations:
        if namespaces and entry.namespace not in namespaces:
            continue
        if entry.reclaimed_at and entry.current.gpu and entry.target:
            stops[entry.namespace, entry.owner].append(_stopped(entry, entry.reclaimed_at))
        elif entry.has(FindingCode.IGNORED) or has_ended(entry, report):
            continue
        elif not entry.stop_at:
            by_owner[entry.namespace, entry.owner].append(entry)
        for warned in entry.idle_objects if entry.current.gpu else ():
            if warned.stop_at:
                stops[entry.namespace, warned.owner].append(_stop(entry, warned, warned.stop_at))
    messages = []
    for namespace, owner in stops | by_owner:
        unheard = (stop for stop in stops[namespace, owner] if stop.key not in ever_sent)
        notices = (*unheard, *_notices(by_owner[namespace, owner]))
        new = {notice.key: notice for notice in notices if notice.key not in already_sent}
        if new:
            messages.append(Message(namespace, owner, tuple(new.values())[:_MOST_NOTICES]))
    return messages


def _notices(entries: Sequence[Recommendation]) -> Iterator[Notice]:
    """Lists regressions, and then the few workloads with the most to gain.

    Those few are chosen before sent notices are dropped, or each run would go on to the next few.
    """
    yield from (_regression(entry) for entry in entries if entry.has(FindingCode.REGRESSED))
    worth = (entry for entry in entries if not entry.has(FindingCode.REGRESSED) and _matters(entry))
    for entry in heapq.nlargest(
        _MOST_ADVICE, worth, key=lambda entry: (bool(risk_of(entry)), gain_of(entry))
    ):
        yield _advice(entry)


def _stop(entry: Recommendation, warned: IdleObject, stop_at: datetime) -> Notice:
    """Warns of the stop of one object by its own name, also where it is one run of a pool."""
    idle = f"Its GPU has been idle for {length(warned.unused_hours * HOUR_SECONDS)}."
    texts = [
        *([idle] if warned.unused_hours else []),
        f"It will be stopped, no sooner than {moment(stop_at)} UTC, unless it is used again.",
        "Nothing is deleted, but unsaved state is lost"
        + (", and its pods will start from the beginning." if entry.lifecycle == "batch" else "."),
        f"To start it again afterwards: {undo_command(entry.namespace, entry.kind, warned.name)}",
    ]
    itself = entry.model_copy(update={"name": warned.name, "pool": None})
    return _notice(stop_key(entry.namespace, entry.kind, warned.name, stop_at), itself, texts)


def _stopped(entry: Recommendation, stopped_at: datetime) -> Notice:
    texts = [
        f"It was stopped at {moment(stopped_at)} UTC, since it was not used. Nothing was deleted.",
        f"To start it again: {undo_command(entry.namespace, entry.kind, entry.name)}",
    ]
    return _notice(_key(entry, "stopped", stopped_at), entry, texts)


def _regression(entry: Recommendation) -> Notice:
    """Tells of a regression, with the size as lines to paste: the owner has no report to give to `patch`."""
    texts = ["It got worse after its size was changed."]
    for said in _said(entry, FindingCode.REGRESSED):  # a command gets a line of its own, so it is not cut
        texts += filter(None, re.split(r" (?=`)|(?<=`)\. ?", said))
    if entry.performance != entry.current and (block := resources_block(entry)):
        texts += ["Or set this in its manifest:", *(f"  {line}" for line in block)]
    return _notice(_key(entry, "regressed", entry.current), entry, texts)


def _matters(entry: Recommendation) -> bool:
    """Tells whether it is idle or failing, has GPU time to free, or can halve its CPU or memory."""
    if entry.has(FindingCode.GPU_IDLE) or risk_of(entry) or gain_of(entry)[0] >= _LEAST_GPU_HOURS:
        return True
    now, then = entry.current, entry.performance
    amounts = ((now.reserved_cores, then.reserved_cores, 1), (now.reserved_bytes, then.reserved_bytes, GIB))
    return any(old and new and old - new >= max(new, least) for old, new, least in amounts)


def _advice(entry: Recommendation) -> Notice:
    """Advises a size. The key leaves out CPU and memory, whose amounts drift from report to report."""
    used = "; ".join(f"{row.label} {row.peak}" for row in resource_rows(entry))
    texts = [f"It asks for {words.size(entry.current)}. At its peak it used: {used}."]
    risk, idle = risk_of(entry), entry.has(FindingCode.GPU_IDLE)
    texts += (finding.message for finding in entry.findings if needs_reading(entry, finding))
    said = " ".join(texts)
    texts += (
        option.message
        for option in entry.alternatives
        if option.gpu_hours_saved and option.message not in said
    )
    block = resources_block(entry) if entry.performance != entry.current and not idle else []
    if block:
        hours = entry.outcome("performance").gpu_hours_saved or 0
        frees = f", and would have freed {words.hours(hours)} GPU-hours" if hours > 0 else ""
        texts.append(f"This would do ({entry.confidence} confidence){frees}:")
        texts += (f"  {line}" for line in block)
        texts += _said(entry, *_RISKS_OF_LESS_MEMORY)
        if entry.outcome("performance").availability in ("repartition", "blocked"):
            texts.append("The cluster cannot run that size yet: ask an admin before you change it.")
    return _notice(_key(entry, "advice", risk, idle, entry.performance.gpu), entry, texts)


def _key(entry: Recommendation, *facts: object) -> str:
    return notice_key(*entry.key, entry.owner, *facts)


def _said(entry: Recommendation, *codes: str) -> list[str]:
    return [finding.message for finding in entry.findings if finding.code in codes]


def _notice(key: str, entry: Recommendation, texts: Sequence[str]) -> Notice:
    lines = as_text(words.workload(entry)), *(as_text(f"  {text}") for text in texts)
    kind = find_kind(load_kinds(), entry.kind, entry.api_group)
    return Notice(key, lines, kind.kind if kind and kind.copies_annotations else None)
