"""Brings the ledger up to a report's end: opens an entry for each new action of ours, and counts on.

An entry counts against what was held before it, so it needs no window that reaches back to the change.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from models.capacity.cards import cards_of
from models.devices.catalog import Catalog
from models.followup.ledger_entries import new_stops, open_resize, opened
from models.followup.ledger_savings import (
    Saving,
    fractions_given,
    of_layout,
    of_resize,
    of_shared_cards,
    of_stop,
)
from models.kube.nodes import Node
from models.ledger import Account, LedgerEntry
from models.report import Recommendation
from models.sizes import Gpu
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Window
from models.usage.workloads import Workload

_SHARED_CARDS = "SharedCards"
_LATE_SECONDS = HOUR_SECONDS  # how long samples may take to arrive


@dataclass(frozen=True)
class Bookkeeper:
    """Keeps the accounts for one report. `hourly` has the price of each model of card."""

    window: Window
    now: datetime
    catalog: Catalog
    hourly: Mapping[str, float]

    @property
    def end(self) -> datetime:
        return min(_time(self.window.end), self.now)

    def of_namespace(
        self,
        account: Account,
        workloads: Sequence[Workload] = (),
        advice: Sequence[Recommendation] = (),
        listed_kinds: Container[str] | None = None,
        nodes: Sequence[Node] | None = None,
    ) -> Account:
        """Advances a namespace's entries of the kinds that the API server has listed, or else all."""
        pairs = [pair for pair in zip(workloads, advice, strict=True) if pair[0].current.gpu]
        named = {
            (workload.key.kind, name, workload.key.role, workload.key.container): workload
            for workload in workloads
            if workload.current.gpu or workload.key.kind == "Pod"  # a hub's server may come back without one
            for name in (workload.key.name, *(workload.pool.members if workload.pool else ()))
        }
        entries = list(account.entries)
        for workload, entry in pairs:
            if workload.recorded_changes or workload.stops:
                open_resize(entries, workload, entry, self.window, self.catalog)
                entries += new_stops(entries, workload, entry)

        sharing = _open_shared_cards(entries, named)

        def look(entry: LedgerEntry) -> Saving | None:
            if entry.kind == _SHARED_CARDS:
                return of_shared_cards(
                    entry, sharing[entry.gpu_model], account.namespace or "", nodes, self.catalog
                )
            if listed_kinds is not None and entry.kind not in listed_kinds:
                return None
            workload = named.get(entry.key[1:])
            return (
                of_stop(entry, workload, account.until, self.window, self.catalog)
                if entry.action == "stop"
                else of_resize(entry, workload, self.window, self.catalog)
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
                    opened(entries, action="layout", kind="Node", name=name, at=at, gpu_model=model)
                )
        return self._advanced(
            account, entries, lambda entry: of_layout(entry, ours.get(entry.name), self.catalog)
        )

    def _advanced(
        self, account: Account, entries: Sequence[LedgerEntry], look: Callable[[LedgerEntry], Saving | None]
    ) -> Account:
        if self.end < account.until:  # a report on the past has nothing to add
            return account
        counted = tuple(
            self._counted(entry, seen) if entry.in_force and (seen := look(entry)) else entry
            for entry in entries
        )
        since = min([account.since, *(entry.at for entry in counted)])
        return account.model_copy(update={"since": since, "until": self.end, "entries": counted})

    def _counted(self, entry: LedgerEntry, seen: Saving) -> LedgerEntry:
        """Adds the time since the entry was settled. Between two windows, only what surely lasted counts."""
        window, price = self.window, self.hourly.get(entry.gpu_model or "")
        first = max(entry.settled_until.timestamp(), window.start)
        gap = (first - entry.settled_until.timestamp()) / HOUR_SECONDS
        # Pods are compared by name, so one that left and came back under its name seems to have lasted.
        lasted = seen.in_force and entry.pods_digest == seen.pods_digest
        rates = (
            seen.cards_each_hour,
            seen.cards_each_hour if entry.cards_each_hour is None else entry.cards_each_hour,
        )
        safe = (self.end.timestamp() - _LATE_SECONDS) // BUCKET_SECONDS * BUCKET_SECONDS
        cut = max(first, safe if seen.in_force else window.end)

        def added(
            totals: tuple[float, float | None, float], hours: float, unmeasured: float
        ) -> tuple[float, float | None, float]:
            cost = totals[1]
            if price is not None:  # hours that had no price get the first that is known
                cost = round((totals[0] * price if cost is None else cost) + hours * price, 4)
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


def _open_shared_cards(
    entries: list[LedgerEntry], named: Mapping[tuple[str, str, str | None, str], Workload]
) -> dict[str | None, dict[str, Gpu]]:
    """Opens an entry for each model of card that we had pods share, and returns those pods by model."""
    sharing: dict[str | None, dict[str, Gpu]] = defaultdict(dict)
    for entry in [each for each in entries if each.in_force and each.given and each.key[1:] in named]:
        if pods := fractions_given(entry, named[entry.key[1:]]):
            sharing[model := entry.gpu_model].update(pods)
            if not any(
                each.in_force and (each.kind, each.gpu_model) == (_SHARED_CARDS, model) for each in entries
            ):
                names = {"kind": _SHARED_CARDS, "name": model or ""}
                entries.append(opened(entries, action="layout", **names, at=entry.at, gpu_model=model))
    return sharing


def _time(epoch_seconds: float) -> datetime:
    return datetime.fromtimestamp(epoch_seconds, UTC)
