"""What the page of changes shows of `reconcile`: where things stand, and what has happened lately."""

from collections.abc import Sequence

from models.outcomes import Outcome, Pass, Phase
from recommender.store.documents import DocumentStore

_MOST_PASSES = 50  # of earlier ones, a store keeps only those in which something happened
# What is listed of the last pass, in this order, with its label and tone.
_STANDING = {
    Phase.FAILED: ("Failed", "bad"),
    Phase.REVERTING: ("Rolling back", "warn"),
    Phase.DRAINING: ("Draining", "info"),
    Phase.VERIFYING: ("Under way", "info"),
    Phase.ANNOUNCED: ("Warned", "warn"),
    Phase.WAITING: ("Waiting", "info"),
    Phase.PROPOSED: ("Would do", "good"),
    Phase.REFUSED: ("Left", "plain"),
}
_STUCK = ("Stuck", "bad")
_LABELS = _STANDING | {
    Phase.DONE: ("Done", "good"),
    Phase.REVERTED: ("Rolled back", "bad"),
    Phase.CANCELLED: ("Cancelled", "plain"),
}

Row = tuple[Outcome, tuple[str, str]]  # with its label and tone


def recent_passes(store: DocumentStore) -> tuple[Pass, ...]:
    """Reads the last passes, the newest first. Of all but that one, it keeps only the events."""
    loaded = filter(None, (store.load(saved, Pass) for saved in store.saved(Pass)[::-1][:_MOST_PASSES]))
    return tuple(
        each.model_copy(update={"outcomes": tuple(each.events)}) if place else each
        for place, each in enumerate(loaded)
    )


def standing(last: Pass) -> list[Row]:
    """Lists what is stuck, under way, proposed or left. Of what is left, Git's patches come first."""
    stuck, order = {each.key: each for each in last.stuck}, list(_STANDING)
    shown = (each for each in last.outcomes if each.action != "publish" or each.code)
    rest = (each for each in shown if each.phase in _STANDING and each.key not in stuck)
    ranked = sorted(rest, key=lambda each: (order.index(each.phase), not each.patch))
    return [
        (each, _STUCK if each.key in stuck else _LABELS[each.phase]) for each in (*stuck.values(), *ranked)
    ]


def events(passes: Sequence[Pass]) -> list[Row]:
    return [(each, _LABELS[each.phase]) for record in passes for each in record.events]
