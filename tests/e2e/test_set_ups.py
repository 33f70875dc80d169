"""Five set-ups that users run, on the real servers, each read as an admin and as a tenant."""

import pytest

from tests.scenarios import manifests
from tests.scenarios.cluster import ONE_GPU, Entries, Scene, codes, gpu_kept, message, profiles
from tests.scenarios.manifests import container, custom, template
from tests.scenarios.telemetry import GIB, Gpu, change
from tests.servers.control_plane import rule
from tests.servers.kubelet import CRASH_LOOPING, pod_status
from tests.servers.nodes import gpu_node

ASKS = {"requests": {"cpu": "8", "memory": "32Gi"}, "limits": {"memory": "32Gi"} | ONE_GPU}
QUEUED = {"kueue.x-k8s.io/queue-name": "main"}
TENANT_RULES = rule(
    "get list",
    "pods deployments.apps replicasets.apps statefulsets.apps jobs.batch *.kubeflow.org *.ray.io "
    "*.frameworkcontroller.microsoft.com",
)


def distributed_training(scene):
    pods = template("pytorch", limits=ONE_GPU)
    roles = {"Master": {"replicas": 1, "template": pods}, "Worker": {"replicas": 2, "template": pods}}
    job = scene.api.create(custom("PyTorchJob", "ml0", "torch-dist", {"pytorchReplicaSpecs": roles}))
    for role, index, util in (("master", 0, 12), ("worker", 0, 12), ("worker", 1, 0)):
        name, labels = f"torch-dist-{role}-{index}", {"training.kubeflow.org/replica-type": role}
        scene.api.create(
            manifests.pod(
                "ml0", name, container="pytorch", limits=ONE_GPU, owner=job, labels=labels, node="gpu-0"
            )
        )
        gpus = [Gpu(util=util, fb_mib=3000)]
        scene.pod(
            name,
            "pytorch",
            owners=[("PyTorchJob", "torch-dist")],
            cpu=2,
            memory=6 * GIB,
            gpus=gpus,
            node="gpu-0",
        )


def deleted_jobs(scene):
    for run, suffix in enumerate(["3f9a1c2e", "77b0d1aa", "c0ffee42", "deadbeef", "12345678", "9e8d7c6b"]):
        model, fb_mib = (("resnet50", 3000), ("bert", 15000))[run % 2]
        job, start = f"ml-train-{model}-{suffix}", scene.ago(hours=4 * run + 2)
        scene.pod(
            f"{job}-x2k4q",
            "trainer",
            owners=[("Job", job)],
            labels={"app": "ml-train"},
            start=start,
            stop=start + 3540,
            cpu=1,
            gpus=[Gpu(util=5, fb_mib=fb_mib)],
            **ASKS,
        )


def queues_notebooks_and_ray(scene):
    scene.api.create(manifests.job("ml0", "waiting", suspend=True, labels=QUEUED, **ASKS))
    for run in range(6):
        job, start = f"sample-job-{'bcdfgh'[run] * 5}", scene.ago(hours=3 * run + 1, minutes=5)
        scene.pod(
            f"{job}-x2k4q",
            owners=[("Job", job)],
            created=start - 7200,
            start=start,
            stop=start,
            deleted=start + 3000,
            gpus=[Gpu(util=0, fb_mib=0)],
            **ASKS,
        )
    both = [container("lab", **ASKS), container("oauth-proxy", requests={"cpu": "100m", "memory": "64Mi"})]
    notebook = scene.api.create(custom("Notebook", "ml0", "lab", {"template": template(containers=both)}))
    scene.api.create(manifests.statefulset("ml0", "lab", containers=both, owner=notebook))
    idle = Gpu(util=change(40, 0, scene.ago(hours=20)), fb_mib=5000)
    scene.pod("lab-0", "lab", owners=[("StatefulSet", "lab")], gpus=[idle], **ASKS)
    scene.pod("lab-0", "oauth-proxy", cpu=0.002, memory=GIB / 32)
    workers = {"groupName": "gpu-group", "replicas": 2, "template": template("ray-worker", **ASKS)}
    workers["rayStartParams"] = {"num-cpus": "2"}  # otherwise KubeRay counts from the request, which is kept
    head = {"template": template("ray-head", limits={"cpu": "8", "memory": "8Gi"})}
    scene.api.create(
        custom("RayCluster", "ml0", "ray", {"headGroupSpec": head, "workerGroupSpecs": [workers]})
    )
    scene.pod("ray-head-x2k4q", "ray-head", owners=[("RayCluster", "ray")], cpu=0.4, limits={"cpu": "8"})
    for suffix in ("x2k4q", "b7c2d"):
        gpus = [Gpu(util=50, fb_mib=9000)]
        scene.pod(
            f"ray-gpu-group-worker-{suffix}",
            "ray-worker",
            owners=[("RayCluster", "ray")],
            cpu=2.3,
            gpus=gpus,
            **ASKS,
        )


def crashing_trial(scene):
    spec = {"container": "trial", "pod_spec": {"initContainers": [container("frameworkbarrier")]}, **ASKS}
    roles = [{"name": "worker", "taskNumber": 1, "task": {"pod": template(**spec)}}]
    framework = scene.api.create(custom("Framework", "ml0", "nnitrial", {"taskRoles": roles}))
    attempt = scene.api.create(custom("ConfigMap", "ml0", "nnitrial-attempt", owner=framework))
    labels = {"FC_FRAMEWORK_NAME": "nnitrial", "FC_TASKROLE_NAME": "worker"}
    pod = scene.api.create(
        manifests.pod("ml0", "nnitrial-worker-0", owner=attempt, labels=labels, node="gpu-0", **spec)
    )
    scene.api.patch_status(pod, pod_status(pod, CRASH_LOOPING))
    start = scene.ago(hours=8)
    scene.pod(
        "nnitrial-worker-0",
        "trial",
        owners=[("ConfigMap", "nnitrial-attempt")],
        start=start,
        cpu=0.001,
        memory=GIB / 256,
        restarts=lambda t: (t - start) // 300,
        exit_code=127,
        waiting="CrashLoopBackOff",
        gpus=[Gpu(util=0, fb_mib=0)],
        **ASKS,
    )


@pytest.fixture(scope="module")
def scene(start_prometheus, own_control_plane):
    own_control_plane.install_crds()
    own_control_plane.create(gpu_node("gpu-0"))
    scene = Scene(start_prometheus(), own_control_plane, "ml0", hours=30, step=30)
    for set_up in (distributed_training, deleted_jobs, queues_notebooks_and_ray, crashing_trial):
        set_up(scene)
    scene.telemetry.pod("other", "secret-project", gpus=[Gpu()])
    scene.telemetry.unallocated_gpu("gpu-0", Gpu(util=90, index=7))
    return scene


@pytest.fixture(scope="module")
def tenant(scene):
    return scene.api.service_account("ml0", [TENANT_RULES])


@pytest.fixture(scope="module", params=["admin", "tenant"])
def run(request, scene, tenant, module_recommend):
    """Connects as a service would: by URL, token and CA in the environment."""
    account = scene.api if request.param == "admin" else tenant
    env = {"KUBE_SERVER": account.url, "KUBE_TOKEN": account.token, "KUBE_CA_DATA": account.ca_base64}
    return lambda *more: Entries(module_recommend(*scene.arguments()[:-2], "-o", "json", *more, env=env).json)


@pytest.fixture(scope="module")
def report(run):
    return run()


def test_training_keeps_whole_cards_and_gains_requests(report):
    for role in ("Master", "Worker"):
        entry = report["torch-dist", "PyTorchJob", role]
        assert gpu_kept(entry)
        assert "distributed" in codes(entry)
        assert entry["current"]["cpu_request_cores"] is None
        assert 2 <= entry["cost"]["cpu_request_cores"] < 3
        assert 6 * GIB < entry["cost"]["memory_request_bytes"] < 8 * GIB
    assert "torch-dist-worker-1" in message(report["torch-dist", "Worker"], "distributed")
    assert "gpu-idle" not in codes(report["torch-dist", "Worker"])


def test_deleted_jobs_pool_by_name(report):
    resnet, bert = report["ml-train-resnet50"], report["ml-train-bert"]
    assert (resnet["observed"]["runs"], resnet["observed"]["running_hours"]) == (
        3,
        pytest.approx(3, abs=0.05),
    )
    assert resnet["current"]["cpu_request_cores"] == 8
    assert (profiles(resnet)[0], profiles(bert)[0]) == ("1g.5gb", "3g.20gb")


def test_deleted_jobs_pool_by_label_and_keep_the_highest_peak(run):
    entry = run("--group-by-label", "app")["ml-train"]
    assert (entry["observed"]["runs"], entry["observed"]["gpu_memory_peak_mib"]) == (6, 15000)


def test_queued_time_is_neither_running_nor_idle(report):
    assert report["sample-job"]["observed"]["running_hours"] == pytest.approx(6 * 30 / 3600)
    for name in ("waiting", "sample-job"):
        assert codes(report[name]) & {"too-little-data", "gpu-idle"} == {"too-little-data"}
        assert report[name]["cost"] == report[name]["current"]
    assert report["waiting"]["placement"]["queue"] == "main"


def test_an_unused_notebook_is_idle_with_its_hours_and_the_command(report):
    lab = next(entry for entry in report.all if entry["container"] == "lab")
    assert (lab["kind"], gpu_kept(lab)) == ("Notebook", True)
    assert lab["observed"]["gpu_idle_hours"] == pytest.approx(20, abs=0.3)
    assert "kubeflow-resource-stopped" in message(lab, "gpu-idle")
    assert report["lab", "oauth-proxy"]["current"]["gpu"] is None


def test_ray_is_sized_by_group_in_whole_cores(report):
    assert report["ray", "head"]["cost"]["cpu_request_cores"] == 1
    assert report["ray", "gpu-group"]["cost"]["cpu_request_cores"] == 3
    assert gpu_kept(report["ray", "gpu-group"])


def test_a_crash_loop_is_not_low_usage(report):
    entry = report["nnitrial", "Framework", "worker", "trial"]
    assert entry["cost"] == entry["performance"] == entry["current"]
    assert "127" in message(entry, "crash-looping")
    assert "gpu-idle" not in codes(entry)
    assert report["nnitrial", "frameworkbarrier"]["init"]


def test_nothing_is_reported_on_an_operators_child_or_another_namespace(report):
    assert {entry["kind"] for entry in report.all} == {
        "PyTorchJob",
        "Job",
        "Notebook",
        "RayCluster",
        "Framework",
    }
    assert "secret-project" not in str(report.report)


def test_only_an_admin_hears_of_nodes_and_of_busy_cards_without_a_pod(report):
    if report.report["nodes"]:
        assert "gpu-0 GPU 7" in message(report.report, "unattributed-gpu")
        assert report["ml-train-bert"]["outcomes"]["cost"]["availability"] == "repartition"
    else:
        assert "unattributed-gpu" not in codes(report.report)
        assert "may not list nodes" in message(report.report, "not-checked")


def test_the_tenancy_port_hides_gpus_and_the_report_says_so(scene, tenant, start_proxy, recommend):
    proxy = start_proxy(scene.prometheus.url, tenancy={"ml0"}, max_url_length=4096)
    report = scene.report(recommend, url=proxy.url, account=tenant)
    assert "honorLabels" in message(report.report, "gpu-metrics-missing")
    for entry in report.all:
        assert entry["cost"]["gpu"] == entry["current"]["gpu"]
        assert "gpu-idle" not in codes(entry)
    assert report["ml-train-bert"]["cost"]["cpu_request_cores"] < 2
    assert sum(request.method == "POST" for request in proxy.requests) <= 2


def test_the_tenancy_port_shows_gpus_when_labels_are_honoured(prometheus, start_proxy, recommend):
    scene = Scene(prometheus, hours=3, label_style="plain")
    scene.deployment("web", gpus=[Gpu(util=5, fb_mib=3000)])
    proxy = start_proxy(prometheus.url, tenancy={scene.namespace})
    assert profiles(scene.report(recommend, url=proxy.url)["web"])[0] == "1g.5gb"


def test_every_namespace_at_once(scene, recommend):
    scene.api.create_namespace("other")
    report = recommend("-A", *scene.arguments()[2:], "-o", "json").json
    assert [each["namespace"] for each in report["namespaces"]] == ["ml0", "other"]
