"""Measures a pass of `reconcile --yes` that has nothing to do, on real servers and a warm store.

The usage is synthetic: `python -m benchmarks.reconcile`.

All four actions are on. The cluster has 15 days of samples, one every two minutes, with 20 workloads to a
namespace and 8 to a node. No MIG layout is solved for; a pass that weighs one also pays for a plan. The
benchmark fails if a quiet pass does anything but refuse.
"""

import argparse
import contextlib
import math
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.runs import RESOURCES, measure, scaled, show, show_targets, whole
from tests.scenarios import manifests
from tests.scenarios.telemetry import GIB, Gpu, Telemetry, noise
from tests.servers.control_plane import ControlPlane
from tests.servers.kubelet import Kubelet
from tests.servers.mig_manager import install_operator
from tests.servers.nodes import gpu_node
from tests.servers.prometheus import Prometheus

POLICY = '[automation]\nactions = ["publish", "stop-idle", "resize", "repartition"]\nnamespaces = ["*"]\n'
DAYS, SCRAPE_SECONDS, PASS_SECONDS = 15, 120, 600
PER_NAMESPACE, PER_NODE = 20, 8
# Of every ten, these three would fit a slice and may not be moved. The others need their whole card.
LIGHT = {
    0: {"argocd.argoproj.io/tracking-id": "bench"},
    1: {"argocd.argoproj.io/tracking-id": "bench"},
    2: {"karpenter.sh/do-not-disrupt": "true"},
}


def load(prometheus, api, workloads, end):
    """That many Deployments of one running GPU pod, each with more CPU and memory than it needs."""
    api.install_crds()
    install_operator(api)
    for index in range(math.ceil(workloads / PER_NODE) + 1):
        api.create(gpu_node(f"gpu-{index}", gpus=PER_NODE))
    for index in range(workloads):
        api.create_namespace(namespace := f"team-{index // PER_NAMESPACE}")
        marks = LIGHT.get(index % 10)
        api.create(manifests.deployment(namespace, f"model-{index}", annotations=marks, **RESOURCES))

    def all_available():
        kubelet.poll()
        return all(each["status"].get("availableReplicas") for each in api.list("Deployment"))

    kubelet = Kubelet(api)
    api.wait_for(all_available, "the pods", timeout_s=600)
    telemetry = Telemetry(end, 24 * DAYS + 2, SCRAPE_SECONDS, omit=("pod-level", "other-phases"))
    for pod in api.list("Pod"):
        metadata = pod["metadata"]
        name = metadata["labels"]["app"]
        seed = int(name.removeprefix("model-"))
        util, fb_mib = ((2, 8), (2500, 3000)) if seed % 10 in LIGHT else ((60, 95), (25_000, 30_000))
        telemetry.pod(
            metadata["namespace"],
            metadata["name"],
            owners=[("ReplicaSet", metadata["ownerReferences"][0]["name"]), ("Deployment", name)],
            node=pod["spec"]["nodeName"],
            cpu=noise(0.2, 1.5, seed),
            memory=noise(2 * GIB, 3 * GIB, seed),
            gpus=[Gpu(util=whole(noise(*util, seed)), fb_mib=whole(noise(*fb_mib, seed)))],
            **RESOURCES,
        )
    prometheus.write(telemetry)


@contextlib.contextmanager
def cluster(workloads, end):
    """Gives a function that measures one pass, with data up to the time that it is given."""
    with tempfile.TemporaryDirectory() as name, ControlPlane() as api, Prometheus() as prometheus:
        load(prometheus, api, workloads, end)
        (config := (folder := Path(name)) / "settings.toml").write_text(POLICY)
        flags = (
            "-A",
            "--yes",
            "--config",
            config,
            "--store",
            folder / "store",
            "--kubeconfig",
            api.kubeconfig,
        )
        yield lambda until: measure(prometheus, folder, DAYS, until, "reconcile", *flags)


def quiet_passes(workloads, repeats):
    """The median cost of passes ten minutes apart, after one that fills the store and publishes."""
    end = time.time() // SCRAPE_SECONDS * SCRAPE_SECONDS
    first, *later = (end - PASS_SECONDS * back for back in range(repeats, -1, -1))
    with cluster(workloads, end) as one_pass:
        cost, record = one_pass(first)
        assert Counter(each["action"] for each in record["outcomes"])["publish"] == workloads
        show(f"{workloads:,} workloads, the first pass", [cost])
        costs, records = zip(*map(one_pass, later), strict=True)
    for record in records:
        phases = Counter(each["phase"] for each in record["outcomes"])
        assert set(phases) == {"refused"} and phases["refused"] >= workloads, phases
    return show(f"{workloads:,} workloads, nothing to do", costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--scale", type=float, default=1, help="of each cluster, such as 0.02 for a trial")
    options = parser.parse_args()
    if options.scale != 1:
        print(f"Each cluster is {options.scale:g} times its stated size, so the targets do not apply.")
    small, large = (quiet_passes(scaled(count, options.scale), options.repeats) for count in (100, 1000))
    show_targets(
        [
            ("100 workloads, our CPU-seconds", small.client_seconds, 5),
            ("1,000 workloads, against 100", large.client_seconds / small.client_seconds, 10),
            ("Their memory in MiB", large.mib, 1024),
        ]
    )


if __name__ == "__main__":
    main()
