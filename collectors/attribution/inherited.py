"""Sizes that an owner shares with its ServingRuntime or TrainingRuntime, which are merged key by key."""

from collections.abc import Iterator

from collectors.attribution.cluster_view import ClusterView
from models.devices.nvidia import is_gpu_resource
from models.findings import Finding, FindingCode
from models.kube.kinds import ContainerRef, Ref
from models.sizes import Size
from models.values import dig


def merged_size(own: Size, pod: Size) -> Size:
    """The owner's values, and its newest pod's for those that it leaves to a runtime."""
    inherited = {name: value for name, value in pod if getattr(own, name) is None}
    for request, limit in (
        ("cpu_request_cores", "cpu_limit_cores"),
        ("memory_request_bytes", "memory_limit_bytes"),
    ):
        if getattr(own, limit) is not None and getattr(pod, request) == getattr(pod, limit):
            inherited.pop(request, None)  # the API server copied it from the limit
    return own.model_copy(update=inherited)


def gpu_in_runtime_too(owner: Ref, template: ContainerRef | None, view: ClusterView) -> Iterator[Finding]:
    """Keeps a GPU that both state. The pods show it once, yet the runtime's would stay beside a new slice."""
    kind, document = view.kinds.get(owner[0]), view.inventory.objects.get(owner)
    if kind is None or kind.runtimes is None or template is None or template.size().gpu is None:
        return
    names = (dig(document, *path.split(".")) for path in kind.runtimes.names)
    name = str(next(filter(None, names), ""))
    if _asks_for_gpu(dig(view.inventory.runtimes.get((owner[0], name)), "spec")):
        yield Finding(
            code=FindingCode.NOT_CHECKED,
            message=f"Its runtime, {name}, asks for a GPU too, and the two are merged, so a slice would be "
            "asked for beside the card. To get advice on the GPU, use a runtime that states none.",
            keeps=("gpu",),
        )


def _asks_for_gpu(spec: object) -> bool:
    """Whether any `limits` or `requests` block inside it has a GPU."""
    blocks = [spec]
    while blocks:
        if isinstance(block := blocks.pop(), list):
            blocks += block
        elif isinstance(block, dict):
            amounts = (block[side] for side in ("limits", "requests") if isinstance(block.get(side), dict))
            if any(is_gpu_resource(name) for stated in amounts for name in stated):
                return True
            blocks += block.values()
    return False
