"""A synthetic cluster on both real servers that lives through simulated days, with only `reconcile` acting.

    with LivingCluster(folder, monkeypatch) as world:
        world.node("gpu-0")
        world.service("ranker", LIGHT)
        world.notebook("ada", IDLE)
        world.open()
        record = world.reconcile(POLICY)
        world.skip(hours=4)

The product and the kubelet read the simulated clock, which runs ahead of the servers' own. Between passes the
real controllers and scheduler act, and stand-ins play the kubelet, NVIDIA's MIG manager, Kueue and Kubeflow's
notebook controller. Each pod leaves in Prometheus what its workload's `Use` says, on the GPU that it got.
"""

import contextlib
import io
import os
import secrets
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from recommender.applying.writer import Writer
from recommender.cli import acting
from recommender.cli.main import main
from tests.scenarios import manifests
from tests.scenarios.telemetry import GIB, Gpu, Telemetry
from tests.servers import mig_manager
from tests.servers.command import Result
from tests.servers.control_plane import ControlPlane
from tests.servers.jupyterhub import JupyterHub
from tests.servers.kubelet import READY, SUCCEEDED, UNREADY, Kubelet
from tests.servers.kueue import Kueue
from tests.servers.nodes import gpu_node
from tests.servers.prometheus import Prometheus
from tests.servers.receivers import Receiver

WHOLE, CARDS_PER_NODE = "nvidia.com/gpu", 4
NAMESPACES = ("notebooks", "research", "serving", "jhub")
QUEUE = {"kueue.x-k8s.io/queue-name": "main"}
STOPPED = "kubeflow-resource-stopped"
STEP, HOUR, DAY = 300, 3600, 86400
HISTORY_SECONDS = 4 * DAY
_KINDS = ("Notebook", "ResourceFlavor", "ClusterQueue", "LocalQueue", "Workload", "SizeRecommendation")
_SHOWN = ("action", "name", "phase", "code", "message", "waits_for")


@dataclass(frozen=True)
class Use:
    """What a pod does. `util` is in percent of a whole card, by the seconds since the story began."""

    util: Any
    fb_mib: float
    cpu: float = 1
    oom_at: tuple = ()


BUSY = Use(lambda t: 90 + 5 * np.sin(t / 5000), 32000)
LIGHT = Use(lambda t: 5 + np.sin(t / 5000), 3000)
IDLE = Use(lambda t: np.where(t < -2.5 * DAY, 60, 0), 9000, cpu=0.005)
NIGHTLY = Use(lambda t: np.where((t + 3 * HOUR) % (30 * HOUR) < 2 * HOUR, 85, 0), 20000, cpu=0.005)


class Killed(BaseException):
    pass


class LivingCluster:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self._stack = folder, monkeypatch, contextlib.ExitStack()
        # Far enough ahead that no pod of the first day is stamped later than the first pass.
        self.began = self.time = self._written = time.time() // STEP * STEP + HOUR / 2
        self.owners, self.fates, self.hub, self.passes = {}, {}, None, []
        self.uses, self._ends, self._pods, self._notebooks, self._active = {}, {}, {}, [], set()
        self._is_open, self._has_slow_pods, self._writes_left = False, False, None

    def __enter__(self):
        enter = self._stack.enter_context
        self.api, self.prometheus, self.chat = enter(ControlPlane()), enter(Prometheus()), enter(Receiver())
        for kind in _KINDS:
            self.api.install_crd(kind)
        mig_manager.install_operator(self.api)
        self.kubelet, self.kueue = Kubelet(self.api, fate=self._fate, now=self.now), Kueue(self.api)
        self.manager = mig_manager.MigManager(self.api, every_seconds=DAY)
        for name in NAMESPACES:
            self.api.create_namespace(name)
        for name in [
            name for name in os.environ if name.startswith(("KUBE", "GPU_RIGHTSIZER", "PROMETHEUS"))
        ]:
            self._monkeypatch.delenv(name)
        self._monkeypatch.setenv("GPU_RIGHTSIZER_NOTIFY_URL", self.chat.apprise_url)
        self._monkeypatch.chdir(self.folder)
        self._monkeypatch.setattr(acting, "CLOCK", self)
        self._count_writes()
        return self

    def __exit__(self, *error):
        self._stack.close()

    # The clock.

    def now(self):
        return datetime.fromtimestamp(self.time, UTC)

    def sleep(self, seconds):
        raise AssertionError("a pass must never wait")

    @contextlib.contextmanager
    def in_real_time(self):
        """Lets a command wait, as `apply` and `undo` do. The cluster answers while it sleeps."""

        def sleep(seconds):
            self.time += seconds
            self.settle()

        with self._monkeypatch.context() as patch:
            patch.setattr(self, "sleep", sleep)
            yield

    @property
    def hours(self):
        return (self.time - self.began) / HOUR

    # What people make. Before `open`, each lands on the newest node, and has run for days.

    def node(self, name, **options):
        for node in self.api.list("Node"):
            self.api.patch(node, {"spec": {"unschedulable": True}})
        self.api.create(self._node_manifest(name, **options))
        self._wait_for_the_controllers()  # or the scheduler may see the next pod before the cordons

    def _node_manifest(self, name, **options):
        return gpu_node(name, gpus=CARDS_PER_NODE, **options)

    def quota(self, namespace, cards):
        self.api.create_namespace(namespace)
        hard = {"hard": {f"requests.{WHOLE}": str(cards)}}
        quota = self.api.create(manifests.custom("ResourceQuota", namespace, "gpus", hard))
        return self.api.wait_for(lambda: (live := self.api.get(quota))["status"].get("used") and live)

    def disruption_budget(self, name, service, **spec):
        selector = {"selector": {"matchLabels": {"app": service}}}
        budget = self.api.create(manifests.custom("PodDisruptionBudget", "serving", name, selector | spec))
        self.api.wait_for(lambda: self.api.get(budget)["status"].get("observedGeneration"))

    def queue(self, cards):
        amounts = {"cpu": "500", "memory": "4Ti", WHOLE: str(cards)}
        resources = [{"name": name, "nominalQuota": amount} for name, amount in amounts.items()]
        group = {"coveredResources": list(amounts), "flavors": [{"name": "default", "resources": resources}]}
        self.api.create(manifests.custom("ResourceFlavor", None, "default", {}))
        self.api.create(
            manifests.custom(
                "ClusterQueue", None, "batch", {"namespaceSelector": {}, "resourceGroups": [group]}
            )
        )
        self.api.create(manifests.custom("LocalQueue", "research", "main", {"clusterQueue": "batch"}))

    def service(self, name, use, replicas=1, namespace="serving", cards=1, **options):
        self._add(manifests.deployment(namespace, name, replicas, **_sizes(cards) | options), use)

    def statefulset(self, name, use, replicas, **spec):
        self._add(manifests.statefulset("serving", name, replicas, spec, **_sizes(1)), use)
        self.api.wait_for(lambda: self._poll() or len(self.pods_of(name)) == replicas, f"the pods of {name}")

    def starts_slowly(self, name, minutes, never=lambda pod: False):
        """Its later pods take this long to be ready, and those that `never` picks stay unready."""
        ready_at = {pod["metadata"]["uid"]: 0 for pod in self.pods_of(name)}

        def fate(pod):
            is_due = self.time >= ready_at.setdefault(pod["metadata"]["uid"], self.time + minutes * 60)
            return READY if is_due and not never(pod) else UNREADY

        self.fates[name], self._has_slow_pods = fate, True

    def job(self, name, use, cards=1, queued=False, hours=None, **options):
        """With `hours`, its pod succeeds after running for that long."""
        self._ends[name] = hours
        self._add(
            manifests.job(
                "research", name, queued, labels=QUEUE if queued else {}, **_sizes(cards) | options
            ),
            use,
        )

    def notebook(self, name, use, **metadata):
        spec = {"template": manifests.template(container=name, **_sizes(1))}
        self._notebooks.append(name)
        self._add(manifests.custom("Notebook", "notebooks", name, spec, **metadata), use)

    def hub_server(self, user, use, at_the_keyboard=False):
        if self.hub is None:
            self.hub = self._stack.enter_context(JupyterHub(self.api, "jhub", self.folder / "hub"))
        name = f"jupyter-{user}"
        self.uses[name] = use
        self._active |= {user} if at_the_keyboard else set()
        manifest = manifests.pod("jhub", name, container="notebook", **_sizes(1))
        self.owners[name] = self.hub.start(
            user, manifest, active_at=self.now() - timedelta(days=0 if at_the_keyboard else 2.5)
        )
        self.settle()

    def delete(self, name):
        self.api.delete(self.owners.pop(name), propagationPolicy="Background")

    def _add(self, manifest, use):
        name = manifest["metadata"]["name"]
        self.uses[name], self.owners[name] = use, self.api.create(manifest)
        if not self._is_open:
            self.api.wait_for(lambda: self._poll() or self.pods_of(name), f"the pods of {name}")
            self.api.wait_for(lambda: self._poll() or not self.waiting(), f"room for {name}")

    def open(self):
        for node in self.api.list("Node"):
            self.api.patch(node, {"spec": {"unschedulable": None}})
        if self.manager:
            self._stack.enter_context(self.manager)
        self.settle()
        self._is_open, self._written = True, self.began - HISTORY_SECONDS - STEP
        self._scrape()

    # What the product does.

    def reconcile(self, policy, *arguments, yes=True, killed_after=None):
        """Runs one pass, and lets the cluster answer. With `killed_after`, it dies after that many writes."""
        (self.folder / "policy.toml").write_text(policy + (self.hub.settings if self.hub else ""))
        servers = ["--kubeconfig", self.api.kubeconfig, "--prometheus-url", self.prometheus.url]
        words = ["reconcile", "-A", "--store", "store", "--config", "policy.toml", *servers, "-qo", "json"]
        self._writes_left, self.writes = killed_after, []
        result = self.run(*words, *(["--yes"] if yes else []), *arguments)
        self._writes_left = None
        self.settle()
        self.passes.append(result)
        print(self._log_of(result))
        return result

    def run_until(self, is_reached, policy, most=12, **gap):
        """Runs passes, by default four hours apart, and returns the last."""
        for _ in range(most):
            result = self.reconcile(policy)
            if is_reached():
                return result
            self.skip(**gap or {"hours": 4})
        raise AssertionError(outcomes_of(result))

    def _log_of(self, result):
        """What pytest shows of each pass when a test fails."""
        found = result.json["outcomes"] if result.stdout.startswith("{") else ()
        lines = (
            " ".join(str(each[key] or "") for key in _SHOWN) for each in found if each["action"] != "publish"
        )
        return "\n  ".join((f"{self.hours:.1f} h: exit {result.code}. {result.stderr}", *lines))

    def run(self, *words):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                code = main(list(map(str, words)))
            except Killed:
                code = -9
        return Result(code, out.getvalue(), err.getvalue())

    def _count_writes(self):
        send, self.writes = Writer._write, []

        def write(client, method, path, body):
            if not client.dry_run and self._writes_left is not None:
                if self._writes_left == 0:
                    raise Killed
                self._writes_left -= 1
            if not client.dry_run and "/leases/" not in path and not path.endswith("/events"):
                self.writes.append((method, path))
            return send(client, method, path, body)

        self._monkeypatch.setattr(Writer, "_write", write)

    # What the cluster does.

    def skip(self, **duration):
        """Lets time pass. Jobs that are due end then."""
        self.settle()
        self.time += timedelta(**duration).total_seconds()
        for user in self._active:
            self.hub.set_activity(user, self.now())
        self._scrape()
        if self._has_slow_pods or any(self._fate(pod) == SUCCEEDED for pod in self.running()):
            self.settle()

    def settle(self):
        """Plays every stand-in until nothing has changed for a few rounds."""
        seen, quiet = None, 0
        while quiet < 3:
            self._poll()
            self._wait_for_the_controllers()
            objects = (each for kind in ("Pod", "Node", "Deployment", "Job") for each in self.api.list(kind))
            versions = [each["metadata"]["resourceVersion"] for each in objects]
            seen, quiet = versions, quiet + 1 if versions == seen and self._has_caught_up() else 0
        self._note_pods()

    def _wait_for_the_controllers(self):
        """Waits until the real scheduler and controllers each answer a probe, however busy the machine is."""
        name = f"probe-{secrets.token_hex(4)}"  # a name that comes again is not always answered
        pod = manifests.pod("kube-system", name, pod_spec={"nodeSelector": {"probe": name}})
        budget = manifests.custom("PodDisruptionBudget", "kube-system", name, {"minAvailable": 0})
        for probe in list(map(self.api.create, (pod, budget))):
            self.api.wait_for(lambda p=probe: self.api.get(p)["status"].get("conditions"), probe["kind"])
            self.api.delete(probe)

    def _has_caught_up(self):
        """Tells whether the real controllers have seen every change, and the scheduler every pod."""
        for each in self.api.list("Deployment"):
            if each["status"].get("observedGeneration") != each["metadata"]["generation"]:
                return False
        for job in self.api.list("Job"):
            status = job["status"]
            has_ended = status.get("succeeded") or status.get("failed")
            if not has_ended and bool(status.get("active")) == job["spec"]["suspend"]:
                return False
        return all(pod["status"].get("conditions") for pod in self.waiting())

    def _poll(self):
        self.kueue.poll()
        self._play_notebook_controller()
        self.kubelet.poll()
        if self._is_open and self.manager:
            self.manager.poll()

    def _play_notebook_controller(self):
        pods = {pod["metadata"]["name"]: pod for pod in self.api.list("Pod", "notebooks")}
        for notebook in self.api.list("Notebook"):
            name, spec = notebook["metadata"]["name"], notebook["spec"]["template"]["spec"]
            stopped, pod = STOPPED in notebook["metadata"].get("annotations", {}), pods.get(f"{name}-0")
            is_outdated = pod and devices_of(pod) != devices_of({"spec": spec})
            if pod and (stopped or is_outdated):
                self.api.delete(pod, gracePeriodSeconds=0)
            elif not (stopped or pod):
                labels = {"notebook-name": name}
                self.api.create(
                    manifests.custom("Pod", "notebooks", f"{name}-0", spec, labels=labels, owner=notebook)
                )

    def _fate(self, pod):
        name, known = workload_of(pod), self._pods.get(pod["metadata"]["uid"])
        if (
            known
            and (hours := self._ends.get(name))
            and self.time >= max(known["start"], self.began) + hours * HOUR
        ):
            return SUCCEEDED
        return self.fates[name](pod) if name in self.fates else READY

    def _note_pods(self):
        running = {pod["metadata"]["uid"]: pod for pod in self.running()}
        for uid, pod in running.items():
            hours = self._ends.get(workload_of(pod))
            start = self.time + STEP if self._is_open else self.began - (HOUR if hours else HISTORY_SECONDS)
            self._pods.setdefault(uid, {"pod": pod, "start": start, "stop": None})
        for uid, known in self._pods.items():
            if uid not in running and known["stop"] is None:
                known["stop"] = self.time

    def _scrape(self):
        """Writes the samples since the last scrape. Each pod's series are made whole, so counters go on."""
        telemetry = Telemetry(self.time, step=STEP, omit=("pod-level",))
        for known in self._pods.values():
            if known["start"] <= (stop := known["stop"] or self.time) and stop >= self._written:
                self._record(telemetry, known["pod"], known["start"], stop)
        self._add_unheld_cards(telemetry)
        fresh = ((series, series.times > self._written) for series in telemetry)
        self.prometheus.write(
            series._replace(times=series.times[new], values=series.values[new])
            for series, new in fresh
            if new.any()
        )
        self._written = self.time

    def _add_unheld_cards(self, telemetry):
        """Adds the series that name no pod. Without HAMi no test needs any."""

    def _gpus_of(self, telemetry, pod, start, stop):
        metadata, use, gpus = pod["metadata"], self.uses[workload_of(pod)], []
        labels = self.api.get("Node", pod["spec"]["nodeName"])["metadata"]["labels"]
        of_every_card = self._pods[metadata["uid"]].setdefault(
            "slice", labels["nvidia.com/gpu.product"].partition("-MIG-")[2]
        )
        for resource, count in devices_of(pod).items():
            profile = resource.partition("mig-")[2] or of_every_card or None
            share = int(profile[0]) / 7 if profile else 1

            def util(times, share=share):
                return np.minimum(use.util(times - self.began) / share, 100)

            for index in range(count):
                uuid = f"GPU-{metadata['uid']}-{index}"
                gpus.append(Gpu(util=util, fb_mib=use.fb_mib, profile=profile, uuid=uuid, index=index))
        return gpus

    def _record(self, telemetry, pod, start, stop):
        metadata, (container,), name = pod["metadata"], pod["spec"]["containers"], workload_of(pod)
        use, gpus = self.uses[name], self._gpus_of(telemetry, pod, start, stop)
        owners = [(each["kind"], each["name"]) for each in metadata.get("ownerReferences", ())]
        telemetry.pod(
            metadata["namespace"],
            metadata["name"],
            container["name"],
            start=start,
            stop=stop,
            owners=[*owners, *([("Deployment", name)] if dict(owners).get("ReplicaSet") else [])],
            uid=metadata["uid"],
            node=pod["spec"]["nodeName"],
            labels=metadata.get("labels", {}),
            image=container["image"],
            cpu=use.cpu,
            memory=2 * GIB,
            oom_at=[self.began + at for at in use.oom_at],
            gpus=gpus,
            **container["resources"],
        )

    # What a person would count by hand.

    def running(self):
        pods = self.api.list("Pod", fieldSelector="status.phase=Running")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def waiting(self):
        return self.api.list("Pod", fieldSelector="status.phase=Pending")

    def pods_of(self, *names):
        return [pod for pod in self.running() if workload_of(pod) in names]

    def held(self):
        """The devices that each workload's running pods hold, by resource."""
        held = {}
        for pod in self.running():
            held.setdefault(workload_of(pod), Counter()).update(devices_of(pod))
        return held

    def partitioned_cards(self):
        return sum(
            CARDS_PER_NODE - int(node["status"]["allocatable"][WHOLE]) for node in self.api.list("Node")
        )

    def cards_in_use(self):
        return self.partitioned_cards() + sum(devices[WHOLE] for devices in self.held().values())

    def cordoned(self):
        return [
            node["metadata"]["name"] for node in self.api.list("Node") if node["spec"].get("unschedulable")
        ]


def workload_of(pod):
    labels = pod["metadata"].get("labels", {})
    names = (labels.get(key) for key in ("job-name", "notebook-name"))
    is_of_hub = pod["metadata"]["namespace"] == "jhub"
    return pod["metadata"]["name"] if is_of_hub else next(filter(None, names), None) or labels["app"]


def devices_of(pod):
    limits = pod["spec"]["containers"][0]["resources"].get("limits", {})
    return {name: int(count) for name, count in limits.items() if name.startswith("nvidia.com/")}


def outcomes_of(result, *phases, action=None):
    """By name, each outcome's code, or else its phase."""
    return {
        each["name"]: each["code"] or each["phase"]
        for each in result.json["outcomes"]
        if (not phases or each["phase"] in phases)
        and each["action"] == (action or each["action"]) != "publish"
    }


def outcome_named(result, name):
    (outcome,) = (each for each in result.json["outcomes"] if each["name"] == name)
    return outcome


def _sizes(cards):
    return {
        "requests": {"cpu": "4", "memory": "8Gi"},
        "limits": {"memory": "8Gi"} | ({WHOLE: cards} if cards else {}),
    }
