"""Brings the ledger up to a report's end: opens an entry for each new action of ours, and counts on.

An entry counts against what was held before it, so it needs no window that reaches back to the change.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from models.capacity.cards import cards_of, devices_held, whole_cards
from models.capacity.layouts import WHOLE_CARD
from models.devices.catalog import Catalog, cards_held, slice_share
from models.followup.amounts import identity
from models.followup.measures import Measures
from models.followup.periods import sized_parts
from models.followup.savings import baseline_of, saving_of
from models.kube.nodes import Node
from models.ledger import Account, LedgerEntry
from models.plan import WHOLE
from models.report import Recommendation
from models.size_changes import Baseline
from models.sizes import Gpu, Size
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric, Window
from models.usage.workloads import PodUsage, Workload

_LATE_SECONDS = HOUR_SECONDS  # how long samples may take to arrive
_Key = tuple[str, str, str, str | None, str]  # the action, kind, name, role and container


class _Seen(NamedTuple):
    """What one report shows of an entry."""

    in_force: bool = False
    cards: int = 0
    cards_each_hour: float = 0
    saved_in: Callable[[Window], tuple[float, float]] = lambda _: (0, 0)  # GPU-hours, and hours unmeasured
    pods_digest: str = ""


@dataclass(frozen=True)
class Bookkeeper:
    """Keeps the accounts for one report. `hourly` has the price of each model of card."""

    window: Window
    now: datetime
    catalog: Catalog
    hourly: Mapping[str, float]

    def of_namespace(
        self,
        account: Account,
        workloads: Sequence[Workload] = (),
        advice: Sequence[Recommendation] = (),
    ) -> Account:
        """Advances a namespace's account. The API server must have shown its objects."""
        pairs = [pair for pair in zip(workloads, advice, strict=True) if pair[0].current.gpu]
        named = {
            (workload.key.kind, name, workload.key.role, workload.key.container): workload
            for workload, _ in pairs
            for name in (workload.key.name, *(workload.pool.members if workload.pool else ()))
        }
        entries = list(account.entries)
        for workload, entry in pairs:
            if workload.recorded_changes or workload.stops:
                self._open_resize(entries, workload, entry)
                entries += self._new_stops(entries, workload, entry)

        def look(entry: LedgerEntry) -> _Seen:
            workload = named.get(_key(entry)[1:])
            return (
                self._stop(entry, workload, account.until)
                if entry.action == "stop"
                else self._resize(entry, workload)
            )

        return self._advanced(account, entries, look)

    def of_nodes(self, account: Account, nodes: Iterable[Node]) -> Account:
        """Advances the account of layouts. The pods of every node must be known."""
        ours = {node.name: node for node in nodes if node.repartitioned}
        known = {entry.name for entry in account.entries if entry.in_force}
        entries = list(account.entries)
        for name, node in ours.items():
            if name not in known and node.repartitioned:
                model, at = cards_of(node, self.catalog).model_name, node.repartitioned.at
                entries.append(
                    _opened(entries, action="layout", kind="Node", name=name, at=at, gpu_model=model)
                )
        return self._advanced(account, entries, lambda entry: self._layout(entry, ours.get(entry.name)))

    def _advanced(
        self, account: Account, entries: Sequence[LedgerEntry], look: Callable[[LedgerEntry], _Seen]
    ) -> Account:
        end = min(_time(self.window.end), self.now)
        if end < account.until:  # a report on the past has nothing to add
            return account
        counted = tuple(self._counted(entry, look(entry)) if entry.in_force else entry for entry in entries)
        since = min([account.since, *(entry.at for entry in counted)])
        return account.model_copy(update={"since": since, "until": end, "entries": counted})

    def _counted(self, entry: LedgerEntry, seen: _Seen) -> LedgerEntry:
        """Adds the time since the entry was settled. Between two windows, only what surely lasted counts."""
        window, price = self.window, self.hourly.get(entry.gpu_model or "")
        first = max(entry.settled_until.timestamp(), window.start)
        gap = (first - entry.settled_until.timestamp()) / HOUR_SECONDS
        lasted = seen.in_force and entry.pods_digest == seen.pods_digest
        rates = (
            seen.cards_each_hour,
            seen.cards_each_hour if entry.cards_each_hour is None else entry.cards_each_hour,
        )
        safe = (min(window.end, self.now.timestamp()) - _LATE_SECONDS) // BUCKET_SECONDS * BUCKET_SECONDS
        cut = max(first, safe if seen.in_force else window.end)

        def added(
            totals: tuple[float, float | None, float], hours: float, unmeasured: float
        ) -> tuple[float, float | None, float]:
            cost = totals[1] if price is None else round((totals[1] or 0) + hours * price, 4)
            return round(totals[0] + hours, 4), cost, round(totals[2] + unmeasured, 4)

        settled = added(entry.settled, *((gap * min(rates), 0) if lasted else (0, gap)))
        settled = added(settled, *seen.saved_in(Window(first, cut))) if cut > first else settled
        total = added(settled, *seen.saved_in(Window(cut, window.end))) if window.end > cut else settled
        return entry.model_copy(
            update={
                **dict(zip(("gpu_hours", "cost", "unmeasured_hours"), total, strict=True)),
                "settled": settled,
                "settled_until": _time(cut),
                "in_force": seen.in_force,
                "cards_freed": seen.cards,
                "cards_each_hour": seen.cards_each_hour,
                "pods_digest": seen.pods_digest,
            }
        )

    def _open_resize(self, entries: list[LedgerEntry], workload: Workload, advice: Recommendation) -> None:
        """Opens an entry for a GPU that we have changed, or notes a further change in the one that is open."""
        gpu, key = workload.current.gpu, ("resize", *workload.key[1:])
        changes = _our_gpu_changes(workload, advice)
        if not (gpu and changes and _same(changes[-1][2], gpu)):
            return
        earlier = [place for place, entry in enumerate(entries) if _key(entry) == key]
        last = entries[earlier[-1]] if earlier else None
        if last and last.in_force:
            if any(_same(before.gpu, last.given[-1]) for _, before, _ in changes) and not _same(
                last.given[-1], gpu
            ):
                entries[earlier[-1]] = last.model_copy(update={"given": (*last.given, gpu)})
            return
        at, before, _ = changes[0]
        pods = tuple(
            pod for pod in sized_parts(workload, self.window) if pod.size and _same(pod.size.gpu, before.gpu)
        )
        baseline = baseline_of(Measures(workload, before, pods, self.window, self.catalog))
        if baseline is None and last and last.baseline and _same(last.baseline.size.gpu, before.gpu):
            baseline = last.baseline
        entries.append(
            _opened(
                entries,
                action="resize",
                **_names(workload),
                at=at,
                gpu_model=advice.gpu_model,
                baseline=baseline or Baseline(size=before, pods=workload.placement.replicas or 1),
                given=tuple(after for _, _, after in changes if after),
            )
        )

    def _new_stops(
        self, entries: Sequence[LedgerEntry], workload: Workload, advice: Recommendation
    ) -> list[LedgerEntry]:
        """Opens an entry for each new stop. What we had resized before would still hold its first size."""
        resizes = (
            entry for entry in entries if entry.in_force and _key(entry) == ("resize", *workload.key[1:])
        )
        size = next((entry.baseline.size for entry in resizes if entry.baseline), workload.current)
        known = {(_key(entry), entry.at) for entry in entries if entry.in_force}
        found = (
            _opened(
                entries,
                action="stop",
                **_names(workload) | {"name": name},
                at=stop.at,
                gpu_model=advice.gpu_model,
                baseline=Baseline(size=size, pods=stop.pods),
            )
            for name, stop in workload.stops.items()
            if stop.pods
        )
        return [entry for entry in found if (_key(entry), entry.at) not in known]

    def _stop(self, entry: LedgerEntry, workload: Workload | None, last_seen: datetime) -> _Seen:
        """Looks at a stop. A stopped workload that its owner then deletes has stayed freed."""
        assert entry.baseline
        own = [pod for pod in workload.pods if not workload.pool or pod.run == entry.name] if workload else []
        stop, at = workload.stops.get(entry.name) if workload else None, entry.at.timestamp()
        runs = [run for pod in own for run in _runs_of(pod)]
        again = min((start for start, _ in runs if start > at and not (stop and stop.sleeps)), default=np.inf)
        deleted = again == np.inf and not (workload and entry.name in workload.members)
        in_force = deleted or (stop is not None and stop.at == entry.at)
        holding = any(pod.bound for pod in own)
        gone = max([at, *(end for start, end in runs if start < again)])
        until = again if in_force or again < np.inf else last_seen.timestamp()
        share = entry.baseline.pods * self._share(entry.baseline.size.gpu, entry)
        pods = entry.baseline.pods if in_force and not holding else 0

        def saved_in(span: Window) -> tuple[float, float]:
            seconds = 0 if in_force and holding else max(min(span.end, until) - max(span.start, gone), 0)
            return share * seconds / HOUR_SECONDS, 0

        return _Seen(in_force, pods * whole_cards(entry.baseline.size.gpu), share if pods else 0, saved_in)

    def _resize(self, entry: LedgerEntry, workload: Workload | None) -> _Seen:
        """Looks at a resize. Only pods that run with what we gave them, in place of earlier ones, count."""
        if workload is None or (baseline := entry.baseline) is None:
            return _Seen()
        parts, old = list(sized_parts(workload, self.window)), self._share(baseline.size.gpu, entry)

        def saved_in(span: Window) -> tuple[float, float]:
            hours = unmeasured = 0.0
            for gpu in {_identity(gpu): gpu for gpu in entry.given}.values():
                ours = tuple(pod for pod in parts if pod.size and _same(pod.size.gpu, gpu))
                after = Measures(
                    workload, baseline.size.model_copy(update={"gpu": gpu}), ours, self.window, self.catalog
                )
                beside = [pod for pod in parts if not (pod.size and _same(pod.size.gpu, gpu))]
                if (new := self._share(gpu, entry)) and (saving := saving_of(baseline, after, beside, span)):
                    hours, unmeasured = (
                        hours + saving.at_rates(old, new),
                        unmeasured + saving.unmeasured_hours,
                    )
            return hours, unmeasured

        if (
            not (_same(workload.current.gpu, entry.given[-1]) and workload.recorded_changes)
            and not workload.pool
        ):
            return _Seen(saved_in=saved_in)
        bound = {pod.pod: pod.size.gpu for pod in workload.pods if pod.bound and pod.size}
        gpus = [gpu for gpu in bound.values() if any(_same(gpu, given) for given in entry.given)]
        batch = workload.lifecycle == "batch"
        replaced = len(gpus) if batch else min(len(gpus), max(baseline.pods - (len(bound) - len(gpus)), 0))
        return _Seen(
            True,
            replaced * whole_cards(baseline.size.gpu) - sum(map(whole_cards, gpus)),
            0 if batch else replaced * old - sum(self._share(gpu, entry) for gpu in gpus),
            saved_in,
            hashlib.sha256(" ".join(sorted(bound)).encode()).hexdigest()[:12],
        )

    def _layout(self, entry: LedgerEntry, node: Node | None) -> _Seen:
        """Looks at a layout. The cards that it partitioned are a cost, as far as their slices stand empty."""
        taken, rate = 0, 0.0
        if node and node.repartitioned:
            cards, held = cards_of(node, self.catalog), devices_held(node)
            taken = node.repartitioned.whole_before - cards.layouts.count(WHOLE_CARD)
            filled = sum(
                (slice_share(name, cards.model) or 0) * n for name, n in held.items() if name != WHOLE
            )
            rate = min(filled, max(taken, 0)) - taken
        least = rate if entry.cards_each_hour is None else min(rate, entry.cards_each_hour)
        return _Seen(node is not None, -taken, rate, lambda span: (least * span.seconds / HOUR_SECONDS, 0))

    def _share(self, gpu: Gpu | None, entry: LedgerEntry) -> float:
        return (gpu and cards_held(gpu, self.catalog.find(entry.gpu_model))) or 0


def _our_gpu_changes(workload: Workload, advice: Recommendation) -> list[tuple[datetime, Size, Gpu | None]]:
    """Lists our unbroken run of changes to its GPU that led to the present one: when, from what, and to what.

    Pods show a change best, as only they tell which slice `nvidia.com/gpu` is. The journal outlasts them.
    """
    recorded = [(each.at, each.before, each.after.gpu) for each in workload.recorded_changes]
    recorded = [change for change in recorded if not _same(change[1].gpu, change[2])]
    seen: list[tuple[datetime, Size, Gpu | None]] = []
    for change in advice.changes:
        old, new = change.before.gpu, change.after.gpu
        if old and new and not _same(old, new):
            asked_alike = (old.resource, old.count) == (new.resource, new.count)
            ours = change.by != "other" and bool(recorded or asked_alike)
            seen = [*seen, (change.at, change.before, new)] if ours else []
    return seen if len(seen) >= len(recorded) else recorded


def _opened(earlier: Sequence[LedgerEntry], **fields: object) -> LedgerEntry:
    """Makes an entry that begins at its action, but counts no time that one for the same thing has counted."""
    entry = LedgerEntry.model_validate({**fields, "settled_until": fields["at"]})
    counted = (each.settled_until for each in earlier if _key(each) == _key(entry) and not each.in_force)
    return entry.model_copy(update={"settled_until": max([entry.at, *counted])})


def _runs_of(pod: PodUsage) -> Iterator[tuple[float, float]]:
    """Yields the start and end of each stretch in which the pod ran, in epoch seconds."""
    seconds = np.nan_to_num(pod.usage.get(Metric.RUNNING_SECONDS))
    edges = np.flatnonzero(np.diff(seconds > 0, prepend=False, append=False)).reshape(-1, 2)
    zero = (pod.usage.first_bucket - 1) * BUCKET_SECONDS
    for first, after in edges.tolist():
        yield zero + first * BUCKET_SECONDS, zero + (after - 1) * BUCKET_SECONDS + float(seconds[after - 1])


def _names(workload: Workload) -> dict[str, str | None]:
    return {name: value for name, value in workload.key._asdict().items() if name != "namespace"}


def _key(entry: LedgerEntry) -> _Key:
    return entry.action, entry.kind, entry.name, entry.role, entry.container


def _identity(gpu: Gpu | None) -> object:
    return identity(Size(gpu=gpu), "gpu")


def _same(one: Gpu | None, other: Gpu | None) -> bool:
    return one == other or _identity(one) == _identity(other)


def _time(epoch_seconds: float) -> datetime:
    return datetime.fromtimestamp(epoch_seconds, UTC)
