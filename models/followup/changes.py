"""Gives an entry its changes of size, each with its verdict, its saving and the way to take it back."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from models.devices.catalog import GpuModel
from models.followup.amounts import differing, gives_less
from models.followup.commands import restore_command
from models.followup.measures import Measures
from models.followup.periods import SizePeriod, periods_of, record_of
from models.followup.restoring import without_regressed_sizes
from models.followup.savings import baseline_of, saving_of
from models.followup.verdicts import judge, unschedulable
from models.kube.kinds import Kind
from models.report import Recommendation
from models.size_changes import SizeChange
from models.sizes import RESOURCES, Size
from models.sizing.policy import Options
from models.usage.buckets import Window, bucket_of
from models.usage.workloads import PodUsage, RecordedChange, Workload


def follow_up(
    entry: Recommendation,
    workload: Workload,
    window: Window,
    options: Options,
    remembered: Sequence[SizeChange] = (),
) -> Recommendation:
    """Adds the entry's changes of size, with the `remembered` regressions that the window has left behind."""
    periods = periods_of(workload, window)
    found = list(_changes(workload, periods, window, options))
    changes = _with_remembered(found, remembered, workload)
    if not changes:
        return entry
    card = options.catalog.find(entry.gpu_model)
    now = found[-1].after if found else workload.current
    waits = _waits_for_a_pod(workload, periods[-1] if periods else None)
    changes = [
        _as_of_now(change, now, waits, entry, workload.recorded_changes, options.kinds, card)
        for change in changes
    ]
    return without_regressed_sizes(entry.model_copy(update={"changes": tuple(changes)}), card)


def _changes(
    workload: Workload, periods: Sequence[SizePeriod], window: Window, options: Options
) -> Iterator[SizeChange]:
    measures = [Measures(workload, period.size, period.pods, window, options.catalog) for period in periods]
    baseline = baseline_of(measures[0]) if len(periods) > 1 else None
    for index, period in enumerate(periods[1:], 1):
        beside = [pod for other in periods if other is not period for pod in other.pods]
        before, after = measures[index - 1 : index + 1]
        verdict, reason, signals = judge(before, after, period.start, options)
        if (stuck := unschedulable(after, before.size)) and verdict != "regressed" and period is periods[-1]:
            verdict, reason, signals = stuck
        if verdict == "ok" and period is periods[-1] and _old_pods_remain(workload, period, beside):
            verdict, reason = (
                "too-early",
                "Its rollout has not finished: a pod with an earlier size is still there.",
            )
        following = periods[index + 1] if index + 1 < len(periods) else None
        yield SizeChange(
            at=datetime.fromtimestamp(period.start, UTC),
            until=following and datetime.fromtimestamp(following.start, UTC),
            before=before.size,
            after=after.size,
            verdict=verdict,
            reason=reason,
            signals=signals,
            saving=baseline and saving_of(baseline, after, beside, window),
            cards_before=before.cards,
            cards_after=after.cards,
        )


def _old_pods_remain(workload: Workload, last: SizePeriod, earlier: Sequence[PodUsage]) -> bool:
    """Tells whether a service's pod of an earlier size is still on its node."""
    return workload.lifecycle != "batch" and bool(
        {pod.pod for pod in earlier if pod.bound} - {pod.pod for pod in last.pods}
    )


def _with_remembered(
    found: list[SizeChange], remembered: Sequence[SizeChange], workload: Workload
) -> list[SizeChange]:
    """Keeps earlier regressions in force, unless the size was restored and the code has changed since."""
    changes = list(found)
    for old in remembered:
        same = [
            change
            for change in changes
            if not (differing(change.before, old.before) or differing(change.after, old.after))
        ]
        if any(change.verdict == "regressed" for change in same):
            continue
        if same:
            kept = {"by": old.by, "verdict": old.verdict, "reason": old.reason, "signals": old.signals}
            changes[changes.index(same[0])] = same[0].model_copy(update=kept)
            continue
        restored_at = old.until.timestamp() if old.restored and old.until else None
        if not (
            restored_at and any(edit.last_old_bucket > bucket_of(restored_at) for edit in workload.changes)
        ):
            changes.append(old.model_copy(update={"saving": None, "cards_before": None, "cards_after": None}))
    return sorted(changes, key=lambda change: change.at) if remembered else changes


class LiveState(NamedTuple):
    """What the API server shows of a container now."""

    records: Sequence[RecordedChange]
    rolled_back: tuple[RecordedChange, str] | None = None  # with the reason
    harm: str | None = None  # to a pod with the present size
    waits: bool = False  # no pod runs with the present size yet
    undone: bool = False  # the report's last change has been taken back since


def brought_up_to_date(
    entry: Recommendation,
    live: LiveState,
    made_at: datetime | None,
    kinds: Mapping[str, Kind],
    card: GpuModel | None,
) -> Recommendation:
    """Adds what a report could not know: records that it did not read, and what has happened since."""
    records = live.records
    since = [
        SizeChange(
            at=record.at,
            before=record.before,
            after=record.after,
            verdict="too-early",
            reason="It was made after the report.",
        )
        for record in records
        if made_at and record.at >= made_at
        if not any(record_of([record], change.before, change.after) for change in entry.changes)
    ]
    changes = [*entry.changes, *since]
    now = (changes[-1].before if live.undone else changes[-1].after) if changes else entry.current
    if changes and live.harm and changes[-1].verdict == "too-early":
        changes[-1] = changes[-1].model_copy(update={"verdict": "regressed", "reason": live.harm})
    changes = [_as_of_now(change, now, live.waits, entry, records, kinds, card) for change in changes]
    if live.rolled_back:
        tried, cause = live.rolled_back
        if not any(record_of([tried], change.before, change.after) for change in changes):
            failed = SizeChange(
                at=tried.at,
                until=tried.at,
                before=tried.before,
                after=tried.after,
                by="apply",
                verdict="regressed",
                reason=f"{cause} It was rolled back.",
                restored=not live.waits,
            )
            changes.append(failed)
    return entry.model_copy(update={"changes": tuple(changes)})


def _waits_for_a_pod(workload: Workload, last: SizePeriod | None) -> bool:
    """Tells whether a service asks for a size with which no pod has been measured, or is running now."""
    if last is None or workload.lifecycle == "batch" or workload.placement.replicas == 0:
        return False
    return not any(pod.usage.length or (pod.node and pod.waiting_since is None) for pod in last.pods)


def _as_of_now(
    change: SizeChange,
    now: Size,
    waits: bool,
    entry: Recommendation,
    records: Sequence[RecordedChange],
    kinds: Mapping[str, Kind],
    card: GpuModel | None,
) -> SizeChange:
    """Adds who made it, whether it has been restored and, while it has not, how to.

    It counts as restored only once a pod runs with more of what was blamed. Until then it `waits`.
    """
    regressed = change.verdict == "regressed"
    blames = [signal.blames for signal in change.signals if signal.blames]
    raised = regressed and (
        not differing(now, change.before)
        or all(
            any(gives_less(change.after, now, resource, card) for resource in resources)
            for resources in blames or [RESOURCES]
        )
    )
    record = record_of(records, change.before, change.after)
    command = (
        None
        if raised
        else restore_command(entry, change, kinds, card, by_apply=bool(record and record.by == "apply"))
    )
    by = record.by if record else change.by
    return change.model_copy(
        update={
            "by": by,
            "restored": raised and not waits,
            "waits": raised and waits,
            "restore_command": command,
        }
    )
