"""The operator's one policy: what `reconcile` may do, where, when, and how much at once."""

from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from models.durations import parse_duration

MAX_PODS = 5

Disruptive = Literal["stop-idle", "resize", "repartition"]
Automated = Literal["publish", Disruptive]
Acceptable = Literal[
    "lower-reservation", "fewer-gpus", "scale-to-zero", "share", "share-unenforced", "share-across-namespaces"
]
SIZING_ACTIONS: tuple[Disruptive, ...] = ("resize", "repartition")
"""The actions under which a workload's size can change, the more direct one first."""


def _duration(text: object) -> timedelta:
    if isinstance(text, timedelta):
        return text
    return timedelta(seconds=0 if text in (0, "0", "0s") else parse_duration(text))


def listed(value: object) -> object:
    """Takes one text for a list of one."""
    return [value] if isinstance(value, str) else value


Duration = Annotated[timedelta, BeforeValidator(_duration)]
Count = Annotated[int, Field(ge=1, strict=True)]
_OneOrMore = BeforeValidator(listed)


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class MaintenanceWindow(_Table):
    """A time in which these actions may begin. An action that no window names may begin at any time."""

    schedule: str
    """When it opens, as in a CronJob."""
    duration: Duration | None = None
    """Without one, it is open for the one pass that comes next."""
    actions: Annotated[tuple[Disruptive, ...], _OneOrMore] = ("stop-idle", "resize", "repartition")


class Automation(_Table):
    """The table `[automation]` of the settings. docs/reference.md is written from its docstrings."""

    actions: Annotated[tuple[Automated, ...], _OneOrMore] = ()
    """The actions that `reconcile` may take."""
    dry_run: Annotated[tuple[Literal[Automated, "notify"], ...], _OneOrMore] = ()
    """These are only shown, even with `--yes`."""
    namespaces: Annotated[tuple[str, ...], _OneOrMore] = ()
    """Patterns of the namespaces that need no annotation to opt in."""
    accept: Annotated[tuple[Acceptable, ...], _OneOrMore] = ()
    """The alternatives to take as changes."""

    stop_idle_after: Annotated[Duration, Field(gt=timedelta())] = timedelta(hours=24)
    """How long a GPU must be idle before the warning. A tenant may shorten it."""
    grace: Duration = timedelta(hours=12)
    """The time from the delivery of a warning to the stop."""
    max_snooze: Duration = timedelta(days=30)
    """An `ignore-until` further off than this holds off no stop."""
    warn_by_event: bool = False
    """Stop a workload although no message has reached its owner."""
    stop_gitops: bool = False
    """Stop what Argo CD, Flux or Helm would start again."""

    restart_annotated: bool = False
    """Give a service that is annotated for `apply` all of its advice, even where that frees no card."""
    undo_regressed: bool = True
    """Mend those of its own changes that did harm."""

    leave_nodes: Annotated[tuple[str, ...], _OneOrMore] = ()
    """Patterns of the nodes that keep their layout."""
    operator_namespace: str | None = None
    """The GPU operator's namespace, if it is not found."""

    max_pods: Count = MAX_PODS
    """The pods disrupted at once, in the whole cluster."""
    max_nodes: Count = 1
    """The nodes cordoned at once. Pods are evicted from only one at a time."""
    max_changes: Count = 25
    """The warnings, the stops and the changes of size that one pass may begin, each counted apart."""
    wait_timeout: Annotated[Duration, Field(gt=timedelta())] = timedelta(minutes=10)
    """How long a rollout, an eviction or a MIG manager may go without progress."""
    windows: tuple[MaintenanceWindow, ...] = ()
    """Maintenance windows, each with a cron `schedule` and optionally a `duration` and `actions`."""
    time_zone: str = "UTC"
    """The time zone of the windows."""

    @property
    def changes_sizes(self) -> bool:
        return any(action in self.actions for action in SIZING_ACTIONS)

    def covers(self, namespace: str) -> bool:
        """Tells whether the policy opts the namespace in."""
        return any(fnmatchcase(namespace, pattern) for pattern in self.namespaces)
