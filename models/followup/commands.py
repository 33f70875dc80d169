"""The command that takes one change of size back, and the words that go with it."""

import json
import shlex
from collections.abc import Mapping

from models.devices import nvidia
from models.devices.catalog import GpuModel
from models.followup.amounts import differing, gives_less, spelt
from models.kube.kinds import Kind, find_kind
from models.kube.owners import undo_command
from models.kube.placement import QUEUE_LABEL
from models.quantities import format_bytes, format_cores
from models.report import Recommendation
from models.size_changes import WAITS_FOR_A_POD, SizeChange
from models.sizes import Gpu, Resource
from models.values import Json


def restore_command(
    entry: Recommendation,
    change: SizeChange,
    kinds: Mapping[str, Kind],
    card: GpuModel | None,
    *,
    by_apply: bool,
) -> str | None:
    """Returns the command for a change that is still in force, if there is one. It needs no file."""
    if by_apply:
        return undo_command(entry.namespace, entry.kind, entry.name)
    if change.verdict != "regressed" or not (kind := _patchable_kind(entry, kinds)):
        return None
    if not (patch := _earlier_pod_spec(entry, change, card)):
        return None
    for key in ("spec", *reversed(kind.templates[0].path.split("."))):
        patch = {key: patch}
    # The JSON keeps its spaces, so that a terminal can break the line at any of them.
    name = f"{kind.kind.lower()}/{entry.name}"
    return shlex.join(["kubectl", "-n", entry.namespace, "patch", name, "-p", json.dumps(patch)])


def restore_note(change: SizeChange) -> str:
    """Says what its command leaves to do or, where it has none, what to set."""
    if change.waits:
        return WAITS_FOR_A_POD
    if change.restore_command:
        return "" if change.by == "apply" else "If Git manages it, the earlier size must go there too."
    earlier = ", ".join(spelt(change.before, name) for name in _to_restore(change))
    if change.by == "webhook":
        return f"The webhook now leaves its runs as submitted. Where one is still too small, set {earlier}."
    return f"To restore it, set {earlier} in its manifest."


def _to_restore(change: SizeChange) -> list[Resource]:
    return list(change.blamed) or differing(change.before, change.after)


def _patchable_kind(entry: Recommendation, kinds: Mapping[str, Kind]) -> Kind | None:
    """Returns its kind if a patch of the live object can address the container by name.

    A custom resource cannot: there, a patch replaces the whole list of containers.
    """
    kind = find_kind(kinds, entry.kind, entry.api_group)
    if not kind or kind.group not in ("apps", "batch") or kind.live_patch == "never" or entry.pool:
        return None
    reachable = entry.target.in_template if entry.target else entry.placement.replicas != 0
    refused = kind.unmet({"metadata": {"labels": {QUEUE_LABEL: entry.placement.queue}}}, "update")
    return kind if reachable and not refused else None


def _earlier_pod_spec(entry: Recommendation, change: SizeChange, card: GpuModel | None) -> Json | None:
    """Writes the earlier values of what was blamed, with null for a key to remove."""
    before, now = change.before, entry.current
    spec: Json = {}
    requests: Json = {}
    limits: Json = {}
    for name in _to_restore(change):
        if gives_less(before, now, name, card) and not gives_less(now, before, name, card):
            continue  # it has since been given more than it had
        if name == "cpu":
            cores = before.cpu_request_cores, before.cpu_limit_cores
            requests[name], limits[name] = (amount and format_cores(amount) for amount in cores)
        elif name == "memory":
            sizes = before.memory_request_bytes, before.memory_limit_bytes
            requests[name], limits[name] = (amount and format_bytes(amount) for amount in sizes)
        else:
            held = [gpu for gpu in (change.after.gpu, now.gpu) if gpu]
            if not before.gpu or (selector := _selector(entry, before.gpu, held)) is None:
                return None
            spec |= {"nodeSelector": selector} if selector else {}
            removed = dict.fromkeys(gpu.resource for gpu in held)
            requests |= removed  # a GPU needs only its limit
            limits |= removed | {before.gpu.resource: before.gpu.count}
    container = {"name": entry.container, "resources": {"requests": requests, "limits": limits}}
    return spec | {"initContainers" if entry.init else "containers": [container]} if limits else None


def _selector(entry: Recommendation, earlier: Gpu, held: list[Gpu]) -> Json | None:
    """Gives the node labels to set for the earlier GPU, or None if a report cannot say how to ask for it."""
    gpus, labels = [earlier, *held], entry.placement.node_selector
    if any(gpu.share or gpu.is_claim for gpu in gpus):
        return None
    by_node = any(gpu.profile and gpu.resource == nvidia.WHOLE_GPU for gpu in gpus)
    if not by_node or all(gpu.profile == earlier.profile for gpu in gpus):
        return {}
    picking = {key: value for key, value in labels.items() if nvidia.single_profile({key: value})}
    if not picking or earlier.resource != nvidia.WHOLE_GPU:
        return None
    return dict.fromkeys(picking) | nvidia.node_selector(picking, earlier.profile)
