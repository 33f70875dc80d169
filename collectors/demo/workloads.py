"""The synthetic cluster's workloads, read from workloads.toml."""

import tomllib
from importlib import resources

from pydantic import ConfigDict, Field

from collectors.demo import hardware
from collectors.demo.signals import TypicalUsage
from models.devices.requests import read_size
from models.kube.owners import WorkloadKey
from models.sizes import Size
from models.values import Value


class DemoPod(Value):
    """Where one pod runs."""

    node: str = "cpu-0"
    card: int | None = None
    gpu_share: float | None = None
    """Set where this replica differs from the others."""


class Schedule(Value):
    """One-off runs, each with a pod of its own."""

    every_hours: float
    seconds: float
    last_ended_hours_ago: float = 0


class EarlierForm(Value):
    """How a workload was before a change of size."""

    requests: dict[str, str]
    limits: dict[str, str]
    pods: tuple[DemoPod, ...] = (DemoPod(),)
    load: TypicalUsage


class DemoWorkload(Value):
    """workloads.toml explains the fields."""

    model_config = ConfigDict(extra="forbid")

    namespace: str
    kind: str = "Deployment"
    name: str
    role: str | None = None
    container: str = "main"
    owner: str | None = None
    image: str = "example/app:1.0"
    arguments: tuple[str, ...] = ()
    labels: dict[str, str] = Field(default_factory=dict)
    requests: dict[str, str] = Field(default_factory=dict)
    limits: dict[str, str] = Field(default_factory=dict)
    pods: tuple[DemoPod, ...] = (DemoPod(),)
    load: TypicalUsage = TypicalUsage(cpu_cores=0, memory_gib=0)
    started_days_ago: float | None = None
    replaced_days_ago: float | None = None
    earlier: EarlierForm | None = None
    schedule: Schedule | None = None
    running_seconds: float = 900
    since_days_ago: float = 1e6
    until_days_ago: float = -1
    stop_in_hours: float | None = None
    distributed: bool = False
    init: bool = False
    ignored: bool = False
    autoscaled: bool = False
    exit_code: int | None = None
    scraped: bool = True

    @property
    def key(self) -> WorkloadKey:
        return WorkloadKey(self.namespace, self.kind, self.name, self.role, self.container)

    @property
    def size(self) -> Size:
        size = read_size({"requests": self.requests, "limits": self.limits})
        if size.gpu and size.gpu.share:  # only the node says how many share the card
            return size.model_copy(update={"gpu": hardware.node(self.pods[0].node, ()).resolve(size.gpu)})
        return size

    def before_rollout(self) -> "DemoWorkload":
        return self.model_copy(update={**dict(self.earlier or {}), "earlier": None})

    def as_of(self, days_ago: float) -> "DemoWorkload":
        """With its change of size that much more recent, or still to come."""
        if not (self.earlier and self.replaced_days_ago):
            return self
        if self.replaced_days_ago <= days_ago:
            return self.before_rollout()
        return self.model_copy(update={"replaced_days_ago": self.replaced_days_ago - days_ago})


def load_workloads(days_ago: float) -> list[DemoWorkload]:
    """The workloads that existed so many days before the end of the demo's history."""
    document = tomllib.loads(resources.files("collectors.demo").joinpath("workloads.toml").read_text("utf-8"))
    own = map(DemoWorkload.model_validate, document["workloads"])
    return [spec.as_of(days_ago) for spec in own if spec.until_days_ago < days_ago <= spec.since_days_ago]
