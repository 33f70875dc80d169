"""Adds whole objects to a manifest, in its own format, and keeps every byte that it has."""

from collections.abc import Sequence

from models.values import Json
from recommender.formats import yaml_text
from recommender.patching.trees import Tree, parse

_STEP = "  "


def list_key(kind: object) -> str | None:
    """Returns the key under which a List, or an OpenShift Template, holds its objects."""
    return "items" if str(kind).endswith("List") else "objects" if kind == "Template" else None


def with_objects(text: str, objects: Sequence[Json]) -> str:
    """Adds objects to a manifest as further documents or list items. One JSON object becomes a List."""
    trees = parse(text)
    newline = "\r\n" if "\r\n" in text else "\n"
    root = trees[0]
    as_json = root.flow and (root.kind == "list" or any(key.style == '"' for key in root.children[:1]))
    if len(trees) == 1 and (items := _items(root)):
        start = items.children[0].start if items.flow else text.index("-", items.start)
        indent = " " * (start - text.rfind("\n", 0, start) - 1)
        if items.flow:
            new = "".join(f"{yaml_text.flow(value, as_json, _STEP, indent)},\n{indent}" for value in objects)
        else:
            new = "".join(f"{line}\n{indent}" for line in yaml_text.block(list(objects)))
        return text[:start] + new.replace("\n", newline) + text[start:]
    if len(trees) == 1 and as_json:
        new = "".join(f"{yaml_text.flow(value, True, _STEP)},\n" for value in objects)
        head = '{"apiVersion": "v1", "kind": "List", "items": [\n' + new
        own = text[root.start : root.end]
        return text[: root.start] + head.replace("\n", newline) + own + newline + "]}" + text[root.end :]
    new = "".join("\n".join(["---", *yaml_text.block(value), ""]) for value in objects)
    return text + ("\n" * (not text.endswith(("\n", "\r"))) + new).replace("\n", newline)


def _items(root: Tree) -> Tree | None:
    if root.kind == "map":
        name = list_key(root.value.get("kind"))
        root = next((value for key, value in root.pairs if name and key.value == name), root)
    return root if root.kind == "list" and root.children else None
