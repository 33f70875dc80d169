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
_FIX = f'Let it start a new pod first or, to accept that, annotate it {APPLY_ANNOTATION}: "true".'


def outage_by_rollout(workload: WorkloadObject) -> Refusal | None:
    """Refuses a rollout that stops its last pod before a new one is ready, unless its owner accepts that."""
    stops_all = any(pace.down_at_once >= len(pace.pods) for pace in paces(workload, workload.pods))
    is_down = workload.rolls and stops_all and not is_opted_in(workload.document)
    return Refusal(Code.OUTAGE, _DOWN, _FIX) if is_down else None


def outage_by_drain(workload: WorkloadObject, pod: Json) -> Refusal | None:
    """Refuses to move a pod that no other stands in for, unless its successor can start first."""
    others = (each for each in workload.pods if uid_of(each) != uid_of(pod) and is_ready(each))
    if workload.role_of(pod) in map(workload.role_of, others) or is_opted_in(workload.document):
        return None
    cause = f"Pod {pod_name(pod)} is not evicted. {_DOWN}"
    if (restart := restart_elsewhere(workload, pod)) is None:
        return Refusal(Code.OUTAGE, cause, _FIX)
    why = next(restart.shortages(), None)
    return Refusal(Code.OUTAGE, f"{cause} {why.cause}", _FIX, why.clears_soon) if why else None


def restart_elsewhere(workload: WorkloadObject, pod: Json) -> Succession | None:
    """Makes the rollout that replaces a Deployment's only pod on another node, if it starts that first."""
    if workload.kind.kind != "Deployment" or len(workload.pods) != 1:
        return None
    name, now = workload.containers[0].name, timestamp(workload.view.now)
    edit = Edit(container=name, area="annotations", key=_RESTARTED_AT, after=now)
    restart = Succession(workload, [edit], closed=[node_of(pod)])
    return restart if restart.surges else None
