"""The order in which to carry a plan out by hand."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from models.devices.nvidia import CONFIG_LABEL
from models.plan import WHOLE, Move, NodePlan
from models.planning.findings import some
from models.planning.fitting import FittedPlan
from models.planning.hosts import GpuNode
from models.planning.layouts import Layout
from models.sizing.wording import counted


def list_steps(
    hosts: Sequence[GpuNode],
    changed: Sequence[NodePlan],
    moves: Sequence[Move],
    after: FittedPlan,
    kueue: bool,
) -> Iterator[str]:
    """`changed` is in order."""
    position = {node.name: number for number, node in enumerate(changed)}
    ready = defaultdict(list)  # a workload moves once the last of its nodes is repartitioned
    for move in moves:
        ready[max((position.get(name, -1) for name in move.nodes), default=-1)].append(move)
    if changed:
        in_use = {host.node.labels.get(CONFIG_LABEL) for host in hosts} - {"all-disabled"}
        keep = f", beside the layouts in use ({some(sorted(filter(None, in_use)))})" if any(in_use) else ""
        yield (
            f"Put the mig-parted file in a ConfigMap of the GPU operator's namespace, as config.yaml{keep}. "
            "Name it in spec.migManager.config.name of the ClusterPolicy."
        )
    if kueue and (changed or moves):
        yield "Bring Kueue's flavours and quota into line: it never admits a slice that it has no quota for."
    if ready[-1]:
        yield f"Resize {_names(ready[-1])}: what they need is on offer already."
    pods = {host.node.name: host.pods for host in hosts}
    for number, node in enumerate(changed):
        drain = f"evict its {counted(pods[node.name], 'GPU pod')}, " if pods[node.name] else ""
        label = shlex.join(
            ["kubectl", "label", "node", node.name, "--overwrite", *map("=".join, node.labels.items())]
        )
        yield (
            f"Cordon {node.name}, {drain}run `{label}`, wait for {CONFIG_LABEL}.state to go from pending to "
            "success, and uncordon it."
        )
        if ready[number]:
            yield f"Resize {_names(ready[number])}."
    if displaced := _displaced(hosts, after):
        yield (
            f"To gather them on fewer cards, restart {counted(displaced.total(), 'pod')} of unchanged size "
            f"on {some(displaced)}, with that node cordoned."
        )


def _displaced(hosts: Sequence[GpuNode], after: FittedPlan) -> Counter[str]:
    """By unchanged node, the pods on slices for which the plan has no room there."""
    balance: Counter[tuple[int, Layout]] = Counter()
    for pod, host in after.assigned:
        if host is not None and pod.needs[0][0] != WHOLE:
            balance[host, pod.needs] -= 1
            if pod.current_host is not None and pod.current_host not in after.packing.repartitioned:
                balance[pod.current_host, pod.needs] += 1
    displaced: Counter[str] = Counter()
    for (host, _), count in sorted((+balance).items()):
        displaced[hosts[host].node.name] += count
    return displaced


def _names(moves: Sequence[Move]) -> str:
    return some(f"{move.namespace}/{move.name}" for move in moves)
