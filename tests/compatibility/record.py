"""Records what a release offers and writes, for the tests beside this file. The usage is synthetic.

It runs under the release that it records. From a checkout of that release, after `make test`:

    PYTHONPATH=. .venv/bin/python THIS_FOLDER/record.py THIS_FOLDER/bc62479 interface documents
    PYTHONPATH=. .venv/bin/python THIS_FOLDER/record.py THIS_FOLDER/19f67eb interface store

A recording is never edited to make a test pass. A later release gets a folder of its own.
"""

import dataclasses
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import serving
import surface
import yaml

from models import findings
from tests.scenarios import manifests
from tests.scenarios.telemetry import GIB, Gpu, Telemetry
from tests.servers import mig_manager, nodes
from tests.servers.command import Command
from tests.servers.control_plane import ControlPlane
from tests.servers.kubelet import Kubelet
from tests.servers.prometheus import Prometheus

NAMESPACE = "released"
LIGHT_GPU_USE = {"cpu": 0.3, "memory": GIB, "gpus": [Gpu(util=4, fb_mib=2000)]}
# Each Deployment's memory, further limits and usage. `grows` needs more than the LimitRange allows.
WORKLOADS = {
    "embedder": ("8Gi", {"nvidia.com/gpu": 1}, LIGHT_GPU_USE),
    "ranker": ("8Gi", {"nvidia.com/gpu": 1}, LIGHT_GPU_USE),
    "web": ("8Gi", {}, {"cpu": 0.3, "memory": GIB}),
    "grows": ("100Gi", {}, {"cpu": 0.3, "memory": 99 * GIB}),
}


def finding_codes():
    """Lists the release's codes. bc62479 has no enum of them, only a page of its manual."""
    if hasattr(findings, "FindingCode"):
        return [code.value for code in findings.FindingCode]
    return re.findall(r"^\| `([a-z-]+)` \|", Path("docs", "findings.md").read_text(), re.MULTILINE)


def record_interface(folder, recommend):
    names = surface.python_names(reexported=False)
    sections = {
        "commands": surface.commands(),
        "settings": surface.settings(),
        "json_fields": surface.json_fields(),
        "csv_columns": surface.csv_columns(),
        "chart_values": surface.chart_values(),
        "python_names": names,
        "required": {
            name: needs for name, needs in surface.required().items() if name in names or "." not in name
        },
        "serve": serving.routes_and_metrics(recommend),
        "finding_codes": finding_codes(),
    }
    (folder / "interface.yaml").write_text(yaml.safe_dump(sections, default_flow_style=None, width=200))
    values = yaml.safe_load((surface.CHART / "values.yaml").read_text())
    (folder / "values.yaml").write_text(yaml.safe_dump(values, default_flow_style=None))
    policy = surface.moved("COST", today="models.sizing.policy", released="models.policy")
    tuning = "".join(f"{name} = {value}\n" for name, value in dataclasses.asdict(policy).items())
    (folder / "settings.toml").write_text(f"[cost]\n{tuning}\n[performance]\n{tuning}")


def build_cluster(api, kubelet, prometheus):
    """Two services that each hold a card of `busy`, two without a GPU, and an empty node."""
    api.create_namespace(NAMESPACE)
    mig_manager.install_operator(api)
    bounds = {"limits": [{"type": "Container", "max": {"memory": "100Gi"}}]}
    limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "bounds"}, "spec": bounds}
    api.create(limit_range, NAMESPACE)
    api.create(nodes.gpu_node("busy", gpus=2))
    telemetry = Telemetry(hours=72, step=120)
    for name, (memory, gpu, usage) in WORKLOADS.items():
        size = {"requests": {"cpu": "4", "memory": memory}, "limits": {"memory": memory} | gpu}
        opt_in = {"gpu-rightsizer/apply": "true"} if gpu else {}
        api.create(manifests.deployment(NAMESPACE, name, annotations=opt_in, **size))
        (pod,) = kubelet.wait_until_ready(1, labelSelector=f"app={name}")
        metadata = pod["metadata"]
        owners = [("ReplicaSet", metadata["ownerReferences"][0]["name"]), ("Deployment", name)]
        telemetry.pod(
            NAMESPACE, metadata["name"], owners=owners, uid=metadata["uid"], node="busy", **size, **usage
        )
    api.create(nodes.gpu_node("spare", gpus=1))
    prometheus.write(telemetry)


def save_objects(api, path):
    """The cluster's objects, without what the API server and the controllers add."""
    found = [api.get(mig_manager.POLICY), *api.list("ConfigMap", mig_manager.NAMESPACE), *api.list("Node")]
    found += [*api.list("LimitRange", NAMESPACE), *api.list("Deployment", NAMESPACE)]
    for document in found:
        for key in ("managedFields", "resourceVersion", "creationTimestamp", "generation"):
            document["metadata"].pop(key, None)
        if document["kind"] == "Deployment":
            del document["status"], document["metadata"]["annotations"]["deployment.kubernetes.io/revision"]
    path.write_text("[\n" + ",\n".join(json.dumps(document) for document in found) + "\n]\n")


def record_documents(folder, recommend):
    def run(*words):
        result = recommend(*words)
        assert result.code == 0 or words[0] == "doctor", result.stdout + result.stderr
        return result.stdout

    with Prometheus() as prometheus, ControlPlane() as api, Kubelet(api, NAMESPACE) as kubelet:
        build_cluster(api, kubelet, prometheus)
        save_objects(api, folder / "cluster-before.json")
        access = ("--kubeconfig", api.kubeconfig)
        reading = ("-n", NAMESPACE, "--prometheus-url", prometheus.url, *access, "-o", "json")
        report, plan = folder / "report.json", folder / "plan.json"
        report.write_text(run(*reading))
        plan.write_text(run("plan", "--report", report, "-o", "json"))
        (folder / "diagnosis.json").write_text(run("doctor", *reading))
        with mig_manager.MigManager(api):
            run("apply", "--report", report, "web", "--yes", "--settle", "0", *access)
            run("apply", "--plan", plan, "--yes", "--settle", "0", *access)
        save_objects(api, folder / "cluster-after.json")


def changed_usage(end):
    """Two services move from a card to a slice. `good` does well there, and `saturated` fills its slice."""
    before, after = Telemetry(end - 26 * 3600, hours=26, step=300), Telemetry(end, hours=26, step=300)
    size = {"requests": {"cpu": "4", "memory": "8Gi"}, "limits": {"memory": "8Gi"}}
    for index, (name, busy) in enumerate({"good": 0.4, "saturated": 1}.items()):
        card = Gpu(util=4, fb_mib=2000, index=index)
        part = Gpu(
            profile="1g.5gb", engine=busy, fb_mib=2000, uuid="GPU-sliced", index=0, instance_id=7 + index
        )
        for telemetry, version, node, gpu, resource in (
            (before, "7d9f8b6c5", "whole", card, "nvidia.com/gpu"),
            (after, "5c6b8f9d7", "sliced", part, "nvidia.com/mig-1g.5gb"),
        ):
            owners = [("ReplicaSet", f"{name}-{version}"), ("Deployment", name)]
            asks = size | {"limits": size["limits"] | {resource: 1}}
            use = LIGHT_GPU_USE | {"gpus": [gpu], "start": telemetry.start + 300}
            telemetry.pod(NAMESPACE, f"{name}-{version}-x2k4q", owners=owners, node=node, **asks, **use)
    owners = [("ReplicaSet", "embedder-7d9f8b6c5"), ("Deployment", "embedder")]
    asks = size | {"limits": size["limits"] | {"nvidia.com/gpu": 1}}
    use = LIGHT_GPU_USE | {"start": before.start}
    after.pod(NAMESPACE, "embedder-7d9f8b6c5-x2k4q", owners=owners, node="whole-2", **asks, **use)
    return before, after


def record_store(folder, recommend):
    """A store with every kind of file in it, and what `status` said of it."""
    from tests.servers.receivers import Receiver  # bc62479 has none

    def run(*words, **options):
        result = recommend(*words, "--store", folder / "store", **options)
        assert result.code == 0 or words[0] == "doctor", result.stdout + result.stderr
        return result.stdout

    with Prometheus() as prometheus, ControlPlane() as api, Receiver() as receiver:
        api.create_namespace(NAMESPACE)
        api.create(nodes.gpu_node("whole-2", gpus=1))
        api.create(nodes.gpu_node("sliced", gpus=1, mig={"1g.5gb": 7}))
        for telemetry in changed_usage(time.time() // 900 * 900):
            prometheus.write(telemetry)
        reading = ("-n", NAMESPACE, "--prometheus-url", prometheus.url, "--kubeconfig", api.kubeconfig)
        report = folder / "report.json"
        report.write_text(run(*reading, "--window", "3d", "-o", "json"))
        (folder / "plan.json").write_text(run("plan", "--report", report, "-o", "json"))
        (folder / "status.json").write_text(run("status", "-o", "json"))
        run("backtest", *reading, "--size-on", "1d", "--score-on", "1d")
        run("doctor", *reading)
        run("notify", "--yes", env={"GPU_RIGHTSIZER_NOTIFY_URL": receiver.apprise_url})
        assert receiver.posts
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    parts = {"interface": record_interface, "documents": record_documents, "store": record_store}
    with tempfile.TemporaryDirectory() as scratch:
        target, command = Path(sys.argv[1]).resolve(), Command(Path(scratch))
        target.mkdir(exist_ok=True)
        for part in sys.argv[2:]:
            parts[part](target, command)
