"""A thread that plays every node's kubelet: it reports on bound pods and finishes their deletion.

    with Kubelet(control_plane, namespace) as kubelet:
        ...                                   # every bound pod becomes Running and Ready
        kubelet.fate = lambda pod: OOM_KILLED if limit_of(pod) == "1Gi" else READY

`fate` is asked again on each pass, so it can change a running pod. None leaves the pod alone.
In-place resizes are granted: the status repeats the resources in the spec.
"""

import datetime

from tests.servers.api_client import ApiError
from tests.servers.pollers import Poller

READY = "ready"
UNREADY = "unready"
CRASH_LOOPING = "crash-looping"
OOM_KILLED = "oom-killed"
SUCCEEDED = "succeeded"
FAILED = "failed"

_PHASES = {SUCCEEDED: "Succeeded", FAILED: "Failed"}
_EXITS = {
    CRASH_LOOPING: ("Error", 127),
    OOM_KILLED: ("OOMKilled", 137),
    SUCCEEDED: ("Completed", 0),
    FAILED: ("Error", 1),
}


class Kubelet(Poller):
    """Acts on one namespace, or on all."""

    def __init__(self, control_plane, namespace=None, fate=lambda pod: READY, every_seconds=0.15, now=None):
        super().__init__(every_seconds)
        self.fate = fate
        self._now = now or (lambda: None)  # a simulated cluster has its own time
        self._api = control_plane
        self._namespace = namespace
        self._reported = {}

    def wait_until_ready(self, count, namespace=None, **params):
        """Waits until exactly `count` pods are Ready and not being deleted, and returns them."""
        ready = []

        def reached():
            ready[:] = filter(_is_ready, self._api.list("Pod", namespace or self._namespace, **params))
            return len(ready) == count

        self._api.wait_for(reached, f"{count} ready pods")
        return ready

    def poll(self):
        for pod in self._api.list("Pod", self._namespace, fieldSelector="spec.nodeName!="):
            self._attend(pod)

    def _attend(self, pod):
        uid = pod["metadata"]["uid"]
        try:
            if "deletionTimestamp" in pod["metadata"]:
                self._api.delete(pod, gracePeriodSeconds=0, preconditions={"uid": uid})
            elif pod["status"]["phase"] not in _PHASES.values() and (fate := self.fate(pod)):
                state = (fate, pod["spec"]["containers"])
                if self._reported.get(uid) != state:
                    version = {"resourceVersion": pod["metadata"]["resourceVersion"]}
                    change = {"metadata": version, "status": pod_status(pod, fate, self._now())}
                    self._api.patch(self._api.path(pod) + "/status", change)
                    self._reported[uid] = state
        except ApiError as error:
            # The pod went or changed since it was listed; the next pass sees what is there now.
            if error.status not in (404, 409):
                raise


def pod_status(pod, fate=READY, at=None):
    """The status that a kubelet would report; also useful alone, with `patch_status`."""
    now = (at or datetime.datetime.now(datetime.UTC)).strftime("%Y-%m-%dT%H:%M:%SZ")
    ready = str(fate == READY)
    conditions = {"PodScheduled": "True", "Initialized": "True", "ContainersReady": ready, "Ready": ready}
    return {
        "phase": _PHASES.get(fate, "Running"),
        "startTime": pod.get("status", {}).get("startTime", now),
        "observedGeneration": pod["metadata"].get("generation"),
        "conditions": [
            {"type": name, "status": value, "lastTransitionTime": now} for name, value in conditions.items()
        ],
        "containerStatuses": [_container_status(each, fate, now) for each in pod["spec"]["containers"]],
    }


def _container_status(container, fate, now):
    status = {
        "name": container["name"],
        "image": container["image"],
        "imageID": container["image"],
        "ready": fate == READY,
        "started": fate in (READY, UNREADY),
        "restartCount": 0,
        "resources": container.get("resources", {}),
        "state": {"running": {"startedAt": now}},
    }
    if fate not in _EXITS:
        return status
    reason, code = _EXITS[fate]
    ended = {"terminated": {"reason": reason, "exitCode": code, "startedAt": now, "finishedAt": now}}
    if fate in _PHASES:
        return status | {"state": ended}
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    return status | {"state": waiting, "lastState": ended, "restartCount": 5}


def _is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
