"""What a plan has to say besides its layouts: what does not fit and why, and what to watch for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from models.capacity.layouts import WHOLE_CARD, Layout, fewest_cards, fullest_layouts, layout_of, total
from models.devices.nvidia import GKE_PARTITION_LABEL, PRODUCT_LABEL, WHOLE_GPU
from models.devices.requests import FRACTION_RESOURCE
from models.devices.schedulers import HOW_TO_PACK, TITLES
from models.findings import Finding, FindingCode
from models.kube.placement import REQUIRED, label_keys
from models.kube.quotas import hard_limits
from models.kube.waits import Waiting
from models.plan import DRAIN_HOURS, WHOLE, Plan, devices_of
from models.planning.demand import ClusterDemand
from models.planning.fitting import FittedPlan
from models.planning.hosts import BATCH_WORK, OWNERS, GpuNode
from models.planning.inventory import OwnerKey
from models.planning.problem import SPARE, WAITING, PodDemand
from models.planning.queue_changes import Stranded
from models.planning.quota_changes import is_raise
from models.report import Report
from models.resize.sharing import ACROSS_NAMESPACES
from models.values import dig
from models.wording import counted, duration, some


def describe_needs(needs: Layout) -> str:
    return " and ".join(
        counted(count, "whole card") if profile == WHOLE else f"{count} x {profile}"
        for profile, count in needs
    )


def why_unschedulable(demand: ClusterDemand, pod: PodDemand) -> str:
    """Says why no node takes the pod, by the first check that rules them all out."""
    hosts = demand.inventory.hosts
    card = None if pod.owner is None else demand.card_of(pod.owner)
    alike = [host for host in hosts if card in (None, host.model_name)]
    if not alike:
        return f"no node has {card or 'a GPU'}"
    if not demand.capable(card, [profile for profile, _ in pod.needs]):
        reasons = some((f"{host.node.name} {host.fixed}" for host in alike if host.fixed), 2)
        return "no node offers that or can be repartitioned into it" + (f" ({reasons})" if reasons else "")
    if not pod.hosts and pod.owner is not None and (queue := demand.queue_of(pod.owner)):
        return f"no flavor of ClusterQueue {queue.name} has both quota for that and a node that it may use"
    if not pod.hosts:
        return "its node selector, affinity or tolerations rule out every node that could offer that"
    left = [hosts[number] for number in pod.hosts if _could_hold(hosts[number], pod.needs)]
    if not left:
        return "no single node that it may use has that many"
    if not any(host.cores >= pod.cores and host.memory_gib >= pod.memory_gib for host in left):
        return f"no node that it may use has {pod.cores:g} cores and {pod.memory_gib:.4g} GiB free"
    if pod.anti_affinity:
        return "its anti-affinity needs more nodes than have room"
    if all(host.strategy == "single" and not host.fixed for host in left):
        return "under the `single` strategy a node offers one profile, and no node is left for this one"
    return "the nodes that it may use have no cards, CPU or memory left"


def _could_hold(host: GpuNode, needs: Layout) -> bool:
    if host.fixed or host.model is None:
        return Counter(dict(needs)) <= total(host.cards)
    cards = 0.0
    for profile, count in needs:
        (layout,) = fullest_layouts(host.model, [profile]) or (WHOLE_CARD,)
        cards += count / layout[0][1]
    return cards <= len(host.cards)


def on_fit(demand: ClusterDemand, after: FittedPlan) -> Iterator[Finding]:
    pod_sets = demand.inventory.pod_sets
    for owner, pod in after.held_back.items():
        pod_set, why = pod_sets[owner], why_unschedulable(demand, pod)
        wanted = describe_needs(demand.advised[owner].needs)
        message = f"{pod_set.label} is planned at its present size, not at the advised {wanted}: {why}."
        yield Finding(code=FindingCode.DOES_NOT_FIT, message=message, namespace=pod_set.lead.namespace)
    groups = defaultdict(list)
    for pod in (pod for pod, host in after.assigned if host is None and pod.priority != WAITING):
        groups[pod.owner, pod.needs].append(pod)
    for (number, needs), pods in groups.items():
        why, what = why_unschedulable(demand, pods[0]), describe_needs(needs)
        if number is None:
            noun = "spare place" if pods[0].priority == SPARE else "other pod"
            message, namespace = f"No room for {counted(len(pods), noun)} of {what}: {why}.", None
        else:
            which = f"{counted(len(pods), 'pod')} of {pod_sets[number].label}"
            message = f"No room at the peak for {which}, each with {what}: {why}."
            namespace = pod_sets[number].lead.namespace
        yield Finding(code=FindingCode.DOES_NOT_FIT, message=message, namespace=namespace)


def on_draining(
    hosts: Sequence[GpuNode], plan: Plan, stranded_on: Sequence[tuple[GpuNode, Layout]]
) -> Iterator[Finding]:
    by_name = {host.node.name: host for host in hosts}
    changed = [by_name[name] for name in plan.order]
    if blocked := [host for host in changed if host.wait == OWNERS]:
        work = (f"{name} ({code})" for host in blocked for name, code in host.lasting_work.items())
        message = (
            f"Work that is never evicted runs on {some(host.node.name for host in blocked)}: {some(work)}. "
            "It does not end by itself, so `apply --plan` skips a node until the owners stop or move it."
        )
        yield Finding(code=FindingCode.NODE_BUSY, message=message)
    if waiting := [host for host in changed if host.wait == BATCH_WORK]:
        message = (
            f"Batch work runs on {some(host.node.name for host in waiting)}: "
            f"{some(name for host in waiting for name in host.batch_work)}. `apply --plan` keeps new pods "
            "off, and goes on in a later run once it has ended."
        )
        yield Finding(code=FindingCode.NODE_BUSY, message=message)
    if coveted := [host.node.name for host in changed if host.is_waited_for]:
        message = (
            f"Waiting pods would take the cards that the stops free on {some(coveted)}, and the node could "
            "then not be emptied. Cordon it before the stops, and uncordon it after `apply --plan`."
        )
        yield Finding(code=FindingCode.NODE_BUSY, message=message)
    for host in (host for host in changed if host.batch_hours > DRAIN_HOURS and not host.lasting_work):
        message = (
            f"Batch work on {host.node.name} is likely to run for another "
            f"{duration(host.batch_hours * 3600)}: "
            f"{some(host.batch_work)}. No better node was found, and its cards are not promised."
        )
        yield Finding(code=FindingCode.NODE_BUSY, message=message)
    for host, stranded in stranded_on:
        message = (
            f"While {host.node.name} is drained, no other node has room for {describe_needs(stranded)} of "
            "what runs there. Pick a quiet time, or stop those pods first."
        )
        yield Finding(code=FindingCode.NO_ROOM_TO_DRAIN, message=message)


def on_waiting(
    still_waiting: Sequence[Waiting], demand: ClusterDemand, after: FittedPlan, plan: Plan
) -> Iterator[Finding]:
    made_whole = sum(
        devices_of(n.gpus)[WHOLE] - devices_of(n.gpus_before)[WHOLE] for n in plan.nodes if n.changed
    )
    queued = (each.wait for each in after.waiting if each.wait.held_by == "Kueue" and not each.wait.profile)
    queues = (demand.flavors.queues.get((wait.namespace, wait.placement.queue)) for wait in queued)
    if made_whole > 0 and (names := some(queue.name for queue in queues if queue)):
        message = (
            f"The plan makes {counted(made_whole, 'card')} whole, but Kueue admits by quota, and which queue "
            f"gets them is for you to say. Raise the nominalQuota of {WHOLE_GPU} in ClusterQueue {names}."
        )
        yield Finding(code=FindingCode.STILL_WAITING, message=message)
    by_namespace = defaultdict(list)
    for wait in still_waiting:
        by_namespace[wait.namespace].append(f"{wait.kind} {wait.name} ({wait.reason})")
    for namespace, waits in by_namespace.items():
        message = (
            f"The plan finds no room for what waits in {namespace}: {some(waits)}. The report has "
            "each one's remedy."
        )
        yield Finding(code=FindingCode.STILL_WAITING, message=message, namespace=namespace)


def on_restarts(demand: ClusterDemand, after: FittedPlan) -> Iterator[Finding]:
    """Names the running notebooks and batch work that keep their GPU, since no command restarts them."""
    names = [
        pod_set.label
        for owner, pod_set in enumerate(demand.inventory.pod_sets)
        if pod_set.lead.lifecycle != "service"
        and demand.moves(owner)
        and owner not in after.held_back
        and any(host is not None for _, _, host in pod_set.spans)
    ]
    if names:
        message = (
            "Running notebooks and batch work are never restarted, so these keep their present GPU until "
            f"they end or their owners stop them: {some(names)}."
        )
        yield Finding(code=FindingCode.FREED_AT_NEXT_START, message=message)


def on_quotas(plan: Plan, report: Report) -> Iterator[Finding]:
    fix = "`apply --plan --patch-quotas` makes the changes, and refuses to go on without them."
    needed = [change for change in plan.quota_changes if not is_raise(change)]
    if too_low := [change.title for change in plan.quota_changes if is_raise(change)]:
        message = (
            f"The moves need more slices than {some(too_low)} allows. `apply --plan --patch-quotas` "
            "raises a limit that it set itself; any other is for you to raise (--only quotas)."
        )
        yield Finding(code=FindingCode.QUOTA_TOO_LOW, message=message)
    if holes := [change.title for change in needed if change.kind == "ResourceQuota"]:
        message = f"The new slices would not count against {some(holes)}. {fix}"
        yield Finding(code=FindingCode.QUOTA_HOLE, message=message)
    if queues := [change.title for change in needed if change.kind != "ResourceQuota"]:
        message = f"The quota of {some(queues)} would not match what the nodes offer. {fix}"
        yield Finding(code=FindingCode.QUEUE_STRANDED, message=message)
    if flavors := [item["metadata"]["name"] for item in plan.kueue if item["kind"] == "ResourceFlavor"]:
        message = (
            f"Under `single`, sliced nodes get a new {PRODUCT_LABEL}, which no ResourceFlavor selects. "
            f"Create {some(flavors)} (--only kueue), and give your ClusterQueues quota in them."
        )
        yield Finding(code=FindingCode.QUEUE_STRANDED, message=message)
    quotas = report.gpu_quotas
    if plan.order and (quotas is None or quotas.resource_quotas is None or not quotas.shows_queues):
        message = (
            "The report does not list all of the cluster's ResourceQuotas and Kueue objects, so the plan "
            "may lack changes for them. `apply --plan` checks them itself."
        )
        yield Finding(code=FindingCode.NOT_CHECKED, message=message)


def on_stranded(stranded: Sequence[Stranded]) -> Iterator[Finding]:
    for each in stranded:
        message = f"{each.cause} `apply --plan` refuses to go on while that is so. {each.fix}"
        yield Finding(code=FindingCode.QUEUE_STRANDED, message=message)


def on_nodes(hosts: Sequence[GpuNode], plan: Plan) -> Iterator[Finding]:
    reasons = defaultdict(list)
    for host in hosts:
        if host.fixed:
            reasons[host.fixed].append(host.node.name)
    for reason, names in reasons.items():
        subject = names[0] if len(names) == 1 else f"Each of {some(names)}"
        yield Finding(code=FindingCode.NODE_LEFT_ALONE, message=f"{subject} {reason}, so its layout stays.")
    changed = [host for host, node in zip(hosts, plan.nodes, strict=True) if node.changed]
    if blind := [host.node.name for host in hosts if host.node.occupants is None]:
        message = (
            f"The report does not list the other pods on {some(blind)}, so the plan leaves them no room. "
            "Make the report with an account that can list pods in every namespace."
        )
        yield Finding(code=FindingCode.NOT_CHECKED, message=message)
    if unstated := [host for host in changed if host.node.strategy is None]:
        message = (
            f"No MIG strategy is stated on {some(host.node.name for host in unstated)}. The plan takes it to "
            f"be `{unstated[0].strategy}`; pass --mig-strategy if it is not."
        )
        yield Finding(code=FindingCode.NOT_CHECKED, message=message)


def on_idle(idle: Mapping[OwnerKey, str | None]) -> Iterator[Finding]:
    for (namespace, kind, name), code in idle.items():
        if code:
            message = (
                f"{kind} {namespace}/{name} is idle, but `reclaim` would not stop it ({code}), so the plan "
                "counts its cards as held. Ask its owner to release them."
            )
            yield Finding(code=FindingCode.IDLE_KEPT, message=message, namespace=namespace)


def on_fractions(demand: ClusterDemand, after: FittedPlan, plan: Plan, report: Report) -> Iterator[Finding]:
    """Says what the moves to fractions count on, and why other workloads get none."""
    for by in sorted({by for move in plan.moves if (by := move.planned.scheduler)}):
        message = f"The count of cards holds if {TITLES[by]} packs. {HOW_TO_PACK[by]}"
        yield Finding(code=FindingCode.GPU_FRACTION, message=message)
    if names := [demand.inventory.pod_sets[owner].label for owner in after.shared.cramped]:
        message = (
            f"No card is free for the new pod of {some(names)} while its old one runs. Free one card first, "
            "or let it stop a pod first (maxUnavailable: 1)."
        )
        yield Finding(code=FindingCode.NO_ROOM_TO_DRAIN, message=message)
    apart = {move.namespace for move in plan.moves if move.planned.scheduler}
    if len(apart) > 1 and ACROSS_NAMESPACES not in plan.accepted:
        message = (
            f"The fractions of {some(sorted(apart))} keep off each other's nodes, also when a node fails or "
            "is drained. Keep a card free on a node without fractions, or run `reconcile`, which gives a "
            "service that waits its whole card back."
        )
        yield Finding(code=FindingCode.GPU_FRACTION, message=message)
    quotas = (report.gpu_quotas.resource_quotas if report.gpu_quotas else None) or ()
    limited = {
        each["metadata"]["namespace"]
        for each in quotas
        if any(limit.resource == WHOLE_GPU for limit in hard_limits([each]))
    }
    for namespace in sorted(
        limited & {move.namespace for move in plan.moves if move.planned.resource == FRACTION_RESOURCE}
    ):
        message = (
            f"No ResourceQuota counts a fraction of KAI or Run:ai, so {namespace} could take whole cards "
            "again for those that it gives up. Limit it through its queue in that scheduler."
        )
        yield Finding(code=FindingCode.QUOTA_HOLE, message=message, namespace=namespace)
    kept = defaultdict(list)
    for each in plan.not_shared:
        kept[each.namespace, f"{each.cause} {each.fix}".strip()].append(each.name)
    for (namespace, why), names in kept.items():
        message = f"No fraction is planned for {some(names)} in {namespace}. {why}"
        yield Finding(code=FindingCode.NOT_SHARED, message=message, namespace=namespace)


def on_single(demand: ClusterDemand, after: FittedPlan) -> Iterator[Finding]:
    """Warns that under `single` a partitioned node hands out slices under the name of whole cards."""
    hosts = demand.inventory.hosts
    repartitioned = after.packing.repartitioned
    sliced = [n for n, idle in repartitioned.items() if hosts[n].strategy == "single" and idle != WHOLE_CARD]
    if not sliced:
        return
    exposed = [
        pod_set.label
        for owner, pod_set in enumerate(demand.inventory.pod_sets)
        if (owner in after.held_back or not demand.moves(owner))
        and demand.present[owner].needs
        and not label_keys(pod_set.lead.placement) & {PRODUCT_LABEL, GKE_PARTITION_LABEL}
    ]
    message = (
        f"On {some(hosts[number].node.name for number in sliced)}, nvidia.com/gpu will mean one slice. "
        f"Before you start, give every GPU pod that is not being resized a node selector on "
        f"{PRODUCT_LABEL}, or it may land there and run out of GPU memory."
    )
    if exposed:
        message += f" Without one: {some(exposed)}."
    yield Finding(code=FindingCode.SELECTOR_NEEDED, message=message)


def _partitioned_but_empty(plan: Plan) -> Iterator[Finding]:
    empty = []
    for node in plan.nodes:
        cut = [layout_of(card.profiles) for card in node.gpus if card.profiles]
        empty += [node.name] * (len(cut) - len(fewest_cards(cut, node.slices_needed or {})))
    if empty:
        single = any(node.changed and node.strategy == "single" for node in plan.nodes)
        message = f"The cards in use include {len(empty)} on {some(empty)} whose slices no pod needs. " + (
            "`single` partitions every card of a node; the `mixed` strategy would leave them whole."
            if single
            else "They are made whole once a whole card is waited for, or with --spare whole=N."
        )
        yield Finding(code=FindingCode.CUT_BUT_FREE, message=message)


def on_limits(demand: ClusterDemand, after: FittedPlan, plan: Plan) -> Iterator[Finding]:
    yield from _partitioned_but_empty(plan)
    packing = after.packing
    pod_sets = demand.inventory.pod_sets
    if names := [
        pod_set.label for pod_set in pod_sets if dig(pod_set.lead.placement.affinity, "podAffinity", REQUIRED)
    ]:
        message = f"The required pod affinity of {some(names)} is not planned."
        yield Finding(code=FindingCode.NOT_CHECKED, message=message)
    if names := [
        pod_set.label
        for pod_set in pod_sets
        if (gpu := pod_set.lead.current.gpu) and gpu.share and not (gpu.is_claim or gpu.scheduler)
    ]:
        message = f"Time-slicing and MPS are set for whole nodes, so these count as they are: {some(names)}."
        yield Finding(code=FindingCode.GPU_SHARED, message=message)
    serves_waiting = any(
        pod.priority == WAITING and host in packing.repartitioned for pod, host in after.assigned
    )
    if packing.repartitioned and plan.gpus_after >= plan.gpus_before and not serves_waiting:
        message = (
            "The plan frees no card of those in use now. Unless workloads need to grow, or you want the "
            "slices for later runs, leave the nodes as they are."
        )
        yield Finding(code=FindingCode.NOTHING_FREED, message=message)
    if over := packing.excess:
        message = f"A tighter packing may exist, with up to {counted(over, 'card')} fewer."
        yield Finding(code=FindingCode.NOT_PROVED_BEST, message=message)
