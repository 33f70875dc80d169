"""The objects that a report shows as idle or warned."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from models.refusals import Code, Refusal
from models.report import IdleObject, Recommendation, Report, SignOfUse

_SIGNS: dict[SignOfUse, str] = {
    "cpu": "Its GPU is idle, but its CPU is at work. Restart it without the GPU.",
    "activity": "Its GPU is idle, but it has been used lately. Restart it without the GPU, if it needs none.",
    "callers": "Others can call it, and nothing would start it again for them. Let it sleep or share a card.",
    "comes-back": "It has worked again after a pause about this long. Let it sleep or share a card.",
}


@dataclass(frozen=True)
class Candidate:
    """One object, with the report's entries for its containers. Each run of a pool is one candidate."""

    namespace: str
    kind: str
    api_group: str | None
    name: str
    entries: tuple[Recommendation, ...]
    reported_at: datetime | None = None

    @cached_property
    def _seen(self) -> list[IdleObject]:
        """What each of its containers with a GPU showed."""
        holders = (
            entry
            for entry in self.entries
            if entry.run_gpus.get(self.name, entry.current.gpu) and not entry.init
        )
        busy = IdleObject(name=self.name)
        return [
            next((each for each in entry.idle_objects if each.name == self.name), busy) for entry in holders
        ]

    @property
    def idle(self) -> timedelta:
        """For how long nothing has shown use; zero unless all of its GPUs are idle."""
        return timedelta(hours=min((each.unused_hours for each in self._seen), default=0))

    @property
    def gpu_model(self) -> str | None:
        """Its own card, or else that of its entries."""
        models = [each.gpu_model for each in self._seen] + [entry.gpu_model for entry in self.entries]
        return next(filter(None, models), None)

    @property
    def in_use(self) -> Refusal | None:
        """Says what shows that it is in use though its GPU is idle."""
        sign = next(filter(None, (each.sign_of_use for each in self._seen)), None)
        return Refusal(Code.IN_USE, _SIGNS[sign]) if sign else None


def candidates_of(report: Report, namespaces: Sequence[str]) -> list[Candidate]:
    """Lists those that have an idle GPU or a warning, the longest idle first."""
    grouped: dict[tuple[str, str, str | None, str], list[Recommendation]] = defaultdict(list)
    idle = set()
    for entry in report.recommendations:
        if not namespaces or entry.namespace in namespaces:
            idle |= {(entry.namespace, entry.kind, entry.api_group, each.name) for each in entry.idle_objects}
            for name in entry.pool.members if entry.pool else (entry.name,):
                grouped[entry.namespace, entry.kind, entry.api_group, name].append(entry)
    found = [
        Candidate(*key, tuple(entries), report.generated_at)
        for key, entries in grouped.items()
        if key in idle
    ]
    return sorted(found, key=lambda each: (-each.idle, each.kind, each.namespace, each.name))
