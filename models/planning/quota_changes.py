"""Works out what quotas and queues need so that a plan's new slices neither escape nor strand them.

A ResourceQuota limits only the resource names that it lists, so a tenant held to 0 whole cards may take any
number of slices. A ClusterQueue is the reverse: it never admits a resource that it does not list.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from models.devices.nvidia import PRODUCT_LABEL, WHOLE_GPU, is_gpu_resource, mig_resource, product_for
from models.kube.gpu_quotas import GpuQuotas
from models.kube.nodes import Node
from models.kube.pod_resources import read_amount
from models.kube.quotas import HardLimit, hard_limits
from models.plan import WHOLE, Card, Move, Plan, QuotaChange, devices_of
from models.values import Json, dig, put


class NodeOffer(NamedTuple):
    labels: Mapping[str, str]
    resources: Counter[str]


class Offers(NamedTuple):
    before: Sequence[NodeOffer]
    after: Sequence[NodeOffer]
    new_resources: Sequence[str]  # those of which some changed node offers more than it did


def offers_of_plan(plan: Plan, nodes: Iterable[Node]) -> Offers:
    """Returns what the nodes offer before and after the plan, however far it has been carried out."""
    changed = {node.name: node for node in plan.nodes if node.changed}
    before, after, new = [], [], set[str]()
    for node in nodes:
        old = planned = NodeOffer(node.labels, Counter(node.gpus))
        if change := changed.get(node.name):
            single = (change.strategy or node.strategy) == "single"
            old = _offer(node, change.gpus_before, single) if change.gpus_before else old
            planned = _offer(node, change.gpus, single)
            new.update(planned.resources - old.resources)
        before.append(old)
        after.append(planned)
    return Offers(before, after, sorted(new))


def _offer(node: Node, cards: Sequence[Card], single: bool) -> NodeOffer:
    devices, labels = devices_of(cards), dict(node.labels)
    if not single:
        return NodeOffer(labels, Counter({resource_of(profile): n for profile, n in devices.items()}))
    if PRODUCT_LABEL in labels:
        labels[PRODUCT_LABEL] = product_for(labels[PRODUCT_LABEL], next(iter(devices.keys() - {WHOLE}), None))
    return NodeOffer(labels, Counter({WHOLE_GPU: devices.total()}))


def resource_of(profile: str) -> str:
    """Returns a profile's resource name under the `mixed` strategy."""
    return WHOLE_GPU if profile == WHOLE else mig_resource(profile)


def offered(nodes: Iterable[NodeOffer], labels: Mapping[str, str] | None = None) -> Counter[str]:
    """Sums the resources of the nodes that have these labels."""
    total: Counter[str] = Counter()
    for node in nodes:
        if (labels or {}).items() <= node.labels.items():
            total.update(node.resources)
    return +total


def quota_changes(quotas: GpuQuotas, plan: Plan, nodes: Sequence[Node]) -> list[QuotaChange]:
    """Lists the changes that the plan still needs, in the quotas and queues that could be read."""
    offers = offers_of_plan(plan, nodes)
    raised = list(_raise_limits(quotas.resource_quotas or (), plan))
    if not offers.new_resources:
        return raised
    held: Counter[tuple[str | None, str]] = Counter()
    for pod in (pod for node in nodes for pod in node.occupants or ()):
        held.update({(pod.namespace, resource): count for resource, count in pod.gpus.items()})
    holes = _close_holes(quotas.resource_quotas or (), offers, plan, held)
    limits = sorted((*holes, *raised), key=lambda change: (change.namespace, change.name))
    return [*limits, *_fit_queues(quotas, offers, plan.moves)]


def is_raise(change: QuotaChange) -> bool:
    """Tells whether the change raises a limit. Without it a move is refused, but no quota is escaped."""
    return change.kind == "ResourceQuota" and change.before is not None


def _needed_by_namespace(moves: Iterable[Move]) -> Counter[tuple[str, str]]:
    """Counts the moves' devices by namespace and resource, with one more pod for a rolling update."""
    needed: Counter[tuple[str, str]] = Counter()
    surge: Counter[tuple[str, str]] = Counter()
    for move in moves:
        key = move.namespace, move.planned.resource
        needed[key] += move.planned.count * move.pods
        surge[key] = max(surge[key], move.planned.count * move.rolls)
    return needed + surge


def _raise_limits(quotas: Iterable[Json], plan: Plan) -> Iterator[QuotaChange]:
    """Raises limits on slices for the moves, up to as many as the same quota allows of whole cards."""
    needed = _needed_by_namespace(m for m in plan.moves if m.planned.resource != m.current.resource)
    for quota in quotas:
        namespace, limits = quota["metadata"]["namespace"], hard_limits([quota])
        cards = next((limit.hard for limit in limits if limit.resource == WHOLE_GPU), 0)
        for limit in limits:
            today = plan.slices_today.get(namespace, {}).get(limit.resource, 0)
            moved = needed[namespace, limit.resource]
            if moved and (after := min(today + moved, cards)) > limit.hard:
                yield QuotaChange(
                    kind="ResourceQuota",
                    namespace=namespace,
                    name=limit.quota,
                    resource=limit.resource,
                    before=quota["spec"]["hard"][limit.key],
                    after=after,
                )


def _close_holes(
    quotas: Iterable[Json], offers: Offers, plan: Plan, held: Counter[tuple[str | None, str]]
) -> Iterator[QuotaChange]:
    """Adds a limit on each new resource: today's use plus the moves, within what the quota allowed.

    It is never below what running pods hold, since they could not be replaced.
    """
    needed = _needed_by_namespace(plan.moves)
    limits: dict[str, list[HardLimit]] = defaultdict(list)
    for quota in quotas:
        limits[quota["metadata"]["namespace"]] += (
            limit for limit in hard_limits([quota]) if is_gpu_resource(limit.resource)
        )
    whole_cards_were_offered = WHOLE_GPU in offered(offers.before)
    for namespace, known in sorted(limits.items()):
        for name in sorted({limit.quota for limit in known}):
            own = [limit for limit in known if limit.quota == name]
            if whole_cards_were_offered and all(limit.resource != WHOLE_GPU for limit in own):
                continue  # it lets the tenant have any number of whole cards already
            covered = {limit.resource for limit in known if limit.scopes in ((), own[0].scopes)}
            for resource in (resource for resource in offers.new_resources if resource not in covered):
                key = namespace, resource
                today = max(plan.slices_today.get(namespace, {}).get(resource, 0), held[key])
                allowed = sum(limit.hard for limit in own)
                after = max(min(today + needed[key], allowed), held[key])
                yield QuotaChange(
                    kind="ResourceQuota", namespace=namespace, name=name, resource=resource, after=after
                )


class _QueueFlavor(NamedTuple):
    """A ClusterQueue's quota of whole cards in one flavor."""

    queue: str
    whole: Json  # the entry for whole cards
    covered: frozenset[str]  # by any of the queue's resource groups

    def amount(self, field: str = "nominalQuota") -> int:
        return read_amount(WHOLE_GPU, str(self.whole.get(field, 0))) or 0


def _fit_queues(quotas: GpuQuotas, offers: Offers, moves: Sequence[Move]) -> list[QuotaChange]:
    """Gives slices to each queue that has whole cards, and caps those at the cards that will be left."""
    by_flavor: dict[str, list[_QueueFlavor]] = defaultdict(list)
    for queue in quotas.cluster_queues or ():
        groups = dig(queue, "spec", "resourceGroups") or ()
        covered = frozenset(resource for group in groups for resource in group.get("coveredResources") or ())
        for flavor in _gpu_group(queue).get("flavors") or ():
            entry = _entry(flavor, WHOLE_GPU) or {}
            by_flavor[flavor["name"]].append(_QueueFlavor(queue["metadata"]["name"], entry, covered))
    labels = {f["metadata"]["name"]: dig(f, "spec", "nodeLabels") for f in quotas.resource_flavors or ()}
    needed, changes = _needed_by_queue(quotas, moves), []
    for name, queues in by_flavor.items():
        before, after = (offered(nodes, labels.get(name)) for nodes in (offers.before, offers.after))
        amounts = _fewer_whole_cards(queues, before[WHOLE_GPU], after[WHOLE_GPU])
        for resource in (resource for resource in offers.new_resources if resource != WHOLE_GPU):
            amounts += _share_slices(queues, resource, after[resource], needed)
        changes += [
            QuotaChange(
                kind="ClusterQueue",
                name=queue.queue,
                flavor=name,
                resource=resource,
                before=queue.whole["nominalQuota"] if resource == WHOLE_GPU else None,
                after=amount,
            )
            for queue, resource, amount in amounts
        ]
    # Kueue wants a resource in every flavor of its group, even at 0, or else in none.
    useful = {(change.name, change.resource) for change in changes if change.after or change.before}
    return sorted((c for c in changes if (c.name, c.resource) in useful), key=lambda change: change.name)


def _needed_by_queue(quotas: GpuQuotas, moves: Sequence[Move]) -> Counter[tuple[str | None, str]]:
    """Counts the moves' slices by ClusterQueue and resource, under None for those outside Kueue."""
    cluster_queue = {
        (queue["metadata"]["namespace"], queue["metadata"]["name"]): dig(queue, "spec", "clusterQueue")
        for queue in quotas.local_queues or ()
    }
    needed: Counter[tuple[str | None, str]] = Counter()
    for move in moves:
        queue = cluster_queue.get((move.namespace, move.queue))
        needed[queue, move.planned.resource] += move.planned.count * move.pods
    return needed


_Amounts = list[tuple[_QueueFlavor, str, int]]


def _fewer_whole_cards(queues: Sequence[_QueueFlavor], before: int, after: int) -> _Amounts:
    """Lowers quotas to the whole cards that are left. A quota that was overcommitted already stays so."""
    if not after < sum(queue.amount() for queue in queues) <= before:
        return []
    shares = _in_proportion(after, [queue.amount() for queue in queues])
    # Kueue rejects a quota below its own lending limit.
    lowered = (max(n, queue.amount("lendingLimit")) for queue, n in zip(queues, shares, strict=True))
    return [(queue, WHOLE_GPU, n) for queue, n in zip(queues, lowered, strict=True) if n < queue.amount()]


def _share_slices(
    queues: Sequence[_QueueFlavor], resource: str, slices: int, needed: Mapping[tuple[str | None, str], int]
) -> _Amounts:
    """Gives each queue the slices that its moves need, and splits the rest as whole cards are split."""
    spare = max(slices - sum(count for (_, name), count in needed.items() if name == resource), 0)
    shares = _in_proportion(spare, [queue.amount() for queue in queues])
    return [
        (queue, resource, min(needed.get((queue.queue, resource), 0) + share, slices))
        for queue, share in zip(queues, shares, strict=True)
        if resource not in queue.covered
    ]


def _in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` into whole numbers by weight, rounding up the largest remainders."""
    if not any(weights):
        return [0] * len(weights)
    parts = [divmod(total * weight, sum(weights)) for weight in weights]
    left = total - sum(share for share, _ in parts)
    rounded_up = sorted(range(len(parts)), key=lambda index: -parts[index][1])[:left]
    return [share + (index in rounded_up) for index, (share, _) in enumerate(parts)]


def _gpu_group(queue: Json) -> Json:
    groups = dig(queue, "spec", "resourceGroups") or ()
    return next((group for group in groups if WHOLE_GPU in (group.get("coveredResources") or ())), {})


def _entry(flavor: Json, resource: str) -> Json | None:
    return next((entry for entry in flavor.get("resources") or () if entry.get("name") == resource), None)


def _flavor(queue: Json, name: str | None) -> Json:
    return next((flavor for flavor in _gpu_group(queue).get("flavors") or () if flavor["name"] == name), {})


def amount_in(document: Json, change: QuotaChange) -> int | None:
    """Reads from the object the number that the change sets."""
    if change.kind == "ResourceQuota":
        spelt = dig(document, "spec", "hard", f"requests.{change.resource}")
    else:
        spelt = dig(_entry(_flavor(document, change.flavor), change.resource), "nominalQuota")
    return read_amount(change.resource, str(spelt))


def set_amount(document: Json, change: QuotaChange, amount: str | int | None) -> None:
    """Sets the number that the change concerns. None takes the resource out of every flavor."""
    if change.kind == "ResourceQuota":
        put(document, ("spec", "hard", f"requests.{change.resource}"), amount)
        return
    group, flavor = _gpu_group(document), _flavor(document, change.flavor)
    if not flavor:
        return
    if amount is None:
        group["coveredResources"] = [name for name in group["coveredResources"] if name != change.resource]
        for other in group["flavors"]:
            other["resources"] = [entry for entry in other["resources"] if entry["name"] != change.resource]
    elif entry := _entry(flavor, change.resource):
        entry["nominalQuota"] = amount
    else:
        # Within a cohort, a resource with no limits of its own could be borrowed and lent without bound.
        whole, entry = _entry(flavor, WHOLE_GPU) or {}, {"name": change.resource, "nominalQuota": amount}
        if "borrowingLimit" in whole:
            entry["borrowingLimit"] = whole["borrowingLimit"]
        if "lendingLimit" in whole:
            lent = read_amount(WHOLE_GPU, str(whole["lendingLimit"])) or 0
            entry["lendingLimit"] = str(min(lent, int(amount)))
        flavor["resources"].append(entry)
        if change.resource not in group["coveredResources"]:
            group["coveredResources"].append(change.resource)


def changes_by_object(
    documents: Iterable[Json], changes: Iterable[QuotaChange]
) -> list[tuple[Json, list[QuotaChange]]]:
    """Pairs each of the objects that has changes with those changes."""
    grouped = defaultdict(list)
    for change in changes:
        grouped[change.kind, change.namespace, change.name].append(change)
    keyed = ((d, (d["kind"], d["metadata"].get("namespace"), d["metadata"]["name"])) for d in documents)
    return [(document, grouped[key]) for document, key in keyed if key in grouped]


def changed_manifests(documents: Iterable[Json] | None, changes: Iterable[QuotaChange]) -> tuple[Json, ...]:
    """Returns changed copies of the objects that have changes."""
    found = copy.deepcopy(changes_by_object(documents or (), changes))
    for document, own in found:
        for change in own:
            set_amount(document, change, str(change.after))
    return tuple(document for document, _ in found)
