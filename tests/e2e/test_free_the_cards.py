"""The story of docs/freeing-cards.md: the product's commands free the busy cluster's cards, and undo it all.

The test plays only what surrounds the product: kubelets, operators, Kueue, Argo CD, the MIG manager, and the
people who opt in and submit work. With `pytest -s` it prints each command and its output.
"""

import re
import shlex
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.docs.guides import steps_of
from tests.recommender.applying.rig import Ran
from tests.scenarios import manifests
from tests.scenarios.busy_cluster import GPU_QUOTAS, WHOLE, BusyCluster
from tests.servers import mig_manager
from tests.servers.api_client import ApiError
from tests.servers.control_plane import ControlPlane
from tests.servers.kubelet import READY, SUCCEEDED, Kubelet
from tests.servers.pollers import Poller
from tests.servers.receivers import Receiver

GUIDE = Path(__file__).parents[2] / "docs" / "freeing-cards.md"
AT_WORK = (
    *("finetune", "one-card-unused", "pretrain"),
    *("nb-busy-0", "nb-busy-1", "nb-light-0", "nb-light-1", "nb-light-2"),
)
IDLE = ("nb-idle-0", "nb-idle-1", "nb-idle-2", "ray")
CHANGED = ("classifier", "ranker", "summarizer", "a100-3", "gpus", "batch", "cluster-policy")
CHANGED_FOR_VLLM = ("chat-4b", "chat-8b", "draft", "h100-2")
REPORT = "recommend -A -o json > report.json"
PLAN = "recommend plan --report report.json --accept stop-idle,lower-reservation,scale-to-zero"
SWEEP = {"labelSelector": "kueue.x-k8s.io/queue-name"}
HELM_VALUES = re.search(r"cat > example-values.yaml <<'EOF'\n(.*?)EOF", GUIDE.read_text(), re.DOTALL)[1]
WITHOUT_WAITING = {"reclaim": ("--grace", "1s"), "apply": ("--settle", "0")}


class Operators(Poller):
    """Plays the operators of Kubeflow, Ray and KServe all along, since a command waits to see them act."""

    def __init__(self, cluster):
        super().__init__(every_seconds=0.5)
        self._cluster, self._one_at_a_time = cluster, threading.Lock()

    def poll(self):
        with self._one_at_a_time:
            self._cluster.play_operators()


class Story:
    """An operator's shell on the busy cluster, and the others who act on that cluster."""

    def __init__(self, cluster, kubelet, operators, recommend):
        self.cluster, self.api, self._kubelet, self._recommend = cluster, cluster.api, kubelet, recommend
        self.transcript, self.folder, self._operators = [], recommend.cwd, operators

    def run(self, line, **env):
        """Runs a command line, which may end in `> FILE`. It must succeed.

        A command that acts gets `-o json` too, and then says on stderr what it otherwise says on stdout. It
        also gets the flags that spare the test its waits.
        """
        command, _, file = line.partition(" > ")
        words = shlex.split(command)[1:]
        words += WITHOUT_WAITING.get(words[0], ())
        as_json = ("-o", "json") if words[0] in ("apply", "reclaim", "undo") else ()
        servers = {"KUBECONFIG": self.api.kubeconfig, "PROMETHEUS_URL": self.cluster.prometheus.url}
        result = Ran(*self._recommend(*words, *as_json, env=servers | env))
        if file:
            (self.folder / file).write_text(result.stdout)
        shown = result.stderr + ("" if file or as_json else result.stdout)
        print(f"$ {line}\n{shown}")
        assert result.code == 0, shown
        self.transcript.append((line, shown))
        return result

    def cards_in_use(self):
        """Once the operators have acted, and every pod that they and the controllers want is running."""
        self._operators.poll()
        self.api.wait_for(self._is_settled, "every rollout to finish and every pod to run")
        cards = self.cluster.cards_in_use()
        print(f"# {cards} cards in use\n")
        return cards

    def _is_settled(self):
        for deployment in self.api.list("Deployment"):
            status, replicas = deployment["status"], deployment["spec"]["replicas"]
            counts = {status.get(count) for count in ("replicas", "updatedReplicas", "readyReplicas")}
            if counts != {replicas} or status["observedGeneration"] != deployment["metadata"]["generation"]:
                return False
        pods = self.api.list("Pod")  # the product counts a pod's card until that pod has gone
        return not any(
            pod["status"]["phase"] == "Pending" or "deletionTimestamp" in pod["metadata"] for pod in pods
        )

    def sync_embedder(self, values):
        """As Argo CD would, for a chart that copies `resources` from its values. Helm drops nulls."""
        resources = {
            side: {name: str(amount) for name, amount in amounts.items() if amount is not None}
            for side, amounts in yaml.safe_load(values)["resources"].items()
        }
        edit = {"op": "replace", "path": "/spec/template/spec/containers/0/resources", "value": resources}
        self.api.patch(self.cluster.owners["embedder"], [edit])

    def let_sweep_end(self, runs=4):
        ending = {pod["metadata"]["uid"] for pod in self._kubelet.wait_until_ready(runs, "research", **SWEEP)}
        self._kubelet.fate = lambda pod: SUCCEEDED if pod["metadata"]["uid"] in ending else READY
        self._kubelet.wait_until_ready(0, "research", **SWEEP)

    def run_next_of_sweep(self, manifest, runs=4):
        """As Kueue would, admits the runs only within the quota."""
        job = yaml.safe_load(manifest)
        (group,) = self.api.get("ClusterQueue", "batch")["spec"]["resourceGroups"]
        quota = {entry["name"]: entry["nominalQuota"] for entry in group["flavors"][0]["resources"]}
        for name, count in job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"].items():
            if name.startswith("nvidia.com/"):
                assert name in group["coveredResources"] and runs * int(count) <= int(quota[name])
        for _ in range(runs):
            self.api.create(job)
        self._kubelet.wait_until_ready(runs, "research", **SWEEP)

    def work(self):
        """Changes if a working notebook or training run is edited, or loses a pod."""
        generations = {
            name: self.api.get(self.cluster.owners[name])["metadata"]["generation"] for name in AT_WORK
        }
        pods = {pod["metadata"]["uid"]: _owner_name(pod) for pod, _ in self.cluster.gpu_pods()}
        return generations, {uid: owner for uid, owner in pods.items() if owner in AT_WORK}

    def state(self):
        """All that the commands may write, and the devices that nodes offer and pods hold."""
        api = self.api
        objects = [api.get(owner) for owner in self.cluster.owners.values()]
        for kind in ("Node", "ResourceQuota", "ClusterQueue", "ClusterPolicy"):
            objects += api.list(kind)
        objects += api.list("ConfigMap", mig_manager.NAMESPACE)
        state = {api.path(document): _written_part(document) for document in objects}
        held = sum((Counter(devices) for _, devices in self.cluster.gpu_pods()), Counter())
        return state | {"offered": self.offered(), "held": held}

    def offered(self):
        return Counter(
            {
                (node["metadata"]["name"], name): int(count)
                for node in self.api.list("Node")
                for name, count in node["status"]["allocatable"].items()
                if name.startswith("nvidia.com/") and int(count)
            }
        )


def names_in(result, phase):
    return {outcome["name"] for outcome in result.json["outcomes"] if outcome["phase"] == phase}


def _owner_name(pod):
    return pod["metadata"]["ownerReferences"][0]["name"]


def _written_part(document):
    metadata = document["metadata"]
    annotations = dict(metadata.get("annotations", {}))
    annotations.pop("deployment.kubernetes.io/revision", None)
    return metadata.get("labels"), annotations, document.get("spec"), document.get("data")


@pytest.fixture
def api():
    """An empty control plane, since each story needs all of the nodes to itself."""
    with ControlPlane() as server:
        yield server


@pytest.fixture
def story(request, api, start_prometheus, recommend):
    """Its parameter, if any, is further arguments for the vLLM servers."""
    api.install_crds()
    mig_manager.install_operator(api)
    with Kubelet(api, every_seconds=0.3) as kubelet:
        cluster = BusyCluster(api, start_prometheus(), vllm_arguments=getattr(request, "param", ()))
        manager = mig_manager.MigManager(api, every_seconds=1)
        with manager, Operators(cluster) as operators:
            yield Story(cluster, kubelet, operators, recommend)
    assert not manager.harms


def test_the_commands_of_the_guide_free_8_of_33_cards_and_undo_puts_them_back(story):
    before, work = story.state(), story.work()
    assert story.cards_in_use() == 33 and len(work[1]) == 10

    look_and_plan(story)
    assert story.state() == before
    stop_what_is_idle(story, REPORT)
    assert story.cards_in_use() == 28
    assert repartition_and_move(story) == {*CHANGED}
    assert story.cards_in_use() == 27
    require_the_same_count(story, freed=6)
    move_what_is_in_git(story, REPORT)
    assert story.cards_in_use() == 25
    shown = story.run("recommend apply --plan plan.json --yes").stderr
    assert "Cards freed: 8 of" in shown and "Still to move: 3 of" in shown  # these have no JSON field
    assert story.work() == work
    require_closed_quotas(story)

    undo_everything(story)
    assert story.cards_in_use() == 33
    assert story.state() == before and story.work() == work

    require_the_guide_to_show(story.transcript)


@pytest.mark.parametrize(
    ("story", "changed", "freed"),
    [((), CHANGED, 12), (("--max-model-len", "8192"), (*CHANGED, *CHANGED_FOR_VLLM), 13)],
    ids=["as it is", "with --max-model-len"],
    indirect=["story"],
)
def test_more_cards_come_free_where_runs_may_take_60_percent_longer(story, changed, freed):
    work, report = story.work(), REPORT.replace("-A", "-A --max-slowdown 60%")
    story.run(report)
    story.run(f"{PLAN} -o json > plan.json")
    stop_what_is_idle(story, report)
    assert repartition_and_move(story) == {*changed}
    move_what_is_in_git(story, report)
    move_the_next_runs(story)
    assert story.cards_in_use() == 33 - freed and story.work() == work


def require_the_guide_to_show(transcript):
    """The guide has these commands, and only output that they gave. It may wrap lines, or cut at `...`."""

    def plain(text):
        return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d", "TIME", " ".join(text.split()))

    steps = steps_of("freeing-cards", ["console"])
    in_the_guide = [step for step in steps if step.command.startswith("recommend ")]
    assert [command for command, _ in in_the_guide] == [command for command, _ in transcript]
    for (command, quoted), (_, shown) in zip(in_the_guide, transcript, strict=True):
        for part in re.split(r"\n|\.\.\.", quoted):
            assert plain(part) in plain(shown), command


def look_and_plan(story):
    story.run(REPORT)
    story.run("recommend -A -o summary")
    story.run(PLAN)
    plan = story.run(f"{PLAN} -o json > plan.json").json
    assert [plan["gpus_before"], *(plan["gain"][f"by_{who}"] for who in ("engine", "git"))] == [33, 6, 2]
    rehearsed = story.run("recommend apply --plan plan.json --patch-quotas")
    assert rehearsed.states["a100-3"] == "notebook"
    assert "recommend reclaim" in rehearsed.stderr


def stop_what_is_idle(story, report):
    for namespace in ("notebooks", "research"):
        opt_in = {"metadata": {"annotations": {"gpu-rightsizer/stop-idle-after": "24h"}}}
        story.api.patch(f"/api/v1/namespaces/{namespace}", opt_in)
    reclaim = "recommend reclaim --report report.json --store history --yes"
    assert names_in(story.run(reclaim), "announced") == {*IDLE}
    assert story.cards_in_use() == 33
    story.run(report)
    with Receiver() as chat:
        notify = "recommend notify --report report.json --store history --yes"
        story.run(notify, GPU_RIGHTSIZER_NOTIFY_URL=chat.apprise_url)
    time.sleep(2)
    assert names_in(story.run(reclaim), "done") == {*IDLE}


def repartition_and_move(story):
    """Returns the names of all that changed."""
    applied = story.run("recommend apply --plan plan.json --patch-quotas --yes")
    assert "requests take up to 8x as long" in applied.stderr
    require_closed_quotas(story)
    return names_in(applied, "done")


def move_what_is_in_git(story, report):
    (story.folder / "example-values.yaml").write_text(HELM_VALUES)
    story.run(report)
    said = story.run(
        "recommend patch --report report.json -f example-values.yaml -i --like embedder --at resources"
    )
    story.sync_embedder((story.folder / "example-values.yaml").read_text())
    assert "cannot run today" not in said.stdout + said.stderr


def move_the_next_runs(story):
    (story.folder / "sweep.yaml").write_text(yaml.safe_dump(story.cluster.sweep_manifest(None)))
    said = story.run("recommend patch --report report.json -f sweep.yaml -i --like sweep")
    story.let_sweep_end()
    story.run_next_of_sweep((story.folder / "sweep.yaml").read_text())
    assert "cannot run today" not in said.stdout + said.stderr


def require_the_same_count(story, freed):
    """The ledger has the stops, the moves, the sleeping server and the cards that were partitioned."""
    story.run("recommend -A --store history -o json > report.json")
    status = story.run("recommend status --store history -o json").json
    assert (status["cards_in_use"], status["ledger"]["cards_freed"]) == (33 - freed, freed)


def require_closed_quotas(story):
    """Each tenant has a limit on every device on offer, no higher than before, and the server enforces it."""
    resources = {name for _, name in story.offered()}
    assert len(resources) > 1
    for namespace, cards in GPU_QUOTAS.items():
        hard = story.api.get("ResourceQuota", "gpus", namespace)["status"]["hard"]
        assert all(int(hard[f"requests.{name}"]) <= cards for name in resources)
        assert int(hard[f"requests.{WHOLE}"]) == cards
    for name in resources:
        with pytest.raises(ApiError, match="exceeded quota"):
            story.api.create(manifests.pod("interns", "greedy", limits={name: 1}))


def undo_everything(story):
    """What went through Git goes back through Git, first, so that the slices are empty."""
    story.sync_embedder(HELM_VALUES)
    assert names_in(story.run("recommend undo --plan --yes"), "done") == {*CHANGED}
    notebooks = story.run("recommend undo -n notebooks nb-idle-0 nb-idle-1 nb-idle-2 --yes")
    ray = story.run("recommend undo -n research ray --yes")
    assert notebooks.states | ray.states == dict.fromkeys(IDLE, "done")
