"""The GPU operator's side: a ConfigMap of our own with every layout, and the ClusterPolicy that names it.

The ConfigMap is named after its content. An edit would take a minute or more to reach a running MIG manager,
which would fail on a layout it did not know yet; a new name restarts it with the new file.
"""

import copy
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import yaml

from models.actions.plans import managers
from models.actions.plans.layouts import Layouts, has_layout, parse_layouts, pci_ids_of
from models.actions.steps import Announce, Create, Delete, Step, Subject, Write, journalled
from models.actions.view import View, require_names
from models.devices.nvidia import (
    CLUSTER_POLICIES_PATH,
    CONFIG_LABEL,
    MIG_MANAGER_SELECTOR,
    OPERATOR_NAMESPACES,
)
from models.errors import RightsizerError
from models.kube.gitops import managed_by
from models.kube.nodes import Node
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.resize.edits import prune
from models.resize.journal import UNPARTITIONED, PolicyRecord, read_journal
from models.values import Json, dig, put

PREFIX = "gpu-rightsizer-mig-"
_NAME = ("spec", "migManager", "config", "name")
_DEFAULT_LAYOUT = ("spec", "migManager", "config", "default")
_STOCK, _KEY = "default-mig-parted-config", "config.yaml"
_OURS = {"app.kubernetes.io/managed-by": "gpu-rightsizer", "app.kubernetes.io/component": "mig-layouts"}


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
        """Reads the layouts that the MIG managers know now."""
        present = view.find(f"{self.config_maps}/{self.named or _STOCK}")
        if present is None and self.named not in (None, _STOCK):
            raise RightsizerError(
                f"The ClusterPolicy names the ConfigMap {self.named}, which is not in {self.namespace}.",
                "Its layouts would be lost. Check --operator-namespace.",
            )
        layouts = {UNPARTITIONED: [{"devices": "all", "mig-enabled": False}]} | _layouts_in(present)
        return layouts if self.named else layouts | self._generated(view, layouts)

    def _generated(self, view: View, stock: Layouts) -> Layouts:
        """Reads the layouts in use that the stock file lacks, or that mean something else in it.

        With no name set, a manager of operator 26.3 or later goes by a file that it makes from its cards.
        """
        labelled: dict[str, list[Node]] = defaultdict(list)
        for node in view.nodes or ():
            if (name := node.labels.get(CONFIG_LABEL, UNPARTITIONED)) != UNPARTITIONED:
                labelled[name].append(node)
        generated: Layouts = {}
        for name, nodes in labelled.items():
            if name in stock and all(
                has_layout(node, stock[name], pci_ids_of(node, view.catalog)) for node in nodes
            ):
                continue
            for node in nodes:
                own = _layouts_in(view.find(f"{self.config_maps}/{node.name}-mig-config"))
                for entry in own.get(name, ()):
                    if entry not in generated.setdefault(name, []):
                        generated[name].append(entry)
        for name, entries in generated.items():
            cards = {repr((entry.get("device-filter"), entry.get("devices"))) for entry in entries}
            if len(cards) < len(entries):
                raise RightsizerError(
                    f"The layout {name} means different things on different nodes.",
                    "One ConfigMap cannot keep both. Name one of your own in the ClusterPolicy first.",
                )
        return generated


def _layouts_in(config_map: Json | None) -> Layouts:
    if config_map is None:
        return {}
    where = f"{_KEY} in the ConfigMap {config_map['metadata']['name']}"
    return parse_layouts(dig(config_map, "data", _KEY) or "", where)


def find_operator(view: View, namespace: str | None) -> Operator:
    if (policies := view.try_list(CLUSTER_POLICIES_PATH)) is None:
        cause = "This account may not list the GPU operator's ClusterPolicies (403)."
        raise RightsizerError(cause, "Ask an admin; docs/reference.md lists the permissions.")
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
        return managers.runs_with(view, self.operator.namespace, self.name, node)

    def last_restart(self, view: View) -> datetime | None:
        return managers.last_restart(view, self.operator.namespace, self.name)

    def require_restart_to_come(self, view: View, node: str) -> None:
        """Raises a Refusal where the node would wait in vain for its manager to get the ConfigMap."""
        operator = self.operator.seen_in(view)
        if managers.restarts_only_on_delete(operator.policy) and not self.is_mounted_on(view, node):
            raise Refusal(
                Code.CANNOT_REPARTITION,
                f"Its MIG manager does not run with the ConfigMap {self.name}, and under the ClusterPolicy's "
                "updateStrategy OnDelete it does not restart by itself.",
                f"Once the ClusterPolicy names that, run `kubectl delete pod -n {operator.namespace} -l "
                f"{MIG_MANAGER_SELECTOR} --field-selector spec.nodeName={node}`, and then this again.",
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
        view.refuse(managers.harm_of_restart(view, installation.layouts))
        journal, after = read_journal(policy), copy.deepcopy(policy)
        absent = sum(dig(policy, *_NAME[:length]) is None for length in range(1, len(_NAME)))
        record = journal.policy if str(named).startswith(PREFIX) else None
        record = record or PolicyRecord(original=dig(policy, *_NAME), new_blocks=absent)
        record = record.model_copy(update={"added": tuple(sorted({*record.added, *installation.added}))})
        put(after, _NAME, name)
        if absent:  # or the schema sets it, and the operator then unslices each node that has no label
            put(after, _DEFAULT_LAYOUT, "")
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
            if record.new_blocks:
                put(after, _DEFAULT_LAYOUT, None)
            prune(after, _NAME[:-1], record.new_blocks)
            if users := [
                node.name for node in view.nodes or () if node.labels.get(CONFIG_LABEL) in record.added
            ]:
                cause = f"The layouts of {', '.join(users[:5])} are only in our ConfigMap."
                held_by = Refusal(Code.CANNOT_REPARTITION, cause, "Undo those first.")
            else:
                held_by = self._harm_of_restart(view, operator, Operator(after, operator.namespace))
        named = dig(after, *_NAME) or None
        selector = ",".join(f"{key}={value}" for key, value in _OURS.items())
        ours = (
            found["metadata"]["name"]
            for found in view.try_list(operator.config_maps, labelSelector=selector) or ()
        )
        unused = [name for name in ours if name != named and name.startswith(PREFIX)]
        notes = []
        if managers.restarts_only_on_delete(operator.policy):  # such a pod could not start after a reboot
            pods = managers.manager_pods(view, operator.namespace)
            mounted = [name for name in unused if any(managers.mounts(pod, name) for pod in pods)]
            unused = [name for name in unused if name not in mounted]
            notes = [
                f"The ConfigMap {name} stays while MIG managers mount it (updateStrategy OnDelete). "
                "Delete their pods, and run this again."
                for name in mounted
            ]
        if not (record or unused):
            return Step.unchanged(self.subject, "Nothing to undo.", notes=notes)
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
            notes=notes,
            held_by=held_by,
        )

    @staticmethod
    def _harm_of_restart(view: View, now: Operator, restored: Operator) -> Refusal | None:
        """Files that the managers make from their cards cannot be read yet. Ours has those in use."""
        ours = _layouts_in(view.find(f"{now.config_maps}/{now.named}"))
        return managers.harm_of_restart(view, ours | (restored.layouts(view) if restored.named else {}))


def _renaming(before: str | None, after: str | None) -> Sequence[str]:
    signed = (("-", before), ("+", after)) if before != after else ()
    return [f"{sign}   {'.'.join(_NAME)}: {name or '(unset)'}" for sign, name in signed]
