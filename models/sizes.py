"""What one container asks for: the SIZE of a report."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from models.values import Value

Resource = Literal["gpu", "cpu", "memory"]
RESOURCES: tuple[Resource, ...] = ("gpu", "cpu", "memory")
ModelName = Literal["cost", "performance"]
MODEL_NAMES: tuple[ModelName, ...] = ("cost", "performance")
CLAIM_RESOURCE = "resource-claim"
Scheduler = Literal["kai", "runai", "hami"]
Sharing = Literal[Scheduler, "time-slicing", "mps", "dra"]


class Share(Value):
    """How a card is shared, where it is neither held whole nor cut into MIG slices."""

    by: Sharing
    fraction: float | None = Field(default=None, gt=0, le=1)
    """Share of the card's memory, where it is asked for as a share. Time-slicing and MPS: 1 / replicas.
    DRA: its part of the claimed devices; null where they are not known."""
    memory_mib: int | None = Field(default=None, gt=0)
    """GPU memory, where it is asked for as an amount."""
    compute_percent: int | None = Field(default=None, ge=0)
    """HAMi's `nvidia.com/gpucores`."""


class Gpu(Value):
    resource: str
    """The resource name to ask for; `gpu-fraction` for Run:ai and KAI, `resource-claim` for DRA."""
    count: int = Field(ge=1)
    profile: str | None = None
    """The MIG profile; null for a whole or shared card."""
    share: Share | None = Field(default=None, exclude_if=lambda share: share is None)

    @property
    def is_claim(self) -> bool:
        return self.resource == CLAIM_RESOURCE

    @property
    def scheduler(self) -> Scheduler | None:
        """Names the scheduler that hands it out, if it is a fraction of a card."""
        return self.share.by if self.share and self.share.by in ("kai", "runai", "hami") else None

    @property
    def is_exclusive(self) -> bool:
        """Whether it is known to have its cards or slices to itself."""
        return self.share is None or (self.is_claim and self.share.fraction == 1)


class Size(Value):
    """Unset is null."""

    cpu_request_cores: float | None = Field(default=None, ge=0)
    cpu_limit_cores: float | None = Field(default=None, ge=0)
    memory_request_bytes: int | None = Field(default=None, ge=0)
    memory_limit_bytes: int | None = Field(default=None, ge=0)
    gpu: Gpu | None = None

    @property
    def reserved_cores(self) -> float | None:
        """What the scheduler sets aside: a limit stands in for a missing request."""
        return self.cpu_limit_cores if self.cpu_request_cores is None else self.cpu_request_cores

    @property
    def reserved_bytes(self) -> int | None:
        return self.memory_limit_bytes if self.memory_request_bytes is None else self.memory_request_bytes

    def part(self, resource: Resource) -> tuple[float | None, float | None] | Gpu | None:
        """Returns what is asked of one resource: the request and limit of CPU or memory, or the GPU."""
        if resource == "cpu":
            return self.cpu_request_cores, self.cpu_limit_cores
        return self.gpu if resource == "gpu" else (self.memory_request_bytes, self.memory_limit_bytes)

    def with_part(self, resource: Resource, source: "Size") -> "Size":
        """Returns this size with what `source` asks of one resource."""
        return self.model_copy(update={name: getattr(source, name) for name in FIELDS[resource]})


FIELDS: dict[Resource, tuple[str, ...]] = {
    "cpu": ("cpu_request_cores", "cpu_limit_cores"),
    "memory": ("memory_request_bytes", "memory_limit_bytes"),
    "gpu": ("gpu",),
}
"""The fields of a Size that belong to each resource."""


def mixes_gpus(gpus: Iterable[Gpu | None]) -> bool:
    """Tells whether one pod would ask for a card and a slice, or for two devices by one resource name."""
    asked = {(gpu.resource, gpu.profile, gpu.share is None) for gpu in gpus if gpu}
    one_name = len({resource for resource, _, _ in asked}) < len(asked)
    return one_name or (len(asked) > 1 and any(profile is None for _, profile, _ in asked))
