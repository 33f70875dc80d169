"""Gives one-off runs a common name, so that they build up one history."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from collectors.attribution.owners import RANDOM
from collectors.prometheus.kube_state import label_name
from models.kube.kinds import Kind, Ref
from models.kube.owners import Pool

_LONG_SUFFIX = re.compile(
    r"(.+?)-(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|20\d\d-?\d\d-?\d\d(?:[-t]\d\d){0,1}[-\d]*z?)"
)
# Digits, hexadecimal, Kubernetes' own alphabet, or letters and digits mixed. Not `resnet50`, `v2` or `70b`.
_GENERATED = re.compile(
    rf"\d+|(?=.*\d)[0-9a-f]{{4,}}|[a-f]{{6,}}|{RANDOM}{{5}}|(?![a-z]+\d{{1,3}}[a-z]?$)(?=.*\d)[a-z0-9]{{5,}}"
)


def pool_runs(
    runs: Mapping[Ref, Mapping[str, str]],
    kinds: Mapping[str, Kind],
    label: str | None,
    prefixes: Mapping[Ref, str],
) -> dict[Ref, tuple[str, Pool]]:
    """The entry's name for each top owner that is pooled.

    `runs` has each top owner's labels, and `prefixes` the `generateName` of those that have one.
    """
    groups: dict[tuple[str, str, str | None], list[str]] = defaultdict(list)
    unlabelled: dict[str, list[str]] = defaultdict(list)
    for (kind_name, name), labels in runs.items():
        kind = kinds.get(kind_name)
        one_off = kind is None or kind_name == "Pod" or kind.is_one_run
        if label and one_off and (value := labels.get(label_name(label))):
            groups[kind_name, value, label].append(name)
        elif kind and kind.pooled:
            unlabelled[kind_name].append(name)
    for kind_name, names in unlabelled.items():
        for name, stem in stems(names).items():
            stem = prefixes.get((kind_name, name), "").rstrip("-.") or stem
            # One entry has one name, so a stem that is also a label's value joins that pool.
            groups[kind_name, stem, label if (kind_name, stem, label) in groups else None].append(name)
    return {
        (kind_name, member): (name, pool)
        for (kind_name, name, by), members in groups.items()
        if by or len(members) > 1
        for pool in [Pool(label=by, members=tuple(sorted(members)))]
        for member in members
    }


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
