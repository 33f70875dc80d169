"""How much may be disrupted at once in the whole cluster, and how much one run may begin."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from models.actions.effects import under_way
from models.actions.steps import Start, Step
from models.actions.view import View
from models.automation import MAX_PODS
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.resize.journal import Work, journal_if_sound
from models.wording import counted

_LIMITS: dict[Start, str] = {"change": "max_changes", "warning": "max_changes", "node": "max_nodes"}


@dataclass(frozen=True)
class Budget:
    max_pods: int = MAX_PODS
    max_nodes: int = 1
    """These two are at once, and count what any run has under way."""
    per_run: Mapping[Start, int | None] = field(default_factory=dict)
    closed: Refusal | None = None
    """Why nothing but a warning may begin now, as outside a maintenance window."""
    is_of_policy: bool = False
    """The limits are keys of the policy, and the next pass comes by itself."""

    def over_limit(self, step: Step, begun: Counter[Start]) -> Refusal | None:
        """Refuses a step that would begin more than one run may."""
        if self.closed and step.starts in ("change", "node"):
            return self.closed
        if (
            step.starts is None
            or (limit := self.per_run.get(step.starts)) is None
            or begun[step.starts] < limit
        ):
            return None
        fix = "Run the command again, or raise that limit."
        return Refusal(Code.OVER_LIMIT, f"{self._spelt(_LIMITS[step.starts])} is {limit}.", fix)

    def over_budget(self, step: Step, view: View) -> Refusal | None:
        """Holds a step back until enough of what is under way has ended.

        One that is larger than the whole budget goes alone, or it would never go.
        """
        if not (step.pods or step.phase == Phase.DRAINING) or step.starts is None:
            return None
        nodes = _nodes_under_way(view)
        if step.phase == Phase.DRAINING and len(nodes) >= self.max_nodes:
            cause = f"It waits its turn: {counted(len(nodes), 'node')} being repartitioned."
            return Refusal(Code.OVER_BUDGET, cause, "Run the command again.", clears_soon=True)
        pods = sum(work.pods for _, work in under_way(view)) + sum(work.pods for work in nodes)
        if pods and pods + step.pods > self.max_pods:
            limit = f"{self._spelt('max_pods')} {self.max_pods}"
            cause = f"It waits its turn: {counted(pods, 'pod')} being disrupted ({limit})."
            return Refusal(Code.OVER_BUDGET, cause, "Run the command again.", clears_soon=True)
        return None

    def _spelt(self, limit: str) -> str:
        return limit if self.is_of_policy else f"--{limit.replace('_', '-')}"


def _nodes_under_way(view: View) -> list[Work]:
    """Lists the work of nodes that are being drained or relabelled, and are not overdue."""
    works = (journal_if_sound(node).work for node in view.core("nodes") or ())
    return [work for work in works if work and work.phase != "waiting" and view.now < work.deadline]
