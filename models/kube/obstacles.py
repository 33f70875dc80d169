"""What keeps a size from running today. Decisions read these fields, never the message."""

from collections.abc import Iterable
from typing import Literal

from models.kube.pod_resources import kind_of
from models.sizes import Resource
from models.values import Value

Source = Literal["Node", "LimitRange", "ResourceQuota", "Kueue"]


class Obstacle(Value):
    source: Source
    """What refuses the size."""
    availability: Literal["repartition", "blocked", "unknown"] = "blocked"
    """`repartition` if a new MIG layout would do; `unknown` if the check could not be made."""
    resource: Resource
    message: str = ""
    container: str | None = None
    """Null where it concerns the whole pod."""


def blocked_by(source: Source, resource_name: str, message: str, container: str | None = None) -> Obstacle:
    return Obstacle(
        source=source, resource=kind_of(resource_name) or "gpu", message=message, container=container
    )


def not_checked(source: Source, resource_name: str) -> Obstacle:
    return Obstacle(source=source, availability="unknown", resource=kind_of(resource_name) or "gpu")


def describe(obstacles: Iterable[Obstacle]) -> str:
    return "; ".join(dict.fromkeys(obstacle.message for obstacle in obstacles))
