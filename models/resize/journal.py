"""The journal: one annotation on each object that was changed, written in the same request as the change.

It holds what `undo` puts back, the change that is under way with its phase and deadline, and the failures
that later runs back off from. It is a stored format. Add fields with defaults, or else add a migration.

The annotation's text is a `Journal` as JSON, without the fields that have their defaults, and with two more:
`version`, and `of`, the `Kind/name` of the object that it was written for.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Literal, Self

import orjson
from pydantic import AwareDatetime, Field

from models.devices.nvidia import CONFIG_LABEL, SHARED_SUFFIX
from models.errors import RightsizerError
from models.kube.kinds import Kind
from models.kube.kueue_stops import is_active, marked_among
from models.kube.nodes import Node
from models.outcomes import Action
from models.plan import WHOLE, QuotaChange, describe_devices
from models.refusals import Code, Refusal
from models.resize.edits import Edit, overwritten, prune, revert
from models.values import Json, Value, dig, put
from models.versions import upgraded
from models.wording import moment

ANNOTATION = "gpu-rightsizer/undo"
UNPARTITIONED = "all-disabled"
# Annotations may total 256 KiB. Older steps are merged, which loses nothing that undo needs.
MAX_STEPS = 8

_PATH = ("metadata", "annotations", ANNOTATION)
# A nightly run tries again on the second night, and then after 3, 6, 12, 24 and 30 days. These are chosen.
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = timedelta(hours=36), timedelta(days=30)


class UndoStep(Value):
    """One change of size."""

    at: AwareDatetime
    report: AwareDatetime | None = None
    """When the report behind it was made."""
    edits: tuple[Edit, ...]
    in_place: bool = False
    """The edits were made to the running pods, not to the template."""
    by_plan: bool = False
    """It was a plan's move, so `undo --plan` takes it back."""


class StopRecord(Value):
    """The one value that stopped an idle workload."""

    at: AwareDatetime
    path: tuple[str, ...]
    """Where the value is, from the object's root."""
    before: bool | int | str | None = None
    after: bool | int | str
    pods: int = 0
    """How many ran."""
    gpu_model: str | None = None
    """Their card, by which the ledger prices the stop once the metrics have forgotten them."""
    by_kueue: bool = False
    """We deactivated its Workload, and it is Kueue that sets the value."""

    def is_in_force(self, document: Json, kueue_workloads: Sequence[Json] = ()) -> bool:
        """Tells whether the object is still stopped by this stop, and has not been started since."""
        if self.by_kueue and kueue_workloads:
            return (marked := marked_among(kueue_workloads)) is not None and not is_active(marked)
        return bool(dig(document, *self.path) == self.after)


class NodeLayout(Value):
    """A node's MIG labels, and the devices that it offers under them."""

    labels: dict[str, str | None] = Field(default_factory=dict)
    """Null is absent."""
    offers: dict[str, int] = Field(default_factory=dict)
    """Devices by profile; `whole` counts unpartitioned cards."""

    @classmethod
    def of(cls, node: Node, keys: Iterable[str] = ()) -> Self:
        counts: Counter[str] = Counter()
        for resource, count in node.gpus.items():
            counts[node.profile_given(resource) or WHOLE] += count
        return cls(labels={key: node.labels.get(key) for key in keys}, offers=dict(+counts))

    @property
    def name(self) -> str:
        return self.labels.get(CONFIG_LABEL) or UNPARTITIONED

    def labels_match(self, node: Node) -> bool:
        return all(node.labels.get(key) == value for key, value in self.labels.items())

    def offered_by(self, node: Node) -> bool:
        """Tells whether the node has these devices. Time-slicing multiplies them, so there any count does."""
        live = self.of(node).offers
        shared = node.share or any(resource.endswith(SHARED_SUFFIX) for resource in node.gpus)
        return live.keys() == self.offers.keys() if shared else live == self.offers

    def describe(self) -> str:
        return describe_devices(self.offers)


class LayoutRecord(Value):
    """The repartitioning of a node."""

    at: AwareDatetime
    original: NodeLayout
    """What undo returns to."""
    current: NodeLayout
    """What the last finished change left."""


class QuotaRecord(Value):
    """The limits that plans have set on a quota or a queue."""

    changes: tuple[QuotaChange, ...] = ()
    """Oldest first."""
    offered: dict[str, int] = Field(default_factory=dict)
    """By resource, what the cluster offered before. A new limit stays for as long as it offers more."""


class PolicyRecord(Value):
    """The change that pointed the GPU operator's ClusterPolicy at our layouts."""

    original: str | None = None
    """The ConfigMap that the ClusterPolicy named."""
    new_blocks: int = 0
    """As in an Edit."""
    added: tuple[str, ...] = ()
    """The layouts that only our ConfigMap defines."""


class Rollout(Value):
    """What the pods must come to, and enough of the old ones to tell the new from them."""

    edits: tuple[Edit, ...]
    in_place: bool = False
    by_plan: bool = False
    replaces: int = 0
    """How many pods are to be replaced."""
    revisions: tuple[str, ...] = ()
    """The template or revision hashes of the old pods."""
    newest_pod: str = ""
    """The latest `creationTimestamp` among the old pods."""
    images: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """By container, those that the template named and the old pods ran."""


class Eviction(Value):
    """A pod that is being moved off a node, and what shows that its successor has come."""

    pod: str
    controller: str
    """These two are uids."""
    ready: bool
    siblings: int
    """How many of the controller's pods were as far along as this one, itself included."""
    owner_path: str
    """The API path of the workload that it belongs to."""


class Repartition(Value):
    """A node on its way from the layout `origin` to `goal`."""

    origin: NodeLayout
    goal: NodeLayout
    was_cordoned: bool = False
    """It was cordoned before we began, and so stays cordoned afterwards."""
    old_state: str | None = None
    """The MIG manager's state before the node was relabelled."""
    evicting: Eviction | None = None
    evicting_too: tuple[Eviction, ...] = ()
    """With `evicting`, the pods whose successors are awaited."""
    seen_state: str | None = None
    """The MIG manager's state for which the deadline was last put off."""


class Work(Value):
    """The change that is under way. It ends when its effect is seen, or when it has been taken back."""

    action: Action
    phase: Literal["waiting", "draining", "verifying", "reverting"]
    since: AwareDatetime
    deadline: AwareDatetime
    pods: int = 0
    """How many pods it disrupts at once, which the budget counts."""
    rollout: Rollout | None = None
    node: Repartition | None = None
    """A change of size has `rollout`, and a change of a node has `node`."""


class Failure(Value):
    """The last change of one action that did not hold."""

    at: AwareDatetime
    code: str
    cause: str = ""
    attempts: int = 1
    """How many tries in a row have failed. Each doubles the wait for the next."""
    edits: tuple[Edit, ...] = ()
    """Of a resize: what was tried."""
    outlasted_by: tuple[str, ...] = ()
    """Of a node that waited in vain: the uids of the batch pods. Do not cordon it again while they run."""

    @property
    def reason(self) -> Refusal:
        return Refusal(
            Code(self.code) if self.code in list(Code) else Code.ERROR, self.cause, retry_at=self.retry_at
        )

    @property
    def retry_at(self) -> datetime:
        return self.at + min(_FIRST_BACK_OFF * (1 << min(max(self.attempts, 1) - 1, 8)), _LONGEST_BACK_OFF)

    def back_off(self, now: datetime) -> Iterator[Refusal]:
        """Refuses another try while it is too early for one."""
        if now < self.retry_at:
            cause = f"It is not tried again before {moment(self.retry_at)} UTC, since the last try failed."
            yield Refusal(Code.BACKING_OFF, f"{cause} {self.cause}", retry_at=self.retry_at)


class Journal(Value):
    """A workload has `steps` and `stop`, a node `layout`, a quota `quota` and a ClusterPolicy `policy`."""

    steps: tuple[UndoStep, ...] = ()
    """Oldest first."""
    stop: StopRecord | None = None
    layout: LayoutRecord | None = None
    quota: QuotaRecord | None = None
    policy: PolicyRecord | None = None
    work: Work | None = None
    failures: dict[str, Failure] = Field(default_factory=dict)
    """By action."""

    def updated(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def with_failure(self, action: Action, why: Refusal, now: datetime, **details: Any) -> Self:
        earlier = self.failures.get(action)
        attempts = earlier.attempts + 1 if earlier else 1
        failure = Failure(at=now, code=why.code, cause=why.cause[:500], attempts=attempts, **details)
        return self.updated(failures=self.failures | {action: failure})

    def without_failure(self, action: Action) -> Self:
        return self.updated(failures={name: past for name, past in self.failures.items() if name != action})


def read_journal(document: Json) -> Journal:
    """Reads the object's journal, which is empty if there is none. A damaged one raises an error."""
    if (text := dig(document, *_PATH)) is None:
        return Journal()
    what = f"The annotation {ANNOTATION} on {_identity(document)}"
    try:
        content = orjson.loads(text)
        # Controllers copy annotations to their children, where a journal means nothing.
        if content.setdefault("of", _identity(document)) != _identity(document):
            return Journal()
        return Journal.model_validate(upgraded(content, content.get("version", 1), what, [_from_version_1]))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        fix = "Repair it, or remove it and so give up undoing earlier changes."
        raise RightsizerError(f"{what} is damaged.", fix) from error


def journal_if_sound(document: Json) -> Journal:
    """Reads a damaged journal as empty, for a look at others' objects: one must not hold up the rest."""
    with suppress(RightsizerError):
        return read_journal(document)
    return Journal()


def write_journal(document: Json, journal: Journal) -> None:
    """Puts the journal on the object, or removes the annotation once there is nothing left in it."""
    content = journal.updated(steps=_compacted(journal.steps)).model_dump(mode="json", exclude_defaults=True)
    text = orjson.dumps({"version": 2, "of": _identity(document), **content}).decode()
    put(document, _PATH, text if content else None)
    prune(document, _PATH[:-1], 1)


def _identity(document: Json) -> str:
    return f"{document.get('kind')}/{document['metadata']['name']}"


def _from_version_1(record: Json) -> Json:
    """Version 1 had a format for each kind of object. That of workloads is still a part of the journal."""
    kind = record["of"].partition("/")[0]
    if kind in ("ResourceQuota", "ClusterQueue"):
        return {"quota": record}
    if kind == "ClusterPolicy":
        return {"policy": record}
    if kind != "Node":
        return record
    journal: Json = {"layout": record}
    if work := record.get("work"):
        waits = work["phase"] == "draining" and work.get("deadline")
        phases = {"draining": "draining", "labelled": "verifying", "restoring": "reverting"}
        journal["work"] = {
            "action": "undo" if work["goal"] == record["original"] else "repartition",
            "phase": "waiting" if waits else phases[work["phase"]],
            "since": record["at"],
            "deadline": work.get("deadline") or datetime.fromisoformat(record["at"]) + timedelta(minutes=10),
            "node": work,
        }
    if pods := record.get("outlasted_by"):
        journal["failures"] = {
            "repartition": {"at": record["at"], "code": "batch-work", "outlasted_by": pods}
        }
    return journal


def _compacted(steps: Sequence[UndoStep]) -> tuple[UndoStep, ...]:
    kept = [step for step in steps if step.edits]
    while len(kept) > MAX_STEPS:
        first = kept.pop(0)
        alike = (index for index, step in enumerate(kept) if step.in_place == first.in_place)
        if (index := next(alike, None)) is None:  # the only one of its sort: merge the next two instead
            kept[:2] = [first, _merged(kept[0], kept[1])]
        else:
            kept[index] = _merged(first, kept[index])
    return tuple(kept)


def _merged(first: UndoStep, second: UndoStep) -> UndoStep:
    return second.model_copy(update={"edits": tuple(net_edits([first, second]))})


def net_edits(steps: Iterable[UndoStep]) -> list[Edit]:
    """Returns one edit for each value: from what it was before the first step to what the last made it."""
    net: dict[tuple[object, ...], Edit] = {}
    for edit in (edit for step in steps for edit in step.edits):
        where = (edit.role, edit.container, edit.area, edit.key)
        net[where] = net.get(where, edit).model_copy(update={"after": edit.after})
    return list(net.values())


def template_edits(steps: Iterable[UndoStep]) -> list[Edit]:
    return net_edits(step for step in steps if not step.in_place)


def still_ours(kind: Kind, document: Json, steps: Sequence[UndoStep]) -> list[UndoStep]:
    """Drops from the steps the values that someone has set since. Theirs is what a later undo returns to."""
    taken = overwritten(kind, document, template_edits(steps))
    return [
        step.model_copy(
            update={"edits": tuple(edit for edit in step.edits if step.in_place or edit.group not in taken)}
        )
        for step in steps
    ]


def without(kind: Kind, document: Json, step: UndoStep) -> Json:
    """Returns the object as it would be had the step not been taken."""
    earlier = copy.deepcopy(document)
    revert(kind, earlier, template_edits([step]))
    return earlier
