"""What a decision comes to: the next step for one object, with the writes that make it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol

from models.actions.view import View
from models.kube.kinds import Kind
from models.outcomes import Action, Phase
from models.refusals import Code, Refusal
from models.resize.journal import Journal, Work, write_journal
from models.values import Json


@dataclass(frozen=True)
class Patch:
    """Turns `before` into `after`, unless the object has changed since `before` was read."""

    path: str
    before: Json
    after: Json
    kind: Kind | None = None  # of a workload, whose containers must come back as they are meant
    subresource: str = ""
    insist: bool = False  # send it even if a dry run shows that something would alter it
    optional: bool = False  # an account that may not make it goes on without


class Create(NamedTuple):
    path: str
    document: Json


class Delete(NamedTuple):
    path: str


class Evict(NamedTuple):
    pod: Json
    optional: bool = False  # an account that may not evict goes on without
    or_delete: bool = False  # it has crashed, and a budget with no pod to spare refuses even that eviction


class Announce(NamedTuple):
    """Leaves an Event, once for each `reason` and `at` however often it is repeated."""

    about: Json
    reason: str
    message: str
    at: datetime


class Call(NamedTuple):
    """A change outside the API server, at a hub or in the store. It has no dry run, so that leaves it out."""

    make: Callable[[], None]


class Remember(NamedTuple):
    """Tells this run of a workload's change under way, which not every kind can store."""

    path: str
    kind: Kind
    work: Work | None


Write = Patch | Create | Delete | Evict | Announce | Call | Remember
Start = Literal["change", "warning", "node"]


class Subject(NamedTuple):
    action: Action
    namespace: str | None
    kind: str
    name: str

    @classmethod
    def of(cls, action: Action, document: Json) -> "Subject":
        return cls(
            action, document["metadata"].get("namespace"), document["kind"], document["metadata"]["name"]
        )

    @property
    def title(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Step:
    """Where one action stands once `writes` are made. Without any, it only says where it stands."""

    subject: Subject
    phase: Phase
    message: str = ""
    writes: Sequence[Write] = ()
    reason: Refusal | None = None
    """Why it was not taken, or did not hold."""
    diff: Sequence[str] = ()
    notes: Sequence[str] = ()
    patch: Sequence[Json] = ()
    """For what Git manages: the change that its manifest needs."""
    checks: Sequence[Write] = ()
    """Writes of later steps, which are only dry-run now so that a change does not fail half-way."""
    held_by: Refusal | None = None
    """What other steps must clear first. The writes then wait, and a dry run shows them all the same."""
    starts: Start | None = None
    """What it counts as against a run's limits."""
    pods: int = 0
    """How many pods it begins to disrupt at once."""
    waits_for: str | None = None
    poll_until: datetime | None = None
    """Up to when a run should keep looking for its effect."""
    more_writes: bool = False
    """It needs further steps to be whole, so even a run with --no-wait sees it through."""
    may_need_a_person: bool = False
    """Its writes may be refused without an error, so that to repeat them is no progress."""
    clears_the_way: bool = False
    """It ends what an earlier run began, and the task's own action is still to come."""
    would_take: "Step | None" = None
    """Of a refusal that holds a step back: that step."""

    @classmethod
    def refusing(cls, subject: Subject, reason: Refusal, **fields: Any) -> "Step":
        phase = Phase.UNCHANGED if reason.code == Code.NOTHING_TO_DO else Phase.REFUSED
        return cls(subject, phase, reason=reason, held_by=reason if reason.clears_soon else None, **fields)

    @classmethod
    def unchanged(cls, subject: Subject, why: str, **fields: Any) -> "Step":
        return cls.refusing(subject, Refusal(Code.NOTHING_TO_DO, why), **fields)

    def held(self, why: Refusal) -> "Step":
        """Returns the refusal that stands for this step until `why` has passed."""
        return self.refusing(self.subject, why, would_take=self).updated(held_by=why)

    def updated(self, **fields: Any) -> "Step":
        return replace(self, **fields)

    @property
    def code(self) -> Code | None:
        return self.reason.code if self.reason else None

    @property
    def changes_something(self) -> bool:
        return any(not isinstance(write, Announce | Remember) for write in self.writes)

    @property
    def was_declined(self) -> bool:
        return self.phase in (Phase.REFUSED, Phase.UNCHANGED)

    @property
    def is_under_way(self) -> bool:
        return self.phase.is_under_way


class Task(Protocol):
    """One action on one object. It keeps no state: each decision starts from what the view shows."""

    @property
    def subject(self) -> Subject: ...

    @property
    def required(self) -> bool:
        """Whether the command has failed if this is refused."""

    def decide(self, view: View) -> Step:
        """Returns the next step, or raises a Refusal. It writes nothing, prints nothing and never waits."""


def journalled(path: str, before: Json, journal: Journal, after: Json | None = None) -> Patch:
    """Makes the patch that writes a journal, together with any other changes in `after`."""
    after = copy.deepcopy(before) if after is None else after
    write_journal(after, journal)
    return Patch(path, before, after)
