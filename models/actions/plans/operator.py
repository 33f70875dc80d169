"""The GPU operator's side: a ConfigMap of our own with every layout, and the ClusterPolicy that names it.

The ConfigMap is named after its content. An edit would take a minute or more to reach a running MIG manager,
which would fail on a layout it did not know yet; a new name restarts it with the new file.
"""

import copy
import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import yaml

from models.actions.steps import Announce, Create, Delete, Phase, Step, Subject, Write, journalled
from models.actions.view import View, require_names
from models.devices.nvidia import (
    CLUSTER_POLICIES_PATH,
    CONFIG_LABEL,
    MIG_MANAGER_SELECTOR,
    OPERATOR_NAMESPACES,
)
from models.errors import RightsizerError
from models.kube.gitops import managed_by
from models.kube.objects import is_ready, is_terminating
from models.quantities import MIB
from models.refusals import Code, Refusal
from models.resize.edits import prune
from models.resize.journal import UNPARTITIONED, PolicyRecord, read_journal
from models.values import Json, dig, put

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
    def config_maps(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/configmaps"

    @property
    def named(self) -> str | None:
        return dig(self.policy, *_NAME) or None

    def seen_in(self, view: View) -> "Operator":
        return Operator(view.find(self.path) or self.policy, self.namespace)

    def layouts(self, view: View) -> Layouts:
        """Reads the layouts that the MIG manager knows now, and those that each node has of its own."""
        nodes, present = view.nodes or (), view.find(f"{self.config_maps}/{self.named or _STOCK}")
        if present is None and self.named not in (None, _STOCK):
            raise RightsizerError(
                f"The ClusterPolicy names the ConfigMap {self.named}, which is not in {self.namespace}.",
                "Its layouts would be lost. Check --operator-namespace.",
            )
        layouts = _layouts_in(present)
        missing = [node for node in nodes if node.labels.get(CONFIG_LABEL, UNPARTITIONED) not in layouts]
        generated: Layouts = {}
        for node in (node for node in missing if CONFIG_LABEL in node.labels):
            # Newer operators make one ConfigMap for each node, where a name holds that node's cards only.
            name = node.labels[CONFIG_LABEL]
            own = _layouts_in(view.find(f"{self.config_maps}/{node.name}-mig-config")).get(name, [])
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


def find_operator(view: View, namespace: str | None) -> Operator:
    if (policies := view.try_list(CLUSTER_POLICIES_PATH)) is None:
        cause = "This account may not list the GPU operator's ClusterPolicies (403)."
        raise RightsizerError(cause, "Ask an admin; docs/repartitioning.md lists the permissions.")
    if len(policies) != 1:
        raise RightsizerError(
            f"Layouts are set through the GPU operator's ClusterPolicy; found {len(policies)} of them.",
            "Without the operator, give the plan's mig_parted_config to nvidia-mig-parted yourself.",
        )
    policy = policies[0]
    namespace = namespace or dig(policy, "status", "namespace") or _namespace_of(view, policy)
    require_names(namespace)
    return Operator(policy, namespace)


def _namespace_of(view: View, policy: Json) -> str:
    for pod in view.try_list("/api/v1/pods", labelSelector=MIG_MANAGER_SELECTOR) or ():
        return str(pod["metadata"]["namespace"])
    for name in OPERATOR_NAMESPACES:
        maps = view.core("configmaps", name) or ()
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

    def missing(self, view: View) -> Refusal | None:
        """Holds a node back until the ClusterPolicy names this ConfigMap."""
        if self.operator.seen_in(view).named == self.name:
            return None
        return Refusal(Code.CANNOT_REPARTITION, "The GPU operator does not have the plan's layouts yet.")

    def is_mounted_on(self, view: View, node: str) -> bool:
        """Tells whether the node's manager has the ConfigMap. An older manager must not see the label."""
        path, where = f"/api/v1/namespaces/{self.operator.namespace}/pods", f"spec.nodeName={node}"
        return all(
            is_ready(pod)
            and not is_terminating(pod)
            and self.name
            in (dig(volume, "configMap", "name") for volume in dig(pod, "spec", "volumes") or ())
            for pod in view.try_list(path, labelSelector=MIG_MANAGER_SELECTOR, fieldSelector=where) or ()
        )


@dataclass(frozen=True)
class InstallLayouts:
    """The task of giving the operator a plan's layouts. It restarts every manager, so it is not done idly."""

    installation: Installation
    first_drain: Callable[[View], Step | None]
    """Finds the step with which a node could begin, if it had the layouts."""
    required: bool = False

    @property
    def subject(self) -> Subject:
        return Subject.of("layouts", self.installation.operator.policy)

    def decide(self, view: View) -> Step:
        installation, name = self.installation, self.installation.name
        operator = installation.operator.seen_in(view)
        policy, named = operator.policy, operator.named
        if named == name:
            return Step.unchanged(self.subject, f"It names the ConfigMap {name}.")
        if named != installation.operator.named:
            raise Refusal(Code.CONFLICT, f"It now names the ConfigMap {named}.", "Run the command again.")
        if dig(policy, "spec", "migManager", "enabled") is False:
            raise Refusal(
                Code.CANNOT_REPARTITION,
                "Its MIG manager is turned off.",
                "Set spec.migManager.enabled to true.",
            )
        tool = managed_by(policy)
        if tool and tool != "Helm":  # Helm is how it is usually installed, and reverts only on an upgrade
            cause = f"{tool} manages it, and would put back a ConfigMap that lacks the new layouts."
            view.refuse(Refusal(Code.GITOPS, cause, "Add the plan's mig_parted_config to that one, in Git."))
        unneeded = Refusal(Code.NOTHING_TO_DO, "No node can be repartitioned now.")
        if (drain := self.first_drain(view)) is None:
            return Step.refusing(self.subject, unneeded).held(unneeded)
        journal, after = read_journal(policy), copy.deepcopy(policy)
        absent = sum(dig(policy, *_NAME[:length]) is None for length in range(1, len(_NAME)))
        record = journal.policy if str(named).startswith(PREFIX) else None
        record = record or PolicyRecord(original=dig(policy, *_NAME), new_blocks=absent)
        record = record.model_copy(update={"added": tuple(sorted({*record.added, *installation.added}))})
        put(after, _NAME, name)
        metadata = {"name": name, "namespace": operator.namespace, "labels": _OURS}
        config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True}
        return Step(
            self.subject,
            Phase.DONE,
            f"It names the ConfigMap {name}.",
            [
                Create(operator.config_maps, config_map | {"data": {_KEY: installation.text}}),
                journalled(operator.path, policy, journal.updated(policy=record), after),
                Announce(policy, "LayoutsAdded", f"It names the ConfigMap {name}.", view.now),
            ],
            diff=[
                f"+   ConfigMap {operator.namespace}/{name} ({len(installation.layouts)} layouts)",
                *_renaming(named, name),
            ],
            notes=[f"Set migManager.config.name={name} in the GPU operator's Helm values."]
            if tool == "Helm"
            else [],
            checks=[*drain.writes, *drain.checks],
            held_by=drain.held_by,
        )


@dataclass(frozen=True)
class RemoveLayouts:
    """The task of naming the first ConfigMap again, and deleting ours."""

    operator: Operator
    required: bool = True

    @property
    def subject(self) -> Subject:
        return Subject.of("undo", self.operator.policy)

    def decide(self, view: View) -> Step:
        operator = self.operator.seen_in(view)
        journal, after, held_by = read_journal(operator.policy), copy.deepcopy(operator.policy), None
        if (record := journal.policy) and re.fullmatch(f"{PREFIX}[0-9a-f]+", operator.named or ""):
            put(after, _NAME, record.original)
            prune(after, _NAME[:-1], record.new_blocks)
            if users := [
                node.name for node in view.nodes or () if node.labels.get(CONFIG_LABEL) in record.added
            ]:
                cause = f"The layouts of {', '.join(users[:5])} are only in our ConfigMap."
                held_by = Refusal(Code.CANNOT_REPARTITION, cause, "Undo those first.")
        named = dig(after, *_NAME) or None
        selector = ",".join(f"{key}={value}" for key, value in _OURS.items())
        ours = (
            found["metadata"]["name"]
            for found in view.try_list(operator.config_maps, labelSelector=selector) or ()
        )
        unused = [name for name in ours if name != named and name.startswith(PREFIX)]
        if not (record or unused):
            return Step.unchanged(self.subject, "Nothing to undo.")
        writes: list[Write] = [
            journalled(operator.path, operator.policy, journal.updated(policy=None), after)
        ]
        return Step(
            self.subject,
            Phase.DONE,
            "Restored.",
            [*writes, *(Delete(f"{operator.config_maps}/{name}") for name in unused)],
            diff=[
                *_renaming(operator.named, named),
                *(f"-   ConfigMap {operator.namespace}/{name}" for name in unused),
            ],
            held_by=held_by,
        )


def _renaming(before: str | None, after: str | None) -> Sequence[str]:
    signed = (("-", before), ("+", after)) if before != after else ()
    return [f"{sign}   {'.'.join(_NAME)}: {name or '(unset)'}" for sign, name in signed]
