"""What the names of one job's runs have in common."""

import re
from collections import defaultdict
from collections.abc import Iterable

SUFFIX_CHARACTERS = "bcdfghjklmnpqrstvwxz2456789"
"""Those of the suffixes that Kubernetes generates."""
RANDOM = f"[{SUFFIX_CHARACTERS}]"

_LONG_SUFFIX = re.compile(
    r"(.+?)-(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|20\d\d-?\d\d-?\d\d(?:[-t]\d\d){0,1}[-\d]*z?)"
)
# Digits, hexadecimal, Kubernetes' own alphabet, or letters and digits mixed. Not `resnet50`, `v2` or `70b`.
_GENERATED = re.compile(
    rf"\d+|(?=.*\d)[0-9a-f]{{4,}}|[a-f]{{6,}}|{RANDOM}{{5}}|(?![a-z]+\d{{1,3}}[a-z]?$)(?=.*\d)[a-z0-9]{{5,}}"
)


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
