"""The order in which to carry a plan out by hand."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from models.devices.nvidia import CONFIG_LABEL
from models.plan import WHOLE, Move, Plan
from models.planning.findings import some
from models.planning.fitting import FittedPlan
from models.planning.hosts import GpuNode
from models.planning.layouts import Layout
from models.sizing.wording import counted


def list_steps(plan: Plan, hosts: Sequence[GpuNode], after: FittedPlan) -> Iterator[str]:
    if plan.idle:
        names = some(f"{workload.namespace}/{workload.name}" for workload in plan.idle)
        yield f"Stop the idle workloads, with `recommend reclaim` or through their owners: {names}."
    if plan.quota_changes:
        yield f"Change the quota of {some(change.title for change in plan.quota_changes)} (--only quotas)."
    yield from _repartition_and_resize(plan, hosts)
    if displaced := _displaced(hosts, after):
        yield (
            f"To gather them on fewer cards, restart {counted(displaced.total(), 'pod')} of unchanged size "
            f"on {some(displaced)}, with that node cordoned."
        )


def _repartition_and_resize(plan: Plan, hosts: Sequence[GpuNode]) -> Iterator[str]:
    by_name = {node.name: node for node in plan.nodes}
    changed = [by_name[name] for name in plan.order]
    position = {node.name: number for number, node in enumerate(changed)}
    ready = defaultdict(list)  # a workload moves once the last of its nodes is repartitioned
    for move in plan.moves:
        ready[max((position.get(name, -1) for name in move.nodes), default=-1)].append(move)
    if changed:
        in_use = {host.node.labels.get(CONFIG_LABEL) for host in hosts} - {"all-disabled"}
        keep = f", beside the layouts in use ({some(sorted(filter(None, in_use)))})" if any(in_use) else ""
        yield (
            f"Put the mig-parted file in a ConfigMap of the GPU operator's namespace, as config.yaml{keep}. "
            "Name it in spec.migManager.config.name of the ClusterPolicy."
        )
    if ready[-1]:
        yield f"Resize {_names(ready[-1])}: what they need is on offer already."
    pods = {host.node.name: host.pods for host in hosts}
    for number, node in enumerate(changed):
        drain = f"evict its {counted(pods[node.name], 'GPU pod')}, " if pods[node.name] else ""
        if node.waits_for:
            drain = f"wait for {some(node.waits_for)} to end, evict any other GPU pod, "
        label = shlex.join(
            ["kubectl", "label", "node", node.name, "--overwrite", *map("=".join, node.labels.items())]
        )
        yield (
            f"Cordon {node.name}, {drain}run `{label}`, wait for {CONFIG_LABEL}.state to go from pending to "
            "success, and uncordon it."
        )
        if ready[number]:
            yield f"Resize {_names(ready[number])}."


def _displaced(hosts: Sequence[GpuNode], after: FittedPlan) -> Counter[str]:
    """Counts, for each unchanged node, the pods on slices for which the plan has no room there."""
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
