"""Keeps a SizeRecommendation beside each workload. Nothing else in the product reads them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from models.actions.steps import Create, Delete, Patch, Step, Subject, Task
from models.actions.view import View
from models.kube.objects import is_terminating, labels_of
from models.outcomes import Outcome, Phase
from models.refusals import Code, Refusal
from models.report import Report
from models.sizes import ModelName
from models.values import Json
from models.wording import some
from recommender.reconciling.size_recommendations import (
    API_VERSION,
    KIND,
    is_current,
    is_ours,
    size_recommendations,
)

_PLURAL = "sizerecommendations"
_CRD = f"{_PLURAL}.{API_VERSION.partition('/')[0]}"

Key = tuple[str, str]  # a namespace and a name


class _Publishing:
    """The engine files a failure under its task's subject. All share this one, so a 403 is said once."""

    subject = Subject("publish", None, "CustomResourceDefinition", _CRD)
    required = False


@dataclass(frozen=True)
class _Unable(_Publishing):
    why: Refusal

    def decide(self, view: View) -> Step:
        return Step(self.subject, Phase.FAILED, reason=self.why)


@dataclass(frozen=True)
class _Publish(_Publishing):
    """Creates, rewrites or, with nothing `wanted`, removes one object."""

    key: Key
    wanted: Json | None
    was_listed: bool

    def decide(self, view: View) -> Step:
        (namespace, name), wanted = self.key, self.wanted
        subject, path = Subject("publish", namespace, KIND, name), f"{_collection(namespace)}/{name}"
        stored = view.find(path) if self.was_listed else None
        if wanted and stored:
            return Step(subject, Phase.DONE, "Updated.", [Patch(path, stored, _rewritten(stored, wanted))])
        if wanted:
            return Step(subject, Phase.DONE, "Created.", [Create(_collection(namespace), wanted)])
        if stored and is_ours(stored):
            return Step(subject, Phase.DONE, "Removed, as its workload has ended.", [Delete(path)])
        return Step.unchanged(subject, "It has gone, or is no longer ours.")


def publish_tasks(view: View, report: Report, model: ModelName, outcomes: Sequence[Outcome]) -> list[Task]:
    """Makes a task for each object that is missing, out of date or stale."""
    covered = {summary.namespace for summary in report.namespaces}  # one that failed has no summary
    listed = _listed(view, covered)
    readable = [scope for scope, items in listed.items() if items is not None]
    # A kind that is not installed lists as empty.
    if readable and not any(listed.values()) and view.find(_collection(readable[0])) is None:
        fix = "Install it: `kubectl apply -f deploy/helm/gpu-rightsizer/crds/`. `helm upgrade` does not."
        return [_Unable(Refusal(Code.ERROR, f"Nothing was published: the CRD {_CRD} is missing.", fix))]
    forbidden = {scope for scope, items in listed.items() if scope and items is None}
    stored = {_key(each): each for items in listed.values() for each in items or ()}
    documents = size_recommendations(
        report, model, outcomes, view.catalog, view.now, view.options.policy.accept
    )
    wanted = {_key(each): each for each in documents}
    tasks: list[Task] = [
        _Publish(key, wanted.get(key), key in stored)
        for key in sorted({*stored, *wanted})
        if key[0] in covered and key[0] not in forbidden
        if _must_change(view, stored.get(key), wanted.get(key))
    ]
    if forbidden:
        cause = f"This account may not list {_CRD} in {some(sorted(forbidden))}, so none is published there."
        fix = "Grant it get, list, create, patch and delete on them, as the chart does with `publish`."
        tasks.append(_Unable(Refusal(Code.FORBIDDEN, cause, fix)))
    return tasks


def _collection(namespace: str | None) -> str:
    return f"/apis/{API_VERSION}{f'/namespaces/{namespace}' if namespace else ''}/{_PLURAL}"


def _key(document: Json) -> Key:
    return document["metadata"]["namespace"], document["metadata"]["name"]


def _listed(view: View, namespaces: Collection[str]) -> dict[str | None, tuple[Json, ...] | None]:
    """Lists the objects of the whole cluster or, where that is forbidden, of each namespace."""
    if (everywhere := view.try_list(_collection(None))) is not None:
        return {None: everywhere}
    return {namespace: view.try_list(_collection(namespace)) for namespace in sorted(namespaces)}


def _must_change(view: View, stored: Json | None, wanted: Json | None) -> bool:
    if stored is None:
        return wanted is not None and _takes_objects(view, _key(wanted)[0])
    if wanted is None:
        return is_ours(stored) and not is_terminating(stored)  # a finalizer may keep it for ever
    return not is_current(stored, wanted, view.now)


def _takes_objects(view: View, namespace: str) -> bool:
    """Tells whether the namespace is still there, since its history outlives it."""
    try:
        found = view.find(f"/api/v1/namespaces/{namespace}")
    except Refusal:
        return True
    return found is not None and not is_terminating(found)


def _rewritten(stored: Json, wanted: Json) -> Json:
    """Replaces the content and the owner, and keeps the labels and annotations that others have added."""
    old, new = stored["metadata"], wanted["metadata"]
    labels = {"labels": labels_of(stored) | new["labels"]}
    kept = {key: value for key, value in old.items() if key != "ownerReferences"}
    return stored | {"metadata": kept | new | labels, "spec": wanted["spec"]}
