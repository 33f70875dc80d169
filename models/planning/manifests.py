"""The files that a plan comes with: the MIG manager's configuration, hardware profiles and Kueue flavors."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from models.devices.nvidia import PRODUCT_LABEL, WHOLE_GPU, mig_resource, node_selector, product_for
from models.kube.gpu_quotas import GpuQuotas
from models.plan import WHOLE, Card, NodePlan, devices_of
from models.planning.hosts import GpuNode
from models.quantities import GIB
from models.values import Json, dig

_ALL_DISABLED = "    - devices: all\n      mig-enabled: false\n"
_DEFAULT_CORES, _DEFAULT_GIB = 2, 8  # an arbitrary start, within the slice's share of its node


def describe_cards(cards: Sequence[Card], strategy: str | None) -> tuple[str, str]:
    """Returns the name and the text of one node's layout.

    The manager acts only when a node's label changes, so the name is a digest of the text.
    """
    if not any(card.profiles for card in cards):  # the operator has this one already
        return "all-disabled", _ALL_DISABLED
    indexes = defaultdict(list)
    for card in cards:
        indexes[json.dumps(card.profiles, sort_keys=True)].append(card.index)
    text = ""
    for profiles, devices in indexes.items():
        text += f"    - devices: {'all' if strategy == 'single' else devices}\n"
        if profiles == "{}":
            text += "      mig-enabled: false\n"
        else:
            text += f"      mig-enabled: true\n      mig-devices: {profiles}\n"
    return f"rightsizer-{hashlib.sha256(text.encode()).hexdigest()[:10]}", text


def config_file(layouts: Iterable[tuple[str, str]]) -> str:
    """Writes the file. It always has `all-disabled`, the label that the operator gives a new node."""
    entries = {"all-disabled": _ALL_DISABLED, **dict(layouts)}
    return "version: v1\nmig-configs:\n" + "".join(f"  {name}:\n{text}" for name, text in entries.items())


def new_slices(hosts: Sequence[GpuNode], nodes: Sequence[NodePlan]) -> list[tuple[GpuNode, str]]:
    """Lists each profile that is new to a sort of card, with one node that will offer it."""

    def sort_of(host: GpuNode, profile: str) -> tuple[str, ...]:
        return product_for(host.node.product, None), host.strategy, profile

    pairs = list(zip(hosts, nodes, strict=True))
    known = {sort_of(host, profile) for host, node in pairs for profile in devices_of(node.gpus_before)}
    new = {
        sort_of(host, profile): (host, profile)
        for host, node in reversed(pairs)
        for profile in (devices_of(node.gpus) if node.changed else ())
        if profile != WHOLE and sort_of(host, profile) not in known
    }
    return [new[key] for key in sorted(new)]


def hardware_profile(host: GpuNode, profile: str) -> Json:
    """Builds a HardwareProfile for Open Data Hub or OpenShift AI, with no namespace, as theirs differ."""
    single, product = host.strategy == "single", product_for(host.node.product, None)
    assert host.model is not None  # only cards of the catalogue are repartitioned
    known = host.model.profile(profile)
    share = host.model.card_share(known) / len(host.cards)
    cores = max(int(host.node.cpu_cores * share), 1) if host.node.cpu_cores else _DEFAULT_CORES
    gib = max(int(host.node.memory_bytes / GIB * share), 1) if host.node.memory_bytes else _DEFAULT_GIB
    tolerations = [
        {"key": taint["key"], "operator": "Exists", "effect": taint["effect"]}
        for taint in host.node.taints
        if taint.get("key") == WHOLE_GPU  # any other taint keeps people off the node on purpose
    ]
    node = {"nodeSelector": node_selector(host.node.labels, profile if single else None)}
    memory = f", with {known.usable_mib:,} MiB of GPU memory" if known else ""
    return {
        "apiVersion": "infrastructure.opendatahub.io/v1",
        "kind": "HardwareProfile",
        "metadata": {
            "name": object_name(product, "mig", profile, "single" if single else ""),
            "annotations": {
                "opendatahub.io/display-name": f"{host.model_name} MIG {profile}",
                "opendatahub.io/description": f"One {profile} slice of {host.model_name}{memory}.",
                "opendatahub.io/disabled": "false",
            },
        },
        "spec": {
            "identifiers": [
                _identifier("CPU", "cpu", 1, min(_DEFAULT_CORES, cores), cores),
                _identifier("Memory", "memory", "1Gi", f"{min(_DEFAULT_GIB, gib)}Gi", f"{gib}Gi"),
                _identifier("Accelerator", WHOLE_GPU if single else mig_resource(profile), 1, 1, 1),
            ],
            "scheduling": {
                "type": "Node",
                "node": node | ({"tolerations": tolerations} if tolerations else {}),
            },
        },
    }


def _identifier(kind: str, resource: str, least: int | str, default: int | str, most: int | str) -> Json:
    return {
        "displayName": "GPU slice" if kind == "Accelerator" else kind,
        "identifier": resource,
        "resourceType": kind,
        "minCount": least,
        "defaultCount": default,
        "maxCount": most,
    }


def new_flavors(quotas: GpuQuotas, slices: Iterable[tuple[GpuNode, str]]) -> Iterator[Json]:
    """Yields a flavor for each `single` node whose new product label drops it out of its present one."""
    flavors = quotas.resource_flavors or ()
    selected = [dig(flavor, "spec", "nodeLabels") or {} for flavor in flavors]
    for host, profile in slices:
        for flavor, labels in zip(flavors, selected, strict=True) if host.strategy == "single" else ():
            new = labels | node_selector(host.node.labels, profile)
            if PRODUCT_LABEL in labels and labels.items() <= host.node.labels.items() and new not in selected:
                metadata = {"name": object_name(flavor["metadata"]["name"], "mig", profile)}
                yield flavor | {"metadata": metadata, "spec": flavor["spec"] | {"nodeLabels": new}}


def object_name(*parts: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", "-".join(parts).lower()).strip("-")
