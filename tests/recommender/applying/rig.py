"""A real control plane with a kubelet, hand-made reports of what is in it, and the commands in process."""

import contextlib
import io
from datetime import UTC, datetime, timedelta

from models.kube.kinds import load_kinds
from models.kube.owners import Target, spec_digest
from models.quantities import GIB
from models.report import Observed, Period, Recommendation, Report
from models.sizes import Gpu
from recommender.applying.writer import Writer
from recommender.cli.main import main
from tests.scenarios import manifests
from tests.servers import nodes
from tests.servers.command import Result

KINDS = load_kinds()
OPT_IN = {"gpu-rightsizer/apply": "true"}
RECORD = "gpu-rightsizer/undo"
WHOLE = {"nvidia.com/gpu": 1}
SLICE = Gpu(resource="nvidia.com/mig-1g.5gb", count=1, profile="1g.5gb")
SMALLER = {"cpu_request_cores": 0.5, "memory_request_bytes": GIB, "memory_limit_bytes": 2 * GIB}


class Killed(BaseException):
    """Stands for SIGKILL: no handler in the product catches it, and nothing more is written."""


class Rig:
    def __init__(self, api, namespace, kubelet, folder, monkeypatch):
        self.api, self.namespace, self.kubelet, self.folder = api, namespace, kubelet, folder
        self.writes = []  # (method, path) of each real write that the server accepted
        self.kill_after = None  # a function of `writes`
        self.before_write = lambda method, path: None
        self._files = 0
        write = Writer._write

        def watched(client, method, path, body):
            if client.dry_run:
                return write(client, method, path, body)
            self.before_write(method, path)
            reply = write(client, method, path, body)
            self.writes.append((method, path))
            if self.kill_after and self.kill_after(self.writes):
                raise Killed
            return reply

        monkeypatch.setattr(Writer, "_write", watched)

    def node(self, name="gpu-0", gpus=2, layout=None, **options):
        labels = {"nvidia.com/mig.config": layout} if layout else {}
        return self.api.create(nodes.gpu_node(name, gpus=gpus, labels=labels, **options))

    def service(self, name="web", maker=manifests.deployment, gpu=None, **options):
        """A workload that asks for 4 cores and 8Gi, once its pods are ready."""
        options.setdefault("requests", {"cpu": "4", "memory": "8Gi"})
        options.setdefault("limits", {"memory": "8Gi"} | (gpu or {}))
        created = self.api.create(maker(self.namespace, name, **options))
        self.kubelet.wait_until_ready(options.get("replicas", 1), self.namespace, labelSelector=f"app={name}")
        self.api.wait_for(lambda: self.steady(created), f"{name} to be steady")
        return self.api.get(created)

    def custom(self, kind, name, spec, **metadata):
        return self.api.create(manifests.custom(kind, self.namespace, name, spec, **metadata))

    def steady(self, workload):
        live = self.api.get(workload)
        status, wanted = live["status"], live["spec"].get("replicas")
        counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")]
        current = status.get("observedGeneration") == live["metadata"]["generation"]
        return current and (wanted is None or counts == [wanted] * 3)

    def pods(self, name="web"):
        pods = self.api.list("Pod", self.namespace, labelSelector=f"app={name}")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def resources(self, workload, index=0):
        live = self.api.get(workload)
        return KINDS[live["kind"]].containers(live)[index].resources

    def is_as(self, before):
        """Whether the spec is as it was, to the letter, with no undo record left."""
        live = self.api.get(before)
        return live["spec"] == before["spec"] and RECORD not in live["metadata"].get("annotations", {})

    def reasons(self):
        events = self.api.list("Event", self.namespace)
        return sorted(
            each["reason"] for each in events if each["source"].get("component") == "gpu-rightsizer"
        )

    def entry(self, workload, index=0, confidence="high", start_seen=True, held=None, **advice):
        """Advice for one container of the live object; SMALLER if none is given."""
        live = self.api.get(workload)
        container, metadata = KINDS[live["kind"]].containers(live)[index], live["metadata"]
        current = container.size().model_copy(update={"gpu": held} if held else {})
        wanted = current.model_copy(update=advice or SMALLER)
        return Recommendation(
            namespace=self.namespace,
            kind=live["kind"],
            name=metadata["name"],
            role=container.role,
            container=container.name,
            confidence=confidence,
            current=current,
            cost=wanted.model_copy(update={"cpu_request_cores": 0.25}),
            performance=wanted,
            observed=Observed(start_seen=start_seen),
            gpu_model="A100-40GB",
            target=target_of(live),
        )

    def report(self, *entries, **fields):
        """Each entry is a Recommendation, or a workload that gets the usual advice."""
        now = datetime.now(UTC)
        entries = [each if isinstance(each, Recommendation) else self.entry(each) for each in entries]
        usual = {"generated_at": now, "window": Period(start=now - timedelta(days=7), end=now)}
        return self.save(Report(recommendations=entries, **usual | fields))

    def save(self, document):
        self._files += 1
        path = self.folder / f"document-{self._files}.json"
        path.write_text(document.model_dump_json())
        return path

    def run(self, *arguments, account=None):
        words = [*map(str, arguments), "--kubeconfig", str((account or self.api).kubeconfig)]
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                code = main(words)
            except Killed:
                code = -9
        return Result(code, out.getvalue(), err.getvalue())

    def apply(self, report, *arguments, **options):
        patience = ["--settle", "0", "--wait-timeout", "60"]
        return self.run("apply", "--report", report, *patience, *arguments, **options)

    def undo(self, *arguments, **options):
        return self.run("undo", "-n", self.namespace, "--wait-timeout", "60", *arguments, **options)

    def with_kills(self, command):
        """Kills the command after each write and runs it again, until it ends by itself."""
        self.kill_after = lambda writes: True
        for _ in range(60):
            if (result := command()).code != -9:
                self.kill_after = None
                return result
        raise AssertionError(f"it never finishes: {self.writes[-8:]}")


def target_of(live):
    metadata = live["metadata"]
    return Target(
        api_version=live["apiVersion"],
        uid=metadata["uid"],
        generation=metadata.get("generation"),
        spec_digest=spec_digest(live),
    )


def ok(result):
    assert result.code == 0, result.stdout + result.stderr
    return result


def fails(result, *phrases):
    assert result.code == 1, result.stdout + result.stderr
    assert "unexpected" not in result.stderr
    for phrase in phrases:
        assert phrase in result.stderr, result.stdout + result.stderr
    return result


def shrunk(pod):
    return pod["spec"]["containers"][0]["resources"].get("requests", {}).get("cpu") == "500m"
