"""Whether the API server would store what a write means. A schema or another's webhook may alter it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from models.actions.steps import Patch
from models.kube.pod_resources import container_resources
from models.quantities import parse_quantity
from models.refusals import Code, Refusal
from models.values import Json, dig


def require_as_meant(patch: Patch, reply: Json) -> None:
    """Raises a Refusal unless the reply has each value that the patch changes, and no other size or image."""
    if altered := next(_altered(patch.before, patch.after, reply, ()), None) or _other_container(
        patch, reply
    ):
        raise Refusal(
            Code.NOT_AS_MEANT,
            f"The API server would not store {altered} as it was sent.",
            "Look for an admission webhook, a policy or a schema that rewrites it.",
        )


def _altered(before: Any, meant: Any, stored: Any, path: tuple[str, ...]) -> Iterator[str]:
    """Yields the paths of the changed values that were not stored. The server may add defaults."""
    if before == meant:
        return
    if isinstance(meant, dict) or (meant is None and isinstance(before, dict)):
        for key in {**(before if isinstance(before, dict) else {}), **(meant or {})}:
            yield from _altered(dig(before, key), dig(meant, key), dig(stored, key), (*path, key))
    elif isinstance(meant, list) and isinstance(before, list) and len(before) == len(meant):
        for index, (old, new) in enumerate(zip(before, meant, strict=True)):
            found = _namesake(stored, new) or dig(stored, index)
            yield from _altered(old, new, found, (*path, str(dig(new, "name") or index)))
    elif isinstance(meant, list):
        if not all(
            any(not any(_altered(None, item, other, path)) for other in stored or ()) for item in meant
        ):
            yield ".".join(path)
    elif not _is_same(meant, stored):
        yield ".".join(path)


def _namesake(items: Any, item: Any) -> Any:
    """Finds the item of the same name, wherever an injected sidecar has moved it to."""
    name = dig(item, "name")
    return next((other for other in items or () if dig(other, "name") == name), None) if name else None


def _is_same(meant: Any, stored: Any) -> bool:
    """Compares two plain values. The server respells quantities, and gives a removed switch its default."""
    if meant == stored or (meant is None and not stored):
        return True
    with suppress(ValueError):
        return None not in (meant, stored) and parse_quantity(str(meant)) == parse_quantity(str(stored))
    return False


def _other_container(patch: Patch, reply: Json) -> str | None:
    """Names a container whose size or image would change although the patch leaves that alone."""
    stored = (
        {(each.role, each.name): each.spec for each in patch.kind.containers(reply)} if patch.kind else {}
    )
    for meant in patch.kind.containers(patch.after) if patch.kind else ():
        spec = stored.get((meant.role, meant.name), {})
        if spec.get("image") != meant.spec.get("image"):
            return f"the image of container {meant.name}"
        if container_resources(spec) != container_resources(meant.spec):
            return f"the resources of container {meant.name}"
    return None
