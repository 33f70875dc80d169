"""The ways in which one card can be divided.

A layout counts the card's pieces, and has two forms. MIG slices are counted by profile, as in mig-parted,
and are cut before any pod comes. Fractions are counted together, and come and go with their pods.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from models.devices.catalog import GpuModel, MigProfile
from models.plan import FRACTION, WHOLE

Layout = tuple[tuple[str, int], ...]

WHOLE_CARD: Layout = ((WHOLE, 1),)

# Real nodes are solved in a few dozen steps; labels that add up to no legal layouts could take millions.
_SEARCH_STEPS = 2000


def layout_of(counts: Mapping[str, int]) -> Layout:
    return tuple(sorted((profile, count) for profile, count in counts.items() if count > 0))


def is_shared_out(layout: Layout) -> bool:
    return layout[0][0] == FRACTION


def with_fractions(cards: Sequence[Layout], pods_by_card: Sequence[int]) -> tuple[Layout, ...]:
    """Returns a node's cards, with as many of the unpartitioned ones shared as there are counts of pods."""
    sliced = [card for card in cards if card != WHOLE_CARD and not is_shared_out(card)]
    shared = [((FRACTION, pods),) for pods in sorted(pods_by_card, reverse=True)]
    return (*sliced, *shared, *[WHOLE_CARD] * len(cards))[: len(cards)]


def total(layouts: Iterable[Layout]) -> Counter[str]:
    counts: dict[str, int] = {}
    for layout in layouts:
        for profile, count in layout:
            counts[profile] = counts.get(profile, 0) + count
    return Counter(counts)


@lru_cache(maxsize=256)
def most_per_card(layouts: tuple[Layout, ...]) -> Counter[str]:
    """Returns, for each profile, the most slices that any one of these layouts has."""
    most: Counter[str] = Counter()
    for layout in layouts:
        most |= Counter(dict(layout))
    return most


def fullest_layouts(model: GpuModel, names: Iterable[str]) -> tuple[Layout, ...]:
    """Returns every legal layout of these profiles to which none of them can be added."""
    wanted = set(names)
    return _fullest(
        tuple(profile for profile in model.profiles if profile.name in wanted), model.compute_slices
    )


@lru_cache(maxsize=256)
def _fullest(profiles: tuple[MigProfile, ...], compute_slices: int) -> tuple[Layout, ...]:
    # Each state is a part of a card: the next free memory slice, the compute left, the counts so far.
    frontier = [(0, compute_slices, (0,) * len(profiles))]
    seen = set(frontier)
    while frontier:
        position, compute, counts = frontier.pop()
        for index, profile in enumerate(profiles):
            start = min((start for start in profile.starts if start >= position), default=None)
            if start is not None and profile.compute_slices <= compute:
                end = start + profile.memory_slices
                state = (end, compute - profile.compute_slices, _more(counts, index))
                if state not in seen:
                    seen.add(state)
                    frontier.append(state)
    legal = {counts for _, _, counts in seen if any(counts)}
    fullest = (counts for counts in legal if not any(_more(counts, n) in legal for n in range(len(counts))))
    names = [profile.name for profile in profiles]
    return tuple(sorted(layout_of(dict(zip(names, counts, strict=True))) for counts in fullest))


def _more(counts: tuple[int, ...], index: int) -> tuple[int, ...]:
    return (*counts[:index], counts[index] + 1, *counts[index + 1 :])


def fewest_cards(cards: Sequence[Layout], needs: Mapping[str, int]) -> list[Layout]:
    """Drops every card that `needs` does not require, and returns the rest."""
    if cards.count(WHOLE_CARD) == len(cards):
        return list(cards[: needs.get(WHOLE, 0)])
    left = total(cards)
    kept = []
    for card in sorted(cards, key=lambda card: sum(min(count, needs.get(name, 0)) for name, count in card)):
        if all(left[name] - count >= needs.get(name, 0) for name, count in card):
            for name, count in card:
                left[name] -= count
        else:
            kept.append(card)
    return kept


@lru_cache(maxsize=1024)
def split_over_cards(model: GpuModel, slices: Layout, cards: int) -> tuple[Layout, ...] | None:
    """Splits a node's total of slices into a legal layout for each of exactly `cards` cards."""
    profiles = [profile for profile in reversed(model.profiles) if profile.name in dict(slices)]
    if len(profiles) < len(slices) or not 0 < cards <= sum(count for _, count in slices):
        return None
    layouts = [Counter(dict(layout)) for layout in fullest_layouts(model, dict(slices))]
    even = Counter({name: count // cards for name, count in slices if count % cards == 0})
    if len(even) == len(slices) and any(even <= layout for layout in layouts):
        return (layout_of(even),) * cards
    # People and plans fill their cards, so a split into full ones is the likeliest.
    searches = (_Search(model, profiles, layouts, full) for full in (True, False))
    found = next(filter(None, (search.cover(Counter(dict(slices)), cards) for search in searches)), None)
    if found is None:
        return None
    while len(found) < cards:
        fullest = max(found, key=Counter.total)
        name = next(iter(+fullest))
        fullest[name] -= 1
        found.append(Counter({name: 1}))
    return tuple(sorted(map(layout_of, found)))


class _Search:
    """Searches depth first for such layouts, trying the largest slice and the fullest card first."""

    def __init__(
        self, model: GpuModel, profiles: list[MigProfile], layouts: list[Counter[str]], full: bool
    ) -> None:
        self._model, self._profiles, self._layouts, self._full = model, profiles, layouts, full
        self._failed: set[tuple[Layout, int]] = set()

    def cover(self, left: Counter[str], cards: int) -> list[Counter[str]] | None:
        if not left:
            return None if self._full and cards else []
        state = (layout_of(left), cards)
        if state in self._failed or len(self._failed) > _SEARCH_STEPS or self._fill(left) > cards:
            return None
        largest = next(profile.name for profile in self._profiles if left[profile.name])
        choices = [
            layout & left
            for layout in self._layouts
            if layout[largest] and (layout <= left or not self._full)
        ]
        for card in sorted(choices, key=self._fill, reverse=True):
            if (rest := self.cover(left - card, cards - 1)) is not None:
                return [card, *rest]
        self._failed.add(state)
        return None

    def _fill(self, counts: Counter[str]) -> float:
        compute = sum(counts[profile.name] * profile.compute_slices for profile in self._profiles)
        memory = sum(counts[profile.name] * profile.memory_slices for profile in self._profiles)
        return max(compute / self._model.compute_slices, memory / self._model.memory_slices)


def cards_to_cut(model: GpuModel | None, devices: Counter[str]) -> int:
    """Counts the cards for these devices, if each card in turn gets the layout that takes most of the rest.

    A slice that the catalogue lacks counts as a card.
    """
    sizes = (
        {profile.name: profile.compute_slices + profile.memory_slices for profile in model.profiles}
        if model
        else {}
    )
    left = Counter({name: count for name, count in (+devices).items() if name in sizes})
    cards = (+devices).total() - left.total()
    layouts = [Counter(dict(layout)) for layout in fullest_layouts(model, left)] if model else []
    while left:
        # Squares put large slices first, which are the hardest to place.
        taken = max(
            (layout & left for layout in layouts),
            key=lambda cut: sum(sizes[name] ** 2 * n for name, n in cut.items()),
        )
        times = min(left[name] // count for name, count in taken.items())
        left -= Counter({name: count * times for name, count in taken.items()})
        cards += times
    return cards
