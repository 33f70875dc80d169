"""How many of a plan's cards are really free, and what has still to move. A new layout alone frees none."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from models.errors import RightsizerError
from models.kube.kinds import find_kind
from models.kube.objects import has_ended, is_finished, is_terminating
from models.kube.pod_resources import gpus_of
from models.kube.scheduling import ClusterState
from models.plan import WHOLE, IdleWorkload, Plan
from models.planning.findings import some
from models.planning.layouts import cards_for, layout_of
from models.resize.advice import WorkloadResize
from models.resize.edits import find_container
from models.sizes import Gpu
from models.values import Json, dig
from recommender.applying import workloads
from recommender.applying.objects import Owner, find_named
from recommender.applying.runs import ApplyRun
from recommender.applying.session import Session, say

_LAGGING = "Its template is changed, but its pods keep the old GPU until they are replaced."


@dataclass(frozen=True)
class _MoveStatus:
    move: WorkloadResize
    pods: Sequence[Json] = ()
    obstacle: str | None = None
    """None if it has moved or, in a dry run, would."""


def say_progress(run: ApplyRun, plan: Plan, moves: Sequence[WorkloadResize]) -> None:
    """`moves` are all of the plan's, whether this run chose them or not."""
    run.cluster.forget()
    state, dry_run = run.cluster.snapshot(), run.session.client.dry_run
    statuses = [_move_status(run, move) for move in moves]
    left = [status for status in statuses if status.obstacle]
    planned = plan.gpus_before - plan.gpus_after
    if state and planned > 0:
        coming = [status for status in statuses if status.move.workload in run.would_change]
        demand = _held(state, plan, {pod["metadata"]["uid"] for status in coming for pod in status.pods})
        for status in coming:
            demand += _devices([advice.wanted.gpu for advice in status.move.containers] * len(status.pods))
        cards = (card for node in plan.nodes for card in (*node.gpus, *node.gpus_before * node.changed))
        in_use = cards_for(demand, [layout_of(card.profiles) for card in cards if card.profiles])
        held = plan.gpus_before if plan.gpus_held is None else plan.gpus_held
        freed = min(max(held - in_use, 0), planned)
        peak = "" if held == plan.gpus_before else f" at the peak, and pods held {held} when it was made"
        verb, tense = (
            ("that --yes would free, if each step can be made", "would be") if dry_run else ("freed", "are")
        )
        say(
            f"Cards {verb}: {freed} of the plan's {planned}. {in_use} {tense} in use; "
            f"the plan goes from {plan.gpus_before} to {plan.gpus_after}{peak}.",
            0,
        )
        if "moves" not in plan.model_fields_set and freed < planned:
            say("The plan has no `moves`. Move the workloads with `recommend apply --report` or `patch`.", 0)
    if running := [f"{idle.namespace}/{idle.name}" for idle in plan.idle if _still_runs(run.session, idle)]:
        say(f"Still to stop: {some(running)}.", 0)
        say("The plan counts these idle workloads as stopped. Use `recommend reclaim`, or ask their owners.")
    if left:
        say(f"Still to move: {len(left)} of {len(moves)} workloads.", 0)
    for status in left:
        say(f"{status.move.workload}: {status.obstacle}")
    run.summary.hints_at_opt_in = False  # each has been told its own way, and most cannot be opted in


def _still_runs(session: Session, idle: IdleWorkload) -> bool:
    """One that cannot be read is taken to."""
    if (kind := find_kind(session.kinds, idle.kind, None)) is None:
        return True
    try:
        owner = find_named(session.client, kind, idle.namespace, idle.name)
    except RightsizerError:
        return True
    return owner is not None and not (kind.is_stopped(owner.document) or is_finished(owner.document))


def _move_status(run: ApplyRun, move: WorkloadResize) -> _MoveStatus:
    session, pods, opt_in = run.session, [], ""
    try:
        owner = workloads.read_owner(session, move)
        kind = move.kind_in(session.kinds)
        if owner is None and kind and kind.live_patch != "never":
            return _MoveStatus(move)  # it is gone
        if owner is None and _runs_have_moved(session, move):
            return _MoveStatus(move)
        pods = [pod for pod in owner.pods(session.client) if not has_ended(pod)] if owner else []
        if move.workload in run.would_change:
            return _MoveStatus(move, pods)
        if owner and _has_moved(owner, move):
            old = {advice.current.gpu.resource for advice in move.containers if advice.current.gpu}
            old -= {advice.wanted.gpu.resource for advice in move.containers if advice.wanted.gpu}
            lags = any(old & gpus_of(pod).keys() for pod in pods)
            return _MoveStatus(move, pods, _LAGGING if lags else None)
        if not workloads.is_wanted(move, owner):
            opt_in = "Name it or opt it in, and run this again; or use `recommend patch`."
        workloads.prepare(session, run.cluster, move, owner)
    except RightsizerError as error:
        return _MoveStatus(move, pods, str(error))
    return _MoveStatus(
        move, pods, opt_in or "Run this again once it has room and no limit on the run holds it."
    )


def _runs_have_moved(session: Session, move: WorkloadResize) -> bool:
    """For a pool of runs, which has no object of its own: whether all that run now have the new GPU."""
    namespace, prefix = move.workload.namespace, f"{move.workload.name}-"
    held = {
        resource
        for pod in session.client.try_list(f"/api/v1/namespaces/{namespace}/pods") or ()
        if pod["metadata"]["name"].startswith(prefix) and not has_ended(pod)
        for resource in gpus_of(pod)
    }
    changed = [advice for advice in move.containers if advice.wanted.gpu != advice.current.gpu]
    wanted = {advice.wanted.gpu.resource for advice in changed if advice.wanted.gpu}
    old = {advice.current.gpu.resource for advice in changed if advice.current.gpu}
    return bool(held & wanted) and not held & old


def _has_moved(owner: Owner, move: WorkloadResize) -> bool:
    """By this command or any other way, such as through Git."""
    for advice in move.containers:
        container, gpu = (
            find_container(owner.kind, owner.document, advice.role, advice.container),
            advice.wanted.gpu,
        )
        if container and gpu and gpu != advice.current.gpu:
            selector = dig(container.pod, "spec", "nodeSelector") or {}
            asked = gpus_of({"spec": {"containers": [container.spec]}})
            if asked != {gpu.resource: gpu.count} or not advice.selector.items() <= selector.items():
                return False
    return True


def _held(state: ClusterState, plan: Plan, without: Container[str]) -> Counter[str]:
    """The devices, by profile, that pods hold on the plan's nodes."""
    held: Counter[str] = Counter()
    for node in plan.nodes:
        here: Counter[str] = Counter()
        for pod in state.pods_on(node.name):
            if is_terminating(pod) or pod["metadata"]["uid"] in without:
                continue
            for resource, count in gpus_of(pod).items():
                here[state.nodes[node.name].profile_given(resource) or WHOLE] += count
        here[WHOLE] = min(here[WHOLE], len(node.gpus))  # time-slicing hands out one card many times
        held += here
    return held


def _devices(gpus: Iterable[Gpu | None]) -> Counter[str]:
    return sum((Counter({gpu.profile or WHOLE: gpu.count}) for gpu in gpus if gpu), Counter())
