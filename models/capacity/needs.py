"""How many cards of each model are installed, in use, needed now, and needed after the advice."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from models.capacity.cards import NodeCards, cards_in_use, cards_of, devices_held
from models.capacity.layouts import cards_to_cut, total
from models.devices.catalog import Catalog
from models.kube.waits import Waiting
from models.plan import WHOLE
from models.report import Capacity, Recommendation, Report


def capacity_of(report: Report, catalog: Catalog) -> tuple[Capacity, ...] | None:
    """Counts the cards of each model. A wait fills the roomiest of those that could serve it first."""
    if report.nodes is None:
        return None
    by_model: dict[str, list[NodeCards]] = defaultdict(list)
    for node in report.nodes:
        by_model[(cards := cards_of(node, catalog)).model_name].append(cards)
    models = {name: _Model(nodes) for name, nodes in sorted(by_model.items())}
    entries: dict[tuple[str | None, str | None], list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        for pod in {run.pod for run in entry.runs} if entry.current.gpu and not entry.init else ():
            entries[entry.namespace, pod].append(entry)
    for model in models.values():
        model.take_advice(entries)
    for wait in sorted(report.waiting, key=lambda wait: len(wait.gpu_models)):
        able = sorted(
            (models[name] for name in wait.gpu_models if name in models), key=lambda model: -model.room
        )
        left, each = wait.count, (wait.cards or 1) / wait.count
        for model in able:
            pods_that_fit = max(int(model.room / (each * wait.devices_per_pod)), 0)
            model.add(wait, devices := min(left, pods_that_fit * wait.devices_per_pod))
            left -= devices
        for model in able[:1]:
            model.add(wait, left)
    return tuple(model.capacity(name) for name, model in models.items())


class _Model:
    """The nodes of one model of card, with the devices that are wanted of them, by profile."""

    def __init__(self, nodes: Sequence[NodeCards]) -> None:
        self._nodes = nodes
        self._installed = sum(len(cards.layouts) for cards in nodes)
        self._in_use = sum(cards_in_use(cards, devices_held(cards.node)) for cards in nodes)
        self._advised: Counter[str] = Counter()
        # Shares of a card are fractions of WHOLE. The second has only what more cards would let run.
        self._waiting, self._admissible = defaultdict[str, float](float), defaultdict[str, float](float)
        self._can_be_cut = any(not (cards.why_fixed or cards.is_time_shared) for cards in nodes)
        self.room = float(self._installed - self._in_use)

    def take_advice(self, entries: dict[tuple[str | None, str | None], list[Recommendation]]) -> None:
        for cards in self._nodes:
            held = devices_held(cards.node)
            if cards.is_shared or cards.node.only_dra:  # no plan changes these
                self._advised[WHOLE] += cards_in_use(cards, held)
                continue
            self._advised.update(held)
            self._advised[WHOLE] += len(cards.node.unattributed_gpus) + cards.shared_out
            for pod in cards.node.occupants or ():
                for entry in entries.get((pod.namespace, pod.pod), ()):
                    if (now := entry.current.gpu) and pod.gpus.get(now.resource, 0) >= now.count:
                        self._advised.update(dict(_changes(entry, self._can_be_cut)))

    def add(self, wait: Waiting, devices: int) -> None:
        """Takes on that many of the devices that a workload waits for."""
        cards = (wait.cards or 0) * devices / wait.count
        for waiting in (self._waiting, *([self._admissible] if wait.needs_only_a_card else [])):
            waiting[wait.profile or WHOLE] += devices if wait.profile else cards
        self.room -= cards

    def capacity(self, name: str) -> Capacity:
        if any(cards.node.occupants is None for cards in self._nodes):
            return Capacity(
                model=name, installed=self._installed, in_use=None, needed_now=None, needed_after_advice=None
            )
        free = total(layout for cards in self._nodes for layout in cards.layouts)
        for cards in self._nodes:
            free -= devices_held(cards.node)
        del free[WHOLE]  # these are not counted as in use
        waiting, admissible = (
            Counter({name: math.ceil(round(amount, 3)) for name, amount in wanted.items()})
            for wanted in (self._waiting, self._admissible)
        )
        needed = partial(cards_to_cut, self._nodes[0].model)
        after_advice = needed(self._advised + waiting)
        return Capacity(
            model=name,
            installed=self._installed,
            in_use=self._in_use,
            needed_now=self._in_use + needed(waiting - free),
            needed_after_advice=after_advice,
            beyond_quota=after_advice - needed(self._advised + admissible),
        )


def _changes(entry: Recommendation, can_be_cut: bool) -> Iterator[tuple[str, int]]:
    """Yields how the advice changes the devices of one running pod, by profile."""
    now, advised = entry.current.gpu, entry.performance.gpu
    if now is None or now.share:
        return
    change = Counter({now.profile or WHOLE: -now.count})
    if not entry.should_stop:
        can_run = entry.outcome("performance").availability in (
            ("now", "repartition", "unknown") if can_be_cut else ("now",)
        )
        kept = advised if advised and can_run and not advised.share else now
        change[kept.profile or WHOLE] += kept.count
    yield from change.items()
