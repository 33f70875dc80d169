"""When a workload's image, arguments or card gave way to others."""

from collections.abc import Iterable, Iterator

from models.usage.buckets import Usage
from models.usage.workloads import Change

_ROLLOUT_BUCKETS = 8  # old and new may run side by side for two hours; for longer, they are variants


def changes_of(
    images: Iterable[tuple[str, Usage]],
    arguments: Iterable[tuple[str, Usage]],
    cards: Iterable[tuple[str, Usage]],
) -> tuple[Change, ...]:
    """The changes, oldest first, from pairs of a value ("" if unknown) and the usage seen under it."""
    found = [
        *(Change(last, f"the image changed from {old} to {new}") for last, old, new in _successions(images)),
        *(Change(last, "the arguments changed") for last, _, _ in _successions(arguments)),
        *(Change(last, f"the card changed from {old} to {new}") for last, old, new in _successions(cards)),
    ]
    return tuple(sorted(found, key=lambda change: change.last_old_bucket))


def _successions(seen: Iterable[tuple[str, Usage]]) -> Iterator[tuple[int, str, str]]:
    spans: dict[str, tuple[int, int]] = {}
    for value, usage in seen:
        if value and usage.length:
            first, last = spans.get(value, (usage.first_bucket, usage.last_bucket))
            spans[value] = min(first, usage.first_bucket), max(last, usage.last_bucket)
    ordered = sorted(spans, key=lambda value: (spans[value][1], spans[value][0], value))
    for index in range(1, len(ordered)):
        old, new = ordered[index - 1], ordered[index]
        ended, began = spans[old][1], min(spans[value][0] for value in ordered[index:])
        if spans[old][0] < began and ended - _ROLLOUT_BUCKETS <= began and ended < spans[new][1]:
            yield ended, old, new
