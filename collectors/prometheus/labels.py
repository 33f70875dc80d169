"""A series' labels in the spelling that exporters write. Azure Monitor gives them back in any case."""

import sys
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import chain

from collectors.prometheus import names
from models.kube.kinds import load_kinds

Labels = dict[str, str]

_KNOWN_METRICS = frozenset(chain(*names.ALL))
_METRICS = {name.lower(): name for name in sorted(_KNOWN_METRICS)}
_KEYS = {key.lower(): key for key in ("modelName", "GPU_I_ID", "GPU_I_PROFILE")}
_WORD_LABELS = ("phase", "reason", "restart_policy", "owner_kind", "created_by_kind")
_WORDS = (
    *("Running", "Always", "Completed", "OOMKilled", "Error", "ContainerCannotRun", "StartError"),
    *("CrashLoopBackOff", "RunContainerError", "ImagePullBackOff", "ErrImagePull", "ContainerCreating"),
    *("CreateContainerError", "CreateContainerConfigError", "PodInitializing"),
    *("ReplicaSet", "Node", "ConfigMap"),
)
_PLACEHOLDERS = frozenset({"", "N/A", "[N/A]", "n/a", "[n/a]", "<none>", "<nil>", "<unknown>", "<<<NULL>>>"})


def canonical(labels: Mapping[str, str]) -> Labels:
    """Puts known names and words in their usual case, and drops values such as `N/A`.

    Values are interned, since each pod repeats its own in two dozen series.
    """
    keys, words = _canonical_keys(tuple(labels))
    found = dict(zip(keys, map(sys.intern, labels.values()), strict=True))
    for key in words:
        found[key] = _usual_words().get(found[key].lower(), found[key])
    if (name := found.get("__name__")) and name not in _KNOWN_METRICS:
        found["__name__"] = _METRICS.get(name.lower(), name)
    if _PLACEHOLDERS.isdisjoint(found.values()):
        return found
    # Without its profile, a slice would pass for a whole card.
    return {
        key: value
        for key, value in found.items()
        if value not in _PLACEHOLDERS or (value and key == "GPU_I_PROFILE")
    }


@lru_cache(maxsize=1024)  # series of one metric have the same keys
def _canonical_keys(keys: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the keys in their usual case, and those of them whose values are Kubernetes' own words."""
    usual = tuple(map(canonical_key, keys))
    return usual, tuple(key for key in usual if key in _WORD_LABELS)


def canonical_key(key: str) -> str:
    return key if key in ("UUID", "Hostname") else _KEYS.get(key.lower(), key.lower())


@cache
def _usual_words() -> dict[str, str]:
    return {word.lower(): word for word in (*_WORDS, *(kind.kind for kind in load_kinds().values()))}
