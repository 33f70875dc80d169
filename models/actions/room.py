"""Whether the successors of the pods that a change replaces could start: on a node, and within quota."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from models.actions.effects import under_way
from models.actions.new_pods import LINGER, RolloutState
from models.actions.pace import Pace, paces
from models.actions.queues import leave_flavor, refused_by_queue
from models.actions.sharing import over_hamis_quota
from models.actions.view import View
from models.actions.workloads import WorkloadObject
from models.devices.nvidia import SLICE_LABELS, WHOLE_GPU, single_profile
from models.kube.nodes import share_of
from models.kube.objects import is_ready, node_of, pod_name, time_at
from models.kube.placement import REQUIRED, Placement, owners_anti_affinity, placement_of
from models.kube.pod_resources import Resources, gpus_of, pod_requests, pod_resources, pod_total, spell
from models.kube.quotas import PodsResized, exceeded_by_rollout, hard_limits
from models.kube.scheduling import ClusterState, asks_for_gpu, host_ports
from models.refusals import Code, Refusal
from models.resize.edits import Edit, apply_edits
from models.values import Json, dig


class Replacement(NamedTuple):
    old: Json
    new: Json


class Volumes(NamedTuple):
    """What a pod's PersistentVolumeClaims mean for its successor."""

    nodes: frozenset[str] | None = None  # from which they can all be reached; None is any
    one_node: bool = False  # ReadWriteOnce: only a pod on the same node can use them at the same time
    one_pod: bool = False  # ReadWriteOncePod
    unread: bool = False


def volumes_of(view: View, pod: Json) -> Volumes:
    found, namespace = Volumes(), pod["metadata"]["namespace"]
    names = (
        dig(volume, "persistentVolumeClaim", "claimName") for volume in dig(pod, "spec", "volumes") or ()
    )
    for name in filter(None, names):
        claim = view.find_if_allowed(f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
        bound, modes = dig(claim, "spec", "volumeName"), dig(claim, "spec", "accessModes") or ()
        volume = bound and view.find_if_allowed(f"/api/v1/persistentvolumes/{bound}")
        nodes = found.nodes
        if required := dig(volume, "spec", "nodeAffinity", "required"):
            placement = Placement(
                affinity={"nodeAffinity": {REQUIRED: required}}, tolerations=({"operator": "Exists"},)
            )
            reaching = frozenset(node.name for node in view.nodes or () if node.admits(placement))
            nodes = reaching if nodes is None else nodes & reaching
        found = Volumes(
            nodes,
            found.one_node or list(modes) == ["ReadWriteOnce"],
            found.one_pod or "ReadWriteOncePod" in modes,
            found.unread or not volume,
        )
    return found


def room_may_come(view: View) -> bool:
    """Tells whether a change under way, or a pod within its grace period, may soon free a GPU."""
    departing = view.cluster.departing if view.cluster else []
    due = filter(None, (time_at(pod, "metadata", "deletionTimestamp") for pod in departing))
    return bool(under_way(view)) or any(view.now < end + LINGER for end in due)


def cluster_to_try(view: View, closed: Collection[str] = ()) -> ClusterState | None:
    """Copies the cluster, less the room that the changes under way are still to take."""
    if view.cluster is None:
        return None
    state = view.cluster.copy(closed)
    for workload, work in under_way(view):
        if work.rollout and not work.rollout.in_place:
            roles = {edit.role for edit in work.rollout.edits}
            coming = work.rollout.replaces - len(RolloutState(workload, work, work.rollout).new_pods)
            for index in range(coming):
                _place(state, _pod_of_template(workload, roles, index))
    return state


def has_room_to_start(workload: WorkloadObject) -> bool:
    """Tells whether a node has room for a pod of each role that asks for a GPU, or the nodes are unread."""
    state = cluster_to_try(workload.view)
    roles = {container.role for container in workload.containers if container.size().gpu}
    return state is None or all(
        _place(state, _pod_of_template(workload, [role], index)) for index, role in enumerate(roles)
    )


def _place(state: ClusterState, pod: Json) -> bool:
    return state.place(pod, single_profile(dig(pod, "spec", "nodeSelector") or {}))


def _pod_of_template(workload: WorkloadObject, roles: Collection[str | None], index: int) -> Json:
    containers = [each for each in workload.containers if each.role in roles and each.start_order is None]
    template = containers[0].pod if containers else {}
    stated = {key: dig(template, "metadata", key) for key in ("labels", "annotations")}
    return {
        "metadata": {"namespace": workload.namespace, "uid": f"{workload.path}/{index}", **stated},
        "spec": (template.get("spec") or {}) | {"containers": [container.spec for container in containers]},
    }


@dataclass(frozen=True)
class Succession:
    """The pods that some edits would replace, each with its successor."""

    workload: WorkloadObject
    edits: Sequence[Edit]
    closed: Collection[str] = ()  # the nodes that are about to be repartitioned

    @cached_property
    def replacements(self) -> list[Replacement]:
        workload, rules = self.workload, self.workload.kind.rollout
        pods = sorted(workload.pods, key=is_ready) if workload.rolls else []
        pairs = [
            Replacement(pod, self._edited(pod)) for pod in pods if not rules.spares(workload.document, pod)
        ]
        # Where the journal reaches the pods, any write replaces them all.
        every_pod = bool(self.edits) and workload.kind.copies_annotations
        # A rollout that is taken back half-way has extra pods, which go without a successor.
        extra = len(pods) - (workload.spec("replicas") or 0) if rules.total else 0
        return [pair for pair in pairs if every_pod or pair.old != pair.new][max(extra, 0) :]

    @cached_property
    def _after(self) -> WorkloadObject:
        return replace(self.workload, document=self.workload.edited(self.edits))

    @cached_property
    def _paces(self) -> list[Pace]:
        return paces(self._after, [old for old, _ in self.replacements])

    @cached_property
    def _batches(self) -> list[tuple[Pace, list[Replacement]]]:
        """Groups the replacements whose new pods must all have a place before any of the old ones goes."""
        by_name, batches = {pod_name(pair.old): pair for pair in self.replacements}, []
        for pace in self._paces:
            pairs = [by_name[pod_name(pod)] for pod in pace.pods]
            batches += [
                (pace, pairs[: pace.first_batch]),
                *((pace, [pair]) for pair in pairs[pace.first_batch :]),
            ]
        return batches

    def _edited(self, pod: Json) -> Json:
        """Edits a live pod, and not the template, so that what admission adds to it is counted too."""
        new, kind = copy.deepcopy(pod), self.workload.view.kinds["Pod"]
        for edit in self.workload.edits_of(pod, self.edits):
            apply_edits(kind, new, [edit])
            # Where the template has only a limit, the pod's request is a copy of it.
            if edit.area == "limits" and edit.resource == "gpu":
                apply_edits(kind, new, [edit.model_copy(update={"area": "requests"})])
        if new != pod and self.workload.kind.queued_by_pod and placement_of(pod).queue:
            leave_flavor(self._after, new)
        return new

    @property
    def down_at_once(self) -> int:
        """How many pods stop before their successors are ready."""
        return sum(pace.down_at_once for pace in self._paces)

    @property
    def surges(self) -> bool:
        """Whether there are old pods, and each stays until its successor is ready."""
        return bool(self.replacements) and not self.down_at_once

    @property
    def grows(self) -> bool:
        """Whether a new pod needs anything that its predecessor does not give up."""
        return any(
            dig(new, "spec", "nodeSelector") != dig(old, "spec", "nodeSelector")
            or any(amount > pod_requests(old).get(name, 0) for name, amount in pod_requests(new).items())
            for old, new in self.replacements
        )

    @property
    def needs_room(self) -> bool:
        """Whether room must be checked. Small pods that surge can safely wait for an autoscaler."""
        holds = any(
            asks_for_gpu(new) or (self.surges and self._held_by(old)) for old, new in self.replacements
        )
        return holds or (self.grows and not self.surges)

    @property
    def resized(self) -> list[PodsResized]:
        """What each batch of pods takes of a quota, before and after."""
        return [
            PodsResized(
                placement_of(batch[0].new), _total(old for old, _ in batch), _total(new for _, new in batch)
            )
            for _, batch in self._batches
        ]

    def shortages(self) -> Iterator[Refusal]:
        """Yields why the quota or the nodes could not take the new pods, as far as this account can see."""
        view = self.workload.view
        queued = refused_by_queue(self.workload, self.replacements, surges=self.surges)
        by_hami = over_hamis_quota(self.workload, self.replacements, surges=self.surges)
        for refusal in filter(None, (queued, self._over_quota(), by_hami, self._lack_of_room())):
            yield replace(refusal, clears_soon=refusal.code != Code.UNCHECKED and room_may_come(view))

    def _over_quota(self) -> Refusal | None:
        workload, view = self.workload, self.workload.view
        limits = hard_limits(view.core("resourcequotas", workload.namespace) or ())
        pods, at_once = self.resized, self.down_at_once == len(self.replacements)
        any_surges = not all(pace.down_at_once for pace in self._paces)
        if limit := exceeded_by_rollout(limits, pods, surges=any_surges, all_at_once=at_once):
            hard = spell(limit.resource, limit.hard)
            cause = f"ResourceQuota {limit.quota} has no room for its new pods ({limit.key}: {hard})."
            fix = "Free some of the quota, or ask an admin to raise it."
            return Refusal(Code.NOT_ADMITTED, cause, self._or_stop_first(fix))
        # The quota's use does not show yet what another change there is about to take.
        coming = _pods_to_come(workload) if limits and self.grows else []
        tighter = [
            replace(each, used=each.used + sum(each.charge(pod) or 0 for pod in coming)) for each in limits
        ]
        if exceeded_by_rollout(tighter, pods, surges=any_surges, all_at_once=at_once):
            return Refusal(
                Code.UNDER_WAY, "Another change under way may need the same quota.", "Run it again."
            )
        return None

    def _lack_of_room(self) -> Refusal | None:
        view = self.workload.view
        volumes = [volumes_of(view, old) for old, _ in self.replacements]
        if self.surges and any(each.one_pod for each in volumes):
            return self._held_back(self.replacements[0].old)
        if not self.needs_room or (state := cluster_to_try(view, self.closed)) is None:
            return None
        if self.grows and not self.surges and any(each.unread for each in volumes):
            cause = "Its volumes cannot be read with this account, and may tie it to a node with no room."
            return Refusal(
                Code.UNCHECKED, cause, "Ask an admin for the permission to get both kinds of volume."
            )
        pinned = {node_of(container.pod) for container in self.workload.containers} - {""}
        placed = 0
        for pace, batch in self._batches:
            surges = not pace.down_at_once
            for old, new in batch:
                held = volumes_of(view, old)
                among, profile = pinned or held.nodes, _profile(state, old, new)
                beside_old = {node_of(old)} if surges and held.one_node and node_of(old) else among
                if not surges or not node_of(old):
                    state.remove(old)
                if not state.place(new, profile, beside_old):
                    state.remove(old)
                    if surges and self._held_by(old) and state.place(new, profile, among):
                        return self._held_back(old)
                    return self._no_room(new, placed, len(batch))
                placed += 1
            for old, _ in batch:
                state.remove(old)
        return None

    def _held_by(self, pod: Json) -> str | None:
        """Names what a pod holds that its successor cannot have while they both run."""
        if ports := host_ports(pod):
            return f"the host port {min(ports)}"
        volumes = volumes_of(self.workload.view, pod)
        if volumes.one_node or volumes.one_pod:
            return "a volume that cannot be shared"
        return (
            "its place, by its anti-affinity" if owners_anti_affinity(dig(pod, "spec", "affinity")) else None
        )

    def _held_back(self, old: Json) -> Refusal:
        cause = (
            f"Its rollout starts a new pod before it stops one, and pod {pod_name(old)} holds "
            f"{self._held_by(old)}, which leaves the new one nowhere to start."
        )
        return Refusal(Code.HELD_BY_OLD_POD, cause, self._or_stop_first(""))

    def _no_room(self, new: Json, placed: int, together: int) -> Refusal:
        what = ", ".join(f"{count} {name}" for name, count in gpus_of(new).items()) or "room"
        what = "a fraction of a card" if share_of(new) else what
        cause = (
            f"The nodes have room for only {placed} of its {len(self.replacements)} new pods ({what} each)."
        )
        if together > 1:
            cause += f" Knative starts {together} of them before it stops an old one."
        elif self.surges and not placed:
            cause = (
                f"Its rollout starts a new pod before it stops one, and no node has a spare GPU ({what}) "
                "to surge onto, with the CPU and memory to go with it."
            )
        return Refusal(Code.NO_ROOM, cause, self._or_stop_first("Make room."))

    def _or_stop_first(self, fix: str) -> str:
        """Adds the other way out for a rollout that surges, unless it is Knative's, which always does."""
        if not (self.surges and all(pace.is_adjustable for pace in self._paces)):
            return fix
        return f"{fix} {'Or let' if fix else 'Let'} it stop a pod first (maxUnavailable: 1).".strip()


def _pods_to_come(workload: WorkloadObject) -> list[Resources]:
    """Lists all the new pods of the other changes under way in its namespace, even those that exist."""
    return [
        pod_resources(_pod_of_template(other, {edit.role for edit in work.rollout.edits}, index))
        for other, work in under_way(workload.view)
        if other.namespace == workload.namespace and other.path != workload.path and work.rollout
        for index in range(work.rollout.replaces)
    ]


def _total(pods: Iterable[Json]) -> Resources:
    return pod_total((pod_resources(pod), False) for pod in pods)


def _profile(state: ClusterState, old: Json, new: Json) -> str | None:
    """Tells which slice `nvidia.com/gpu` has to mean for the new pod."""
    before, after = (dig(pod, "spec", "nodeSelector") or {} for pod in (old, new))
    if any(before.get(key) != after.get(key) for key in SLICE_LABELS):
        return single_profile(after)
    return state.profile_held(old) if WHOLE_GPU in gpus_of(old) else None
