"""Gives one-off runs a common name, so that they build up one history."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile

from collectors.attribution.cluster_view import ClusterView
from collectors.prometheus.kube_state import label_name
from models.kube.fingerprints import Fingerprint, fingerprint_of
from models.kube.job_identity import stems
from models.kube.kinds import BarePods, Ref
from models.kube.owners import Pool
from models.usage.history import PodRecord
from models.values import dig


@dataclass
class _Group:
    members: list[str] = field(default_factory=list)
    selectors: list[dict[str, str]] = field(default_factory=list)  # the grouping labels that its runs have
    is_task: bool = False  # of a tool such as Airflow
    by_command: bool = False

    def pool(self, several_labels: bool) -> Pool:
        return Pool(
            label=next(iter(self.selectors[0])) if self.selectors else None,
            members=tuple(sorted(self.members)),
            selectors=tuple(self.selectors) if several_labels else (),
            by_command=self.by_command,
        )


def pool_runs(
    runs: Mapping[Ref, Mapping[str, str]],
    view: ClusterView,
    by_labels: Sequence[str],
    records: Sequence[PodRecord],
) -> dict[Ref, tuple[str, Pool]]:
    """Returns the entry's name for each top owner that is pooled. `runs` has each top owner's labels."""
    groups: dict[Ref, _Group] = defaultdict(_Group)  # by kind and the entry's name
    unlabelled: dict[str, dict[str, str | None]] = defaultdict(dict)  # by kind: each name, and its task
    for ref, labels in runs.items():
        kind_name, name = ref
        if view.hub_server(ref) or view.server_stop(ref):  # each is warned, stopped and counted by itself
            continue
        kind = view.kinds.get(kind_name)
        one_off = kind is None or kind_name == "Pod" or kind.is_one_run
        if one_off and (
            selector := {key: value for key in by_labels if (value := labels.get(label_name(key)))}
        ):
            group = groups[kind_name, "-".join(selector.values())]
            group.members.append(name)
            if selector not in group.selectors:
                group.selectors.append(selector)
        elif kind and (kind.pooled or kind.is_one_run):
            unlabelled[kind_name][name] = None
        elif (tool := started_by(ref, labels, view)) and tool.lifecycle == "batch":
            unlabelled[kind_name][name] = _task(tool, labels)
    for kind_name, tasks in unlabelled.items():
        for name, stem in _pool_names(tasks).items():
            prefix = dig(view.inventory.objects.get((kind_name, name)), "metadata", "generateName") or ""
            # One entry has one name, so a stem that is also a label's value joins that pool.
            group = groups[kind_name, tasks[name] or prefix.rstrip("-.") or stem]
            group.members.append(name)
            group.is_task |= bool(tasks[name])
    _join_hand_named(groups, view, records)
    return {
        (kind_name, member): (name, pool)
        for (kind_name, name), group in groups.items()
        if group.selectors or group.is_task or len(group.members) > 1
        for pool in [group.pool(several_labels=len(by_labels) > 1)]
        for member in group.members
    }


def _join_hand_named(groups: dict[Ref, _Group], view: ClusterView, records: Sequence[PodRecord]) -> None:
    """Pools the runs whose names begin alike and that share an image and a command."""
    recorded: dict[Ref, list[Fingerprint]] = defaultdict(list)
    for record in records:
        recorded[record.owner] += filter(None, [record.fingerprint])
    alike: dict[tuple[str, str, frozenset[tuple[str, str]]], list[str]] = defaultdict(list)
    for (kind_name, name), group in groups.items():
        # A pool of generated names can take others in, if its own name is their first word.
        if not (group.selectors or group.is_task) and (len(group.members) == 1 or "-" not in name):
            refs = ((kind_name, member) for member in group.members)
            programs = {_program(ref, view, recorded[ref]) for ref in refs} - {frozenset()}
            if len(programs) == 1:
                alike[kind_name, name.partition("-")[0], programs.pop()].append(name)
    for (kind_name, _, _), names in sorted(alike.items(), key=lambda item: (-len(item[1]), min(item[1]))):
        if len(names) > 1:
            members = [member for name in names for member in groups.pop((kind_name, name)).members]
            columns = zip(*(name.split("-") for name in names), strict=False)
            shared = "-".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))
            name = min(names) if (kind_name, shared) in groups else shared
            groups[kind_name, name] = _Group(members, by_command=True)


def _program(ref: Ref, view: ClusterView, recorded: Sequence[Fingerprint]) -> frozenset[tuple[str, str]]:
    """Returns the image and command of each of the run's containers that states one."""
    present = [fingerprint_of(container, view.inventory.objects[ref]) for container in view.containers(ref)]
    return frozenset(
        (found.image, found.command) for found in present or recorded if found.command is not None
    )


def started_by(ref: Ref, labels: Mapping[str, str], view: ClusterView) -> BarePods | None:
    """Finds the tool that started an ownerless pod. By name alone, one that always restarts is no task."""
    tools = kind.bare_pods if (kind := view.kinds.get(ref[0])) else ()
    restarts = dig(view.inventory.objects.get(ref), "spec", "restartPolicy") == "Always"
    labelled = (tool for tool in tools if _task(tool, labels))
    named = (
        tool for tool in tools if tool.name.fullmatch(ref[1]) and not (restarts and tool.lifecycle == "batch")
    )
    return next(chain(labelled, named), None)


def _task(tool: BarePods, labels: Mapping[str, str]) -> str | None:
    """Returns the values of the tool's labels, spelt as in a pod's name, or None if one is missing."""
    values = [labels.get(label_name(key), "") for key in tool.labels]
    return re.sub(r"[^a-z0-9]+", "-", "-".join(values).lower()) if all(values) else None


def _pool_names(tasks: Mapping[str, str | None]) -> dict[str, str]:
    """Returns each name's stem. A pod whose labels are lost takes its siblings' task, if they agree."""
    found = stems(tasks)
    known: dict[str, set[str]] = defaultdict(set)
    for name, task in tasks.items():
        known[found[name]].update([task] if task else ())
    return {name: min(known[stem]) if len(known[stem]) == 1 else stem for name, stem in found.items()}
