"""`patch` and `apply` make the same object from the same recommendation, on a real API server."""

import json
import random

import pytest

from models.kube.nodes import read_node
from models.quantities import GIB
from models.sizes import Gpu, Share
from recommender.cli.main import main
from tests.recommender.applying.rig import KINDS, SLICE, on_servers
from tests.scenarios import manifests
from tests.scenarios.alternatives import FLAG, LOWER, SPELLINGS, fewer
from tests.servers import nodes
from tests.servers.kinds import CUSTOM_KINDS

pytestmark = on_servers

PRODUCT = "nvidia.com/gpu.product"
SXM4 = nodes.CARDS["A100-40GB"]
PCIE = SXM4._replace(product="NVIDIA-A100-PCIE-40GB")
SEVEN = {"1g.5gb": 7}
NODES = [
    nodes.gpu_node("a-pcie", PCIE, 1, SEVEN, "single", labels={"pool": "pcie"}),
    nodes.gpu_node("b-sxm4", SXM4, 1, SEVEN, "single", labels={"pool": "sxm4"}),
    nodes.gpu_node("c-pcie-whole", PCIE, 1, strategy="single", labels={"pool": "pcie"}),
    nodes.gpu_node("d-sxm4-whole", SXM4, 1, strategy="single", labels={"pool": "sxm4"}),
    nodes.gpu_node("e-sxm4-mixed", SXM4, 2, [SEVEN, {}], labels={"pool": "sxm4"}),
    nodes.gpu_node("f-pcie-mixed", PCIE, 2, [SEVEN, {}], labels={"pool": "pcie"}),
]
WHOLE = Gpu(resource="nvidia.com/gpu", count=1)
SINGLE = Gpu(resource="nvidia.com/gpu", count=1, profile="1g.5gb")
KAI = Gpu(resource="gpu-fraction", count=1, share=Share(by="kai", fraction=0.25))
HAMI = Gpu(resource="nvidia.com/gpu", count=1, share=Share(by="hami", memory_mib=4096, compute_percent=20))
MOVES = [(WHOLE, each) for each in (WHOLE, SLICE, SINGLE, SINGLE, KAI, HAMI)] + [
    (SINGLE, WHOLE),
    (SLICE, WHOLE),
]


def random_workload(chance, namespace, name, gpu, **fields):
    def some(**amounts):
        return {key: amount for key, amount in amounts.items() if chance.random() < 0.7}

    pool = chance.choice(["pcie", "sxm4"])
    product = {"pcie": PCIE, "sxm4": SXM4}[pool].product + ("-MIG-1g.5gb" if gpu is SINGLE else "")
    selector = chance.choice([{PRODUCT: product}, {"pool": pool}, {PRODUCT: product, "pool": pool}, {}])
    options = {
        "requests": some(cpu="4", memory="8Gi") | (some(**{gpu.resource: gpu.count})),
        "limits": some(cpu="6", memory="16Gi") | {gpu.resource: gpu.count},
        **fields,
        "pod_spec": {"nodeSelector": selector} if selector else {},
    }
    kind = chance.choice(["Deployment", "StatefulSet", "CronJob", "Notebook"])
    if kind == "Notebook":
        template = manifests.template(**options)
        stopped = {"kubeflow-resource-stopped": "yes"}
        workload = manifests.custom(kind, namespace, name, {"template": template}, annotations=stopped)
    elif kind == "CronJob":
        workload = manifests.cronjob(namespace, name, **options)
    else:
        workload = getattr(manifests, kind.lower())(namespace, name, replicas=0, **options)
    if chance.random() < 0.2:
        holder = chance.choice([workload, KINDS[kind].containers(workload)[0].pod])
        value = chance.choice(["true", "True ", "false"])
        holder["metadata"].setdefault("annotations", {})["gpu-rightsizer/ignore"] = value
    return workload


def random_advice(chance, gpu):
    advice = {"gpu": gpu}
    if chance.random() < 0.7:
        advice["cpu_request_cores"] = chance.choice([0.5, 5.0])
    if chance.random() < 0.7:
        advice["memory_request_bytes"] = advice["memory_limit_bytes"] = chance.choice([2, 24]) * GIB
    return advice


@pytest.mark.parametrize("seed", range(2))
def test_patch_and_apply_make_the_same_object(rig, seed):
    chance = random.Random(seed)
    known = tuple(read_node(rig.api.create(node)) for node in NODES)
    workloads, entries = [], []
    for number in range(40):
        held, advised = chance.choice(MOVES)
        workload = rig.api.create(random_workload(chance, rig.namespace, f"w{number}", held))
        workloads.append(workload)
        # A Notebook has no place for KAI's annotations, and `apply` takes no part of advice that it refuses.
        advice = random_advice(chance, HAMI if (workload["kind"], advised) == ("Notebook", KAI) else advised)
        entries.append(rig.entry(workload, held=held, start_seen=chance.random() < 0.5, **advice))
    assert_same_objects(rig, workloads, rig.report(*entries, nodes=known))


def test_they_make_the_same_object_of_accepted_alternatives(rig):
    chance = random.Random(0)
    known = tuple(read_node(rig.api.create(node)) for node in NODES)
    lower = [(WHOLE, LOWER.model_copy(update={"gpu": gpu})) for gpu in (SLICE, SINGLE, None)]
    cases = [(*case, fields) for case in lower for fields, _ in SPELLINGS.values()]
    cases += [(fewer(2).gpu, fewer(1), {})] * 3
    workloads, entries = [], []
    for number, (held, alternative, fields) in enumerate(cases):
        workloads.append(rig.api.create(random_workload(chance, rig.namespace, f"w{number}", held, **fields)))
        entry = rig.entry(workloads[-1], **random_advice(chance, held))
        entries.append(entry.model_copy(update={"alternatives": (alternative,)}))
    report = rig.report(*entries, nodes=known)
    assert_same_objects(rig, workloads, report, "--accept", "lower-reservation,fewer-gpus")
    records = [str(rig.api.get(workload)["metadata"].get("annotations")) for workload in workloads]
    assert sum(FLAG in record for record in records) > len(workloads) / 2


def assert_same_objects(rig, workloads, report, *options):
    manifest = rig.folder / "workloads.json"
    manifest.write_text(json.dumps(workloads))

    assert main(["patch", "--report", str(report), "-f", str(manifest), "--in-place", *options]) == 0
    names = [workload["metadata"]["name"] for workload in workloads]
    rig.apply(report, *names, "--yes", "--no-wait", "--max-changes", len(names), *options)

    changed = 0
    for before, patched in zip(workloads, json.loads(manifest.read_text()), strict=True):
        applied = rig.api.get(before)
        changed += applied["spec"] != before["spec"]
        # The server respells quantities, so it is shown the patched manifest too.
        # A custom kind demands a version. The others go without, since their controllers write at any time.
        version = applied["metadata"]["resourceVersion"] if applied["kind"] in CUSTOM_KINDS else None
        patched["metadata"]["resourceVersion"] = version
        stored = rig.api.request("PUT", f"{rig.api.path(applied)}?dryRun=All", patched)
        assert stored["spec"] == applied["spec"], before
    assert changed > len(workloads) / 2
