"""The same changes as a Kustomize component, for a base that is not the user's to edit.

JSON Patch, since a strategic merge replaces whole lists in a custom resource.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from models.kube.kinds import Path
from models.values import Json, dig
from recommender.formats import yaml_text

_HEAD = "apiVersion: kustomize.config.k8s.io/v1alpha1\nkind: Component\n"
_WHY_REPLACED = (
    "# These change nothing. They fail the build if an object is not found, as under a namePrefix, where a\n"
    "# patch would do nothing in silence."
)
_WHY_GENERATED = (
    "# A component cannot hold an object inline. So each new ResourceClaimTemplate starts as an empty\n"
    "# ConfigMap, which a patch below turns into the template."
)


def component(
    objects: Iterable[tuple[Json, Json]], created: Iterable[Json] = (), everything: Iterable[Json] = ()
) -> str:
    """Writes the component from each object before and after. Every one of them must have a name.

    An overlay sets its `namespace:` only after its components have run. So a namespace is named only where
    `everything` that was read has the same name in another.
    """
    names = Counter((document["kind"], dig(document, "metadata", "name")) for document in everything)
    required: list[Json] = []
    new = list({str(document["metadata"]): document for document in created}.values())
    blanks = [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": document["metadata"]} for document in new]
    lines = []
    for before, after in (*objects, *zip(blanks, new, strict=True)):
        # Kustomize reads the name and the namespace as patterns.
        target = {
            "group": str(before.get("apiVersion") or "").rpartition("/")[0],
            "kind": str(before["kind"]),
        }
        ambiguous = names[before["kind"], dig(before, "metadata", "name")] > 1 or before in blanks
        for key in ("name", "namespace") if ambiguous else ("name",):
            target[key] = str(dig(before, "metadata", key) or "")
        if before not in blanks:
            required.append(_required({key: value for key, value in target.items() if value}))
        target |= {key: re.sub(r"([^\w-])", r"\\\1", target.get(key, "")) for key in ("name", "namespace")}
        lines += yaml_text.block([{"target": {key: value for key, value in target.items() if value}}])
        if before["kind"] != after["kind"]:
            lines.append("  options: {allowKindChange: true}")
        operations = [f"    - {yaml_text.flow(operation)}" for operation in _operations(before, after, ())]
        lines += ["  patch: |-", *operations]
    generators = [document["metadata"] | {"options": {"disableNameSuffixHash": True}} for document in new]
    generated = [_WHY_GENERATED, *yaml_text.block({"configMapGenerator": generators})] if new else []
    replacements = [f"- {yaml_text.flow(check)}" for check in required]
    checks = [_WHY_REPLACED, "replacements:", *replacements] if required else []
    return _HEAD + "\n".join([*generated, "patches:" if lines else "patches: []", *lines, *checks]) + "\n"


def _required(selector: Json) -> Json:
    """Copies an object's name onto itself, which is an error if there is no such object."""
    return {"source": selector, "targets": [{"select": selector, "fieldPaths": ["metadata.name"]}]}


def _operations(before: Any, after: Any, path: Path) -> Iterator[Json]:
    if isinstance(before, dict) and isinstance(after, dict):
        yield from ({"op": "remove", "path": _pointer(*path, key)} for key in before if key not in after)
        for key, value in after.items():
            if before.get(key) != value:
                yield from _operations(before.get(key), value, (*path, key))
    elif isinstance(before, list) and isinstance(after, list):
        for index, (old, new) in enumerate(zip(before, after, strict=False)):
            if old != new and isinstance(old, str):  # an argument; `add` would put a second one before it
                yield {"op": "test", "path": _pointer(*path, index), "value": str(old)}
                yield {"op": "replace", "path": _pointer(*path, index), "value": new}
            elif old != new:
                # The build fails, and does not resize a neighbour, if the base reorders its list.
                for key in ("name", "groupName"):
                    if name := dig(old, key):
                        yield {"op": "test", "path": _pointer(*path, index, key), "value": name}
                yield from _operations(old, new, (*path, index))
        yield from ({"op": "add", "path": _pointer(*path, "-"), "value": new} for new in after[len(before) :])
    else:
        yield {"op": "add", "path": _pointer(*path), "value": after}


def _pointer(*path: str | int) -> str:
    return "".join("/" + str(part).replace("~", "~0").replace("/", "~1") for part in path)
