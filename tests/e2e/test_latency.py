"""Services are moved to slices on the real servers, and then break their limits on latency."""

import time
from types import SimpleNamespace

import pytest

from tests.recommender.applying.rig import OPT_IN, Ran, ok
from tests.scenarios import manifests
from tests.scenarios.cluster import Entries, Scene, codes, message, profiles
from tests.scenarios.latency import record_requests
from tests.scenarios.telemetry import GIB, Gpu, Telemetry
from tests.servers import nodes
from tests.servers.kubelet import Kubelet

LIMIT = "gpu-rightsizer/max-latency"
ASKS = {"requests": {"cpu": "600m", "memory": "3Gi"}, "limits": {"memory": "3Gi", "nvidia.com/gpu": 1}}
HOURS_AFTER, STEP = 2, 120
# The server, its own limit, and its seconds before and after. The namespace's limit is 3 s.
SERVICES = {
    "vllm": ("vllm", None, 0.1, 6),
    "triton": ("triton", "500ms", 0.05, 0.6),
    "knative": ("knative", "500ms", 0.03, 0.6),
    "otel": ("knative-otel", "500ms", 0.03, 0.6),
    "custom": (None, None, 0.05, 1.2),
    "patient": ("triton", "10s", 0.05, 6),
    "tight": ("triton", "500ms", 0.4, None),
}
HARMED = ("vllm", "triton", "knative", "otel", "custom")
SETTINGS = """
[[latency_limits]]
workloads = "cust*"
max_latency = "1s"
query = '%s'
"""
QUERY = 'max_over_time(own_latency_seconds{namespace="$namespace"}[15m])'


def record(scene, name, version, seconds, **details):
    pod, start, server = f"{name}-{version}-x2k4q", scene.telemetry.start + STEP, SERVICES[name][0]
    owners = [("ReplicaSet", f"{name}-{version}"), ("Deployment", name)]
    scene.pod(pod, owners=owners, start=start, cpu=0.5, memory=2 * GIB, **details)
    if server:
        record_requests(scene.telemetry, server, scene.namespace, pod, seconds, start=start)
    else:
        scene.telemetry.raw(
            "own_latency_seconds", {"namespace": scene.namespace, "pod": pod}, seconds, start=start
        )


@pytest.fixture(scope="module")
def story(prometheus, own_control_plane, module_recommend):
    api, folder, end = own_control_plane, module_recommend.cwd, time.time() // 900 * 900
    api.create(nodes.gpu_node("whole", gpus=8))
    api.create(nodes.gpu_node("sliced", gpus=1, mig={"1g.5gb": 7}))
    scene = Scene(prometheus, api, end=end - HOURS_AFTER * 3600, hours=72, step=STEP)
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": scene.namespace}}
    api.patch(namespace, {"metadata": {"annotations": {LIMIT: "3s"}}})
    (folder / "settings.toml").write_text(SETTINGS % QUERY)
    flags = ("--config", folder / "settings.toml", "--max-slowdown", "30%", "-o", "json")
    stored, access = (*flags, "--store", folder / "store"), ("--kubeconfig", api.kubeconfig)
    originals = {}
    with Kubelet(api, scene.namespace) as kubelet:
        for index, (name, (_, limit, before, _)) in enumerate(SERVICES.items()):
            annotations = OPT_IN | ({LIMIT: limit} if limit else {})
            originals[name] = api.create(
                manifests.deployment(scene.namespace, name, annotations=annotations, **ASKS)
            )
            gpus = [Gpu(util=4, fb_mib=2000, index=index)]
            record(scene, name, "7d9f8b6c5", before, node="whole", gpus=gpus, **ASKS)
        kubelet.wait_until_ready(len(SERVICES), scene.namespace)
        advised = ok(module_recommend(*scene.arguments(), *stored))
        (folder / "advice.json").write_text(advised.stdout)
        applying = ("--report", folder / "advice.json", "--settle", "0", "--yes", "-o", "json", *access)
        applied = Ran(*ok(module_recommend("apply", *applying)))
        assert {applied.states[name] for name in HARMED} == {"done"}

        scene.telemetry = Telemetry(end=end, hours=HOURS_AFTER, step=STEP)
        for index, name in enumerate((*HARMED, "patient")):
            gpu = Gpu(profile="1g.5gb", engine=0.3, uuid="GPU-sliced", index=0, instance_id=7 + index)
            (container,) = api.get(originals[name])["spec"]["template"]["spec"]["containers"]
            record(
                scene,
                name,
                "5c6b8f9d7",
                SERVICES[name][3],
                node="sliced",
                gpus=[gpu],
                **container["resources"],
            )
        prometheus.write(scene.telemetry)
        result = ok(module_recommend(*scene.arguments(), *stored))
        (folder / "report.json").write_text(result.stdout)
        yield SimpleNamespace(
            scene=scene,
            folder=folder,
            flags=flags,
            originals=originals,
            advice=Entries(advised.json),
            entries=Entries(result.json),
        )


def test_a_slice_that_would_break_the_limit_is_not_advised(story):
    assert profiles(story.advice["tight"]) == (None, None)
    assert profiles(story.advice["triton"]) == ("1g.5gb", "1g.5gb")


@pytest.mark.parametrize("name", HARMED)
def test_each_source_shows_the_regression_within_two_hours(story, name):
    (change,) = story.entries[name]["changes"]
    assert (change["verdict"], change["by"]) == ("regressed", "apply")
    (signal,) = [signal for signal in change["signals"] if signal["blames"]]
    assert (signal["name"], "gpu" in signal["blames"]) == ("latency", True)
    assert signal["after"] >= SERVICES[name][3] > signal["before"]
    assert f"Deployment/{name} --yes" in message(story.entries[name], "regressed")


def test_a_workloads_own_limit_takes_the_place_of_its_namespaces(story):
    (change,) = story.entries["patient"]["changes"]
    assert change["verdict"] == "too-early"
    assert any("within its limit of 10 s" in signal["text"] for signal in change["signals"])


def test_a_run_without_the_store_gives_the_same(story, recommend):
    fresh = story.scene.report(recommend, *story.flags)
    for name in SERVICES:
        for field in ("changes", "findings", "cost", "steps"):
            assert fresh[name][field] == story.entries[name][field]


def test_a_broken_query_is_a_finding_until_it_is_corrected(story, recommend, tmp_path):
    def report(query):
        (tmp_path / "own.toml").write_text(SETTINGS % query)
        return story.scene.report(recommend, "--config", tmp_path / "own.toml", "--store", tmp_path / "store")

    broken = report(f"{QUERY})(")
    assert "table 1 of [[latency_limits]] was refused" in message(broken.report, "latency-unchecked")
    assert ("regressed" in codes(broken["triton"]), "regressed" in codes(broken["custom"])) == (True, False)
    assert "latency-unchecked" not in codes(report(QUERY).report)


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("max_latency = 500", "such as 500ms"),
        ('workloads = "web"', "max_latency"),
        ('max_latency = "1s"\nquery = "up"', 'namespace="$namespace"'),
    ],
)
def test_a_miswritten_table_is_refused(recommend, tmp_path, table, said):
    (tmp_path / "own.toml").write_text(f"[[latency_limits]]\n{table}\n")
    result = recommend("--demo", "--config", tmp_path / "own.toml")
    assert (result.code, said in result.stderr) == (2, True), result.stderr


def test_undo_mends_them_and_the_slice_is_not_advised_again(story, recommend):
    """It changes the cluster, so it comes last."""
    api = story.scene.api
    flags = ("--yes", "-o", "json", "--kubeconfig", api.kubeconfig)
    undone = Ran(*ok(recommend("undo", "--regressed", story.folder / "report.json", *flags)))
    assert undone.states == dict.fromkeys(HARMED, "done")
    assert api.get(story.originals["patient"])["spec"] != story.originals["patient"]["spec"]
    entries = story.scene.report(recommend, *story.flags)
    for name in HARMED:
        assert api.get(story.originals[name])["spec"] == story.originals[name]["spec"]
        assert "regressed-before" in codes(entries[name])
        assert "1g.5gb" not in profiles(entries[name])
