"""A thread that plays NVIDIA's MIG manager, device plugin and feature discovery for the cards in nodes.py.

    install_operator(control_plane)
    with MigManager(control_plane) as manager:
        manager.fate = lambda node, layout: FAILS if node == "gpu-1" else WORKS
        ...
        assert not manager.harms

Like the real one, it acts when `nvidia.com/mig.config` changes, leaves the last state on the node for a
moment, reads the ConfigMap that the ClusterPolicy names, and reports success before the new devices appear.
It fails on a layout that it does not know, and on GPUs that are in use.
"""

import yaml

from tests.servers import nodes
from tests.servers.pollers import Poller

WORKS, FAILS, HANGS, SILENT = "works", "fails", "hangs", "silent"

NAMESPACE = "gpu-operator"
POLICY = "/apis/nvidia.com/v1/clusterpolicies/cluster-policy"
STOCK = "default-mig-parted-config"
CONFIG, STATE = "nvidia.com/mig.config", "nvidia.com/mig.config.state"
STOCK_LAYOUTS = {
    "all-disabled": [{"devices": "all", "mig-enabled": False}],
    "all-1g.5gb": [{"devices": "all", "mig-enabled": True, "mig-devices": {"1g.5gb": 7}}],
    "all-3g.20gb": [{"devices": "all", "mig-enabled": True, "mig-devices": {"3g.20gb": 2}}],
}


def config_map(name, layouts):
    text = yaml.safe_dump({"version": "v1", "mig-configs": layouts})
    metadata = {"name": name, "namespace": NAMESPACE}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"config.yaml": text}}


def install_operator(control_plane):
    """The ClusterPolicy and the stock ConfigMap as the operator's chart has them, replacing any others."""
    control_plane.install_crd("ClusterPolicy")
    control_plane.create_namespace(NAMESPACE)
    for old in (*control_plane.list("ClusterPolicy"), *control_plane.list("ConfigMap", NAMESPACE)):
        control_plane.delete(old)
    control_plane.create(config_map(STOCK, STOCK_LAYOUTS))
    spec = {"mig": {"strategy": "mixed"}, "migManager": {"enabled": True, "config": {"name": STOCK}}}
    policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "cluster-policy"}}
    return control_plane.create(policy | {"spec": spec, "status": {"namespace": NAMESPACE}})


def known_layouts(control_plane):
    name = control_plane.get(POLICY)["spec"]["migManager"].get("config", {}).get("name") or STOCK
    found = control_plane.find("ConfigMap", name, NAMESPACE)
    return yaml.safe_load(found["data"]["config.yaml"])["mig-configs"] if found else {}


class MigManager(Poller):
    """Start it once the nodes exist. `made` lists each (node, layout); `harms` what should never be."""

    def __init__(self, control_plane, every_seconds=0.1):
        super().__init__(every_seconds)
        self.fate = lambda node, layout: WORKS
        self.made, self.harms = [], []
        self._api = control_plane
        self.seen, self._cards = {}, {}

    def __enter__(self):
        for node in self._api.list("Node"):
            labels, name = node["metadata"]["labels"], node["metadata"]["name"]
            self.seen[name] = labels.get(CONFIG)
            self._cards[name] = int(labels.get("nvidia.com/gpu.count", 0))
        return super().__enter__()

    def poll(self):
        for name in self.seen:
            node = self._api.get("Node", name)
            layout = node["metadata"]["labels"].get(CONFIG)
            if layout and layout != self.seen[name]:
                self.seen[name] = layout
                self._configure(node, layout)

    def _configure(self, node, layout):
        name, labels = node["metadata"]["name"], node["metadata"]["labels"]
        fate = self.fate(name, layout)
        if fate == SILENT:
            return
        self._stopping.wait(0.2)
        self._label(node, {STATE: "pending"})
        entries = known_layouts(self._api).get(layout)
        problems = [f"{name}: {pod['metadata']['name']} holds a GPU" for pod in self._gpu_pods(name)]
        problems += [] if entries else [f"{name}: the layout {layout} is unknown"]
        self.harms += problems + ([] if node["spec"].get("unschedulable") else [f"{name} is not cordoned"])
        if fate == HANGS:
            return
        if problems or fate == FAILS:
            self._label(node, {STATE: "failed"})
            return
        cards = [_profiles(entries, index) for index in range(self._cards[name])]
        product = labels["nvidia.com/gpu.product"]
        model = next(card for card in nodes.CARDS.values() if product.startswith(card.product))
        after = nodes.gpu_node(name, model, mig=cards, strategy=labels["nvidia.com/mig.strategy"])
        self.made.append((name, layout))
        self._label(node, {STATE: "success"})
        self._stopping.wait(0.1)
        gone = {key: None for key in labels if key.startswith(("nvidia.com/mig-", "nvidia.com/gpu."))}
        found = {
            key: value for key, value in after["metadata"]["labels"].items() if key not in (CONFIG, STATE)
        }
        self._label(node, gone | found)
        zeroed = {key: "0" for key in node["status"]["allocatable"] if key.startswith("nvidia.com/")}
        offered = zeroed | {
            k: v for k, v in after["status"]["allocatable"].items() if k.startswith("nvidia.")
        }
        self._api.patch_status(node, {"capacity": offered, "allocatable": offered})

    def _label(self, node, labels):
        self._api.patch(node, {"metadata": {"labels": labels}})

    def _gpu_pods(self, name):
        for pod in self._api.list("Pod", fieldSelector=f"spec.nodeName={name}"):
            limits = [
                key for each in pod["spec"]["containers"] for key in each["resources"].get("limits", {})
            ]
            if pod["status"]["phase"] not in ("Succeeded", "Failed") and any(
                "nvidia" in key for key in limits
            ):
                yield pod


def _profiles(entries, index):
    entry = next(each for each in entries if each["devices"] == "all" or index in each["devices"])
    return entry.get("mig-devices") or {}
