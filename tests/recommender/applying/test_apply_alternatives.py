"""`apply --accept`: one write, a watched rollout, a rollback and an exact undo."""

import json
from datetime import timedelta

import pytest

from models.devices.catalog import load_catalog
from models.devices.requests import CLAIM_RESOURCE
from models.kube.nodes import read_node
from models.kube.placement import Placement
from models.planning.planner import make_plan
from models.report import Report, Run
from models.sizes import Gpu
from tests.recommender.applying.rig import OPT_IN, RECORD, SLICE, WHOLE, fails, ok, on_servers
from tests.scenarios import manifests
from tests.scenarios.alternatives import FLAG, LOWER, RETENTION, SECRET, SPELLINGS, fewer, sleep
from tests.scenarios.telemetry import Gpu as GpuUsage
from tests.scenarios.telemetry import Telemetry
from tests.servers import kubelet
from tests.servers.mig_manager import MigManager, install_operator

ACCEPT = ("--accept", "lower-reservation,fewer-gpus,scale-to-zero")
WEIGHTS = "gpu-rightsizer/model-weights"
HALVES = [{"3g.20gb": 2}, {}]


def offering(rig, workload, *alternatives, **options):
    """An entry whose only advice is these alternatives."""
    entry = rig.entry(workload, **options)
    return entry.model_copy(update={"performance": entry.current, "alternatives": alternatives})


def container_of(document):
    return document["spec"].get("template", document)["spec"]["containers"][0]


@on_servers
def test_the_flag_and_the_slice_roll_out_together_and_undo_restores_the_spelling(rig):
    rig.node(mig=HALVES)
    before, after = SPELLINGS["shell"]
    server = rig.service("llm", gpu=WHOLE, **before)
    report = rig.report(offering(rig, server, LOWER))
    assert ok(rig.apply(report, "llm", "--yes")).states == {"llm": "nothing-to-do"}

    applied = ok(rig.apply(report, "llm", "--yes", *ACCEPT))
    assert f"-   {FLAG}: .950" in applied.outcomes["llm"]["diff"] and applied.states == {"llm": "done"}
    assert len(rig.api.list("ReplicaSet", rig.namespace)) == 2
    (pod,) = rig.pods("llm")
    assert container_of(pod)["command"] == after["command"]
    assert container_of(pod)["resources"]["limits"]["nvidia.com/mig-3g.20gb"] == "1"
    assert ok(rig.apply(report, "llm", "--yes", *ACCEPT)).states == {"llm": "nothing-to-do"}
    record = rig.api.get(server)["metadata"]["annotations"][RECORD]

    undone = ok(rig.undo("llm", "--yes"))
    assert rig.is_as(server)
    events = json.dumps(rig.api.list("Event", rig.namespace))
    assert FLAG in events
    assert SECRET not in record + events + applied.stdout + applied.stderr + undone.stdout + undone.stderr


@pytest.mark.parametrize(
    ("maker", "alternative"),
    [(manifests.deployment, LOWER), (manifests.statefulset, LOWER.model_copy(update={"gpu": None}))],
)
def test_a_server_that_crashes_gets_back_its_flag_and_its_gpu(rig, maker, alternative):
    rig.node(mig=HALVES)
    server = rig.service("llm", maker, gpu=WHOLE, **SPELLINGS["absent"][0])
    rig.kubelet.fate = lambda pod: kubelet.CRASH_LOOPING if FLAG in str(container_of(pod)) else kubelet.READY
    result = rig.apply(rig.report(offering(rig, server, alternative)), "llm", "--yes", *ACCEPT)
    assert fails(result, "crash-looping").outcomes["llm"]["phase"] == "reverted"
    assert rig.has_spec_of(server) and [FLAG in str(container_of(pod)) for pod in rig.pods("llm")] == [False]


def test_every_spelling_is_undone_and_a_later_value_is_a_conflict(rig):
    rig.node(mig=HALVES)
    servers = {
        name: rig.api.create(manifests.deployment(rig.namespace, name, replicas=0, limits=WHOLE, **before))
        for name, (before, _) in SPELLINGS.items()
    }
    report = rig.report(*(offering(rig, server, LOWER) for server in servers.values()))
    ok(rig.apply(report, *servers, "--yes", "--no-wait", *ACCEPT))
    for name, server in servers.items():
        assert container_of(rig.api.get(server)).items() >= SPELLINGS[name][1].items()

    edit = {"containers": [container_of(rig.api.get(servers["equals"])) | {"args": [FLAG, SECRET]}]}
    rig.api.patch(servers["equals"], {"spec": {"template": {"spec": edit}}})
    result = fails(rig.undo(*servers, "--yes", "--no-wait"), "conflict")
    assert SECRET not in result.stdout + result.stderr
    assert [name for name, server in servers.items() if not rig.is_as(server)] == ["equals"]


def test_fewer_gpus(rig):
    rig.node(gpus=3)
    server = rig.service(gpu={"nvidia.com/gpu": 2})
    ok(rig.apply(rig.report(offering(rig, server, fewer(1))), "web", "--yes", *ACCEPT))
    assert [container_of(pod)["resources"]["limits"]["nvidia.com/gpu"] for pod in rig.pods()] == ["1"]


def test_scale_to_zero_on_knative(rig):
    predictor = {"minReplicas": 1, "model": {"modelFormat": {"name": "vLLM"}, "resources": {"limits": WHOLE}}}
    server = rig.custom("InferenceService", "llm", {"predictor": predictor})
    report = rig.report(offering(rig, server, sleep("knative")))
    ok(rig.apply(report, "llm", "--yes", *ACCEPT))
    asleep = predictor | {"minReplicas": 0, "annotations": {RETENTION: "30m"}}
    assert rig.api.get(server)["spec"]["predictor"] == asleep
    assert ok(rig.apply(report, "llm", "--yes", *ACCEPT)).states == {"llm": "nothing-to-do"}
    ok(rig.undo("llm", "--yes"))
    assert rig.is_as(server)


def test_scale_to_zero_with_keda_changes_only_the_scaled_object(rig):
    rig.node()
    server = rig.service("llm")
    trigger = {"type": "rabbitmq", "metadata": {"queueName": "prompts"}}
    spec = {"scaleTargetRef": {"name": "llm"}, "minReplicaCount": 1, "triggers": [trigger]}
    scaler = rig.custom("ScaledObject", "llm-scaler", spec)
    report = rig.report(offering(rig, server, sleep("keda")))
    assert (
        "+   spec.minReplicaCount: 0" in ok(rig.apply(report, "llm", *ACCEPT)).outcomes["llm-scaler"]["diff"]
    )
    assert ok(rig.apply(report, "--yes", *ACCEPT)).states["llm-scaler"] == "not-opted-in"
    assert not rig.writes

    ok(rig.apply(report, "llm", "--yes", *ACCEPT))
    assert rig.api.get(scaler)["spec"] == spec | {"minReplicaCount": 0, "cooldownPeriod": 1800}
    assert rig.is_as(server)
    ok(rig.undo("llm", "--yes"))
    assert rig.is_as(scaler)

    rig.api.patch(scaler, {"spec": {"triggers": [{"type": "cpu", "metadata": {"value": "50"}}]}})
    fails(rig.apply(report, "llm", "--yes", *ACCEPT), "cannot-resize")
    assert rig.api.get(scaler)["spec"]["minReplicaCount"] == 1


def test_a_claimed_gpu_is_left_with_a_note_and_the_rest_is_applied(rig):
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "whole"}]}
    manifest = manifests.deployment(rig.namespace, "llm", 0, requests={"cpu": "4"}, pod_spec=claims)
    container_of(manifest)["resources"]["claims"] = [{"name": "gpu"}]
    server = rig.api.create(manifest)
    held = Gpu(resource=CLAIM_RESOURCE, count=1)
    smaller = held.model_copy(update={"profile": SLICE.profile})
    entry = rig.entry(server, held=held, gpu=smaller, cpu_request_cores=0.5)
    result = ok(rig.apply(rig.report(entry), "llm", "--yes"))
    assert "The GPU of app is left as it is" in result.stdout and "recommend patch" in result.stdout
    assert rig.resources(server) == {"requests": {"cpu": "500m"}, "claims": [{"name": "gpu"}]}


def test_a_plan_carries_its_alternatives_without_the_report(rig):
    def ran(entry):
        run = Run(start=now - timedelta(days=1), end=now, pod=f"{entry.name}-0", node="b")
        return entry.model_copy(update={"runs": (run,), "placement": Placement(replicas=1)})

    now = rig.clock.now()
    install_operator(rig.api)
    rig.node("b", gpus=3)
    servers = [
        rig.service(name, gpu=WHOLE, annotations=OPT_IN, **SPELLINGS["absent"][0]) for name in ("one", "two")
    ]
    sleeper = rig.service("llm", gpu=WHOLE, annotations=OPT_IN)
    spec = {"scaleTargetRef": {"name": "llm"}, "minReplicaCount": 1, "triggers": [{"type": "kafka"}]}
    scaler = rig.custom("ScaledObject", "llm-scaler", spec)
    rig.node("a", gpus=1)
    entries = [*(offering(rig, server, LOWER) for server in servers), offering(rig, sleeper, sleep("keda"))]
    report = rig.report(*map(ran, entries), nodes=[read_node(node) for node in rig.api.list("Node")])
    known, catalog = Report.model_validate_json(report.read_text()), load_catalog()
    assert not make_plan(known, "performance", catalog).moves
    plan = make_plan(known, "performance", catalog, accept=ACCEPT[1].split(","), leave=["b"])
    assert (plan.gpus_before, plan.gpus_after) == (3, 2)

    rig.play(MigManager(rig.api))
    applied = ok(rig.run("apply", "--plan", rig.save(plan), "--settle", "0", "--yes"))
    for name in ("one", "two"):
        (pod,) = rig.pods(name)
        assert (pod["spec"]["nodeName"], container_of(pod)["args"][-1]) == ("a", f"{FLAG}=0.9")
    assert rig.api.get(scaler)["spec"]["minReplicaCount"] == 0, applied.stdout
    ok(rig.run("undo", "--plan", rig.save(plan), "--yes"))
    assert all(map(rig.is_as, (*servers, sleeper, scaler)))


@on_servers
def test_three_nearly_empty_servers_are_found_in_prometheus_and_free_two_cards(rig, prometheus, recommend):
    install_operator(rig.api)
    rig.node("busy", gpus=3)
    telemetry, servers = Telemetry(hours=72, step=120), []
    for name, model, more in (
        ("a", "Qwen-4B", {}),
        ("b", "Qwen-1B", {}),
        ("c", "ours", {WEIGHTS: "2.9 GiB"}),
    ):
        arguments = [f"--model={model}", f"--api-key={SECRET}", "--max-model-len=2048", FLAG, "0.92"]
        servers.append(rig.service(name, gpu=WHOLE, args=arguments, annotations=OPT_IN | more))
        (pod,) = rig.pods(name)
        metadata, usage = pod["metadata"], {"cpu": 0.3, "gpus": [GpuUsage(util=4, fb_mib=37000)]}
        owners = [("ReplicaSet", metadata["ownerReferences"][0]["name"]), ("Deployment", name)]
        where = {"owners": owners, "uid": metadata["uid"], "node": "busy"}
        telemetry.pod(rig.namespace, metadata["name"], **where, **usage, **container_of(pod)["resources"])
        labels = {"namespace": rig.namespace, "pod": metadata["name"]}
        telemetry.raw("vllm:kv_cache_usage_perc", labels, 0.02)
        telemetry.raw("vllm:cache_config_info", labels | {"num_gpu_blocks": "60000", "block_size": "16"}, 1)
    rig.node("spare", gpus=1)
    prometheus.write(telemetry)
    report, plan = recommend.cwd / "report.json", recommend.cwd / "plan.json"
    reading = ("--prometheus-url", prometheus.url, "--kubeconfig", rig.api.kubeconfig)
    reported = ok(recommend("-n", rig.namespace, *reading, "-o", "json"))
    report.write_text(reported.stdout)
    savings = reported.json["totals"]["savings"]["performance"]
    assert savings["gpu_hours"] == 0
    # A 3g.20gb for the 4B model, and a 1g.10gb for each of the others.
    assert savings["gpu_hours_by_alternatives"] == pytest.approx(72 * (4 + 6 + 6) / 7, rel=0.02)
    planned = ok(recommend("plan", "--report", report, "--accept", "lower-reservation", "-o", "json"))
    plan.write_text(planned.stdout)
    assert (planned.json["gpus_before"], planned.json["gpus_after"]) == (3, 1)
    assert SECRET not in reported.stdout + planned.stdout

    patience = ("--wait-timeout", "60", "--yes")
    misused = rig.run("apply", "--plan", plan, "--accept", "fewer-gpus")
    assert misused.code == 2 and "made without --accept fewer-gpus" in misused.stderr
    with MigManager(rig.api):
        ok(rig.run("apply", "--plan", plan, "--settle", "0", *patience))
        rig.api.wait_for(lambda: len(rig.api.list("Pod", rig.namespace)) == 3, "the old pods to go")
        assert "Cards freed: 2" in ok(rig.run("apply", "--plan", plan, *patience)).stderr
        assert [container_of(rig.pods(name)[0])["args"][-1] for name in "abc"] == ["0.9"] * 3
        ok(rig.run("undo", "--plan", plan, *patience))
    assert all(map(rig.is_as, servers))
