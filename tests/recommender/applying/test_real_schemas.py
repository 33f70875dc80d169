"""Every write to every kind in kinds.toml is stored whole by a real API server that has upstream's schemas.

No operator runs. The objects are the least that each schema takes, and every request is validated strictly.
"""

import copy
import gzip
import json
from datetime import UTC, datetime

import pytest

from collectors.kube.connection import KubeAccess, connect
from collectors.kube.groups import LiveReader
from models.actions.as_meant import require_as_meant
from models.actions.changes import Change
from models.actions.steps import Patch
from models.actions.stopping import begin_stop
from models.actions.undo import Undo
from models.actions.view import View
from models.actions.workloads import SCALED_OBJECT, WorkloadObject
from models.devices.catalog import load_catalog
from models.devices.requests import FRACTION_RESOURCE
from models.kube.nodes import read_node
from models.resize.accepted_edits import scaling_edits
from models.resize.advice import ContainerResize, WorkloadRef, WorkloadResize
from models.resize.edits import apply_edits, is_applied
from models.resize.journal import read_journal
from models.resize.resizer import FOR_MANIFESTS, Resizer
from models.sizes import Gpu, Share
from models.values import put
from recommender.applying.writer import Conflict, Writer
from tests.recommender.applying.rig import KINDS, SLICE, SMALLER
from tests.scenarios import manifests
from tests.scenarios.alternatives import sleep
from tests.scenarios.from_schemas import least_object
from tests.servers import nodes
from tests.servers.kinds import CUSTOM_KINDS

BUILT_IN_GROUPS = ("", "apps", "batch")
WITHOUT_SCHEMA = {("MXJob", "v1"), ("MPIJob", "v1"), ("Framework", "v1"), ("Workflow", "v1alpha1")}
VERSIONS = [
    (name, version)
    for name, kind in KINDS.items()
    for version in kind.versions
    if (name, version) not in WITHOUT_SCHEMA
]
TEMPLATES = [
    pytest.param(KINDS[name], version, template, id=f"{name}-{version}-{template.path[:40]}")
    for name, version in VERSIONS
    for template in KINDS[name].templates
]


def fraction(by, resource=FRACTION_RESOURCE, **amount):
    return Gpu(resource=resource, count=1, share=Share(by=by, **amount))


TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
SLICED = {"gpus": 1, "mig": {"1g.5gb": 7}}
# The GPU, the node that offers it, and the area of an edit that it must cause.
FORMS = {
    "slice": (SLICE, SLICED, "limits"),
    "toleration": (SLICE, SLICED | {"taints": [TAINT]}, "tolerations"),
    "selector": (
        SLICE.model_copy(update={"resource": "nvidia.com/gpu"}),
        SLICED | {"strategy": "single"},
        "nodeSelector",
    ),
    "kai": (fraction("kai", fraction=0.25), {}, "annotations"),
    "runai": (fraction("runai", memory_mib=4096), {}, "annotations"),
    "hami": (fraction("hami", "nvidia.com/gpu", memory_mib=4096, compute_percent=30), {}, "limits"),
}
# By kind and template, the forms that it has no place for.
DECLINED = {
    ("Notebook", "spec.template"): {"kai", "runai"},
    ("TrainJob", "spec.trainer.resourcesPerNode"): {"kai", "runai", "selector", "toleration"},
    ("InferenceService", "spec.predictor.workerSpec"): {"kai", "runai"},
    ("LLMInferenceService", "spec.worker"): {"kai", "runai"},
    ("LLMInferenceService", "spec.prefill.worker"): {"kai", "runai"},
}


@pytest.fixture(scope="module")
def crds(shared_data):
    listed = json.loads(gzip.decompress((shared_data / "crds.json.gz").read_bytes()))
    return {(crd["spec"]["group"], crd["spec"]["names"]["kind"]): crd for crd in listed}


def schema_of(crds, kind, version):
    versions = crds[kind.group, kind.kind]["spec"]["versions"] if (kind.group, kind.kind) in crds else ()
    return next((each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == version), {})


@pytest.fixture(scope="module")
def server(crds, own_control_plane):
    api = own_control_plane
    installed = [kind for kind in (*KINDS.values(), SCALED_OBJECT) if (kind.group, kind.kind) in crds]
    for kind in installed:
        api.create(crds[kind.group, kind.kind])
    for kind in installed:
        api.wait_for(lambda kind=kind: api.find(kind.path("default")), f"{kind.kind} to be served")
    return connect(KubeAccess(kubeconfig=str(api.kubeconfig)), {})


class Live:
    """One object on the server, to which the product's own writer sends the product's own steps."""

    def __init__(self, server, namespace, kind, manifest):
        self.server, self.kind, self.writer = server, kind, Writer(server, dry_run=False)
        self.collection = kind.path(namespace, "", manifest["apiVersion"])
        self.original = self.writer.create(self.collection, manifest)

    def workload(self):
        view = View(LiveReader(self.server), KINDS, load_catalog(), datetime.now(UTC))
        return WorkloadObject(
            view, self.kind, view.find(f"{self.collection}/{self.original['metadata']['name']}")
        )

    def take(self, decide):
        """Sends the step's one patch, again if a controller got in between, and returns what was stored."""
        for _ in range(20):
            (patch,) = (write for write in decide(self.workload()).writes if isinstance(write, Patch))
            try:
                stored = self.writer.patch(patch.path, patch.before, patch.after)
            except Conflict:
                continue
            require_as_meant(patch, stored)
            assert read_journal(stored) == read_journal(patch.after)
            return stored
        raise AssertionError("it keeps changing")

    def change(self, edits):
        request = WorkloadResize(WorkloadRef("", self.kind.kind, ""), (), None)
        stored = self.take(lambda workload: Change(workload, request, edits).begin())
        assert all(is_applied(self.kind, stored, edit) for edit in edits)
        assert read_journal(stored).steps[-1].edits == tuple(edits)

    def undo(self):
        stored = self.take(lambda workload: Undo(workload).decide(workload.view))
        journal = read_journal(stored)
        assert stored["spec"] == self.original["spec"] and not journal.steps and not journal.stop
        return stored


def test_each_kind_has_a_schema_or_is_named_as_having_none(crds):
    custom = [(name, kind) for name, kind in KINDS.items() if kind.group not in BUILT_IN_GROUPS]
    lacking = {
        (name, each) for name, kind in custom for each in kind.versions if not schema_of(crds, kind, each)
    }
    assert lacking == WITHOUT_SCHEMA


def test_the_schemaless_stand_ins_have_versions_that_upstream_serves(crds):
    for name, api_version in CUSTOM_KINDS.items():
        group, version = api_version.split("/")
        if crd := crds.get((group, name)):
            assert version in [each["name"] for each in crd["spec"]["versions"] if each["served"]], name


@pytest.mark.parametrize(("kind", "version", "template"), TEMPLATES)
def test_each_form_of_gpu_is_stored_whole_and_undone(crds, server, namespace, kind, version, template):
    manifest = least_object(kind, template, version, schema_of(crds, kind, version))
    if kind.lifecycle == "interactive":
        put(manifest, kind.stop.path, kind.stop.value_at(datetime.now(UTC)))
    (container,) = (each for each in kind.containers(manifest) if each.size().gpu)
    live, declined = Live(server, namespace, kind, manifest), set()
    for form, (gpu, node, area) in FORMS.items():
        wanted = container.size().model_copy(update=SMALLER | {"gpu": gpu})
        advice = ContainerResize(
            role=container.role, container=container.name, current=container.size(), wanted=wanted
        )
        resizer = Resizer(load_catalog(), [read_node(nodes.gpu_node("n", **node))], FOR_MANIFESTS)
        resize = resizer.resize(manifest, container, advice)
        if resize.refusals:
            declined.add(form)
            assert all(edit.resource != "gpu" for edit in resize.edits)
            continue
        assert area in {edit.area for edit in resize.edits if edit.resource == "gpu"}, form

        apply_edits(kind, patched := copy.deepcopy(manifest), resize.edits)
        patched["metadata"]["name"] = "patched"
        stored = Writer(server, dry_run=True).create(live.collection, patched)
        assert all(is_applied(kind, stored, edit) for edit in resize.edits), form
        if kind.live_patch != "never":
            live.change(resize.edits)
            live.undo()
    assert declined == DECLINED.get((kind.kind, template.path), set())


@pytest.mark.parametrize(("name", "version"), [each for each in VERSIONS if KINDS[each[0]].stop])
def test_a_stop_is_stored_whole_and_undone(crds, server, namespace, name, version):
    kind = KINDS[name]
    manifest = least_object(kind, kind.templates[0], version, schema_of(crds, kind, version))
    live = Live(server, namespace, kind, manifest)
    assert not list(live.workload().situation().objections("stop"))
    stopped = live.take(lambda workload: begin_stop(workload, None))
    assert kind.is_stopped(stopped) and read_journal(stopped).stop.is_in_force(stopped)
    assert not kind.is_stopped(live.undo())


@pytest.mark.parametrize("by", ["knative", "keda"])
def test_a_scale_to_zero_is_stored_whole_and_undone(server, namespace, by):
    how = sleep(by).scale_to_zero
    trigger = {"type": "rabbitmq", "metadata": {"queueName": "requests"}}
    kind, spec = {
        "knative": (
            KINDS["InferenceService"],
            {"predictor": {"minReplicas": 1, "model": {"modelFormat": {"name": "x"}}}},
        ),
        "keda": (
            SCALED_OBJECT,
            {"scaleTargetRef": {"name": "llm"}, "minReplicaCount": 1, "triggers": [trigger]},
        ),
    }[by]
    live = Live(server, namespace, kind, manifests.custom(kind.kind, namespace, how.name, spec))
    edits = scaling_edits(live.original, how, "predictor", "kserve-container")
    assert len(edits) == 2
    live.change(edits)
    live.undo()
