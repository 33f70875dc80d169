"""Edits can always be taken back, and the model of the scheduler errs on the side of caution."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.kube.json_patch import json_patch
from models.kube.placement import APART_LABEL
from models.kube.pod_resources import pod_requests
from models.kube.scheduling import ClusterState
from models.quantities import GIB
from models.resize.advice import ContainerResize
from models.resize.edits import apply_edits, edits_for, revert
from models.resize.journal import MAX_STEPS, Journal, UndoStep, read_journal, template_edits, write_journal
from models.resize.resizer import FOR_MANIFESTS, ResizeOptions, size_to_set
from models.sizes import Gpu, Size
from tests.recommender.applying.rig import KINDS, SLICE, WHOLE, fails
from tests.recommender.applying.simulated import patched
from tests.scenarios import manifests
from tests.servers import nodes

NOW = datetime(2026, 12, 1, tzinfo=UTC)
HOST = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
LIKE_ITSELF = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": HOST}

amounts = st.fixed_dictionaries(
    {},
    optional={
        "cpu": st.sampled_from([2, 0.5, "2", "2000m"]),
        "memory": st.sampled_from(["1024Mi", "1e9", 2 * GIB]),
        "nvidia.com/gpu": st.sampled_from([1, "1", "0"]),
    },
)
resources = st.fixed_dictionaries({}, optional={"requests": amounts, "limits": amounts})
cores, memory = st.sampled_from([None, 0.5, 2.0]), st.sampled_from([None, GIB, 2 * GIB, 3 * GIB])
sizes = st.builds(
    Size,
    cpu_request_cores=cores,
    cpu_limit_cores=cores,
    memory_request_bytes=memory,
    memory_limit_bytes=memory,
    gpu=st.sampled_from([SLICE, Gpu(resource="nvidia.com/gpu", count=2)]),
)


@given(st.fixed_dictionaries({}, optional={"resources": resources}), st.lists(sizes, max_size=12))
def test_any_run_of_changes_is_taken_back_to_the_letter(container, wanted):
    kind = KINDS["Notebook"]
    spec = {"template": {"spec": {"containers": [{"name": "app", **container}]}}}
    document = manifests.custom("Notebook", "ml0", "nb", spec)
    before = json.dumps(document, sort_keys=True)
    for number, size in enumerate(wanted):
        apart = {APART_LABEL: ("ml0", None, "ml1")[number % 3]}
        edits = edits_for(
            document,
            kind.containers(document)[0],
            size,
            {"nodeSelector": {"pool": "ab"[number % 2]}, "labels": apart, "podAntiAffinity": apart},
        )
        apply_edits(kind, document, edits)
        assert kind.containers(document)[0].size() == size
        write_journal(document, Journal(steps=[*read_journal(document).steps, UndoStep(at=NOW, edits=edits)]))
    assert len(read_journal(document).steps) <= MAX_STEPS
    revert(kind, document, template_edits(read_journal(document).steps))
    write_journal(document, Journal())
    assert json.dumps(document, sort_keys=True) == before


keys = st.sampled_from(["a", "b/c", "~1", "0"])
values = st.recursive(st.sampled_from("xy"), lambda v: st.lists(v, max_size=2) | st.dictionaries(keys, v))


@given(st.dictionaries(keys, values), st.dictionaries(keys, values))
def test_a_json_patch_turns_one_document_into_the_other(before, after):
    assert patched(before, list(json_patch(before, after))) == after


@given(sizes, st.sampled_from([GIB, 2 * GIB, 3 * GIB]), st.sampled_from([0, GIB]))
def test_without_an_observed_start_or_a_name_memory_never_falls(current, request_bytes, headroom):
    advice = {"memory_request_bytes": request_bytes, "memory_limit_bytes": request_bytes + headroom}
    advice = ContainerResize(
        role=None, container="app", current=current, wanted=current.model_copy(update=advice)
    )
    size, _ = size_to_set(current, advice, ResizeOptions())
    assert size.reserved_bytes >= (current.reserved_bytes or 0)
    assert (size.memory_limit_bytes or 9 * GIB) >= (current.memory_limit_bytes or 9 * GIB)
    assert size_to_set(current, advice, FOR_MANIFESTS)[0] == advice.wanted


def pod(name, node=None, **options):
    made = manifests.pod("ml0", name, node=node, limits=WHOLE, **{"labels": {"app": "web"}} | options)
    made["metadata"]["uid"] = name
    return made


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, ["a", "b"]),
        ({"pod_spec": {"affinity": {"podAntiAffinity": {REQUIRED: [LIKE_ITSELF]}}}}, ["b"]),
        ({"pod_spec": {"affinity": {"podAffinity": {REQUIRED: [LIKE_ITSELF]}}}}, ["a"]),
        ({"ports": [{"containerPort": 80, "hostPort": 80}]}, ["b"]),
        ({"requests": {"cpu": 40}}, ["b"]),
        (
            {
                "pod_spec": {
                    "topologySpreadConstraints": [
                        LIKE_ITSELF | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
                    ]
                }
            },
            ["b"],
        ),
    ],
)
def test_a_pod_goes_only_where_its_neighbours_allow(options, allowed):
    room = ClusterState([nodes.gpu_node(name, gpus=2) for name in "ab"], [pod("there", "a", **options)])
    assert list(room.candidates(pod("new", **options))) == allowed


def test_a_pod_that_already_waits_takes_the_last_gpu():
    cluster = [nodes.gpu_node("a", gpus=1)]
    assert ClusterState(cluster, []).place(pod("new"), None)
    assert not ClusterState(cluster, [pod("waiting")]).place(pod("new"), None)


def test_sidecars_add_up_and_init_containers_take_turns():
    sidecar = manifests.container("side", requests={"cpu": 1}, restartPolicy="Always")
    init = manifests.container("init", requests={"cpu": 4}, limits={"memory": "1Gi"})
    counted = pod_requests(pod("p", requests={"cpu": 2}, pod_spec={"initContainers": [sidecar, init]}))
    assert (counted["cpu"], counted["memory"], counted["nvidia.com/gpu"]) == (5000, GIB, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["apply"],
        ["apply", "--plan", "p", "--in-place"],
        ["apply", "--report", "r", "--max-nodes", "1"],
        ["apply", "--report", "r", "--max-changes", "0"],
        ["apply", "--report", "r", "--wait-timeout", "soon"],
        ["undo", "--yes"],
        ["undo", "-A", "web"],
    ],
)
def test_wrong_usage_exits_2(recommend, arguments):
    result = recommend(*arguments)
    assert (result.code, result.stdout) == (2, "")


def test_the_demo_report_is_refused_before_any_connection(recommend):
    report = recommend("--demo", "-o", "json").stdout
    assert "synthetic demo" in fails(recommend("apply", "--report", "-", "--yes", stdin=report)).stderr
