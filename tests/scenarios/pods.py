"""What a scenario says about a pod, its containers and their GPUs."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from tests.scenarios.manifests import IMAGE

Signal = Any  # See signals.py.
FROM_UTIL = "from util"


@dataclass
class Gpu:
    """A card, or with `profile` a MIG slice, as DCGM reports it. A signal of None leaves that metric out."""

    model: str = "NVIDIA A100-SXM4-40GB"
    util: Signal = 50  # Percent. Not exported for a slice.
    engine: Signal = FROM_UTIL  # 0 to 1, relative to the slice; by default util / 100.
    dram: Signal = FROM_UTIL  # 0 to 1; by default util / 200.
    mem_copy: Signal = FROM_UTIL  # Percent; by default follows `dram`. Not exported for a slice.
    sm: Signal = None  # 0 to 1; off in the exporter's default set.
    tensor: Signal = None  # 0 to 1.
    encoder: Signal = 0  # Percent, as is `decoder`. Not exported for a slice.
    decoder: Signal = 0
    fb_mib: Signal = 2000
    power: Signal = FROM_UTIL  # Watts; by default 55 + 3 * util.
    profile: str | None = None
    total_mib: float | None = None  # Used plus free; by default from nodes.CARDS or the names.
    uuid: str | None = None  # The card's; give two pods the same one to share or reuse a card.
    index: int | None = None  # By default the next on the node.
    instance_id: int = 7  # GPU_I_ID, which tells apart the slices of one uuid.
    linger: float = 0  # Seconds for which the series still names the pod after it stopped.
    labels: dict = field(default_factory=dict)  # Added to, or replacing, the exporter's.


@dataclass
class Container:
    """As the API server does, a limit with no request sets the request; `gpus` set a GPU limit if none is."""

    name: str = "app"
    image: str = IMAGE
    cpu: Signal = 0.1  # Cores.
    memory: Signal = 256 * 2**20  # Working set, in bytes.
    rss: Signal = "working set"
    throttled: Signal = 0  # Share of CFS periods, 0 to 1. Exported only under a CPU limit.
    requests: dict = field(default_factory=dict)  # Numbers or quantities: {"cpu": "500m", "memory": "2Gi"}.
    limits: dict = field(default_factory=dict)
    restarts: Signal = 0  # The running count. Each rise starts a new cgroup, so cAdvisor's `id` changes.
    exit_code: int = 1  # Of those restarts.
    oom_at: Any = ()  # A time, or several: each is one more restart, with the reason OOMKilled.
    oom_events_at: Any = ()  # Times at which cAdvisor counts an OOM kill, as of a child process.
    waiting: str | None = None  # Such as "CrashLoopBackOff".
    gpus: list = field(default_factory=list)


@dataclass
class Pod:
    """Pending from `created`, Running from `start` to `stop`, then `ended` until `deleted`."""

    namespace: str
    name: str
    start: float
    stop: float
    created: float
    deleted: float
    ended: str = "Succeeded"  # Or "Failed", or "OOMKilled" for a kill with no restart.
    owners: list = field(default_factory=list)  # (kind, name), from the pod's own owner upwards.
    node: str = "node-0"
    labels: dict = field(default_factory=dict)
    uid: str = ""
    containers: list = field(default_factory=list)

    def __post_init__(self):
        self.uid = self.uid or stable_id(self.namespace, self.name, self.start)


def stable_id(*parts):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr(parts)))
