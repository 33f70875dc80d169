"""Alternatives as a report gives them, and the ways in which people spell vLLM's reservation."""

from models.report import Alternative, FieldValue, FlagValue, Recommendation, ScaleToZero
from models.sizes import Gpu, Size

FLAG = "--gpu-memory-utilization"
SECRET = "hunter2"
RETENTION = "autoscaling.knative.dev/scale-to-zero-pod-retention-period"
WHOLE = Gpu(resource="nvidia.com/gpu", count=1)
HALF = Gpu(resource="nvidia.com/mig-3g.20gb", count=1, profile="3g.20gb")
LOWER = Alternative(type="lower-reservation", message="", gpu=HALF, flag=FlagValue(name=FLAG, value="0.9"))

_KEY = f"--api-key={SECRET}"
_FROM_MAP = [{"name": "SHARE", "valueFrom": {"configMapKeyRef": {"name": "llm", "key": "share"}}}]


def _both(make, before=".950"):
    return make(before), make("0.9")


# A container's fields before and after LOWER.
SPELLINGS = {
    "equals": _both(lambda value: {"args": [_KEY, f"{FLAG}={value}"]}),
    "two-words": _both(
        lambda value: {"command": ["vllm", "--gpu_memory_utilization"], "args": [value, _KEY]}
    ),
    "shell": _both(lambda value: {"command": ["sh", "-c", f"vllm serve m {FLAG} '{value}' {_KEY}; exit"]}),
    "variable": _both(lambda value: {"args": [FLAG, "$(SHARE)"], "env": [{"name": "SHARE", "value": value}]}),
    "in-variable": _both(lambda value: {"env": [{"name": "EXTRA", "value": f"{_KEY} {FLAG} {value}"}]}),
    "config-map": _both(lambda value: {"args": [f"{FLAG}={value}"], "env": _FROM_MAP}, "$(SHARE)"),
    "twice": ({"args": [f"{FLAG}=0.5", FLAG, "0.95"]}, {"args": [f"{FLAG}=0.9", FLAG, "0.9"]}),
    "absent": ({"args": [_KEY]}, {"args": [_KEY, f"{FLAG}=0.9"]}),
    "no-args": ({"command": ["vllm", _KEY]}, {"command": ["vllm", _KEY], "args": [f"{FLAG}=0.9"]}),
    "absent-in-shell": _both(
        lambda value: {
            "command": ["bash", "-lc"],
            "args": [
                f"python -m vllm.entrypoints.openai.api_server{value and f' {FLAG}={value}'} {_KEY} &\nwait"
            ],
        },
        "",
    ),
}


def fewer(count):
    return Alternative(type="fewer-gpus", message="", gpu=WHOLE.model_copy(update={"count": count}))


def sleep(by, name="llm"):
    if by == "keda":
        where = {"api_version": "keda.sh/v1alpha1", "kind": "ScaledObject", "name": f"{name}-scaler"}
        values = {("spec", "minReplicaCount"): 0, ("spec", "cooldownPeriod"): 1800}
    else:
        where = {"api_version": "serving.kserve.io/v1beta1", "kind": "InferenceService", "name": name}
        values = {
            ("spec", "predictor", "minReplicas"): 0,
            ("spec", "predictor", "annotations", RETENTION): "30m",
        }
    fields = [FieldValue(path=path, value=value) for path, value in values.items()]
    how = ScaleToZero(by=by, values=fields, after_seconds=1800, gpu_hours_saved=20, cold_starts=2, **where)
    return Alternative(type="scale-to-zero", message="", scale_to_zero=how)


def offered(*alternatives, gpu=WHOLE, **fields):
    """An entry whose only advice is these alternatives."""
    names = {
        "namespace": "ml0",
        "kind": "Deployment",
        "name": "llm",
        "container": "app",
        "confidence": "high",
    }
    sizes = dict.fromkeys(("current", "cost", "performance"), Size(gpu=gpu))
    return Recommendation(alternatives=alternatives, **names | sizes | fields)
