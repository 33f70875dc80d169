"""Tells whether a submission is another run of a job, by its name and what earlier runs had in common."""

import re
from collections import defaultdict
from collections.abc import Iterable

from pydantic import Field

from models.kube.fingerprints import Fingerprint, arguments_of, fingerprint_of, name_digest
from models.kube.kinds import ContainerRef
from models.values import Json, Value

ENOUGH_RUNS = 10
"""The finished runs from which the next one is resized unattended."""

_MOST_NAMED = 3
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


class JobIdentity(Value):
    """Arguments are digests, as in a Fingerprint."""

    shared: dict[str, str] = Field(default_factory=dict)
    """The arguments that every run had."""
    free: tuple[str, ...] = ()
    """The names of those that varied without moving memory use, such as a seed. Any value will do."""
    variants: tuple[Fingerprint, ...] = ()
    """Each image, command and set of the remaining arguments that has run. A submission must be one."""

    @property
    def arguments_seen(self) -> bool:
        return any(variant.arguments is not None for variant in self.variants)

    def difference(self, container: ContainerRef, owner: Json | None) -> str | None:
        """Says why this is another job, or returns None. It names the submission's flags, never a value."""
        submitted = fingerprint_of(container, owner)
        if container.has_pod_template and not submitted.image and submitted.command is None:
            return None  # an overlay, which says nothing of what runs
        variants = [variant for variant in self.variants if variant.image == submitted.image]
        if not self.arguments_seen:  # metrics name the pod's image, which a manifest may leave to a runtime
            variants = variants if submitted.image else list(self.variants)
        if self.variants and not variants:
            return "its image is not that of the earlier runs"
        if not self.arguments_seen:
            return None
        variants = [variant for variant in variants if variant.command == submitted.command]
        changed = min((self._changed(submitted, variant) for variant in variants), key=len, default=None)
        if changed is None:
            return "its command is not that of the earlier runs"
        if not changed:
            return None
        own = dict.fromkeys(argument.name for argument in arguments_of(container, owner))
        if not (names := [name[:60] for name in own if name_digest(name) in changed]):
            return "it lacks an argument or a variable that the earlier runs had"
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return f"it differs from the earlier runs in {', '.join(names[:_MOST_NAMED])}{more}"

    def _changed(self, submitted: Fingerprint, variant: Fingerprint) -> set[str]:
        earlier = self.shared | (variant.arguments or {})
        return {name for name, _ in earlier.items() ^ (submitted.arguments or {}).items()} - set(self.free)


def stems(names: Iterable[str]) -> dict[str, str]:
    """Strips each name's generated suffix. One like a word goes too if half its siblings look generated."""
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
