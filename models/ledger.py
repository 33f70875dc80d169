"""The ledger: each change that this program made, and what it has freed so far.

It is a stored format, in the store and in each report. Add fields with defaults; never redefine one.
"""

from typing import Literal

from pydantic import AwareDatetime, Field

from models.size_changes import Baseline
from models.sizes import Gpu
from models.values import Value


class LedgerEntry(Value):
    """A stop, the changes of one container's GPU, or a layout: one node's, or a namespace's shared cards."""

    action: Literal["stop", "resize", "layout"]
    kind: str
    name: str
    role: str | None = None
    container: str = ""
    at: AwareDatetime
    gpu_model: str | None = None
    baseline: Baseline | None = None
    """What the workload held before. Null for a layout."""
    given: tuple[Gpu, ...] = ()
    """Of a resize: each GPU that it has been given, in turn."""
    in_force: bool = True
    """False once it has been undone or overridden. What it had saved stays."""
    cards_freed: int = 0
    """Physical cards, now. A layout that divides cards takes them, so it is negative."""
    gpu_hours: float = 0
    cost: float | None = None
    """The price of those hours; null where the card has none."""
    unmeasured_hours: float = 0
    """The hours for which no saving is counted, since nothing shows what was held."""
    settled_until: AwareDatetime
    """Late samples can no longer change what came before this. Each report counts the rest afresh."""
    settled: tuple[float, float | None, float] = (0, None, 0)
    """The `gpu_hours`, `cost` and `unmeasured_hours` up to then."""
    cards_each_hour: float | None = None
    """What it was saving when it was last seen."""
    pods_digest: str = ""
    """Of the pods that held its GPUs then. The same pods have held the same GPUs ever since."""

    @property
    def key(self) -> tuple[str, str, str, str | None, str]:
        """Is the same for entries that did the same thing to the same container or node."""
        return self.action, self.kind, self.name, self.role, self.container


class Account(Value):
    """The entries of one namespace or, with no namespace, those of the nodes."""

    namespace: str | None
    since: AwareDatetime
    until: AwareDatetime
    """The end of the last report that saw it."""
    labels: dict[str, str] = Field(default_factory=dict)
    """The namespace's, as they were last seen."""
    entries: tuple[LedgerEntry, ...] = ()
