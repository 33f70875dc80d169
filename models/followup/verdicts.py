"""Whether a change of size did harm, did none, or cannot be judged yet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from models.followup.amounts import cut_resources, differing
from models.followup.measures import Measures
from models.followup.signals import FEWEST_RUNS, SLOWER, Comparison
from models.size_changes import ChangeVerdict, Signal
from models.sizing.timeline import bucket_end
from models.usage.buckets import DAY_SECONDS, HOUR_SECONDS
from models.usage.workloads import PodUsage
from models.wording import counted, duration, resource_name

_ENOUGH_HOURS = 20  # most of a day, so that its busy part is in it
_ROLLOUT_SECONDS = 2 * HOUR_SECONDS  # code that changed this shortly before changed with the size
_WATCHED_SECONDS = 7 * DAY_SECONDS  # trouble after a good week comes from new load


class Judgement(NamedTuple):
    verdict: ChangeVerdict
    reason: str
    signals: tuple[Signal, ...]


def judge(before: Measures, after: Measures, start: float, max_slowdown: float) -> Judgement:
    """`start` is when the size changed. A size that did well until the code changed is not blamed after."""
    cut = cut_resources(before.size, after.size, after.card or before.card)
    edits = [bucket_end(change.last_old_bucket) for change in after.workload.changes]
    last = bucket_end(after.timeline.container.last_bucket) if after.pod_hours else after.window.end
    edits = [edit for edit in edits if start - _ROLLOUT_SECONDS <= edit < last]
    comparison = Comparison(before, after, cut, False, max(SLOWER, 1 + max_slowdown))

    def judged(measures: Measures, end: float) -> Judgement:
        code_changed = any(edit < end for edit in edits) or _runs_other_code(before.pods, measures.pods)
        return _judgement(replace(comparison, after=measures, code_changed=code_changed))

    for end in sorted(end for end in (*edits, start + _WATCHED_SECONDS) if start < end < last):
        if (early := judged(after.until(end), end)).verdict == "ok":
            return early
    return judged(after, last)


def _judgement(comparison: Comparison) -> Judgement:
    signals = comparison.signals()
    if blaming := [signal.text for signal in signals if signal.blames]:
        also = " Its image, arguments or card changed too." if comparison.code_changed else ""
        return Judgement("regressed", _sentence(blaming) + also, signals)
    if explained := [signal for signal in signals if signal.explained_by]:
        what = (
            "Its load grew" if explained[0].explained_by == "load" else "Its image, arguments or card changed"
        )
        doubt = f"{what} too, so the size may not be the cause."
        return Judgement("too-early", f"{_sentence([signal.text for signal in explained])} {doubt}", signals)
    if lacking := _what_is_lacking(comparison):
        return Judgement("too-early", lacking, signals)
    after = comparison.after
    runs = sum(run.finished for run in after.runs) if after.is_batch else 0
    seen = counted(runs, "run") if runs else duration(after.hours_measured("memory") * HOUR_SECONDS)
    if not runs and not after.hours_measured("memory"):
        seen = duration(after.hours_measured("gpu") * HOUR_SECONDS)
    unrelated = [signal.text for signal in signals if signal.worse]
    note = f" Not put down to the change: {'; '.join(unrelated)}." if unrelated else ""
    return Judgement("ok", f"The change did no harm in {seen}.{note}", signals)


def _what_is_lacking(comparison: Comparison) -> str | None:
    before, after = comparison.before, comparison.after
    if not after.pod_hours:
        return "No pod has been measured at the new size yet."
    if after.is_batch:
        finished = sum(run.finished and run.measured for run in after.runs)
        if comparison.cut and comparison.may_be_slower and {"gpu", "cpu"} & set(comparison.cut):
            return "Runs seem longer, but too few or too uneven to be sure."
        if finished >= FEWEST_RUNS:
            return None
        if not finished or after.hours_measured("gpu") < _ENOUGH_HOURS:
            return f"{counted(finished, 'measured run')} finished at the new size; {FEWEST_RUNS} are needed."
    for resource in comparison.cut or differing(before.size, after.size):
        if (hours := after.hours_measured(resource)) < _ENOUGH_HOURS:
            seen = f"been measured for {duration(hours * HOUR_SECONDS)}" if hours else "had no telemetry"
            return f"Its {resource_name(resource)} has {seen} since; {_ENOUGH_HOURS} h are needed."
    if "gpu" in comparison.cut and comparison.went_quiet:
        return "Its GPU has had no work since, so the new size is untested."
    return None


def _runs_other_code(before: Sequence[PodUsage], after: Sequence[PodUsage]) -> bool:
    """Of one-off runs: another image or program, or a new value for an argument that never varied."""
    old, new = ([pod.fingerprint for pod in pods if pod.fingerprint] for pods in (before, after))
    if not (old and new):
        return False
    if {run.image for run in old}.isdisjoint(run.image for run in new):
        return True
    old, new = ([run for run in runs if run.arguments is not None] for runs in (old, new))
    if not (old and new):
        return False
    if {run.command for run in old}.isdisjoint(run.command for run in new):
        return True
    fixed = set.intersection(*(set((run.arguments or {}).items()) for run in old)) if len(old) > 1 else set()
    return not any(fixed <= (run.arguments or {}).items() for run in new)


def _sentence(clauses: Sequence[str]) -> str:
    text = "; ".join(clauses)
    return f"{text[0].upper()}{text[1:]}."
