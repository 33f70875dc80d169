"""Whether a change would leave a service with no ready pod, which no pass does to free a card."""

from models.actions.pace import paces
from models.actions.room import Succession
from models.actions.workloads import WorkloadObject
from models.kube.objects import is_ready, node_of, pod_name, timestamp, uid_of
from models.kube.opt_outs import APPLY_ANNOTATION, is_opted_in
from models.refusals import Code, Refusal
from models.resize.edits import Edit
from models.values import Json

_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"
_DOWN = "It would be down until its next pod is ready."
_OR_ACCEPT = f'or, to accept that, annotate it {APPLY_ANNOTATION}: "true".'
_FIX = f"Give it another ready replica and a rolling update {_OR_ACCEPT}"


def outage_by_rollout(workload: WorkloadObject) -> Refusal | None:
    """Refuses a rollout that could stop its last ready pod too soon, unless its owner accepts that."""
    if not workload.rolls or is_opted_in(workload.document):
        return None
    for pace in paces(workload, workload.pods):
        spare = sum(map(is_ready, pace.pods)) - pace.down_at_once
        if pace.down_at_once and spare < 1:
            return Refusal(Code.OUTAGE, _DOWN, _FIX)
        if workload.spec("podManagementPolicy") == "Parallel" and spare < 2:
            cause = "Its pods are managed in parallel, so a rollback could stop the last ready one."
            return Refusal(Code.OUTAGE, cause, _FIX)
    return None


def outage_by_drain(workload: WorkloadObject, pod: Json) -> Refusal | None:
    """Refuses to move a pod that no other stands in for, unless its successor can start first."""
    others = (each for each in workload.pods if uid_of(each) != uid_of(pod) and is_ready(each))
    if workload.role_of(pod) in map(workload.role_of, others) or is_opted_in(workload.document):
        return None
    cause = f"Pod {pod_name(pod)} is not evicted. {_DOWN}"
    if (restart := restart_elsewhere(workload, pod)) is None:
        return Refusal(Code.OUTAGE, cause, _FIX)
    if (why := next(restart.shortages(), None)) is None:
        return None
    fix = _FIX if why.code == Code.HELD_BY_OLD_POD else f"Make room for one more of its pods {_OR_ACCEPT}"
    return Refusal(Code.OUTAGE, f"{cause} {why.cause}", fix, why.clears_soon)


def restart_elsewhere(workload: WorkloadObject, pod: Json) -> Succession | None:
    """Makes the rollout that replaces a Deployment's only pod on another node, if it starts that first."""
    if workload.kind.kind != "Deployment" or len(workload.pods) != 1:
        return None
    name, now = workload.containers[0].name, timestamp(workload.view.now)
    edit = Edit(container=name, area="annotations", key=_RESTARTED_AT, after=now)
    restart = Succession(workload, [edit], closed=[node_of(pod)])
    return restart if restart.surges else None
