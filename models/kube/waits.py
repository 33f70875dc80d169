"""A workload that waits for a GPU. It is a part of the report, which is a stored format."""

from typing import Literal

from pydantic import AwareDatetime, Field

from models.kube.placement import Placement
from models.values import Value

WaitReason = Literal["quota", "no-free-device", "fragmented", "cpu-or-memory", "no-such-device", "other"]


class PodInTheWay(Value):
    """A pod that holds what a waiting one needs. It has no name outside the reader's namespaces."""

    node: str | None = None
    """Null for a tenant."""
    namespace: str | None = None
    pod: str | None = None


class Waiting(Value):
    """The pods of one top owner that wait for one GPU resource, whether or not they exist yet."""

    namespace: str
    kind: str
    name: str
    resource: str
    count: int = Field(ge=1)
    """The devices that all of those pods ask for."""
    since: AwareDatetime
    reason: WaitReason = "other"
    message: str = ""
    """What was seen. It names no node, and nothing of another namespace."""
    remedy: str = ""
    in_the_way: tuple[PodInTheWay, ...] = ()
    """With `fragmented` and `cpu-or-memory`: the fewest pods whose leaving would make room for one pod."""
    held_by: Literal["scheduler", "Kueue", "ResourceQuota"] = "scheduler"
    has_pods: bool = False
    """Its pods exist and are Pending. A queue or a quota usually keeps them from being created."""
    beyond_quota: bool = False
    """Its quota or queue would not admit it even if nobody else used any, so no free card can help."""
    devices_per_pod: int = Field(default=1, ge=1)
    """Of its largest pod, as are `cpu_cores` and `memory_bytes`."""
    cpu_cores: float = 0
    memory_bytes: int = 0
    placement: Placement = Field(default_factory=Placement)
    flavors: tuple[Placement, ...] = ()
    """Under Kueue, the placement in each flavor that its queue could give it."""
    profile: str | None = None
    """The MIG slice that it would get; null for a whole card or a share of one."""
    cards: float | None = None
    """What `count` comes to in whole cards; null where that is not known."""
    gpu_models: tuple[str, ...] = ()
    """The installed models of card that could serve it, now or with another layout."""

    @property
    def owner(self) -> tuple[str, str, str]:
        """Its namespace, kind and name."""
        return self.namespace, self.kind, self.name

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.flavors or (self.placement,)

    @property
    def needs_only_a_card(self) -> bool:
        """Whether more cards could let it run. A queue's quota follows the cards; a namespace's does not."""
        return not self.beyond_quota and self.held_by != "ResourceQuota"

    @property
    def pods(self) -> int:
        return -(-self.count // self.devices_per_pod)
