"""How many of a plan's cards are really free, and what has still to move. A new layout alone frees none."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from models.actions.resize import Resize, is_wanted, read_workload
from models.actions.steps import Subject
from models.actions.view import View
from models.actions.workloads import WorkloadObject, find_workload
from models.capacity.cards import cards_in_use, cards_of, devices_held, whole_cards
from models.capacity.layouts import WHOLE_CARD, layout_of
from models.errors import RightsizerError
from models.kube.kinds import find_kind
from models.kube.nodes import bound_pod_of, share_of
from models.kube.objects import has_ended, uid_of
from models.kube.pod_resources import gpus_of
from models.kube.scheduling import ClusterState
from models.plan import WHOLE, IdleWorkload, Plan
from models.refusals import Code
from models.resize.advice import WorkloadResize
from models.resize.edits import find_container
from models.values import Json, dig
from models.wording import counted, some


class _Move(NamedTuple):
    request: WorkloadResize
    pods: Sequence[Json] = ()
    obstacle: str | None = None  # None if it has moved or, in a dry run, would


def progress_lines(
    view: View, plan: Plan, requests: Sequence[WorkloadResize], proposed: Container[Subject] | None
) -> Iterator[str]:
    """Yields the lines that end a run. `proposed` is what a dry run would begin, or else None."""
    coming = [request for request in requests if proposed and Resize(request).subject in proposed]
    moves = [_status(view, request, request in coming) for request in requests]
    if view.cluster:
        in_use = _cards_in_use(
            view, view.cluster, plan, [move for move in moves if move.request in coming], proposed
        )
        planned = plan.gpus_before - plan.gpus_after
        held = plan.gpus_before if plan.gpus_held is None else plan.gpus_held
        taken = plan.gain.for_waiting if plan.gain else 0  # which of those they have taken is not known
        waiting = f", of which {taken} go to what waits" if taken else ""
        verb = "freed" if proposed is None else "that --yes would free, if each step can be made"
        tense = "would be" if proposed is not None else "is" if in_use == 1 else "are"
        freed = (
            f"Cards {verb}: {held - in_use} of the plan's {planned}. " if planned > 0 and not taken else ""
        )
        yield (
            f"{freed}{counted(in_use, 'card')} {tense} in use; the plan goes from "
            f"{plan.gpus_before} to {plan.gpus_after}{waiting}."
        )
        if "moves" not in plan.model_fields_set and in_use > plan.gpus_after:
            yield "The plan has no `moves`. Move the workloads with `recommend apply --report` or `patch`."
    if running := [f"{idle.namespace}/{idle.name}" for idle in plan.idle if _still_runs(view, idle)]:
        yield f"Still to stop: {some(running)}."
        yield "  The plan counts them as stopped. Use `recommend reclaim`, or ask their owners."
    if left := [move for move in moves if move.obstacle]:
        yield f"Still to move: {len(left)} of {len(moves)} workloads."
        yield from (f"  {move.request.workload}: {move.obstacle}" for move in left)


def _still_runs(view: View, idle: IdleWorkload) -> bool:
    """Tells whether it is running, or cannot be read."""
    with suppress(RightsizerError):
        if kind := find_kind(view.kinds, idle.kind, None):
            workload = find_workload(view, kind, idle.namespace, idle.name)
            return workload is not None and kind.is_running(workload.document)
    return True


def _status(view: View, request: WorkloadResize, is_coming: bool) -> _Move:
    pods: Sequence[Json] = ()
    try:
        workload, kind = read_workload(view, request), request.kind_in(view.kinds)
        if workload is None and ((kind and kind.live_patch != "never") or _runs_have_moved(view, request)):
            return _Move(request)
        pods = workload.pods if workload else ()
        if is_coming:
            return _Move(request, pods)
        if workload and _has_moved(workload, request):
            shares = any(advice.packs for advice in request.containers)
            lags = any(
                not share_of(pod) if shares else _resources(request)[0] & gpus_of(pod).keys() for pod in pods
            )
            lag = "Its template is changed, but its pods keep the old GPU until they are replaced."
            return _Move(request, pods, lag if lags else None)
        held_by = Resize(request, closed_nodes=lambda _: ()).first_step(view, workload).held_by
    except RightsizerError as error:
        return _Move(request, pods, str(error))
    if not is_wanted(request, workload):
        return _Move(request, pods, "Name it or opt it in, and run this again; or use `recommend patch`.")
    waits = held_by.cause if held_by and held_by.code != Code.NOT_OFFERED else ""
    return _Move(
        request, pods, f"{waits} Run this again once it has room and no limit on the run holds it.".strip()
    )


def _resources(request: WorkloadResize) -> tuple[set[str], set[str]]:
    """Names the GPU resources that the move gives up, and those that it takes."""
    changed = [advice for advice in request.containers if advice.wanted.gpu != advice.current.gpu]
    new = {advice.wanted.gpu.resource for advice in changed if advice.wanted.gpu}
    return {advice.current.gpu.resource for advice in changed if advice.current.gpu} - new, new


def _runs_have_moved(view: View, request: WorkloadResize) -> bool:
    """Tells, of a pool of runs with no object of its own, whether all that run now have the new GPU."""
    pods, prefix = view.core("pods", request.workload.namespace) or (), f"{request.workload.name}-"
    held = {
        name
        for pod in pods
        if pod["metadata"]["name"].startswith(prefix) and not has_ended(pod)
        for name in gpus_of(pod)
    }
    old, new = _resources(request)
    return bool(held & new) and not held & old


def _has_moved(workload: WorkloadObject, request: WorkloadResize) -> bool:
    """Tells whether its template has the new GPU, by this command or any other way, such as through Git."""
    for advice in request.containers:
        container = find_container(workload.kind, workload.document, advice.role, advice.container)
        gpu = advice.wanted.gpu
        if container and gpu and gpu != advice.current.gpu:
            selector: Mapping[str, str] = dig(container.pod, "spec", "nodeSelector") or {}
            asked = gpus_of({"spec": {"containers": [container.spec]}})
            has_it = container.size().gpu == gpu if gpu.scheduler else asked == {gpu.resource: gpu.count}
            if not has_it or not advice.selector.items() <= selector.items():
                return False
    return True


def _cards_in_use(
    view: View, cluster: ClusterState, plan: Plan, going: Sequence[_Move], proposed: Container[Subject] | None
) -> int:
    """Counts the cards in use on the plan's nodes, as if a dry run's moves and layouts had been made."""
    leaving, in_use = {uid_of(pod) for move in going for pod in move.pods}, 0
    for move in going:
        in_use += len(move.pods) * sum(whole_cards(advice.wanted.gpu) for advice in move.request.containers)
    coming = {move.request.workload for move in going}
    shared = {
        name
        for move in plan.moves
        if move.planned.scheduler and move.key[:3] in coming
        for name in move.nodes
    }
    for planned in plan.nodes:
        if (node := cluster.nodes.get(planned.name)) is None:
            continue
        if not node.gpus:  # DRA hands out its cards, and no plan changes those
            in_use += sum(card.in_use for card in planned.gpus_before)
            continue
        pods = (pod for pod in cluster.pods_on(node.name) if uid_of(pod) not in leaving)
        node = node.model_copy(update={"occupants": tuple(map(bound_pod_of, pods))})
        cards, held = cards_of(node, view.catalog), devices_held(node)
        if planned.name in shared:
            in_use += max(sum(bool(card.fractions) for card in planned.gpus) - cards.shared_out, 0)
        if proposed and Subject("repartition", None, "Node", node.name) in proposed:
            cards = cards._replace(
                layouts=tuple(layout_of(card.profiles) or WHOLE_CARD for card in planned.gpus)
            )
            in_use += held.pop(WHOLE, 0)  # evicted, they take as many cards elsewhere
        in_use += cards_in_use(cards, held)
    return in_use
