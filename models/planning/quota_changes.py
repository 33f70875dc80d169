"""Works out what quotas and queues need so that a plan's new slices neither escape nor strand them.

A ResourceQuota limits only the resource names that it lists, so a tenant held to 0 whole cards may take any
number of slices. A ClusterQueue is the reverse: it never admits a resource that it does not list.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from models.devices.nvidia import WHOLE_GPU, is_gpu_resource
from models.kube.gpu_quotas import GpuQuotas
from models.kube.kueue_quotas import group_for
from models.kube.nodes import Node
from models.kube.pod_resources import read_amount
from models.kube.quotas import HardLimit, hard_limits
from models.plan import Move, Plan, QuotaChange
from models.planning.inventory import MAX_PODS
from models.planning.offers import Offers, offered, offers_of_plan
from models.planning.queue_changes import QueueFit, fit_queues
from models.values import Json, dig, put


def quota_changes(
    quotas: GpuQuotas,
    plan: Plan,
    nodes: Sequence[Node],
    workloads: Iterable[Json] = (),
    made_earlier: Collection[str] = (),
    room_to_grow: bool = False,
) -> QueueFit:
    """Lists the changes that the plan still needs, in what could be read. The `workloads` are Kueue's.

    `made_earlier` are the slices of earlier plans, which a quota that is newer than they are does not limit.
    With `room_to_grow`, a tenant whose workloads move may have as many of the slice as of whole cards.
    """
    offers = offers_of_plan(plan, nodes)
    held: Counter[tuple[str | None, str]] = Counter()
    for pod in (pod for node in nodes for pod in node.occupants or ()):
        held.update({(pod.namespace, resource): count for resource, count in pod.gpus.items()})
    unlimited = offers._replace(new_resources=sorted({*offers.new_resources, *made_earlier}))
    moves = (move.model_copy(update={"pods": MAX_PODS}) for move in plan.moves)
    grown = plan.model_copy(update={"moves": tuple(moves)}) if room_to_grow else plan
    holes = _close_holes(quotas.resource_quotas or (), unlimited, grown, held)
    raised = _raise_limits(quotas.resource_quotas or (), grown)
    limits = sorted((*holes, *raised), key=lambda change: (change.namespace, change.name))
    queues = fit_queues(quotas, plan, offers, workloads)
    return queues._replace(changes=[*limits, *queues.changes])


def is_raise(change: QuotaChange) -> bool:
    """Tells whether the change raises a limit. Without it a move is held up, but no quota is escaped."""
    return change.before is not None and change.after > (amount_before(change) or 0)


def amount_before(change: QuotaChange) -> int | None:
    return read_amount(change.resource, str(change.before))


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


def _entry(flavor: Json, resource: str) -> Json | None:
    return next((entry for entry in flavor.get("resources") or () if entry.get("name") == resource), None)


def _flavor(queue: Json, change: QuotaChange) -> Json:
    flavors = group_for(queue, change.resource).get("flavors") or ()
    return next((flavor for flavor in flavors if flavor["name"] == change.flavor), {})


def amount_in(document: Json, change: QuotaChange) -> int | None:
    """Reads from the object the number that the change sets."""
    if change.kind == "ResourceQuota":
        spelt = dig(document, "spec", "hard", f"requests.{change.resource}")
    else:
        spelt = dig(_entry(_flavor(document, change), change.resource), "nominalQuota")
    return read_amount(change.resource, str(spelt))


def set_amount(document: Json, change: QuotaChange, amount: str | int | None) -> None:
    """Sets the number that the change concerns. None takes the resource out of every flavor."""
    if change.kind == "ResourceQuota":
        put(document, ("spec", "hard", f"requests.{change.resource}"), amount)
        return
    group, flavor = group_for(document, change.resource), _flavor(document, change)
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
        if "lendingLimit" in whole:  # a queue may lend no more than its own; a Cohort lends its members' too
            lent = read_amount(WHOLE_GPU, str(whole["lendingLimit"])) or 0
            entry["lendingLimit"] = str(lent if change.kind == "Cohort" else min(lent, int(amount)))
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
