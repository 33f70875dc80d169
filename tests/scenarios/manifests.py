"""Small manifests that a real API server accepts.

Each maker takes the keywords of `template`:

    deployment("ml0", "web", replicas=2, requests={"cpu": "2"}, limits={"nvidia.com/gpu": 1})
    job("ml0", "train", suspend=True, labels={"kueue.x-k8s.io/queue-name": "main"})
    pod("ml0", "nb-0", owner=created_statefulset, node="gpu-0", containers=[container("a"), container("b")])
    custom("PyTorchJob", "ml0", "ddp", {"pytorchReplicaSpecs": {"Master": {"template": template()}}})

`labels` go on the object and on its pods; `annotations` and `owner` on the object only. An `owner` is
an object that the server returned: the garbage collector deletes whatever names an owner that is not there.
"""

from tests.servers.kinds import API_VERSIONS

IMAGE = "example.invalid/app:1"


def container(name="app", image=IMAGE, requests=None, limits=None, **fields):
    """`fields` are further container fields, such as `args` or `env`."""
    amounts = {"requests": requests, "limits": limits}
    resources = {side: {key: str(n) for key, n in given.items()} for side, given in amounts.items() if given}
    return {"name": name, "image": image, "resources": resources, **fields}


_container = container


def template(container="app", containers=None, labels=None, node=None, pod_spec=None, **fields):
    """A pod template with one container, named `container` and made from `fields`, or with `containers`.

    `node` binds the pod without the scheduler. `pod_spec` adds fields, such as `initContainers`.
    """
    spec = {"containers": containers or [_container(container, **fields)]}
    spec |= ({"nodeName": node} if node else {}) | (pod_spec or {})
    return {"metadata": {"labels": labels or {}}, "spec": spec}


def custom(kind, namespace, name, spec=None, *, api_version=None, status=None, **metadata):
    """Any kind. `namespace` is None for a cluster-scoped one; `metadata` is labels, annotations or owner."""
    owner = metadata.pop("owner", None)
    metadata |= {"name": name, "namespace": namespace, "ownerReferences": owner and [owner_reference(owner)]}
    manifest = {
        "apiVersion": api_version or API_VERSIONS[kind],
        "kind": kind,
        "metadata": {key: value for key, value in metadata.items() if value},
        "spec": spec,
        "status": status,
    }
    return {key: value for key, value in manifest.items() if value is not None}


def owner_reference(owner):
    return {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": True,
    }


def pod(namespace, name, **options):
    metadata, pods = _split(options)
    return custom("Pod", namespace, name, pods["spec"], **metadata)


def deployment(namespace, name, replicas=1, spec=None, **options):
    """`spec` adds fields to the workload's spec, such as `strategy`. Pods are labelled `app=<name>`."""
    return _selecting("Deployment", namespace, name, {"replicas": replicas} | (spec or {}), options)


def statefulset(namespace, name, replicas=1, spec=None, **options):
    spec = {"replicas": replicas, "serviceName": name} | (spec or {})
    return _selecting("StatefulSet", namespace, name, spec, options)


def daemonset(namespace, name, spec=None, **options):
    return _selecting("DaemonSet", namespace, name, spec or {}, options)


def job(namespace, name, suspend=False, spec=None, **options):
    metadata, pods = _split(options)
    pods["spec"].setdefault("restartPolicy", "Never")
    return custom("Job", namespace, name, {"suspend": suspend, "template": pods} | (spec or {}), **metadata)


def cronjob(namespace, name, schedule="0 0 29 2 *", spec=None, **options):
    """The default schedule is 29 February, so that no run starts during a test."""
    metadata, pods = _split(options)
    pods["spec"].setdefault("restartPolicy", "Never")
    spec = {"schedule": schedule, "jobTemplate": {"spec": {"template": pods}}} | (spec or {})
    return custom("CronJob", namespace, name, spec, **metadata)


def _selecting(kind, namespace, name, spec, options):
    options["labels"] = {"app": name} | options.get("labels", {})
    metadata, pods = _split(options)
    selector = {"matchLabels": dict(options["labels"])}
    return custom(kind, namespace, name, {"selector": selector, "template": pods} | spec, **metadata)


def _split(options):
    metadata = {key: options.pop(key, None) for key in ("annotations", "owner", "status")}
    return metadata | {"labels": dict(options.get("labels") or {})}, template(**options)
