"""A stand-in for Kueue's controller, for batch Jobs.

    kueue = Kueue(control_plane)
    kueue.poll()                # or `with Kueue(control_plane):` for a thread

It makes a Workload for each Job with a queue's label, and admits the oldest that fit a flavor's nominal
quota. It suspends a Job whose Workload is not admitted or is deactivated, so create Jobs with `suspend=True`,
as Kueue's webhook would. It knows no cohorts or preemption, and adds no flavor's labels to a pod.
"""

from collections import Counter

from models.kube.objects import is_finished
from models.kube.pod_resources import pod_requests, read_amount
from tests.scenarios import manifests
from tests.servers.api_client import ApiError
from tests.servers.pollers import Poller

QUEUE, JOB_UID = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/job-uid"


class Kueue(Poller):
    def __init__(self, api, namespace=None, every_seconds=0.15):
        super().__init__(every_seconds)
        self._api, self._namespace = api, namespace

    def workload_of(self, job):
        metadata = job["metadata"]
        found = self._api.list(
            "Workload", metadata["namespace"], labelSelector=f"{JOB_UID}={metadata['uid']}"
        )
        return next(iter(found), None)

    def poll(self):
        try:
            self._reconcile()
        except ApiError as error:
            if error.status not in (404, 409):  # it went or changed since it was listed
                raise

    def _reconcile(self):
        jobs = self._api.list("Job", self._namespace, labelSelector=QUEUE)
        jobs.sort(key=lambda job: job["metadata"]["creationTimestamp"])
        pairs = [(job, self.workload_of(job) or self._make_workload(job)) for job in jobs]
        used = Counter()
        for job, workload in sorted(pairs, key=lambda pair: not _admission(pair[1])):
            admission, active = _admission(workload), workload["spec"].get("active", True)
            if is_finished(job):
                self._set(workload, admission, Finished="Succeeded")
                continue
            if not active:
                admission = None
                self._set(workload, None, Evicted="Deactivated")
            elif admission := admission or self._admit(job, used):
                self._set(workload, admission, QuotaReserved="QuotaReserved", Admitted="Admitted")
                flavors = admission["podSetAssignments"][0]["flavors"]
                wanted = _wanted(job)
                used.update({(admission["clusterQueue"], flavors[key], key): wanted[key] for key in flavors})
            else:
                self._set(workload, None)
            if job["spec"].get("suspend", False) != (admission is None):
                self._api.patch(job, {"spec": {"suspend": admission is None}})

    def _make_workload(self, job):
        metadata, template = job["metadata"], {"spec": job["spec"]["template"]["spec"]}
        pod_set = {"name": "main", "count": job["spec"].get("parallelism", 1), "template": template}
        spec = {"active": True, "queueName": metadata["labels"][QUEUE], "podSets": [pod_set]}
        name, labels = f"job-{metadata['name']}-{metadata['uid'][-5:]}", {JOB_UID: metadata["uid"]}
        return self._api.create(
            manifests.custom("Workload", metadata["namespace"], name, spec, labels=labels, owner=job)
        )

    def _admit(self, job, used):
        """Gives the job a flavor for each resource that its ClusterQueue covers, or None if one is short."""
        local = self._api.find("LocalQueue", job["metadata"]["labels"][QUEUE], job["metadata"]["namespace"])
        if not (queue := local and self._api.find("ClusterQueue", local["spec"]["clusterQueue"])):
            return None
        name, wanted, flavors = queue["metadata"]["name"], _wanted(job), {}

        def fits(flavor):
            quotas = {each["name"]: str(each["nominalQuota"]) for each in flavor["resources"]}
            return all(
                used[name, flavor["name"], key] + wanted[key] <= read_amount(key, quota)
                for key, quota in quotas.items()
            )

        for group in queue["spec"]["resourceGroups"]:
            if (flavor := next(filter(fits, group["flavors"]), None)) is None:
                return None
            flavors |= {key: flavor["name"] for key in group["coveredResources"] if wanted[key]}
        if any("/" in key and key not in flavors for key in +wanted):
            return None
        return {"clusterQueue": name, "podSetAssignments": [{"name": "main", "flavors": flavors}]}

    def _set(self, workload, admission, **reasons):
        """Writes the admission and the conditions that are true, unless it has them."""
        held = {each["type"]: each["reason"] for each in workload.get("status", {}).get("conditions") or ()}
        if (_admission(workload), held) != (admission, reasons):
            since = {"lastTransitionTime": workload["metadata"]["creationTimestamp"]}
            conditions = [
                {"type": name, "status": "True", "reason": reason, "message": "", **since}
                for name, reason in reasons.items()
            ]
            self._api.patch_status(workload, {"admission": admission, "conditions": conditions})


def _admission(workload):
    return workload.get("status", {}).get("admission")


def _wanted(job):
    count = job["spec"].get("parallelism", 1)
    return Counter({key: amount * count for key, amount in pod_requests(job["spec"]["template"]).items()})
