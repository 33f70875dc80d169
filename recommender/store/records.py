"""Which of several stored accounts of one container stands."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from models.usage.history import PodRecord

_OWNER_FIELDS = ("kind", "name", "role", "run")
_DETAIL_FIELDS = ("labels", "node", "image", "size")


class Account(NamedTuple):
    """A PodRecord as JSON, so that only the one that stands needs parsing."""

    confirmed: bool
    as_of: float  # epoch seconds
    text: str


Accounts = Mapping[tuple[str, str], Account]  # by pod and container


def accounts_of(records: Iterable[PodRecord], end: float, now: float) -> Accounts:
    """Metrics describe a pod as it was at the end of what was fetched; the API server, as it is now."""
    return {
        (record.pod, record.container): Account(
            record.confirmed, now if record.confirmed else min(end, now), record.model_dump_json()
        )
        for record in records
    }


def reconcile(groups: Iterable[Accounts]) -> dict[tuple[str, str], Account]:
    """A confirmed account beats any other, then the later one does, then the one given later."""
    standing: dict[tuple[str, str], Account] = {}
    for group in groups:
        for key, account in group.items():
            known = standing.get(key, account)
            older, newer = (account, known) if known[:2] > account[:2] else (known, account)
            standing[key] = newer if newer.confirmed or newer.text == older.text else _filled(newer, older)
    return standing


def _filled(newer: Account, older: Account) -> Account:
    """An hour in which kube-state-metrics was down must not cost a pod its owner or its size."""
    new, old = PodRecord.model_validate_json(newer.text), PodRecord.model_validate_json(older.text)
    blanks = [name for name in _DETAIL_FIELDS if not getattr(new, name)]
    if new.kind == "Pod" or (new.size is None and old.size is not None):
        blanks += _OWNER_FIELDS
    filled = new.model_copy(update={name: getattr(old, name) for name in blanks})
    return newer if filled == new else newer._replace(text=filled.model_dump_json())
