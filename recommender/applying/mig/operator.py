"""The GPU operator's side: a ConfigMap of our own with every layout, and the ClusterPolicy that names it.

The ConfigMap is named after its content. An edit would take a minute or more to reach a running MIG manager,
which would fail on a layout it did not know yet; a new name restarts it with the new file.
"""

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import yaml

from collectors.kube.client import ApiError, KubeClient
from models.devices.nvidia import (
    CLUSTER_POLICIES_PATH,
    CONFIG_LABEL,
    MIG_MANAGER_SELECTOR,
    OPERATOR_NAMESPACES,
)
from models.errors import RightsizerError
from models.kube.gitops import managed_by
from models.kube.nodes import Node
from models.kube.objects import is_ready, is_terminating
from models.quantities import MIB
from models.resize.edits import prune
from models.resize.guards import Refusal
from models.resize.records import read_record, write_record
from models.values import Json, dig, put
from recommender.applying.events import record_event
from recommender.applying.mig.states import UNPARTITIONED, PolicyRecord
from recommender.applying.objects import require_names
from recommender.applying.session import Session, StopRun, polls
from recommender.applying.writer import Writer

_LOG = logging.getLogger(__name__)

PREFIX = "gpu-rightsizer-mig-"
_NAME = ("spec", "migManager", "config", "name")
_STOCK, _KEY = "default-mig-parted-config", "config.yaml"
_OURS = {"app.kubernetes.io/managed-by": "gpu-rightsizer", "app.kubernetes.io/component": "mig-layouts"}

Layouts = dict[str, list[Json]]


def parse_layouts(text: str, where: str) -> Layouts:
    fix = "It must be a mig-parted file, with `version: v1` and `mig-configs`."
    if len(text) > MIB:
        raise RightsizerError(f"{where} is over the 1 MiB that a ConfigMap can hold.", fix)
    try:
        layouts = dig(yaml.safe_load(text), "mig-configs")
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise RightsizerError(f"{where} is not valid YAML.", fix) from error
    if not isinstance(layouts, dict) or not all(
        isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
        for entries in layouts.values()
    ):
        raise RightsizerError(f"{where} does not hold MIG layouts.", fix)
    return {str(name): entries for name, entries in layouts.items()}


@dataclass(frozen=True)
class Operator:
    policy: Json
    namespace: str

    @property
    def path(self) -> str:
        return f"{CLUSTER_POLICIES_PATH}/{self.policy['metadata']['name']}"

    @property
    def title(self) -> str:
        return f"ClusterPolicy {self.policy['metadata']['name']}"

    @property
    def config_maps(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/configmaps"

    @property
    def named(self) -> str | None:
        return dig(self.policy, *_NAME) or None

    def layouts(self, client: KubeClient, nodes: Sequence[Node]) -> Layouts:
        """All that the MIG manager knows now, and the stock ones that it would lose with them."""
        present = client.find(f"{self.config_maps}/{self.named or _STOCK}")
        if present is None and self.named not in (None, _STOCK):
            raise RightsizerError(
                f"{self.title} names the ConfigMap {self.named}, which is not in {self.namespace}.",
                "Its layouts would be lost. Check --operator-namespace.",
            )
        layouts = _layouts_in(present)
        missing = [node for node in nodes if node.labels.get(CONFIG_LABEL, UNPARTITIONED) not in layouts]
        generated: Layouts = {}
        for node in (node for node in missing if CONFIG_LABEL in node.labels):
            # Newer operators make one ConfigMap for each node, where a name holds that node's cards only.
            name = node.labels[CONFIG_LABEL]
            own = _layouts_in(client.find(f"{self.config_maps}/{node.name}-mig-config")).get(name, [])
            entries = generated.setdefault(name, [])
            entries += [entry for entry in own if entry not in entries]
        for name, entries in generated.items():
            if len({repr((entry.get("device-filter"), entry.get("devices"))) for entry in entries}) < len(
                entries
            ):
                raise RightsizerError(
                    f"The layout {name} means different things on different nodes.",
                    "One ConfigMap cannot keep both. Name one of your own in the ClusterPolicy first.",
                )
        found = {name: entries for name, entries in generated.items() if entries}
        return {UNPARTITIONED: [{"devices": "all", "mig-enabled": False}]} | found | layouts


def _layouts_in(config_map: Json | None) -> Layouts:
    if config_map is None:
        return {}
    where = f"{_KEY} in the ConfigMap {config_map['metadata']['name']}"
    return parse_layouts(dig(config_map, "data", _KEY) or "", where)


def find_operator(client: KubeClient, namespace: str | None) -> Operator:
    try:
        policies = list(client.list(CLUSTER_POLICIES_PATH))
    except ApiError as error:
        if error.status != 404:
            raise
        policies = []
    if len(policies) != 1:
        raise RightsizerError(
            f"Layouts are set through the GPU operator's ClusterPolicy; found {len(policies)} of them.",
            "Without the operator, give the plan's mig_parted_config to nvidia-mig-parted yourself.",
        )
    policy = policies[0]
    namespace = namespace or dig(policy, "status", "namespace") or _namespace_of(client, policy)
    require_names(namespace)
    return Operator(policy, namespace)


def _namespace_of(client: KubeClient, policy: Json) -> str:
    for pod in client.try_list("/api/v1/pods", labelSelector=MIG_MANAGER_SELECTOR) or ():
        return str(pod["metadata"]["namespace"])
    for name in OPERATOR_NAMESPACES:
        maps = client.try_list(f"/api/v1/namespaces/{name}/configmaps") or ()
        if any(found["metadata"]["name"] in (dig(policy, *_NAME), _STOCK) for found in maps):
            return name
    raise RightsizerError("The GPU operator's namespace was not found.", "Give it with --operator-namespace.")


@dataclass(frozen=True)
class Installation:
    """The ConfigMap that a plan needs."""

    operator: Operator
    layouts: Layouts
    added: tuple[str, ...]

    @classmethod
    def of(cls, operator: Operator, present: Layouts, planned: Layouts, in_use: set[str]) -> "Installation":
        for name in planned.keys() & present.keys() & in_use:
            if planned[name] != present[name] and name != UNPARTITIONED:
                raise RightsizerError(
                    f"The plan's layout {name} is already in use, with another meaning.", "Make a new plan."
                )
        layouts = present | {
            name: entries for name, entries in planned.items() if name not in in_use & present.keys()
        }
        return cls(operator, layouts, tuple(sorted(planned.keys() - present.keys())))

    @cached_property
    def text(self) -> str:
        layouts = dict(sorted(self.layouts.items()))
        return yaml.safe_dump({"version": "v1", "mig-configs": layouts}, sort_keys=False)

    @cached_property
    def name(self) -> str:
        return PREFIX + hashlib.sha256(self.text.encode()).hexdigest()[:10]

    def refuse_policy(self, session: Session) -> None:
        policy = self.operator.policy
        if dig(policy, "spec", "migManager", "enabled") is False:
            raise Refusal("Its MIG manager is turned off.", "Set spec.migManager.enabled to true.")
        tool = managed_by(policy)
        if tool == "Helm":  # how the operator is usually installed, and it reverts only on an upgrade
            _LOG.warning("Set migManager.config.name=%s in the GPU operator's Helm values.", self.name)
        elif tool:
            cause = f"{tool} manages it, and would put back a ConfigMap that lacks the new layouts."
            session.refuse_unless("gitops", cause, "Add the plan's mig_parted_config to that one, in Git.")

    def write(self, client: Writer, at: datetime) -> None:
        operator, name = self.operator, self.name
        metadata = {"name": name, "namespace": operator.namespace, "labels": _OURS}
        config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True}
        client.create(operator.config_maps, config_map | {"data": {_KEY: self.text}})

        def edit(live: Json) -> None:
            named = dig(live, *_NAME)
            if (named or None) not in (operator.named, name):
                raise RightsizerError(f"It now names the ConfigMap {named}.", "Run the command again.")
            record = read_record(live, PolicyRecord) if str(named).startswith(PREFIX) else None
            absent = sum(dig(live, *_NAME[:length]) is None for length in range(1, len(_NAME)))
            record = record or PolicyRecord(original=named, new_blocks=absent)
            write_record(
                live, record.model_copy(update={"added": tuple(sorted({*record.added, *self.added}))})
            )
            put(live, _NAME, name)

        client.update(operator.path, edit)
        if operator.named != name:
            record_event(client, operator.policy, "LayoutsAdded", f"It names the ConfigMap {name}.", at)

    def await_manager(self, session: Session, node: str) -> None:
        """The operator restarts the manager to mount the ConfigMap. The old one must not see the label."""
        path = f"/api/v1/namespaces/{self.operator.namespace}/pods"
        for _ in polls(session.timeout_seconds):
            pods = session.client.try_list(
                path, labelSelector=MIG_MANAGER_SELECTOR, fieldSelector=f"spec.nodeName={node}"
            )
            if all(self._mounted_by(pod) and is_ready(pod) and not is_terminating(pod) for pod in pods or ()):
                return
        raise StopRun(
            f"Its MIG manager did not restart with the ConfigMap {self.name}.",
            f"The node was not touched. See the pods in {self.operator.namespace}, and try again.",
        )

    def _mounted_by(self, pod: Json) -> bool:
        return any(
            dig(volume, "configMap", "name") == self.name for volume in dig(pod, "spec", "volumes") or ()
        )


def uninstall(client: Writer, operator: Operator, nodes: Sequence[Node]) -> list[str]:
    """Names the first ConfigMap again, deletes ours, and says what it did."""
    record = read_record(operator.policy, PolicyRecord)
    ours = re.fullmatch(f"{PREFIX}[0-9a-f]+", operator.named or "") is not None
    if record and ours and (users := [n.name for n in nodes if n.labels.get(CONFIG_LABEL) in record.added]):
        raise Refusal(
            f"The layouts of {', '.join(users[:5])} are only in our ConfigMap.", "Undo those first."
        )

    def edit(live: Json) -> None:
        if record and ours and dig(live, *_NAME) == operator.named:
            put(live, _NAME, record.original)
            prune(live, _NAME[:-1], record.new_blocks)
        write_record(live, None)

    named = dig(client.update(operator.path, edit), *_NAME)
    lines = []
    if named != operator.named and operator.named:
        lines = [f"-   {'.'.join(_NAME)}: {operator.named}", f"+   {'.'.join(_NAME)}: {named or '(unset)'}"]
    selector = ",".join(f"{key}={value}" for key, value in _OURS.items())
    for config_map in tuple(client.list(operator.config_maps, labelSelector=selector)):
        if (name := config_map["metadata"]["name"]) != named and name.startswith(PREFIX):
            client.delete_config_map(operator.namespace, name)
            lines.append(f"-   ConfigMap {operator.namespace}/{name}")
    return lines
