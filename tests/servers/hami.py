"""A stand-in for HAMi, built as HAMi is: a webhook, a second kube-scheduler, and an extender for the cards.

    with Hami(control_plane):
        control_plane.create(nodes.hami_node("gpu-0"))

The kube-scheduler is real, so CPU, memory, selectors and anti-affinity are. The extender restates HAMi 2.10:
it packs nodes and spreads a node's cards, unless a pod's annotations say otherwise. It enforces nothing.
"""

import base64
import contextlib
import json

from tests.servers import binaries, processes
from tests.servers.api_client import ApiError
from tests.servers.loopback import LoopbackServer, Reply

COUNT, MEMORY, CORES = "nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpucores"
GIVEN, ON_NODE = "hami.io/vgpu-devices-allocated", "hami.io/vgpu-node"


def given_to(pod):
    """The cards that a pod has, each as (UUID, MiB, cores)."""
    text = pod["metadata"].get("annotations", {}).get(GIVEN, "")
    cards = (card.split(",") for card in text.replace(";", "").split(":") if card)
    return [(uuid, int(memory), int(cores)) for uuid, _, memory, cores in cards]


class Hami(LoopbackServer):
    def __init__(self, control_plane):
        super().__init__(control_plane.authority.issue("hami"))
        self._api, self._cleanup = control_plane, contextlib.ExitStack()

    def __enter__(self):
        super().__enter__()
        api, bundle = self._api, self._api.ca_base64
        hook = {
            "name": "vgpu.hami.io",
            "clientConfig": {"url": f"{self.url}/webhook", "caBundle": bundle},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
            ],
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        self._cleanup.callback(
            api.delete, api.create(head | {"metadata": {"name": "hami"}, "webhooks": [hook]})
        )
        extender = {
            "urlPrefix": self.url,
            "filterVerb": "filter",
            "enableHTTPS": True,
            "tlsConfig": {"caData": bundle},
            "nodeCacheCapable": True,
            "managedResources": [
                {"name": name, "ignoredByScheduler": True} for name in (COUNT, MEMORY, CORES)
            ],
        }
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(api.kubeconfig)},
            "leaderElection": {"leaderElect": False},
            "podMaxBackoffSeconds": 1,
            "profiles": [{"schedulerName": "hami-scheduler"}],
            "extenders": [extender],
        }
        (folder := api.folder / "hami").mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        program = binaries.binary("kube-scheduler")
        self._cleanup.callback(
            processes.Process(folder, program, "--config=config.json", "--secure-port=0").stop
        )
        api.wait_for(self._takes_pods_over, "HAMi's webhook")
        return self

    def __exit__(self, *error):
        self._cleanup.close()
        super().__exit__(*error)

    def _takes_pods_over(self):
        container = {"name": "probe", "image": "probe", "resources": {"limits": {COUNT: 1}}}
        metadata = {"name": "hami-probe", "namespace": "kube-system"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}
        tried = self._api.request("POST", "/api/v1/namespaces/kube-system/pods?dryRun=All", pod)
        return tried["spec"]["schedulerName"] == "hami-scheduler"

    def answer(self, request):
        body = json.loads(request.body)
        return Reply(200, self._admit(body) if request.path == "/webhook" else self._filter(body))

    def _admit(self, review):
        asked, patch = review.pop("request"), []
        limits = _limits(asked["object"])
        if COUNT in limits and asked["object"]["spec"]["schedulerName"] == "default-scheduler":
            patch = [{"op": "add", "path": "/spec/schedulerName", "value": "hami-scheduler"}]
            if not limits.keys() & {MEMORY, CORES}:  # it is to have the card to itself
                path = "/spec/containers/0/resources/limits/nvidia.com~1gpucores"
                patch.append({"op": "add", "path": path, "value": "100"})
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        return review | {
            "response": {"uid": asked["uid"], "allowed": True, "patchType": "JSONPatch", "patch": encoded}
        }

    def _filter(self, arguments):
        pod, stated = arguments["Pod"], arguments["Pod"]["metadata"].get("annotations", {})
        others = self._api.list("Pod", fieldSelector="status.phase!=Succeeded,status.phase!=Failed")
        taken = [
            card
            for each in others
            if each["metadata"]["uid"] != pod["metadata"]["uid"]
            for card in given_to(each)
        ]
        choices = []
        for name in arguments["NodeNames"]:
            listed = self._api.get("Node", name)["metadata"].get("annotations", {})
            cards = [
                _Card(card, taken) for card in json.loads(listed.get("hami.io/node-nvidia-register", "[]"))
            ]
            cards.sort(key=_Card.score, reverse=stated.get("hami.io/gpu-scheduler-policy") == "binpack")
            fitting = [card for card in cards if card.fits(_limits(pod))][: _limits(pod)[COUNT]]
            if len(fitting) == _limits(pod)[COUNT]:
                choices.append((sum(map(_Card.score, cards)) / len(cards), name, fitting))
        if not choices:
            return {
                "NodeNames": [],
                "FailedNodes": dict.fromkeys(arguments["NodeNames"], "CardInsufficientMemory"),
            }
        _, name, cards = (min if stated.get("hami.io/node-scheduler-policy") == "spread" else max)(choices)
        given = "".join(card.given(_limits(pod)) for card in cards)
        with contextlib.suppress(ApiError):  # it was deleted meanwhile
            self._api.patch(
                pod | {"apiVersion": "v1", "kind": "Pod"},
                {"metadata": {"annotations": {GIVEN: f"{given};", ON_NODE: name}}},
            )
        return {"NodeNames": [name]}


class _Card:
    def __init__(self, registered, taken):
        self._uuid, self._memory, self._slots = registered["id"], registered["devmem"], registered["count"]
        own = [card for card in taken if card[0] == self._uuid]
        self._used = len(own), sum(card[1] for card in own), sum(card[2] for card in own)

    def score(self):
        return self._used[0] / self._slots + self._used[1] / self._memory + self._used[2] / 100

    def fits(self, limits):
        asked = 1, limits.get(MEMORY, self._memory), limits.get(CORES, 0)
        return all(
            map(
                lambda used, more, most: used + more <= most,
                self._used,
                asked,
                (self._slots, self._memory, 100),
            )
        )

    def given(self, limits):
        return f"{self._uuid},NVIDIA,{limits.get(MEMORY, self._memory)},{limits.get(CORES, 0)}:"


def _limits(pod):
    limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
    return {name: int(str(amount).replace("k", "000")) for name, amount in limits.items() if "nvidia" in name}
