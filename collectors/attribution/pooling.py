"""Gives one-off runs a common name, so that they build up one history."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

from collectors.attribution.cluster_view import ClusterView
from collectors.prometheus.kube_state import label_name
from models.kube.kinds import BarePods, Ref
from models.kube.owners import Pool
from models.kube.run_names import stems
from models.values import dig


def pool_runs(
    runs: Mapping[Ref, Mapping[str, str]], view: ClusterView, label: str | None
) -> dict[Ref, tuple[str, Pool]]:
    """The entry's name for each top owner that is pooled. `runs` has each top owner's labels."""
    groups: dict[tuple[str, str, str | None], list[str]] = defaultdict(list)
    unlabelled: dict[str, dict[str, str | None]] = defaultdict(dict)  # by kind: each name, and its task
    for ref, labels in runs.items():
        kind_name, name = ref
        kind = view.kinds.get(kind_name)
        one_off = kind is None or kind_name == "Pod" or kind.is_one_run
        if label and one_off and (value := labels.get(label_name(label))):
            groups[kind_name, value, label].append(name)
        elif kind and kind.pooled:
            unlabelled[kind_name][name] = None
        elif (tool := started_by(ref, labels, view)) and tool.lifecycle == "batch":
            unlabelled[kind_name][name] = _task(tool, labels)
    for kind_name, tasks in unlabelled.items():
        for name, stem in _pool_names(tasks).items():
            prefix = dig(view.inventory.objects.get((kind_name, name)), "metadata", "generateName") or ""
            stem = tasks[name] or prefix.rstrip("-.") or stem
            # One entry has one name, so a stem that is also a label's value joins that pool.
            groups[kind_name, stem, label if (kind_name, stem, label) in groups else None].append(name)
    return {
        (kind_name, member): (name, pool)
        for (kind_name, name, by), members in groups.items()
        if by or len(members) > 1 or unlabelled[kind_name][members[0]]
        for pool in [Pool(label=by, members=tuple(sorted(members)))]
        for member in members
    }


def started_by(ref: Ref, labels: Mapping[str, str], view: ClusterView) -> BarePods | None:
    """The tool that started a pod with no owner. A name alone is no sign of a task that restarts for ever."""
    tools = kind.bare_pods if (kind := view.kinds.get(ref[0])) else ()
    restarts = dig(view.inventory.objects.get(ref), "spec", "restartPolicy") == "Always"
    labelled = (tool for tool in tools if _task(tool, labels))
    named = (
        tool for tool in tools if tool.name.fullmatch(ref[1]) and not (restarts and tool.lifecycle == "batch")
    )
    return next(chain(labelled, named), None)


def _task(tool: BarePods, labels: Mapping[str, str]) -> str | None:
    """The values of the tool's labels, spelt as in a pod's name; None if one is missing."""
    values = [labels.get(label_name(key), "") for key in tool.labels]
    return re.sub(r"[^a-z0-9]+", "-", "-".join(values).lower()) if all(values) else None


def _pool_names(tasks: Mapping[str, str | None]) -> dict[str, str]:
    """Each name's stem. Labels are often lost with a pod, so it takes its siblings' task if they agree."""
    found = stems(tasks)
    known: dict[str, set[str]] = defaultdict(set)
    for name, task in tasks.items():
        known[found[name]].update([task] if task else ())
    return {name: min(known[stem]) if len(known[stem]) == 1 else stem for name, stem in found.items()}
