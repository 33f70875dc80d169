"""Gives one-off runs a common name, so that they build up one history."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain

from collectors.attribution.cluster_view import ClusterView
from collectors.attribution.owners import RANDOM
from collectors.prometheus.kube_state import label_name
from models.kube.kinds import BarePods, Ref
from models.kube.owners import Pool
from models.values import dig

_LONG_SUFFIX = re.compile(
    r"(.+?)-(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|20\d\d-?\d\d-?\d\d(?:[-t]\d\d){0,1}[-\d]*z?)"
)
# Digits, hexadecimal, Kubernetes' own alphabet, or letters and digits mixed. Not `resnet50`, `v2` or `70b`.
_GENERATED = re.compile(
    rf"\d+|(?=.*\d)[0-9a-f]{{4,}}|[a-f]{{6,}}|{RANDOM}{{5}}|(?![a-z]+\d{{1,3}}[a-z]?$)(?=.*\d)[a-z0-9]{{5,}}"
)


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


def stems(names: Iterable[str]) -> dict[str, str]:
    """Each name without its generated suffix. A random suffix can look like a word, so its siblings vote."""
    found: dict[str, str] = {}
    siblings: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name in names:
        stem, _, suffix = name.rpartition("-")
        if long := _LONG_SUFFIX.fullmatch(name):
            found[name] = long[1]
        elif stem:
            siblings[stem, len(suffix)].append(suffix)
        else:
            found[name] = name
    for (stem, _), suffixes in siblings.items():
        generated = {suffix for suffix in suffixes if _GENERATED.fullmatch(suffix)}
        for suffix in suffixes:
            believed = suffix in generated or (len(generated) > 1 and 2 * len(generated) >= len(suffixes))
            found[f"{stem}-{suffix}"] = stem if believed else f"{stem}-{suffix}"
    return found
