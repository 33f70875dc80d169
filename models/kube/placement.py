"""Which nodes a pod may run on."""

from pydantic import Field

from models.values import Json, Value


class Placement(Value):
    """What decides where a workload's pods may run."""

    replicas: int | None = None
    """The number of pods that the owner asks for now; 0 if it is suspended, finished or deleted."""
    scheduler: str | None = None
    queue: str | None = None
    """The Kueue LocalQueue."""
    labels: dict[str, str] = Field(default_factory=dict)
    node_selector: dict[str, str] = Field(default_factory=dict)
    affinity: Json = Field(default_factory=dict)
    tolerations: tuple[Json, ...] = ()
