"""The limits that people state for a server's request latency."""

from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from models.automation import listed
from models.durations import parse_latency

MAX_LATENCY_ANNOTATION = "gpu-rightsizer/max-latency"
NAMESPACE_PLACEHOLDER = '"$namespace"'

_Patterns = Annotated[tuple[str, ...], BeforeValidator(listed)]


def _of_one_namespace(query: str) -> str:
    if NAMESPACE_PLACEHOLDER not in query:
        raise ValueError(f"it is run for each namespace, so select with namespace={NAMESPACE_PLACEHOLDER}")
    return query.strip()


class LatencyLimit(BaseModel):
    """One table of `[[latency_limits]]` in the settings. The patterns take `*` and `?`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    namespaces: _Patterns = ("*",)
    workloads: _Patterns = ("*",)
    max_latency: Annotated[float, BeforeValidator(parse_latency)]
    """It is held in seconds."""
    query: Annotated[str, AfterValidator(_of_one_namespace)] | None = None
    """PromQL that gives seconds by `namespace` and `pod`, in place of the server's own metrics."""

    def covers(self, namespace: str, workload: str | None = None) -> bool:
        """Tells whether it applies to the workload or, without one, to any in the namespace."""
        return any(fnmatchcase(namespace, pattern) for pattern in self.namespaces) and (
            workload is None or any(fnmatchcase(workload, pattern) for pattern in self.workloads)
        )
