"""Passes of `reconcile` that stop what is idle, on a real API server, Prometheus and JupyterHub."""

import contextlib
import io
from datetime import timedelta

import pytest

from models.devices.catalog import load_catalog
from models.planning.planner import make_plan
from models.report import Report
from recommender.cli import acting
from recommender.cli.main import main
from recommender.store.documents import DocumentStore
from tests.recommender.applying.rig import Ran, RealClock
from tests.scenarios import manifests, queues
from tests.scenarios.cluster import ONE_GPU, Scene
from tests.scenarios.telemetry import Gpu
from tests.servers.jupyterhub import JupyterHub
from tests.servers.kubelet import Kubelet
from tests.servers.kueue import QUEUE, Kueue
from tests.servers.nodes import gpu_node
from tests.servers.receivers import Receiver

HOUR = 3600
AFTER, UNTIL, STOP_AT = (f"gpu-rightsizer/{name}" for name in ("stop-idle-after", "ignore-until", "stop-at"))
ADA, BO = "ada.l+gpu@example.org", "bö b"


class Site:
    """A namespace under the policy. Its clock begins 40 days ahead, so nothing can go by the wall's."""

    def __init__(self, prometheus, api, folder, stack, monkeypatch):
        self.api, self.folder, self.clock, self.stack = api, folder, RealClock(), stack
        self.clock.skip(40 * 24 * HOUR)
        self.scene = Scene(prometheus, api, hours=16, end=self.clock.now().timestamp() // 60 * 60 + 3 * HOUR)
        self.namespace, self.tables = self.scene.namespace, ""
        self.node = api.create(gpu_node(self.namespace, gpus=8))["metadata"]["name"]
        stack.callback(api.delete, "Node", self.node)
        self.kubelet = stack.enter_context(Kubelet(api, self.namespace))
        self.receiver = stack.enter_context(Receiver())
        monkeypatch.setenv("GPU_RIGHTSIZER_NOTIFY_URL", self.receiver.apprise_url)
        monkeypatch.setattr(acting, "CLOCK", self.clock)
        monkeypatch.chdir(folder)

    def with_hub(self):
        self.hub = self.stack.enter_context(JupyterHub(self.api, self.namespace, self.folder / "hub"))
        self.tables = self.hub.settings
        return self.hub

    def server(self, user, pod, server="", active_hours_ago=20):
        self.start(user, pod, server, active_hours_ago)
        self.scene.pod(pod, cpu=0.01, gpus=[Gpu(util=0)], limits=ONE_GPU)

    def start(self, user, pod, server="", active_hours_ago=0):
        manifest = manifests.pod(self.namespace, pod, limits=ONE_GPU, node=self.node)
        self.hub.start(user, manifest, server, self.clock.now() - timedelta(hours=active_hours_ago))

    def service(self, name, **annotations):
        self.scene.deployment(
            name, cpu=0.01, gpus=[Gpu(util=0)], annotations=annotations, spec={"paused": True}
        )

    def run(self, *arguments):
        self.scene.write()
        settings = self.folder / "settings.toml"
        settings.write_text(
            f'[automation]\nactions = ["stop-idle"]\nnamespaces = ["{self.namespace}"]\n'
            f'stop_idle_after = "10h"\ngrace = "1h"\nmax_snooze = "7d"\n{self.tables}'
        )
        flags = (
            "-n",
            self.namespace,
            "--kubeconfig",
            self.api.kubeconfig,
            "--config",
            settings,
            "-o",
            "json",
        )
        flags += ("--store", self.folder / "store")
        if arguments[0] != "status":
            flags += ("--prometheus-url", self.scene.prometheus.url)
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main([*map(str, (*arguments, *flags))])
        assert out.getvalue(), err.getvalue()
        return Ran(code, out.getvalue(), err.getvalue())

    def reconcile(self, yes=True, minutes_later=0):
        self.clock.skip(minutes_later * 60)
        self.receiver.posts.clear()
        return self.run("reconcile", "--window=1d", *(["--yes"] if yes else []))

    @property
    def said(self):
        """The messages of the last pass."""
        return [post["message"] for _, post in self.receiver.posts]

    @property
    def cards_freed(self):
        return self.run("status").json["ledger"]["cards_freed"]

    def pods(self):
        return {pod["metadata"]["name"] for pod in self.api.list("Pod", self.namespace)}

    def in_days(self, days):
        return f"{self.clock.now() + timedelta(days=days):%Y-%m-%d}"


@pytest.fixture
def site(prometheus, control_plane, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Site(prometheus, control_plane, tmp_path, stack, monkeypatch)


def test_the_policy_opts_in_and_caps_snoozes(site):
    site.service("plain")
    site.service("longer", **{AFTER: "30d"})
    site.service("miswritten", **{AFTER: "never"})
    site.service("far", **{UNTIL: site.in_days(9)})
    site.service("past", **{UNTIL: site.in_days(-2)})
    site.service("near", **{UNTIL: site.in_days(6)})
    site.service("ignored", **{"gpu-rightsizer/ignore": "true"})
    site.service("put-off", **{STOP_AT: site.in_days(400)})
    stopped = {"plain", "longer", "miswritten", "far", "past", "put-off"}

    site.receiver.status = 503
    assert site.reconcile().states == dict.fromkeys(stopped, "announced")
    late = site.reconcile(minutes_later=61).outcomes
    assert {(each["phase"], each["code"]) for each in late.values()} == {("waiting", "undelivered")}
    site.receiver.status = 200
    site.reconcile()
    (message,) = site.said
    assert message.count("It will be stopped") == len(stopped) and message.count("too far ahead") == 1
    assert f"{UNTIL}={site.in_days(7)} " in message and "more than 7 days" in message
    assert site.reconcile(minutes_later=30).states == dict.fromkeys(stopped, "waiting")
    assert site.reconcile(minutes_later=31).states == dict.fromkeys(stopped, "done")
    assert site.said[0].count("It was stopped") == len(stopped)
    scales = {
        d["metadata"]["name"]: d["spec"]["replicas"] for d in site.api.list("Deployment", site.namespace)
    }
    assert {name for name, replicas in scales.items() if replicas} == {"near", "ignored"}


def test_a_hubs_servers_are_warned_stopped_told_and_counted_until_they_run_again(site):
    hub, idle = site.with_hub(), {"jupyter-ada", "jupyter-bo--big"}
    site.server(ADA, "jupyter-ada")
    site.server(BO, "jupyter-bo--big", "big-one")
    site.server(BO, "jupyter-bo", active_hours_ago=1)
    site.server("cy", "jupyter-cy")
    forged = {"hub.jupyter.org/username": BO}
    site.api.create(
        manifests.pod(site.namespace, "forged", limits=ONE_GPU, node=site.node, annotations=forged)
    )
    site.scene.pod("forged", cpu=0.01, gpus=[Gpu(util=0)], limits=ONE_GPU)
    site.kubelet.wait_until_ready(5)
    snoozed = site.api.get("Pod", "jupyter-bo--big", site.namespace)
    site.api.patch(snoozed, {"metadata": {"annotations": {UNTIL: site.in_days(300)}}})

    kept = {"jupyter-bo": "in-use", "forged": "unknown-to-hub"}
    assert site.reconcile().states == dict.fromkeys([*idle, "jupyter-cy"], "announced") | kept
    (warning,) = (text for text in site.said if "Pod/jupyter-ada" in text)
    assert f"{hub.url}/hub/home" in warning and "kubectl" not in warning and "recommend" not in warning
    report = DocumentStore(site.folder / "store").latest(Report)
    plan = make_plan(report, "performance", load_catalog(), accept=["stop-idle"])
    assert {each.name for each in plan.idle} == {*idle, "jupyter-cy"}
    hub.set_activity("cy", site.clock.now() + timedelta(minutes=30))
    assert site.reconcile(yes=False, minutes_later=61).states["jupyter-ada"] == "proposed"
    assert len(site.pods()) == 5

    assert site.reconcile().states == dict.fromkeys(idle, "done") | kept | {"jupyter-cy": "in-use"}
    assert site.pods() == {"jupyter-bo", "jupyter-cy", "forged"}
    assert hub.servers(BO)["big-one"]["stopped"] and hub.servers(BO)[""]["ready"]
    told = [text for text in site.said if "It was stopped" in text]
    assert len(told) == 2 and all("press Start" in text for text in told)

    site.reconcile(minutes_later=5)
    assert not site.said and site.cards_freed == 2
    access = ["-n", site.namespace, "--kubeconfig", str(site.api.kubeconfig)]
    with contextlib.redirect_stderr(hint := io.StringIO()):
        assert main(["undo", "jupyter-ada", *access]) == 1 and "on its hub" in hint.getvalue()
    site.start(ADA, "jupyter-ada")
    site.reconcile(minutes_later=5)
    assert site.cards_freed == 1
    hub.stop(ADA)
    site.api.wait_for(lambda: "jupyter-ada" not in site.pods())
    site.reconcile(minutes_later=5)
    assert site.cards_freed == 1  # that stop was her own
    assert not any(
        hub.token_file.read_bytes().strip() in path.read_bytes()
        for path in site.folder.glob("store/**/*.json")
    )


def test_no_stop_while_the_hub_refuses_and_a_slow_one_is_seen_by_a_later_pass(site):
    hub = site.with_hub()
    site.server(ADA, "jupyter-ada")
    pod, token = site.kubelet.wait_until_ready(1)[0], hub.token_file.read_text()
    site.reconcile()
    site.clock.skip(61 * 60)
    for wrong in ("wrong-token", *map(hub.token_without, ("admin:server_state", "delete:servers"))):
        hub.token_file.write_text(wrong)
        result = site.reconcile()
        assert (
            result.states == {"jupyter-ada": "hub-unavailable"} and wrong not in result.stdout + result.stderr
        )
    assert hub.servers(ADA)[""]["ready"]

    hub.token_file.write_text(token)
    site.api.patch(pod, {"metadata": {"finalizers": ["example.org/slow"]}})
    for _ in range(2):
        assert site.reconcile(minutes_later=11).states == {"jupyter-ada": "verifying"} and not site.said
    site.api.patch(pod, {"metadata": {"finalizers": None}})
    site.api.wait_for(lambda: not site.pods())
    assert site.reconcile(minutes_later=5).states == {"jupyter-ada": "done"}
    assert len(site.said) == 1 and "It was stopped" in site.said[0] and ADA.split("@")[0] in site.said[0]
    assert site.cards_freed == 1


def test_each_queued_run_of_a_pool_is_stopped_told_counted_and_requeued(site):
    api, namespace, owners = site.api, site.namespace, {"sweep-x7k2p": "ada", "sweep-b4n9q": "bo"}
    site.stack.callback(
        api.delete, api.create(queues.holder("ClusterQueue", namespace, {"any": {"nvidia.com/gpu": 2}}))
    )
    api.create(queues.local_queue(namespace, namespace))
    site.stack.enter_context(Kueue(api, namespace))
    for name, owner in owners.items():
        marks = {"labels": {QUEUE: namespace}, "annotations": {"gpu-rightsizer/owner": owner}}
        api.create(manifests.job(namespace, name, suspend=True, limits=ONE_GPU, node=site.node, **marks))
    for pod in site.kubelet.wait_until_ready(2):
        job = [("Job", pod["metadata"]["ownerReferences"][0]["name"])]
        site.scene.pod(pod["metadata"]["name"], owners=job, cpu=0.01, gpus=[Gpu(util=0)])

    assert site.reconcile().states == dict.fromkeys(owners, "announced")
    site.reconcile(minutes_later=61)
    said = site.said
    api.wait_for(lambda: not site.pods())
    site.reconcile(minutes_later=5)
    said += site.said
    assert len(said) == 2 and site.cards_freed == 2
    for name, owner in owners.items():
        assert any(
            f"For {owner}," in text and f"jobs.batch/{name} gpu-rightsizer/requeue" in text for text in said
        )

    api.patch(
        api.get("Job", "sweep-x7k2p", namespace),
        {"metadata": {"annotations": {"gpu-rightsizer/requeue": "true"}}},
    )
    assert ("undo", "done") in {(each["action"], each["phase"]) for each in site.reconcile().json["outcomes"]}
    site.kubelet.wait_until_ready(1)
    site.reconcile(minutes_later=5)
    assert site.cards_freed == 1
