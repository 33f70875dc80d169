"""Jobs wait for each reason under the real scheduler; a plan lets some run, and every count is the server's.

The cluster is synthetic. Each pool of nodes is there for one reason to wait:

main       full: two cards, both held. cut: four cards, all partitioned and empty
scattered  two nodes of two cards, with one held on each
small      two cards and eight cores, of which one pod holds seven
tainted    one free card behind a taint
spare      two cards, held by an idle Deployment
"""

import csv
import re
import time

import pytest

from models.report import Report
from recommender.serving.metrics import report_metrics
from tests.dashboards.clients import InProcess
from tests.recommender.applying.rig import ok
from tests.scenarios import manifests, queues
from tests.scenarios.cluster import Entries, codes
from tests.scenarios.telemetry import GIB, Gpu, Telemetry
from tests.servers import mig_manager
from tests.servers.control_plane import rule
from tests.servers.kubelet import Kubelet
from tests.servers.nodes import gpu_node

WHOLE, HOUR = "nvidia.com/gpu", 3600
CARDS = {"full": 2, "cut": 4, "scattered-0": 2, "scattered-1": 2, "small": 2, "tainted": 1, "spare": 2}
WAITS = {
    "whole-0": ("no-free-device", 1),
    "whole-1": ("no-free-device", 1),
    "pair": ("fragmented", 2),
    "hungry": ("cpu-or-memory", 1),
    "hopper": ("no-such-device", 1),
    "intolerant": ("other", 1),
    "forbidden": ("quota", 1),
    "queued": ("quota", 3),
}


class Campus:
    def __init__(self, api, prometheus, recommend, kubelet):
        self.api, self.prometheus, self.kubelet, self.recommend = api, prometheus, kubelet, recommend
        self.now, self.store = time.time() // 60 * 60, recommend.cwd / "store"
        self.telemetry = Telemetry(self.now + HOUR, hours=49, step=300)
        self._add_nodes()
        for name, team in {"serving": "platform", "research": "science", "interns": "science"}.items():
            api.create_namespace(name, labels={"team": team})
        self._service("chat", "full", replicas=2)
        self._service("ranker", "scattered-0")
        self._service("embedder", "scattered-1")
        self._service("hog", "small", cpu=7)
        self._service("forgotten", "spare", replicas=2, util=0)
        self._add_waiting_jobs()
        prometheus.write(self.telemetry)

    def run(self, *arguments, account=None):
        servers = {"KUBECONFIG": (account or self.api).kubeconfig, "PROMETHEUS_URL": self.prometheus.url}
        return ok(self.recommend(*arguments, env=servers))

    def report(self, *arguments):
        made = self.run("-A", "--store", self.store, "-o", "json", *arguments)
        (self.recommend.cwd / "report.json").write_text(made.stdout)
        return made.json

    def cards_in_use(self):
        """By hand from the API server: every partitioned card, and each whole one that a pod holds."""
        offered = {node["metadata"]["name"]: node["status"]["allocatable"] for node in self.api.list("Node")}
        bound = self.api.list("Pod", fieldSelector="spec.nodeName!=")
        held = sum(
            int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get(WHOLE, 0)) for pod in bound
        )
        return held + sum(CARDS[name] - int(offers[WHOLE]) for name, offers in offered.items())

    def _add_nodes(self):
        for name, cards in CARDS.items():
            pool = "main" if name in ("full", "cut") else name.partition("-")[0]
            options = {
                "cut": {"mig": {"1g.5gb": 7}},
                "small": {"cpu": "8"},
                "tainted": {"taints": [{"key": "reserved", "effect": "NoSchedule"}]},
            }
            labels = {"pool": pool} | ({mig_manager.CONFIG: "all-1g.5gb"} if name == "cut" else {})
            self.api.create(gpu_node(name, gpus=cards, labels=labels, **options.get(name, {})))

    def _service(self, name, node, replicas=1, cpu=1, util=90):
        sizes = {"requests": {"cpu": str(cpu), "memory": "4Gi"}, "limits": {WHOLE: 1}}
        selector = {"nodeSelector": {"kubernetes.io/hostname": node}}
        opt_in = {"gpu-rightsizer/stop-idle-after": "24h"}
        self.api.create(
            manifests.deployment("serving", name, replicas, pod_spec=selector, annotations=opt_in, **sizes)
        )
        for pod in self.kubelet.wait_until_ready(replicas, "serving", labelSelector=f"app={name}"):
            owners = [("ReplicaSet", pod["metadata"]["ownerReferences"][0]["name"]), ("Deployment", name)]
            use = {
                "cpu": 0.9 * cpu if util else 0.001,
                "memory": 3 * GIB,
                "gpus": [Gpu(util=util, fb_mib=36000 * bool(util))],
            }
            self.telemetry.pod("serving", pod["metadata"]["name"], owners=owners, node=node, **sizes, **use)

    def _job(self, name, pool, limits=None, cpu=1, namespace="research", **options):
        sizes = {"requests": {"cpu": cpu}, "limits": limits or {WHOLE: 1}}
        return self.api.create(
            manifests.job(namespace, name, pod_spec={"nodeSelector": {"pool": pool}}, **sizes, **options)
        )

    def _add_waiting_jobs(self):
        api = self.api
        for name in ("whole-0", "whole-1"):
            self._job(name, "main")
        self._job("pair", "scattered", {WHOLE: 2})
        self._job("hungry", "small", cpu=4)
        self._job("hopper", "main", {"nvidia.com/mig-3g.40gb": 1})
        self._job("intolerant", "tainted")
        quota = api.create(
            manifests.custom("ResourceQuota", "interns", "gpus", {"hard": {f"requests.{WHOLE}": "0"}})
        )
        api.wait_for(lambda: api.get(quota).get("status", {}).get("used"), "the quota's status")
        self._job("forbidden", "scattered", namespace="interns")

        api.create(queues.flavor("scattered", {"pool": "scattered"}))
        api.create(queues.holder("ClusterQueue", "batch", {"scattered": {"cpu": "20", WHOLE: "4"}}))
        api.create(queues.local_queue("research", "batch"))
        job = self._job(
            "queued",
            "scattered",
            suspend=True,
            spec={"parallelism": 3},
            labels={"kueue.x-k8s.io/queue-name": "batch"},
        )
        pod_set = {"name": "main", "count": 3, "template": {"spec": job["spec"]["template"]["spec"]}}
        api.create(
            manifests.custom(
                "Workload",
                "research",
                "job-queued-1a2b3",
                {"queueName": "batch", "podSets": [pod_set]},
                owner=job,
            )
        )
        labels = {"cluster_queue": "batch", "resource": WHOLE}
        self.telemetry.raw(
            "kueue_cluster_queue_resource_pending",
            labels,
            4,
            start=self.now - 20 * HOUR,
            stop=self.now - 10 * HOUR,
        )

        api.wait_for_the_scheduler("research", pods=6)
        for pod in api.list("Pod", "research", labelSelector="job-name in (whole-0,whole-1)"):
            life = {
                "created": self.now - 26 * HOUR,
                "start": self.now + 2 * HOUR,
                "stop": self.now + 2 * HOUR,
            }
            owners = [("Job", pod["metadata"]["labels"]["job-name"])]
            self.telemetry.pod(
                "research", pod["metadata"]["name"], owners=owners, limits={WHOLE: 1}, node="", **life
            )


@pytest.fixture(scope="module")
def campus(own_control_plane, start_prometheus, module_recommend):
    api = own_control_plane
    api.install_crds()
    mig_manager.install_operator(api)
    with Kubelet(api) as kubelet:
        made = Campus(api, start_prometheus(), module_recommend, kubelet)
        with mig_manager.MigManager(api, every_seconds=0.3) as manager:
            yield made
    assert not manager.harms


def counts_shown(campus):
    """The cards in use, as each command, the metrics and the dashboard give them for a new report."""
    report = campus.report()
    plan = campus.run("plan", "--report", "report.json", "--store", campus.store, "-o", "json").json
    metrics = report_metrics(Report.model_validate(report)).decode()
    dashboard = InProcess(store=campus.store)
    texts = {
        "summary": (r"Cards in use: (\d+) of 15", campus.run("-A", "-o", "summary").stdout),
        "plan": (r"Cards in use: (\d+) of 15", campus.run("plan", "--report", "report.json").stdout),
        "status": (r"Cards in use: (\d+)\.", campus.run("status", "--store", campus.store).stdout),
        "metrics": (r'gpu_rightsizer_cards_in_use\{gpu_model="A100-40GB"\} (\d+)', metrics),
        "overview": (r"of (\d+) in use", dashboard.visit().text),
        "plan page": (r"In use now (\d+)", dashboard.visit("plan").text),
        "changes page": (r"In use: (\d+)", dashboard.visit("changes").text),
    }
    shown = {where: int(re.search(pattern, text)[1]) for where, (pattern, text) in texts.items()}
    return shown | {"capacity": report["capacity"][0]["in_use"], "gpus_before": plan["gpus_before"]}


def test_the_report_names_each_wait_with_its_reason_and_the_pods_in_the_way(campus):
    report = campus.report()
    waits = {wait["name"]: wait for wait in report["waiting"]}
    assert {name: (wait["reason"], wait["count"]) for name, wait in waits.items()} == WAITS
    assert all(wait["kind"] == "Job" and wait["remedy"] for wait in waits.values())
    in_the_way = {
        name: [pod["pod"].split("-")[0] for pod in waits[name]["in_the_way"]] for name in ("pair", "hungry")
    }
    assert in_the_way == {"pair": ["ranker"], "hungry": ["hog"]}
    assert "MostAllocated" in waits["pair"]["remedy"]
    assert {name for name, wait in waits.items() if wait["beyond_quota"]} == {"forbidden"}
    entry = Entries(report)["hungry"]
    assert codes(entry) == {"waiting"} and entry["performance"] == entry["current"]


def test_waiting_hours_come_from_kube_state_metrics_and_from_kueue_and_outlive_prometheus(campus):
    report = campus.report()
    research = next(each for each in report["namespaces"] if each["namespace"] == "research")
    assert research["totals"]["gpu_hours_waiting"] == pytest.approx(2 * 26, abs=1)
    assert report["totals"]["gpu_hours_waiting"] == pytest.approx(2 * 26 + 4 * 10, abs=2)
    offline = ok(
        campus.recommend("-A", "--store", campus.store, "--kubeconfig", campus.api.kubeconfig, "-o", "json")
    )
    assert offline.json["totals"]["gpu_hours_waiting"] == pytest.approx(
        report["totals"]["gpu_hours_waiting"], abs=0.5
    )


def test_capacity_counts_what_waits_and_the_empty_slices(campus):
    # Seven pods hold a card and four cards are cut. Nine are waited for, and two are idle.
    (a100,) = campus.report()["capacity"]
    expected = {"installed": 15, "in_use": 11, "needed_now": 20, "needed_after_advice": 14, "beyond_quota": 1}
    assert a100 == {"model": "A100-40GB", **expected}
    assert "Do not buy: A100-40GB is short today" in campus.run("-A", "-o", "summary").stdout


def test_a_tenant_sees_their_own_waits_and_no_name_of_another_namespace(campus):
    viewer = campus.api.service_account("research", [rule("get list", "* *.apps *.batch *.kueue.x-k8s.io")])
    for account in (viewer, None):
        shown = campus.run("-n", "research", "-o", "json", account=account)
        assert {wait["name"] for wait in shown.json["waiting"]} == WAITS.keys() - {"forbidden"}
        assert (shown.json["capacity"] is None) == (account is viewer)
        assert not re.search("ranker|hog|forbidden", shown.stdout)
    campus.report()
    page = InProcess(store=campus.store, namespaces=("research",)).visit("capacity").text
    assert "1 pod of other namespaces" in page and not re.search("ranker|hog|forbidden|Installed", page)


def test_a_stop_and_a_plan_let_the_whole_card_jobs_run_and_every_count_is_the_servers(campus):
    """It changes the cluster, so it comes last."""
    assert set(counts_shown(campus).values()) == {campus.cards_in_use()} == {11}
    plan = campus.run("plan", "--report", "report.json", "--accept", "stop-idle", "-o", "json")
    (campus.store.parent / "plan.json").write_text(plan.stdout)
    assert plan.json["order"] == ["cut"]
    assert (plan.json["gain"]["by_engine"], plan.json["gain"]["for_waiting"]) == (6, 2)

    for _ in range(2):
        campus.run("reclaim", "--report", "report.json", "--grace", "1s", "--warn-by-event", "--yes")
        time.sleep(2)
    campus.run("apply", "--plan", "plan.json", "--patch-quotas", "--settle", "0", "--yes")
    campus.kubelet.wait_until_ready(2, "research")
    in_use = campus.cards_in_use()
    assert f"{in_use} cards are in use" in campus.run("apply", "--plan", "plan.json", "--yes").stdout
    assert set(counts_shown(campus).values()) == {in_use} == {plan.json["gpus_after"]} == {7}
    assert {wait["name"] for wait in campus.report()["waiting"]} == WAITS.keys() - {"whole-0", "whole-1"}

    campus.run("-n", "research", "--window", "1h", "--store", campus.store, "-o", "json")
    status = ("status", "--store", campus.store, "--by", "team", "-o")
    ledger = campus.run(*status, "json").json["ledger"]
    freed = {
        row["name"]: int(row["cards_freed"])
        for row in csv.DictReader(campus.run(*status, "csv").stdout.splitlines())
    }
    assert (ledger["cards_freed"], freed) == (6, {"platform": 2, "(partitioned cards)": 4})

    forgotten = campus.api.path("Deployment", "forgotten", "serving")
    for replicas in (1, 0):  # its owner starts it, and stops it again by hand
        campus.api.patch(forgotten, {"spec": {"replicas": replicas}})
    campus.kubelet.wait_until_ready(0, "serving", labelSelector="app=forgotten")
    campus.report()
    assert campus.run(*status, "json").json["ledger"]["cards_freed"] == 4
