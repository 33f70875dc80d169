"""What an owner is told of one workload, in words that fit what they can do."""

import heapq
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from models.automation import Automation
from models.capacity.cards import whole_cards
from models.findings import FindingCode
from models.kube.kinds import find_kind, load_kinds
from models.kube.kueue_stops import is_suspendable, requeue_command
from models.kube.owners import undo_command
from models.quantities import GIB
from models.report import IdleObject, Recommendation, StoppedObject
from models.reporting.priorities import gain_of, risk_of
from models.resize.advice import take_alternatives
from models.size_changes import SizeChange
from models.sizes import ModelName
from models.usage.buckets import HOUR_SECONDS
from models.wording import length, moment
from recommender.formats import words
from recommender.formats.entry_rows import needs_reading, resource_rows, resources_block
from recommender.formats.terminal import printable
from recommender.store.sent_notices import notice_key, stop_key

_MOST_ADVICE = 3  # workloads in one message, beside stops and regressions
_NEWS_FOR = timedelta(days=7)  # a change of ours is told of for so long, and no other size is advised
_LONGEST_TEXT = 600
_LEAST_GPU_HOURS = 1.0
_HUB_PAGE = "the hub's home page"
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
    on_hub: bool = False
    """It is of a hub's server, so it names no command."""


def as_text(line: str) -> str:
    """Makes one line of it, in which nothing that a user wrote can mention, link or start a header."""
    return _ACTIVE_PATTERN.sub(lambda found: _ACTIVE[found[0].lower()], printable(line)[:_LONGEST_TEXT])


def advice_notices(
    entries: Sequence[Recommendation], now: datetime | None, policy: Automation, model: ModelName
) -> Iterator[Notice]:
    """Lists regressions, and then the few workloads with the most to gain.

    Those few are chosen before sent notices are dropped, or each run would go on to the next few.
    """
    yield from (_regression(entry) for entry in entries if entry.has(FindingCode.REGRESSED))
    worth = (
        entry for entry in entries if not entry.has(FindingCode.REGRESSED) and _matters(entry, now, policy)
    )
    for entry in heapq.nlargest(
        _MOST_ADVICE, worth, key=lambda entry: (bool(risk_of(entry)), gain_of(entry))
    ):
        taken = take_alternatives(entry, policy.accept).entry
        if entry.is_hub_server:
            yield _advice_on_hub(entry)
        elif _moves_by_itself(taken, policy, model):
            yield _coming_move(taken, model)
        else:
            yield _advice(entry)


def stop_notice(entry: Recommendation, warned: IdleObject, stop_at: datetime) -> Notice:
    """Warns of the stop of one object by its own name, also where it is one run of a pool."""
    idle = f"Its GPU has been idle for {length(warned.unused_hours * HOUR_SECONDS)}."
    texts = [
        *([idle] if warned.unused_hours else []),
        f"It will be stopped, no sooner than {moment(stop_at)} UTC, unless it is used again.",
        ("The files in your storage are kept" if entry.is_hub_server else "Nothing is deleted")
        + ", but unsaved state is lost"
        + (", and its pods will start from the beginning." if entry.lifecycle == "batch" else "."),
        *(["Its snooze ends too far ahead to hold off a stop."] if entry.has(FindingCode.IGNORED) else []),
        *(["To keep it, open it and run a cell."] if entry.is_hub_server else []),
        _way_back(entry, warned.name, " afterwards"),
    ]
    itself = entry.model_copy(update={"name": warned.name, "pool": None})
    return _notice(stop_key(entry.namespace, entry.kind, warned.name, stop_at), itself, texts)


def stopped_notice(entry: Recommendation, stopped: StoppedObject) -> Notice:
    kept = "The files in your storage are kept." if entry.is_hub_server else "Nothing was deleted."
    texts = [
        f"It was stopped at {moment(stopped.at)} UTC, since it was not used. {kept}",
        _way_back(entry, stopped.name),
    ]
    itself = entry.model_copy(update={"name": stopped.name, "owner": stopped.owner, "pool": None})
    return _notice(_key(itself, "stopped", stopped.at), itself, texts)


def _way_back(entry: Recommendation, name: str, when: str = "") -> str:
    """Says how its owner gets a stopped object back, with the rights that they have."""
    kind = find_kind(load_kinds(), entry.kind, entry.api_group)
    if entry.is_hub_server:
        return f"To start it again{when}, press Start on {_HUB_PAGE}."
    if kind and entry.placement.queue and is_suspendable(kind):
        return f"To queue it again{when}: {requeue_command(entry.namespace, kind, name)}"
    return f"To start it again{when}: {undo_command(entry.namespace, entry.kind, name)}"


def resized_notices(entry: Recommendation, now: datetime | None) -> Iterator[Notice]:
    """Tells of our latest change. The key has only what reads the same in a journal and in a pod."""
    if (change := _our_latest_change(entry, now)) and change.verdict != "regressed":
        after, gpu = change.after, change.after.gpu
        texts = [
            f"We changed its size from {words.size(change.before)} to {words.size(after)}.",
            f"To take that back: {undo_command(entry.namespace, entry.kind, entry.name)}",
        ]
        facts = (after.reserved_cores, after.reserved_bytes, gpu and (gpu.resource, gpu.count))
        yield _notice(_key(entry, "resized", *facts), entry, texts)


def _our_latest_change(entry: Recommendation, now: datetime | None) -> SizeChange | None:
    """Returns its last change of size, if we made that lately and it is still in force."""
    change = next((each for each in reversed(entry.changes) if each.until is None), None)
    return change if change and change.by == "apply" and not (now and now - change.at > _NEWS_FOR) else None


def _regression(entry: Recommendation) -> Notice:
    """Tells of a regression, with the size as lines to paste: the owner has no report to give to `patch`."""
    texts = ["It got worse after its size was changed."]
    if entry.is_hub_server:
        texts.append(f"When you next start it, choose at least {words.size(entry.performance)}.")
        return _notice(_key(entry, "regressed", entry.current), entry, texts)
    for said in _said(entry, FindingCode.REGRESSED):  # a command gets a line of its own, so it is not cut
        texts += filter(None, re.split(r" (?=`)|(?<=`)\. ?", said))
    if entry.performance != entry.current and (block := resources_block(entry)):
        texts += ["Or set this in its manifest:", *(f"  {line}" for line in block)]
    return _notice(_key(entry, "regressed", entry.current), entry, texts)


def _matters(entry: Recommendation, now: datetime | None, policy: Automation) -> bool:
    """Tells whether it is idle or failing, has GPU time to free, or can halve its CPU or memory."""
    if change := (policy.changes_sizes and _our_latest_change(entry, now)):
        # Where it still shows the old size, the report's findings are those that the change answered.
        return entry.current != change.before and bool(entry.has(FindingCode.GPU_IDLE) or risk_of(entry))
    if entry.has(FindingCode.GPU_IDLE) or risk_of(entry) or gain_of(entry)[0] >= _LEAST_GPU_HOURS:
        return True
    has, then = entry.current, entry.performance
    amounts = ((has.reserved_cores, then.reserved_cores, 1), (has.reserved_bytes, then.reserved_bytes, GIB))
    return any(old and new and old - new >= max(new, least) for old, new, least in amounts)


def _moves_by_itself(entry: Recommendation, policy: Automation, model: ModelName) -> bool:
    """Tells whether the policy is to move it to a slice, as far as the report can show."""
    acts = {"resize", "repartition"} <= set(policy.actions) - set(policy.dry_run)
    serves = entry.lifecycle == "service" and entry.kind != "Pod" and entry.placement.replicas != 0
    is_left = entry.changed_by or entry.is_doubtful or entry.outcome(model).availability == "blocked"
    gpu = entry.size(model).gpu
    frees_a_card = bool(gpu and gpu.profile) and whole_cards(gpu) < whole_cards(entry.current.gpu)
    is_wanted = frees_a_card and not entry.has(FindingCode.GPU_IDLE)
    return acts and policy.covers(entry.namespace) and serves and is_wanted and not is_left


def _coming_move(entry: Recommendation, model: ModelName) -> Notice:
    size = entry.size(model)
    texts = [
        _usage(entry),
        *([f"{risk}."] if (risk := risk_of(entry)) else []),
        f"We plan to change it to {words.size(size)}, once a slice is free for it.",
        "That replaces its pods. You need not do anything.",
        *([f"On that GPU, {slower}."] if (slower := words.main_risk(entry, model)) else []),
        *_said(entry, *_RISKS_OF_LESS_MEMORY),
    ]
    return _notice(_key(entry, "moving", risk_of(entry), size.gpu), entry, texts)


def _advice(entry: Recommendation) -> Notice:
    texts, idle = [_usage(entry)], entry.has(FindingCode.GPU_IDLE)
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
    return _notice(_advice_key(entry), entry, texts)


def _advice_on_hub(entry: Recommendation) -> Notice:
    """Advises what a hub's user can do: stop the server, and choose among the sizes that the hub offers."""
    texts = [_usage(entry), *([f"{risk}."] if (risk := risk_of(entry)) else [])]
    if entry.has(FindingCode.GPU_IDLE):
        texts.append(idle_on_hub(entry))
    elif entry.performance != entry.current:
        texts.append(f"This would do ({entry.confidence} confidence): {words.size(entry.performance)}.")
        texts.append(
            "When you next start it, choose the nearest size above that, or ask the hub's admin for one."
        )
    return _notice(_advice_key(entry), entry, texts)


def idle_on_hub(entry: Recommendation) -> str:
    """Tells a hub's user what to do about an idle GPU, and how to keep a server that is to be stopped."""
    idle = f"Its GPU has been idle for {length((entry.observed.gpu_idle_hours or 0) * HOUR_SECONDS)}."
    if entry.stop_at:
        stop = f"It will be stopped, no sooner than {moment(entry.stop_at)} UTC, and unsaved state is lost."
        return f"{idle} {stop} To keep it, open it and run a cell."
    then = "" if entry.should_stop else ", and start it again without a GPU"
    return f"{idle} Save your work, press Stop on {_HUB_PAGE}{then}."


def _usage(entry: Recommendation) -> str:
    used = "; ".join(f"{row.label} {row.peak}" for row in resource_rows(entry))
    return f"It asks for {words.size(entry.current)}. At its peak it used: {used}."


def _advice_key(entry: Recommendation) -> str:
    """Leaves out CPU and memory, whose amounts drift from report to report."""
    return _key(entry, "advice", risk_of(entry), entry.has(FindingCode.GPU_IDLE), entry.performance.gpu)


def _key(entry: Recommendation, *facts: object) -> str:
    return notice_key(*entry.key, entry.owner, *facts)


def _said(entry: Recommendation, *codes: str) -> list[str]:
    return [finding.message for finding in entry.findings if finding.code in codes]


def _notice(key: str, entry: Recommendation, texts: Sequence[str]) -> Notice:
    lines = as_text(words.workload(entry)), *(as_text(f"  {text}") for text in texts)
    kind = find_kind(load_kinds(), entry.kind, entry.api_group)
    return Notice(key, lines, kind.kind if kind and kind.copies_annotations else None, entry.is_hub_server)
