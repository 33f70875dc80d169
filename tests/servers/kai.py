"""A stand-in for KAI's scheduler and binder, with sharing, packing and its isolator turned on.

It goes by cards, node selectors and cordons alone, and enforces nothing. Call `poll` to let it act.
"""

from collections import Counter

from tests.scenarios import manifests

SCHEDULER, GROUP, WHOLE = "kai-scheduler", "runai-gpu-group", "nvidia.com/gpu"
_SETTINGS = {
    "Config": {"admission": {"gpuSharing": True}, "binder": {"plugins": {"hamicore": {"enabled": True}}}},
    "SchedulingShard": {"placementStrategy": {"gpu": "binpack"}},
}


def memory_of(pod):
    """The MiB of a fraction, or 0 for a pod that asks for none."""
    return int(pod["metadata"].get("annotations", {}).get("gpu-memory", 0))


def _whole_cards(pod):
    return int(pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get(WHOLE, 0))


class Kai:
    def __init__(self, control_plane):
        self._api = control_plane
        for kind, spec in _SETTINGS.items():
            control_plane.install_crd(kind, "kai.scheduler/v1")
            control_plane.create(manifests.custom(kind, None, "kai", spec, api_version="kai.scheduler/v1"))

    def isolate(self, node):
        name = f"kai-resource-isolator-libsync-{node}"
        self._api.create(manifests.pod("kube-system", name, node=node, labels={"app": "isolator"}))

    def poll(self):
        for pod in self._api.list("Pod", fieldSelector=f"spec.nodeName=,spec.schedulerName={SCHEDULER}"):
            places = [place for node in self._api.list("Node") for place in self._places(pod, node)]
            if not places:
                waits = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                self._api.patch_status(pod, {"conditions": [waits]})
                continue
            _, node, group = max(places)
            if memory_of(pod):
                self._api.patch(pod, {"metadata": {"labels": {GROUP: group}}})
            binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}}
            self._api.request("POST", f"{self._api.path(pod)}/binding", binding)

    def _places(self, pod, node):
        """Yields each card with room, as how full it and its node are, the node and the card's name."""
        name, labels = node["metadata"]["name"], node["metadata"]["labels"]
        if node["spec"].get("unschedulable") or pod["spec"].get("nodeSelector", {}).items() - labels.items():
            return
        bound, shared = self._api.list("Pod", fieldSelector=f"spec.nodeName={name}"), Counter()
        for each in filter(memory_of, bound):
            shared[each["metadata"]["labels"][GROUP]] += memory_of(each)
        taken, cards = len(shared) + sum(map(_whole_cards, bound)), int(node["status"]["allocatable"][WHOLE])
        for group, mib in shared.items():
            if 0 < memory_of(pod) <= int(labels["nvidia.com/gpu.memory"]) - mib:
                yield (mib, taken), name, group
        if taken + max(_whole_cards(pod), 1) <= cards:
            yield (0, taken), name, min({f"GPU-{name}-{index}" for index in range(cards)} - shared.keys())
