"""Which of a report's running entries may not be evicted or stopped, and why."""

from collections.abc import Mapping
from functools import cache

from models.findings import FindingCode
from models.kube.disruption import Situation
from models.kube.kinds import Kind, find_kind
from models.kube.opt_outs import IGNORE_ANNOTATION
from models.kube.owners import Lifecycle
from models.kube.placement import QUEUE_LABEL
from models.report import Recommendation


class Protections:
    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self._kinds = kinds
        self._judged = cache(self._judge)  # thousands of entries are of a few sorts

    def of(self, entry: Recommendation) -> Mapping[str, str]:
        """Returns the codes that rule out an `evict` or a `stop` of a running entry.

        A report that read the live object has them. Otherwise the same rule judges what the entry shows.
        """
        return entry.protected_from or self._judged(
            entry.kind,
            entry.api_group,
            entry.lifecycle,
            entry.placement.queue,
            entry.has(FindingCode.IGNORED),
        )

    def _judge(
        self, name: str, api_group: str | None, lifecycle: Lifecycle, queue: str | None, ignored: bool
    ) -> Mapping[str, str]:
        kind = find_kind(self._kinds, name, api_group) or Kind(kind="Unknown")
        metadata = {
            "name": "",
            "labels": {QUEUE_LABEL: queue} if queue else {},
            "annotations": {IGNORE_ANNOTATION: "true"} if ignored else {},
        }
        kind = kind.model_copy(update={"lifecycle": lifecycle})
        return Situation(kind, {"metadata": metadata}, [{"metadata": {}}]).lasting_objections()
