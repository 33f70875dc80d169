"""Stops a JupyterHub's server through its hub, and sees its pod go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from models.actions.new_pods import LINGER
from models.actions.steps import Announce, Call, Step, Subject, Write
from models.actions.stopping import STOPPED_EVENT, with_warning
from models.actions.view import View
from models.actions.workloads import WorkloadObject, find_workload
from models.kube.hubs import HubServer, HubServers, ServerStop
from models.kube.objects import is_terminating, uid_of
from models.outcomes import Phase
from models.refusals import Code, Refusal

_STOPPED = "Its GPU stayed idle after the warning. Its user can start it again on the hub's home page."


class Hubs(Protocol):
    @property
    def stops(self) -> Mapping[tuple[str, str], ServerStop]:
        """Our last stop of each server, by namespace and pod."""

    def servers(self, namespace: str, *, afresh: bool = False) -> HubServers | None:
        """Returns None where the settings name no hub for the namespace."""

    def stop(self, server: HubServer, record: ServerStop) -> None: ...

    def record(self, stop: ServerStop) -> None: ...

    def forget(self, stops: Sequence[ServerStop]) -> None: ...


def begin_server_stop(
    hubs: Hubs, pod: WorkloadObject, server: HubServer, owner: str | None, gpu_model: str | None
) -> Step:
    now = pod.view.now
    record = ServerStop(
        namespace=pod.namespace,
        pod=pod.name,
        uid=uid_of(pod.document),
        at=now,
        deadline=now + pod.view.options.patience,
        owner=owner,
        gpu_model=gpu_model,
    )
    return Step(
        pod.subject("stop-idle"),
        Phase.VERIFYING,
        writes=[Call(partial(hubs.stop, server, record))],
        starts="change",
        pods=1,
        waits_for="the hub to stop it",
        poll_until=record.deadline,
    )


@dataclass(frozen=True)
class SeeServerStopped:
    """The task of finishing a stop that a hub was asked for. It never asks again."""

    hubs: Hubs
    namespace: str
    pod: str
    required: bool = False

    @property
    def subject(self) -> Subject:
        return Subject("stop-idle", self.namespace, "Pod", self.pod)

    @property
    def is_open(self) -> bool:
        stop = self.hubs.stops.get((self.namespace, self.pod))
        return stop is not None and stop.deadline is not None

    def decide(self, view: View) -> Step:
        stop = self.hubs.stops.get((self.namespace, self.pod))
        if stop is None or stop.deadline is None:
            return Step.unchanged(self.subject, "Nothing is under way.")
        pod = find_workload(view, view.kinds["Pod"], self.namespace, self.pod)
        forget = Call(partial(self.hubs.forget, [stop]))
        if pod is None:
            metadata = {"namespace": stop.namespace, "name": stop.pod, "uid": stop.uid}
            writes: list[Write] = [
                Announce(
                    {"apiVersion": "v1", "kind": "Pod", "metadata": metadata},
                    STOPPED_EVENT,
                    _STOPPED,
                    stop.at,
                ),
                Call(partial(self.hubs.record, stop.model_copy(update={"deadline": None}))),
            ]
            return Step(self.subject, Phase.DONE, f"Stopped: {_STOPPED}", writes)
        if uid_of(pod.document) != stop.uid:
            return Step(self.subject, Phase.DONE, "Stopped, and its user has started it again.", [forget])
        if view.now < stop.deadline or is_terminating(pod.document):
            poll_until = min(stop.at + LINGER, stop.deadline)
            return Step(self.subject, Phase.VERIFYING, waits_for="its pod to go", poll_until=poll_until)
        why = Refusal(Code.TIMED_OUT, "Its pod went on running.", "See the hub's log.")
        journal = pod.journal.with_failure("stop-idle", why, view.now)
        why.retry_at = journal.failures["stop-idle"].retry_at
        writes = [*pod.save(journal, with_warning(pod.document, None, None)), forget]
        return Step(self.subject, Phase.FAILED, writes=writes, reason=why)
