"""What each entry of the ledger frees, by the pods and nodes that a report shows."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from models.capacity.cards import cards_of, devices_held, whole_cards
from models.capacity.layouts import WHOLE_CARD
from models.devices.catalog import Catalog, cards_held, slice_share
from models.followup.amounts import same_gpu
from models.followup.measures import Measures
from models.followup.periods import sized_parts
from models.followup.savings import saving_of
from models.kube.nodes import Node
from models.kube.shared_cards import SharedCards
from models.ledger import LedgerEntry
from models.plan import WHOLE
from models.sizes import Gpu
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric, Window
from models.usage.workloads import PodUsage, Workload

_DELETED = "deleted"


class Saving(NamedTuple):
    """What one report shows of an entry."""

    in_force: bool = False
    cards: int = 0
    cards_each_hour: float = 0
    saved_in: Callable[[Window], tuple[float, float]] = lambda _: (0, 0)  # GPU-hours, and hours unmeasured
    pods_digest: str = ""


def of_stop(
    entry: LedgerEntry, workload: Workload | None, last_seen: datetime, window: Window, catalog: Catalog
) -> Saving:
    """Looks at a stop. A workload that its owner then deletes has stayed freed, unless it ran unseen."""
    assert entry.baseline
    own = [pod for pod in workload.pods if not workload.pool or pod.run == entry.name] if workload else []
    stop, at = workload.stops.get(entry.name) if workload else None, entry.at.timestamp()
    runs = [run for pod in own for run in _runs_of(pod)]
    again = min((start for start, _ in runs if start > at and not (stop and stop.sleeps)), default=np.inf)
    deleted = again == np.inf and not (workload and entry.name in workload.members)
    watched = entry.pods_digest == _DELETED or window.start <= last_seen.timestamp()
    in_force = (deleted and watched) or (stop is not None and stop.at == entry.at)
    holding = any(pod.bound for pod in own)
    gone = max([at, *(end for start, end in runs if start < again)])
    until = again if in_force or again < np.inf else last_seen.timestamp()
    share = entry.baseline.pods * _share(entry.baseline.size.gpu, entry, catalog)
    pods = entry.baseline.pods if in_force and not holding else 0

    def saved_in(span: Window) -> tuple[float, float]:
        seconds = 0 if in_force and holding else max(min(span.end, until) - max(span.start, gone), 0)
        return share * seconds / HOUR_SECONDS, 0

    return Saving(
        in_force,
        pods * whole_cards(entry.baseline.size.gpu),
        share if pods else 0,
        saved_in,
        _DELETED if deleted else "",
    )


def of_resize(entry: LedgerEntry, workload: Workload | None, window: Window, catalog: Catalog) -> Saving:
    """Looks at a resize. Only pods that run with what we gave them, in place of earlier ones, count."""
    if workload is None or (baseline := entry.baseline) is None:
        return Saving()
    parts, old = list(sized_parts(workload, window)), _share(baseline.size.gpu, entry, catalog)

    def saved_in(span: Window) -> tuple[float, float]:
        hours = unmeasured = 0.0
        for gpu in dict.fromkeys(entry.given):
            ours = tuple(pod for pod in parts if pod.size and same_gpu(pod.size.gpu, gpu))
            after = Measures(workload, baseline.size.model_copy(update={"gpu": gpu}), ours, window, catalog)
            beside = [pod for pod in parts if not (pod.size and same_gpu(pod.size.gpu, gpu))]
            if (new := _share(gpu, entry, catalog)) and (saving := saving_of(baseline, after, beside, span)):
                hours, unmeasured = (
                    hours + saving.at_rates(old, new),
                    unmeasured + saving.unmeasured_hours,
                )
        return hours, unmeasured

    if (
        not (same_gpu(workload.current.gpu, entry.given[-1]) and workload.recorded_changes)
        and not workload.pool
    ):
        return Saving(saved_in=saved_in)
    bound = {pod.pod: pod.size.gpu for pod in workload.pods if pod.bound and pod.size}
    gpus = [gpu for gpu in bound.values() if any(same_gpu(gpu, given) for given in entry.given)]
    batch = workload.lifecycle == "batch"
    replaced = len(gpus) if batch else min(len(gpus), max(baseline.pods - (len(bound) - len(gpus)), 0))
    return Saving(
        True,
        replaced * whole_cards(baseline.size.gpu) - sum(map(whole_cards, gpus)),
        0 if batch else replaced * old - sum(_share(gpu, entry, catalog) for gpu in gpus),
        saved_in,
        hashlib.sha256(" ".join(sorted(bound)).encode()).hexdigest()[:12],
    )


def of_layout(entry: LedgerEntry, node: Node | None, catalog: Catalog) -> Saving:
    """Looks at a layout. The cards that it partitioned are a cost, as far as their slices stand empty."""
    taken, filled = 0, 0.0
    if node and node.repartitioned:
        cards, held = cards_of(node, catalog), devices_held(node)
        taken = node.repartitioned.whole_before - cards.layouts.count(WHOLE_CARD) - cards.shared_out
        filled = sum((slice_share(name, cards.model) or 0) * n for name, n in held.items() if name != WHOLE)
    return _of_divided_cards(entry, node is not None, taken, filled)


def fractions_given(entry: LedgerEntry, workload: Workload) -> dict[str, Gpu]:
    """Finds, by name, the pods that run on a fraction which this resize gave them for a whole card."""
    if not (entry.baseline and whole_cards(entry.baseline.size.gpu) and workload.recorded_changes):
        return {}
    bound = {pod.pod: pod.size.gpu for pod in workload.pods if pod.bound and pod.size and pod.size.gpu}
    return {
        name: gpu
        for name, gpu in bound.items()
        if gpu.scheduler and any(same_gpu(gpu, each) for each in entry.given)
    }


def of_shared_cards(
    entry: LedgerEntry,
    ours: Mapping[str, Gpu],
    namespace: str,
    nodes: Sequence[Node] | None,
    catalog: Catalog,
) -> Saving:
    """Looks at the cards that a namespace's pods share. `ours` are those that gave up a whole one for that.

    A card of several namespaces is a cost to the first. Where the nodes are unseen, each pod has its own.
    """
    taken = len(ours)
    if nodes and all(node.occupants is not None for node in nodes):
        cards = (
            card.pods for node in nodes for card in SharedCards(node, node.occupants or ()).cards.values()
        )
        taken = sum(
            min(pod.namespace or "~" for pod in pods) == namespace
            and all(pod.pod in ours for pod in pods if pod.namespace == namespace)
            for pods in cards
        )
    return _of_divided_cards(
        entry, bool(ours), taken, sum(_share(gpu, entry, catalog) for gpu in ours.values())
    )


def _of_divided_cards(entry: LedgerEntry, in_force: bool, taken: int, filled: float) -> Saving:
    rate = min(filled, max(taken, 0)) - taken
    # The rate changed at an unknown time between two reports, so the lower reading counts.
    least = rate if entry.cards_each_hour is None else min(rate, entry.cards_each_hour)
    return Saving(in_force, -taken, rate, lambda span: (least * span.seconds / HOUR_SECONDS, 0))


def _share(gpu: Gpu | None, entry: LedgerEntry, catalog: Catalog) -> float:
    return (gpu and cards_held(gpu, catalog.find(entry.gpu_model))) or 0


def _runs_of(pod: PodUsage) -> Iterator[tuple[float, float]]:
    """Yields the start and end of each stretch in which the pod ran, in epoch seconds."""
    seconds = np.nan_to_num(pod.usage.get(Metric.RUNNING_SECONDS))
    edges = np.flatnonzero(np.diff(seconds > 0, prepend=False, append=False)).reshape(-1, 2)
    zero = (pod.usage.first_bucket - 1) * BUCKET_SECONDS
    for first, after in edges.tolist():
        yield zero + first * BUCKET_SECONDS, zero + (after - 1) * BUCKET_SECONDS + float(seconds[after - 1])
