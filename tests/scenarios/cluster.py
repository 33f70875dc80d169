"""A namespace on both real servers, with objects and metrics that agree.

scene = Scene(prometheus, control_plane, hours=48)
scene.deployment("web", requests={"cpu": "4"}, cpu=0.5, gpus=[Gpu(util=5, fb_mib=3000)])
report = scene.report(recommend)
report["web"]["cost"]["gpu"]
"""

import datetime
import secrets
import time

from tests.scenarios import manifests
from tests.scenarios.telemetry import Telemetry

PHASE_SECONDS = 420
ONE_GPU = {"nvidia.com/gpu": 1}
_OF_MANIFESTS = ("annotations", "args", "env", "pod_spec", "spec")


class Scene:
    def __init__(self, prometheus, control_plane=None, namespace=None, **telemetry):
        self.prometheus, self.api = prometheus, control_plane
        self.namespace = namespace or f"test-{secrets.token_hex(4)}"
        # Always at one place on the 15-minute grid, so that no result depends on when the test runs.
        recent = (time.time() - PHASE_SECONDS) // 900 * 900 + PHASE_SECONDS
        self.telemetry = Telemetry(**telemetry | {"end": telemetry.get("end") or recent})
        self.ago = self.telemetry.ago
        self._written = False
        if control_plane:
            control_plane.create_namespace(self.namespace)

    def rfc3339(self, **ago):
        return datetime.datetime.fromtimestamp(self.ago(**ago), datetime.UTC).isoformat()

    def pod(self, name, container="app", **details):
        """Metrics alone, as of a pod that is gone. See `Telemetry.pod`."""
        self.telemetry.pod(self.namespace, name, container, **details)

    def deployment(self, name, replicas=1, container="app", **details):
        """A Deployment, and the history of that many pods of an earlier ReplicaSet."""
        fields = {key: details.pop(key) for key in _OF_MANIFESTS if key in details}
        if details.get("gpus") and not any("/" in key for key in details.get("limits", {})):
            details["limits"] = details.get("limits", {}) | {"nvidia.com/gpu": len(details["gpus"])}
        fields |= {key: details[key] for key in ("requests", "limits", "image") if key in details}
        for index in range(replicas):
            self.replica(name, index, container, **details)
        if self.api:
            return self.api.create(
                manifests.deployment(self.namespace, name, replicas, container=container, **fields)
            )
        return None

    def replica(self, deployment, index, container="app", **details):
        owners = [("ReplicaSet", f"{deployment}-7d9f8b6c5"), ("Deployment", deployment)]
        self.pod(f"{deployment}-7d9f8b6c5-x{index:04d}", container, owners=owners, **details)

    def write(self):
        if not self._written:
            self.prometheus.write(self.telemetry)
            self._written = True

    def arguments(self, url=None, account=None):
        """Writes the metrics if that is still to do, and gives the flags that read this scene."""
        self.write()
        account = account or self.api
        return [
            *("-n", self.namespace, "--prometheus-url", url or self.prometheus.url),
            *("--end", self.telemetry.end_rfc3339),
            *(("--kubeconfig", account.kubeconfig) if account else ()),
        ]

    def report(self, recommend, *more, url=None, account=None, **options):
        result = recommend(*self.arguments(url, account), "-o", "json", *more, **options)
        assert result.code == 0, result.stderr
        return Entries(result.json)


class Entries:
    """A JSON report. `entries["web"]`, `entries["torch", "Worker"]` and `entries["nb", "proxy"]` find one."""

    def __init__(self, report):
        self.report = report
        self.all = report["recommendations"]
        self.names = sorted({entry["name"] for entry in self.all})

    def __getitem__(self, key):
        name, *more = key if isinstance(key, tuple) else (key,)
        found = [
            entry
            for entry in self.all
            if entry["name"] == name and set(more) <= {entry["role"], entry["container"], entry["kind"]}
        ]
        assert len(found) == 1, f"{len(found)} entries for {key} among {self.names}"
        return found[0]


def codes(entry):
    """Of an entry or a whole report."""
    return {finding["code"] for finding in entry["findings"]}


def message(entry, code):
    return " ".join(finding["message"] for finding in entry["findings"] if finding["code"] == code)


def profiles(entry):
    """The cost model's MIG profile and the performance model's; None is a whole card."""
    return tuple(entry[model]["gpu"]["profile"] for model in ("cost", "performance"))


def gpu_kept(entry):
    return entry["current"]["gpu"] == entry["cost"]["gpu"] == entry["performance"]["gpu"] is not None


def advice(entries):
    """What must not depend on how the same usage was labelled, stored or reached."""
    fields = ("current", "cost", "performance", "terms", "confidence")
    return {
        (entry["kind"], entry["name"], entry["role"], entry["container"]): {
            **{field: entry[field] for field in fields},
            "codes": codes(entry),
        }
        for entry in entries.all
    }
