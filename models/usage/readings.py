"""The one figure that a cluster without Prometheus can give."""

from models.values import Value


class Reading(Value):
    """The current reading from metrics.k8s.io, for the busiest replica."""

    cpu_cores: float
    memory_bytes: int
