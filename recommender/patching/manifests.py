"""One manifest in, the same manifest out with the advised sizes, and an account of what was done."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.kinds import ContainerRef, Kind
from models.kube.opt_outs import IGNORE_ANNOTATION, opt_out_of
from models.refusals import Refusal
from models.report import Recommendation, Report
from models.resize.advice import ContainerResize, from_entry
from models.resize.claims import differs_from_measured
from models.resize.drift import without_outgrown
from models.resize.edits import LISTS, Edit, block_path, set_value
from models.resize.matching import Matcher, UnmatchedError, entry_for, kind_of, name_of, with_gpu_kept
from models.resize.resizer import FOR_MANIFESTS, Resizer
from models.sizes import ModelName
from models.values import Json, dig, put
from recommender.patching.choosing import (
    ScaledObjects,
    as_change_from,
    entry_like,
    is_from_before_resizing,
    only_entry,
)
from recommender.patching.overlays import Overlay
from recommender.patching.overrides import (
    as_merged,
    find_resources_block,
    values_beside,
    without_unseen_flag,
    write_nulls,
)
from recommender.patching.splicing import rewrite, with_objects
from recommender.patching.trees import Tree, UnreadableError, list_key, manifest_value, parse, unshared

_NO_OVERLAY = Overlay()
_CLAIM_TEMPLATE = "ResourceClaimTemplate"


@dataclass
class PatchedManifest:
    overrides: bool = False
    overlay: Overlay = _NO_OVERLAY
    data: bytes = b""
    objects: list[tuple[Json, Json]] = field(default_factory=list)  # each changed one, before and after
    read: list[Json] = field(default_factory=list)  # every object, changed or not
    created: list[Json] = field(default_factory=list)  # the new ResourceClaimTemplates
    changed: list[str] = field(default_factory=list)  # a line for each container
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Patcher:
    def __init__(
        self,
        report: Report,
        model: ModelName,
        kinds: Mapping[str, Kind],
        catalog: Catalog,
        namespace: str | None = None,
        like: Sequence[Recommendation] = (),
        at: str | None = None,
        accept: Collection[str] = (),
    ) -> None:
        """Takes in `like` the entries to use whatever an object is called, and in `at` a dotted path."""
        self._model, self._kinds, self._like, self._at = model, kinds, like, at
        self._accept, self._scaled_objects = accept, ScaledObjects(report, accept, namespace)
        self._resizer = Resizer(catalog, report.nodes, FOR_MANIFESTS)
        self._matcher = Matcher(report, kinds, namespace)
        self._has_claims = any(entry.claim for entry in report.recommendations)
        self._claim_templates: list[Json] = []

    def note_claim_templates(self, data: bytes, name: str) -> None:
        """Remembers a file's ResourceClaimTemplates, for the workloads in the other files."""
        for tree in _parsed(data, name)[1] if self._has_claims else ():
            self._claim_templates += (
                each for each in _objects(tree.value) if each["kind"] == _CLAIM_TEMPLATE
            )

    def patch(
        self,
        data: bytes,
        name: str,
        edit: bool = True,
        overrides: bool = False,
        overlay: Overlay = _NO_OVERLAY,
    ) -> PatchedManifest:
        """Patches one file, whose `name` is for messages. With `edit`, the result has the new text.

        `overrides` is for a file that is merged over a base, and `overlay` for one that Kustomize renames.
        """
        outcome = PatchedManifest(overrides=overrides, overlay=overlay)
        text, trees = _parsed(data, name)
        wanted = [unshared(tree.value) for tree in trees]
        objects = [manifest for document in wanted for manifest in _objects(document)]
        outcome.read = objects
        if self._at:
            self._patch_at(self._at, wanted, name, outcome)
        else:
            self._patch_objects(wanted, objects, name, outcome)
        present = {_identity(manifest) for manifest in objects}
        outcome.created = [new for new in outcome.created if _identity(new) not in present]
        try:
            result = rewrite(text, trees, wanted) if edit else text
            if edit and result and outcome.created:
                result = _with_created(result, objects, outcome.created)
        except UnreadableError:
            result = None
        if result is None:
            raise RightsizerError(
                f"{name} cannot be edited without changing more than the sizes, so nothing was written.",
                "Look for a key that is there twice or is written with `?`; or use --kustomize.",
            )
        # The encoding is kept, but UTF-16 with a byte-order mark comes back in this machine's byte order.
        outcome.data = result.encode(json.detect_encoding(data))
        return outcome

    def _patch_at(self, path: str, documents: list[Any], name: str, outcome: PatchedManifest) -> None:
        entry = only_entry(self._like)
        document, container = find_resources_block(documents, path, entry.container, name)
        before = values_beside(document, container)
        try:
            if entry.claim or entry.has(FindingCode.IGNORED):
                why = "its GPU is a DRA claim" if entry.claim else f"it has {IGNORE_ANNOTATION}"
                raise UnmatchedError(why)
            self._patch_container(document, container, entry, [], path, outcome)
        except UnmatchedError as reason:
            raise RightsizerError(f"{path} in {name} is left as it is, since {reason}.") from reason
        if values_beside(document, container) != before:
            outcome.warnings.append(
                f"{path}: check that the chart reads the keys that were written beside it"
            )

    def _patch_objects(
        self, wanted: list[Any], objects: list[Json], name: str, outcome: PatchedManifest
    ) -> None:
        workloads = [manifest for manifest in objects if kind_of(manifest, self._kinds)]
        if self._like and len(workloads) > 1:
            raise RightsizerError(
                f"--like is for one workload, and {name} has {len(workloads)}.", "Give it one by itself."
            )
        if any(
            isinstance(document, dict) and not document.get("kind") and _has_containers(document)
            for document in wanted
        ):
            outcome.warnings.append(f"{name} has a document with containers but no kind; it is left as it is")
        elif not objects:
            outcome.warnings.append(f"{name} holds no Kubernetes object; for Helm values, add --at PATH")
        ignored = {
            name_of(manifest)
            for manifest in objects
            if manifest["kind"] == "Namespace" and opt_out_of([manifest])
        }
        for manifest in objects:
            self._patch_object(manifest, ignored, outcome)

    def _patch_object(self, document: Json, ignored: set[str], outcome: PatchedManifest) -> None:
        label = f"{document['kind']} {name_of(document)}"
        kind = kind_of(document, self._kinds)
        if kind is None:
            if document["kind"] == "ScaledObject":
                self._patch_scaled_object(document, label, ignored, outcome)
            elif _has_containers(document):
                outcome.warnings.append(
                    f"{label}: this kind is not known; add it under [[kinds]] in --config"
                )
            return
        before, containers = unshared(document), kind.containers(document)
        built = outcome.overlay.as_built(document)
        try:
            entries = list(self._like) or self._matcher.entries(built, kind, containers)
        except UnmatchedError as reason:
            label += f", built as {name_of(built)}" if name_of(built) != name_of(document) else ""
            way = "; if another overlay renames it, add --like NAME" if outcome.overlay != _NO_OVERLAY else ""
            outcome.warnings.append(f"{label}: left as it is, since {reason}{way}")
            return
        opted_out = opt_out_of([document, *(container.pod for container in containers)])
        if opted_out or entries[0].namespace in ignored or entries[0].has(FindingCode.IGNORED):
            outcome.notes.append(f"{label}: left as it is, because of {opted_out or IGNORE_ANNOTATION}")
            return
        unused = {
            entry.key: entry for entry in entries if from_entry(entry, self._model, self._accept).advised
        }
        others = [self._advice_beside(entry, containers, outcome) for entry in entries]
        for container in containers:
            where = ", ".join(filter(None, (label, container.role, container.name)))
            try:
                entry = (
                    entry_like(container, containers, entries)
                    if self._like
                    else entry_for(container, containers, entries, kind)
                )
                if entry:
                    unused.pop(entry.key, None)
                    self._patch_container(document, container, entry, others, where, outcome)
                elif not container.init:
                    raise UnmatchedError("the report does not have this container")
            except UnmatchedError as reason:
                outcome.warnings.append(f"{where}: left as it is, since {reason}")
        for entry in unused.values():
            what = " ".join(filter(None, (entry.role, entry.container)))
            outcome.warnings.append(f"{label}: the advice for {what} has no container to go to here")
        if document != before:
            outcome.objects.append((before, document))

    def _patch_scaled_object(
        self, document: Json, label: str, ignored: set[str], outcome: PatchedManifest
    ) -> None:
        before = unshared(document)
        try:
            edits = self._scaled_objects.edits_for(outcome.overlay.as_built(document), ignored)
        except Refusal as refusal:
            outcome.warnings.append(f"{label}: {refusal}")
            return
        for edit in edits:
            set_value(document, None, edit, manifest_value(edit))
        if edits:
            outcome.changed.append(f"{label}: {', '.join(map(_say, edits))}")
            outcome.objects.append((before, document))

    def _advice(self, entry: Recommendation) -> ContainerResize:
        """Returns the entry's advice. The GPU is kept if only a name matched and the user did not choose."""
        if entry.arguments_unseen and not self._like:
            return with_gpu_kept(from_entry(entry, self._model))
        return from_entry(entry, self._model, self._accept)

    def _fitted(
        self, entry: Recommendation, container: ContainerRef, outcome: PatchedManifest
    ) -> tuple[ContainerResize, list[str]]:
        """Returns the advice less what this manifest has outgrown, and why. `--like` vouches for it."""
        advice = self._advice(entry)
        if self._like:
            advice = replace(as_change_from(container.size(), advice), target=None)
        elif is_from_before_resizing(container.size(), entry):
            advice = as_change_from(container.size(), advice)
        advice, kept = without_outgrown(
            container, advice, self._resizer.catalog, is_partial=outcome.overrides
        )
        fix = "Make a new report once this runs" + ("." if self._like else f", or add --like {entry.name}.")
        kept = [f"{reason} {fix}" for reason in kept]
        if entry.claim and advice.wanted.gpu != advice.current.gpu:
            templates = (
                *self._claim_templates,
                *(each for each in outcome.read if each["kind"] == _CLAIM_TEMPLATE),
            )
            why = None
            if differs_from_measured(entry.claim, entry.namespace, templates):
                why = (
                    f"{_CLAIM_TEMPLATE} {entry.claim.template} is not as the report saw it. Make a new report"
                )
            elif outcome.overrides or outcome.overlay.prefix or outcome.overlay.suffix:
                why = (
                    "this overlay could not hold or would rename a new template. Use --kustomize on its build"
                )
            if why:
                advice = replace(with_gpu_kept(advice), flag=None)
                kept.append(f"Its GPU is left as it is, since {why}.")
        return advice, kept

    def _advice_beside(
        self, entry: Recommendation, containers: Sequence[ContainerRef], outcome: PatchedManifest
    ) -> ContainerResize:
        """Returns what the entry's container will get, which limits the GPUs of the pod's others."""
        for container in containers:
            if (container.role, container.name) == (entry.role, entry.container):
                with suppress(ValueError, TypeError, AttributeError):  # reported when its own turn comes
                    return self._fitted(entry, container, outcome)[0]
        return self._advice(entry)

    def _patch_container(
        self,
        document: Json,
        container: ContainerRef,
        entry: Recommendation,
        others: list[ContainerResize],
        where: str,
        outcome: PatchedManifest,
    ) -> None:
        for area, what in zip(LISTS, ("tolerations", "anti-affinity terms"), strict=True):
            if not isinstance(dig(document, *block_path(container, area)), list | None):
                raise UnmatchedError(f"its {what} are not a list")
        if problem := _misshapen(document, container):
            raise UnmatchedError(f"its {problem} is not a map")
        # In a custom kind a list is replaced whole, so there a container is all that it says.
        merges = outcome.overrides and (bool(self._at) or _merges_by_key(document, container))
        if entry.arguments_unseen and not self._like:
            doubt = f"{where}: the arguments of earlier runs were never seen, so it may be another job"
            if entry.size(self._model).gpu != entry.current.gpu:
                doubt += f". The GPU is left as it is; if it is the same job, add --like {entry.name}"
            outcome.warnings.append(doubt)
        try:
            container = as_merged(container, entry if merges else None)
            advice, kept = self._fitted(entry, container, outcome)
            if self._at or outcome.overrides:
                advice = without_unseen_flag(document, container, advice)
            resize = self._resizer.resize(document, container, advice, others=others)
        except ValueError as error:
            raise UnmatchedError(f"its size cannot be read: {str(error).splitlines()[0]}") from error
        for edit in resize.edits:
            set_value(document, container, edit, manifest_value(edit))
        if merges:
            write_nulls(document, container, resize.edits)
        said = [_say(edit) for edit in resize.edits]
        if change := resize.claim:
            put(document, change.path, change.after)
            said.append(f"ResourceClaimTemplate of claim {change.claim} {change.before} -> {change.after}")
            if change.template and change.template not in outcome.created:
                outcome.created.append(change.template)
        if said:
            outcome.changed.append(f"{where}: {', '.join(said)} ({entry.confidence} confidence)")
        else:
            outcome.notes.append(f"{where}: nothing to change")
        said = [*kept, *map(str, resize.refusals), *resize.warnings, *advice.notes]
        if advice.scale_to_zero and not advice.own_scaling:
            name = advice.scale_to_zero.name
            if not any(other["kind"] == "ScaledObject" and name_of(other) == name for other in outcome.read):
                said.append(f"It scales to zero through ScaledObject {name}, so patch that file too.")
        outcome.warnings += (f"{where}: {warning}" for warning in said)


def _parsed(data: bytes, name: str) -> tuple[str, list[Tree]]:
    try:
        text = data.decode(json.detect_encoding(data))
        return text, parse(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RightsizerError(f"{name}, line {line}, is not UTF-8 text.", "Save it as UTF-8.") from error
    except UnreadableError as error:
        raise RightsizerError(f"{name}, {error.args[0]}.", error.args[1]) from error


def _objects(document: Any) -> Iterator[Json]:
    """Yields the document itself, or what is in a List, a JSON array or an OpenShift Template."""
    if isinstance(document, list):
        for item in document:
            yield from _objects(item)
    elif isinstance(document, dict) and isinstance(kind := document.get("kind"), str):
        inside = document.get(list_key(kind) or "")
        if isinstance(inside, list):
            yield from _objects(inside)
        else:
            yield document


def _identity(document: Json) -> tuple[str, str, str]:
    return document["kind"], str(dig(document, "metadata", "namespace")), name_of(document)


def _with_created(text: str, objects: list[Json], created: list[Json]) -> str | None:
    """Adds the new objects to the text. Returns None if that would change any of the others."""
    result = with_objects(text, created)
    found = [document for tree in parse(result) for document in _objects(tree.value)]
    new = parse(json.dumps(created))[0].value  # numbers are text here, as in `found`
    return result if found in (objects + new, new + objects) else None


def _merges_by_key(document: Json, container: ContainerRef) -> bool:
    built_in = "." not in str(document.get("apiVersion")).rpartition("/")[0]
    return built_in or not any(isinstance(part, int) for part in container.resources_path)


def _has_containers(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("containers"), list) or any(map(_has_containers, value.values()))
    return isinstance(value, list) and any(map(_has_containers, value))


def _misshapen(document: Json, container: ContainerRef) -> str | None:
    """Names the first of the places that may be written to which holds something other than a map."""
    resources, annotations = container.resources_path, container.annotations_path
    paths = [resources, (*resources, "requests"), (*resources, "limits")]
    if annotations:
        paths += [annotations[:-1], annotations, block_path(container, "labels")]
    terms = block_path(container, "podAntiAffinity")
    paths += [(*container.pod_fields_path, "nodeSelector"), terms[:-2], terms[:-1]]
    return next((str(path[-1]) for path in paths if not isinstance(dig(document, *path), dict | None)), None)


def _say(edit: Edit) -> str:
    before = "unset" if edit.before is None else edit.before
    return f"{edit.label} " + ("removed" if edit.after is None else f"{before} -> {edit.after}")
