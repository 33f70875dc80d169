"""Judges a change of size by comparing its period with the one before. Only what was cut is blamed.

The thresholds were chosen, not fitted to data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.devices.catalog import cards_held
from models.followup.amounts import cut_resources, differing
from models.followup.measures import BUCKET_HOURS, Measures, mean_of
from models.kube.harm import UNSCHEDULABLE_SECONDS
from models.size_changes import UNSCHEDULABLE, ChangeVerdict, Signal
from models.sizes import Resource, Size
from models.sizing.cpu import throttled_buckets
from models.sizing.gpu.load import ACTIVE, SATURATED, card_use, compute_cap
from models.sizing.latency import Limit, limit_of, slowest_hour, spelt_latency
from models.sizing.policy import Options
from models.sizing.statistics import known
from models.sizing.timeline import bucket_end
from models.usage.buckets import DAY_SECONDS, HOUR_SECONDS, Metric
from models.usage.workloads import PodUsage
from models.wording import counted, duration, resource_name

FEWEST_RUNS = 3
SLOWER = 1.25  # the least that counts as longer runs
_FAR_SLOWER = 1.5  # what two runs must show
_DEARER = 1.1
_MOST_PAIRS = 0.8  # of all pairs of an earlier run and a later one, those in which the later is longer
_LEAST_DELAY_HOURS = 5 / 60
_MORE_OFTEN = 2  # times the earlier rate of kills, restarts or failures
_MORE_OF_THE_TIME = 0.1
_MORE_LOAD = 1.5
_FEWEST_RESTARTS, _FEWEST_FAILURES = 3, 2  # one may be a node's fault
_Explanation = Literal["code", "load"] | None
_ENOUGH_HOURS = 20  # most of a day, so that its busy part is in it
_ROLLOUT_SECONDS = 2 * HOUR_SECONDS  # code that changed this shortly before changed with the size
_WATCHED_SECONDS = 7 * DAY_SECONDS  # trouble after a good week comes from new load


@dataclass(frozen=True)
class Comparison:
    before: Measures
    after: Measures
    cut: tuple[Resource, ...]
    code_changed: bool
    slower: float = SLOWER
    limit: Limit | None = None

    def signals(self) -> tuple[Signal, ...]:
        runs = list(self._runs()) if self.after.is_batch else []
        # A full slice is what batch work is for, as long as its runs take no longer.
        on_time = bool(runs) and self.has_runs and not self.may_be_slower
        found = (*self._failures(), self._saturation(on_time), self._throttling(), *runs, self._waiting())
        return tuple(filter(None, (*found, self._latency())))

    @property
    def has_runs(self) -> bool:
        return any(run.finished for run in self.after.runs)

    @property
    def may_be_slower(self) -> bool:
        before, after = self._lengths()
        return bool(before and after) and _is_longer(median(before), median(after), self.slower)

    def _signal(
        self,
        name: str,
        figures: tuple[float | None, float],
        text: str,
        worse: bool,
        suspects: Sequence[Resource],
        explained_by: _Explanation = None,
    ) -> Signal:
        blames = tuple(resource for resource in self.cut if resource in suspects) if worse else ()
        return Signal(
            name=name,
            before=None if figures[0] is None else round(figures[0], 4),
            after=round(figures[1], 4),
            text=text,
            worse=worse,
            blames=() if explained_by else blames,
            explained_by=explained_by if blames else None,
        )

    def _failures(self) -> Iterator[Signal]:
        """Compares OOM kills, restarts and failed pods with those before the change.

        An OOM kill under a lowered limit is that limit's doing, whatever else changed. Under the same limit
        it may be another cut's: work piles up in memory behind a slower GPU.
        """
        before, after, code = self.before, self.after, self._code
        for_kills: tuple[Sequence[Resource], _Explanation]
        for_kills = (("memory",), None) if "memory" in self.cut else (self.cut, code)
        counts: list[tuple[str, str, int, int, int, Sequence[Resource], _Explanation]] = [
            ("oom-kills", "OOM kill", before.oom_kills, after.oom_kills, 1, *for_kills),
            ("restarts", "restart", before.restarts, after.restarts, _FEWEST_RESTARTS, self.cut, code),
            (
                "failed-pods",
                "failed pod",
                before.failed_pods,
                after.failed_pods,
                _FEWEST_FAILURES,
                self.cut,
                code,
            ),
        ]
        killed = after.oom_kills
        for name, noun, old, new, fewest, suspects, explained_by in counts:
            if not (old or new):
                continue
            text = (
                f"{counted(new, noun)} in {_hours(after.pod_hours)} of running, "
                f"against {old or 'none'} in {_hours(before.pod_hours)} before"
            )
            own = new if name == "oom-kills" else new - killed  # a kill is also a restart or a failure
            worse = own >= fewest and new * before.pod_hours >= _MORE_OFTEN * old * after.pod_hours
            yield self._signal(name, (old, new), text, worse, suspects, explained_by)

    def _saturation(self, on_time: bool) -> Signal | None:
        gpu = self.after.size.gpu
        if not (gpu and (gpu.profile or compute_cap(gpu) < 1)):
            return None
        old, new = (
            side.gpu_activity >= SATURATED * compute_cap(side.size.gpu) for side in (self.before, self.after)
        )
        what = f"its {'slice' if gpu.profile else 'fraction'} was {SATURATED:.0%} busy or more"
        return self._share_signal("gpu-saturation", old, new, what, () if on_time else ("gpu",))

    def _throttling(self) -> Signal | None:
        if not self.after.size.cpu_limit_cores:
            return None
        old, new = (
            throttled_buckets(side.timeline.container, side.size.cpu_limit_cores)[
                ~np.isnan(side.timeline.container.get(Metric.CPU_MEAN))
            ]
            for side in (self.before, self.after)
        )
        return self._share_signal("cpu-throttling", old, new, "its CPU limit held it back", ("cpu",))

    def _waiting(self) -> Signal | None:
        old, new = (side.series(Metric.QUEUE_PEAK) > 0 for side in (self.before, self.after))
        if not len(old):  # with nothing to compare, a queue may always have been there
            return None
        explained_by = self._code or ("load" if self._works_more() else None)
        return self._share_signal(
            "waiting-requests", old, new, "requests waited", ("gpu", "cpu"), explained_by
        )

    def _latency(self) -> Signal | None:
        """Compares latency with the stated limit. As with any limit that is hit, no new code excuses it."""
        if not (limit := self.limit):
            return None
        old, new = (limit.figures(side.timeline.pods) for side in (self.before, self.after))
        before, after = slowest_hour(old), slowest_hour(new)
        if after is None:
            return None
        text = f"requests took {spelt_latency(after)} in their slowest hour, "
        text += f"against {spelt_latency(before)} before" if before else "with no figure from before"
        worse = after > limit.seconds
        text += f", {'over' if worse else 'within'} its limit of {spelt_latency(limit.seconds)}"
        if worse and before and before > limit.seconds:
            # At least a day is counted, so that a change made at the daily peak does not look worse.
            usual = np.mean(old > limit.seconds) * max(len(new) * BUCKET_HOURS, 24)
            hours = np.sum(new > limit.seconds) * BUCKET_HOURS
            worse = bool(after >= before * SLOWER or hours >= usual * _MORE_OFTEN)
            text += f" for {_hours(hours)} in all, where {_hours(usual)} was usual"
        return self._signal("latency", (before, after), text, worse, ("gpu", "cpu"))

    @property
    def lost_latency(self) -> bool:
        """Whether latency that has a limit was measured before the change, and has not been since."""
        sides = (self.before, self.after)
        old, new = (self.limit and slowest_hour(self.limit.figures(side.timeline.pods)) for side in sides)
        return bool(old and not new)

    def _share_signal(
        self,
        name: str,
        old: NDArray[np.bool_],
        new: NDArray[np.bool_],
        what: str,
        suspects: Sequence[Resource],
        explained_by: _Explanation = None,
    ) -> Signal | None:
        """Compares the share of buckets in which a condition held. It must last an hour in all to count."""
        before, after = mean_of(old.astype(float)), mean_of(new.astype(float))
        if after is None:
            return None
        earlier = "with no figure from" if before is None else f"against {before:.0%}"
        worse = bool(new.sum() * BUCKET_HOURS >= 1 and after >= (before or 0) + _MORE_OF_THE_TIME)
        text = f"{what} for {after:.0%} of the time, {earlier} before"
        return self._signal(name, (before, after), text, worse, suspects, explained_by)

    def _lengths(self) -> tuple[list[float], list[float]]:
        """Returns the runs' hours, before and after. One still going counts once it outlasts all before."""
        before = [run.hours for run in self.before.runs if run.finished]
        longest = max(before, default=float("inf"))
        return before, [
            run.hours for run in self.after.runs if run.finished or (run.running and run.hours > longest)
        ]

    def _runs(self) -> Iterator[Signal]:
        before, after = self._lengths()
        if not (before and after):
            return
        explained_by = self._code or ("load" if self._holds_more() else None)
        old, new = median(before), median(after)
        runs = f"the medians of {len(after)} and {counted(len(before), 'run')}"
        text = f"a run took {_hours(new)}, against {_hours(old)} before ({runs})"
        worse = _are_longer(before, after, self.slower)
        yield self._signal("run-hours", (old, new), text, worse, ("gpu", "cpu"), explained_by)
        before, after = (_gpu_hours(side) for side in (self.before, self.after))
        if any(before) and after:
            old, new = median(before), median(after)
            text = f"a run cost {new:.3g} GPU-hours, against {old:.3g} before"
            worse = _are_longer(before, after, _DEARER) and "gpu" in self.cut
            yield self._signal("run-gpu-hours", (old, new), text, worse, ("gpu",), explained_by)

    @property
    def _code(self) -> _Explanation:
        return "code" if self.code_changed else None

    def _works_more(self) -> bool:
        """Tells whether a server does far more than it did, on its CPU and, in whole cards, on its GPU."""
        sides = (self.before, self.after)
        if not all(side.timeline.devices for side in sides):
            return False
        gpu = [mean_of(known(card_use(side.timeline, side.catalog).busy)) for side in sides]
        cpu = [mean_of(side.series(Metric.CPU_MEAN)) for side in sides]
        return all(old and new and new >= old * _MORE_LOAD for old, new in (gpu, cpu))

    def _holds_more(self) -> bool:
        """Tells whether runs hold far more in memory than they did: a larger model, or more data."""
        peaks = (
            [side.timeline.peak(metric) for side in (self.before, self.after)]
            for metric in (Metric.GPU_MEMORY_PEAK, Metric.MEMORY_PEAK)
        )
        return any(old and new and new >= old * _MORE_LOAD for old, new in peaks)

    @property
    def went_quiet(self) -> bool:
        """Whether a GPU that used to work has had nothing to do since, which tests no size."""
        old, new = (known(side.timeline.bursts) for side in (self.before, self.after))
        return bool(len(new) and (old >= ACTIVE).any() and not (new >= ACTIVE).any())


def _gpu_hours(side: Measures) -> list[float]:
    cards = cards_held(side.size.gpu, side.card) if side.size.gpu else None
    return [run.pod_hours * cards for run in side.runs if run.finished] if cards else []


def _is_longer(before: float, after: float, ratio: float) -> bool:
    return after >= max(before * ratio, before + _LEAST_DELAY_HOURS)


def _are_longer(before: Sequence[float], after: Sequence[float], ratio: float) -> bool:
    """Tells whether the typical run grew by the ratio, and by more than runs differ anyway."""
    fewest = min(len(before), len(after))
    if fewest < FEWEST_RUNS - 1:
        return False
    beaten = np.searchsorted(np.sort(before), after).sum() / (len(before) * len(after))
    needed = ratio if fewest >= FEWEST_RUNS else max(ratio, _FAR_SLOWER)
    return bool(beaten >= _MOST_PAIRS) and _is_longer(median(before), median(after), needed)


def _hours(hours: float) -> str:
    return duration(hours * HOUR_SECONDS)


class Judgement(NamedTuple):
    verdict: ChangeVerdict
    reason: str
    signals: tuple[Signal, ...]


def judge(before: Measures, after: Measures, start: float, options: Options) -> Judgement:
    """Judges the change made at `start`. A size that did well until the code changed is not blamed after."""
    cut = cut_resources(before.size, after.size, after.card or before.card)
    edits = [bucket_end(change.last_old_bucket) for change in after.workload.changes]
    last = bucket_end(after.timeline.container.last_bucket) if after.pod_hours else after.window.end
    edits = [edit for edit in edits if start - _ROLLOUT_SECONDS <= edit < last]
    slower, limit = max(SLOWER, 1 + options.max_slowdown), limit_of(after.workload, options)
    comparison = Comparison(before, after, cut, False, slower, limit)

    def judged(measures: Measures, end: float) -> Judgement:
        code_changed = any(edit < end for edit in edits) or _runs_other_code(before.pods, measures.pods)
        return _judgement(replace(comparison, after=measures, code_changed=code_changed))

    for end in sorted(end for end in (*edits, start + _WATCHED_SECONDS) if start < end < last):
        if (early := judged(after.until(end), end)).verdict == "ok":
            return early
    return judged(after, last)


def unschedulable(after: Measures, before: Size) -> Judgement | None:
    """Judges a change after which no pod has run, since none finds a node. Batch work queues anyway."""
    wait = after.workload.waiting
    if wait is None or after.pod_hours or (after.is_batch and wait.reason != "no-such-device"):
        return None
    if (seconds := after.window.end - wait.since.timestamp()) < UNSCHEDULABLE_SECONDS:
        return None
    text = f"its new pod has waited {duration(seconds)} for {wait.resource} ({wait.reason})"
    blames = tuple(differing(before, after.size))
    signal = Signal(
        name=UNSCHEDULABLE, after=round(seconds / HOUR_SECONDS, 2), text=text, worse=True, blames=blames
    )
    return Judgement("regressed", _sentence([text]), (signal,))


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
    if {"gpu", "cpu"} & set(comparison.cut) and comparison.lost_latency:
        return "Too few requests have been measured since to check its limit on latency."
    return None


def _runs_other_code(before: Sequence[PodUsage], after: Sequence[PodUsage]) -> bool:
    """Tells whether one-off runs have a new image or program, or a new value for a fixed argument."""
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
    fixed = {(name, value) for name, value in fixed if value}  # what passes for a secret varies by release
    return not any(fixed <= (run.arguments or {}).items() for run in new)


def _sentence(clauses: Sequence[str]) -> str:
    text = "; ".join(clauses)
    return f"{text[0].upper()}{text[1:]}."
