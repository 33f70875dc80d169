"""One manifest in, the same manifest out with the advised sizes, and an account of what was done."""

import codecs
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.kinds import ContainerRef, Kind, Path
from models.kube.opt_outs import IGNORE_ANNOTATION
from models.report import Recommendation, Report
from models.sizes import ModelName
from models.values import Json, dig, put
from recommender.patching.changes import changes_for
from recommender.patching.matching import Matcher, UnmatchedError, entry_for, kind_of, name_of
from recommender.patching.splicing import rewrite
from recommender.patching.trees import UnreadableError, parse, unshared

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass
class Outcome:
    data: bytes = b""
    objects: list[tuple[Json, Json]] = field(default_factory=list)  # each changed one, before and after
    changed: list[str] = field(default_factory=list)  # a line for each container
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Patcher:
    def __init__(
        self,
        report: Report,
        model: ModelName,
        kinds: Mapping[str, Kind],
        catalog: Catalog,
        namespace: str | None = None,
    ) -> None:
        self._report, self._model, self._kinds, self._catalog = report, model, kinds, catalog
        self._matcher = Matcher(report, kinds, namespace)

    def patch(self, data: bytes, name: str, edit: bool = True) -> Outcome:
        """`name` is the file's, for messages. With `edit`, the result has the text, encoded as it came."""
        mark, encoding = _encoding(data)
        outcome = Outcome()
        try:
            text = data[len(mark) :].decode(encoding)
            trees = parse(text)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise RightsizerError(f"{name}, line {line}, is not UTF-8 text.", "Save it as UTF-8.") from error
        except UnreadableError as error:
            raise RightsizerError(f"{name}, {error.args[0]}.", error.args[1]) from error
        wanted = [unshared(tree.value) for tree in trees]
        objects = [each for document in wanted for each in _objects(document)]
        if any(isinstance(each, dict) and not each.get("kind") and _has_containers(each) for each in wanted):
            outcome.warnings.append(f"{name} has a document with containers but no kind; it is left as it is")
        elif not objects:
            outcome.warnings.append(f"{name} holds no Kubernetes object")
        ignored = {name_of(each) for each in objects if each["kind"] == "Namespace" and _ignored(each)}
        for each in objects:
            self._patch_object(each, ignored, outcome)
        try:
            result = rewrite(text, trees, wanted) if edit else text
        except UnreadableError:
            result = None
        if result is None:
            raise RightsizerError(
                f"{name} cannot be edited without changing more than the sizes, so nothing was written.",
                "Look for a key that is there twice or is written with `?`; or use --kustomize.",
            )
        outcome.data = mark + result.encode(encoding)
        return outcome

    def _patch_object(self, document: Json, ignored: set[str], outcome: Outcome) -> None:
        label = f"{document['kind']} {name_of(document)}"
        kind = kind_of(document, self._kinds)
        if kind is None:
            if _has_containers(document):
                outcome.warnings.append(
                    f"{label}: this kind is not known; add it under [[kinds]] in --config"
                )
            return
        before, slots = unshared(document), kind.containers(document)
        try:
            entries = self._matcher.entries(document, kind, slots)
        except UnmatchedError as reason:
            outcome.warnings.append(f"{label}: left as it is, since {reason}")
            return
        if _ignored(document) or entries[0].namespace in ignored or entries[0].has(FindingCode.IGNORED):
            outcome.remarks.append(f"{label}: left as it is, because of {IGNORE_ANNOTATION}")
            return
        unused = {entry.key: entry for entry in entries if entry.size(self._model) != entry.current}
        for slot in slots:
            where = ", ".join(filter(None, (label, slot.role, slot.name)))
            try:
                if entry := entry_for(slot, slots, entries, kind):
                    unused.pop(entry.key, None)
                    self._patch_container(document, slot, entry, where, outcome)
                elif not slot.init:
                    raise UnmatchedError("the report does not have this container")
            except UnmatchedError as reason:
                outcome.warnings.append(f"{where}: left as it is, since {reason}")
        for entry in unused.values():
            what = " ".join(filter(None, (entry.role, entry.container)))
            outcome.warnings.append(f"{label}: the advice for {what} has no container to go to here")
        if document != before:
            outcome.objects.append((before, document))

    def _patch_container(
        self, document: Json, slot: ContainerRef, entry: Recommendation, where: str, outcome: Outcome
    ) -> None:
        if problem := _misshapen(document, slot):
            raise UnmatchedError(f"its {problem} is not a map")
        try:
            changes = changes_for(document, slot, entry, self._model, self._report.nodes, self._catalog)
        except ValueError as error:
            raise UnmatchedError(f"its size cannot be read: {str(error).splitlines()[0]}") from error
        said = [_say(path, dig(document, *path), value) for path, value in changes.values.items()]
        for path, value in changes.values.items():
            put(document, path, value)
        if said:
            outcome.changed.append(f"{where}: {', '.join(said)} ({entry.confidence} confidence)")
        else:
            outcome.remarks.append(f"{where}: nothing to change")
        outcome.warnings += (f"{where}: {caution}" for caution in changes.cautions)


def _encoding(data: bytes) -> tuple[bytes, str]:
    unmarked = "utf-16-le" if data[1:2] == data[3:4] == b"\0" else "utf-8"
    return next(((mark, name) for mark, name in _MARKS.items() if data.startswith(mark)), (b"", unmarked))


def _objects(document: Any) -> Iterator[Json]:
    """The document itself, or what is in a List, a JSON array or an OpenShift Template."""
    if isinstance(document, list):
        for item in document:
            yield from _objects(item)
    elif isinstance(document, dict) and isinstance(kind := document.get("kind"), str):
        inside = document.get("items" if kind.endswith("List") else "objects" if kind == "Template" else "")
        if isinstance(inside, list):
            yield from _objects(inside)
        else:
            yield document


def _ignored(document: Json) -> bool:
    return str(dig(document, "metadata", "annotations", IGNORE_ANNOTATION)).lower() == "true"


def _has_containers(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("containers"), list) or any(map(_has_containers, value.values()))
    return isinstance(value, list) and any(map(_has_containers, value))


def _misshapen(document: Json, slot: ContainerRef) -> str | None:
    """The first of the places that may be written to which holds something other than a map."""
    paths = [slot.resources_path, (*slot.resources_path, "requests"), (*slot.resources_path, "limits")]
    paths += [slot.annotations_path[:-1], slot.annotations_path] if slot.annotations_path else []
    paths.append((*(slot.pod_spec_path or slot.resources_path[:-2]), "nodeSelector"))
    return next((str(path[-1]) for path in paths if not isinstance(dig(document, *path), dict | None)), None)


def _say(path: Path, old: object, new: str | None) -> str:
    name = f"{path[-2]}.{path[-1]}"
    return f"{name} removed" if new is None else f"{name} {'unset' if old is None else old} -> {new}"
