"""The obstacles of an entry, also in a report that was stored before they were data."""

import re

from models.findings import FindingCode
from models.kube.obstacles import Obstacle, Source, blocked_by
from models.report import Recommendation
from models.sizes import ModelName

_SOURCES: dict[str, Source] = {"LimitRange": "LimitRange", "ResourceQuota": "ResourceQuota", "Queue": "Kueue"}


def blocking_obstacles(entry: Recommendation, model: ModelName) -> tuple[Obstacle, ...]:
    outcome = entry.outcome(model)
    if outcome.availability != "blocked":
        return ()
    return outcome.obstacles or _from_message(entry, model)


def _from_message(entry: Recommendation, model: ModelName) -> tuple[Obstacle, ...]:
    """Such a report has a sentence for each model, or one for both. It does not name the resource."""
    message = " ".join(
        finding.message for finding in entry.findings if finding.code == FindingCode.NOT_SCHEDULABLE
    )
    sentence = re.search(rf"The (?:advice|{model} size) cannot run today: (.*?)\.(?: [A-Z`]|$)", message)
    reasons = re.split(r"; (?!set a limit)", sentence[1] if sentence else message.removesuffix("."))
    return tuple(
        blocked_by(next((source for word, source in _SOURCES.items() if word in reason), "Node"), "", reason)
        for reason in filter(None, reasons)
    )
