"""The limits that people state for a server's request latency."""

from pydantic import BaseModel, ConfigDict

MAX_LATENCY_ANNOTATION = "gpu-rightsizer/max-latency"


class LatencyLimit(BaseModel):
    """One table of `[[latency_limits]]` in the settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
