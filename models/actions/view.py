"""What a decision may look at: the cluster at one moment, the time, and what the user has allowed."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Protocol, TypeVar

from models.automation import Automation
from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.kube.kinds import Kind
from models.kube.nodes import UNFINISHED_PODS, Node, read_node
from models.kube.scheduling import ClusterState
from models.refusals import Code, Refusal
from models.resize.journal import Work
from models.values import Json

OVERRIDES = {
    Code.LOW_CONFIDENCE: "--allow-low-confidence",
    Code.GITOPS: "--allow-gitops",
    Code.NO_ROOM: "--allow-no-room",
    Code.UNCHECKED: "--allow-unchecked",
    Code.OPEN_QUOTAS: "--allow-open-quotas",
    Code.OTHER_ADDRESS: "--allow-other-address",
    Code.BACKING_OFF: "--allow-retry",
}

Answer = TypeVar("Answer")


class Reader(Protocol):
    def find(self, path: str) -> Json | None:
        """Returns the object, or None if there is none. A 403 raises a Refusal with the code `forbidden`."""

    def try_list(self, path: str, **query: str) -> tuple[Json, ...] | None:
        """Returns the items; none if the kind is not installed; None if this account may not list them."""


@dataclass(frozen=True)
class Options:
    allowed: frozenset[Code] = frozenset()
    wait: bool = True
    patience: timedelta = timedelta(minutes=10)
    """How long a rollout, an eviction or a MIG manager may go without progress."""
    settle: timedelta = timedelta(seconds=10)
    policy: Automation = field(default_factory=Automation)
    """Under `reconcile`, the operator's. Otherwise one that opts nothing in."""


@dataclass(frozen=True)
class View:
    """Each object is read when it is first asked for, and never changes in this view after that."""

    reader: Reader
    kinds: Mapping[str, Kind]
    catalog: Catalog
    now: datetime
    options: Options = Options()
    reported_nodes: Sequence[Node] | None = None
    """These stand in for the nodes where they cannot be listed."""
    tracked: Mapping[str, Kind] = field(default_factory=dict)
    """The workloads, by path, that may have a change under way."""
    remembered: Mapping[str, Work | None] = field(default_factory=dict)
    """By path, the work that this run knows of and the object does not show."""
    _answers: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def at(self, now: datetime, **fields: Any) -> "View":
        """Returns a view that reads everything afresh."""
        return replace(self, now=now, **fields)

    def once(self, question: object, answer: Callable[[], Answer]) -> Answer:
        """Works an answer out only the first time that the question is asked of this view."""
        if question not in self._answers:
            self._answers[question] = answer()
        known: Answer = self._answers[question]
        return known

    def find(self, path: str) -> Json | None:
        return self.once(path, lambda: self.reader.find(path))

    def find_if_allowed(self, path: str) -> Json | None:
        """Returns None also for an object that this account may not read."""
        try:
            return self.find(path)
        except Refusal:
            return None

    def try_list(self, path: str, **query: str) -> tuple[Json, ...] | None:
        return self.once((path, *query.items()), lambda: self.reader.try_list(path, **query))

    def items(
        self, group: str, versions: Sequence[str], plural: str, namespace: str | None = None
    ) -> tuple[Json, ...] | None:
        """Lists a kind in the first of its versions that has any, in one namespace or in all."""
        scope = f"/namespaces/{namespace}" if namespace else ""
        roots = (f"/apis/{group}/{version}" if group else f"/api/{version}" for version in versions)
        lists = (self.try_list(f"{root}{scope}/{plural}") for root in roots)
        return next((found for found in lists if found != ()), ())

    def core(self, plural: str, namespace: str | None = None) -> tuple[Json, ...] | None:
        return self.items("", ("v1",), plural, namespace)

    @cached_property
    def nodes(self) -> Sequence[Node] | None:
        listed = self.core("nodes")
        return self.reported_nodes if listed is None else [read_node(raw) for raw in listed]

    @cached_property
    def cluster(self) -> ClusterState | None:
        """The nodes with their pods, to be copied before anything is tried. None if either is unreadable."""
        nodes = self.core("nodes")
        pods = None if nodes is None else self.try_list("/api/v1/pods", fieldSelector=UNFINISHED_PODS)
        return None if nodes is None or pods is None else ClusterState(nodes, pods)

    def standing(self, refusals: Iterable[Refusal | None]) -> Iterator[Refusal]:
        """Yields the refusals that no flag has overridden, each with any flag that would."""
        for refusal in refusals:
            if refusal and refusal.code not in self.options.allowed:
                flag = None if self.options.policy.actions else OVERRIDES.get(refusal.code)
                fix = f"{refusal.fix} To go on regardless, add {flag}.".strip() if flag else refusal.fix
                yield replace(refusal, fix=fix)

    def refuse(self, *refusals: Refusal | None) -> None:
        """Raises the first of the refusals that no flag has overridden."""
        for refusal in self.standing(refusals):
            raise refusal


def require_names(*names: str) -> None:
    """Checks names from a file or a command line before they become parts of a URL."""
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,252}", name, re.ASCII):
            raise RightsizerError(f"{name[:80]!r} is not a Kubernetes name.", "Check the name, or the file.")
