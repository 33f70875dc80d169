"""Brings a saved report's changes up to date with the journals and the pods of the live objects."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import quote

from collectors.attribution.recorded_changes import recorded_changes, rolled_back
from collectors.kube.groups import LiveReader
from models.actions.steps import Step
from models.actions.view import View
from models.actions.workloads import WorkloadObject, list_workloads
from models.devices.catalog import load_catalog
from models.errors import RightsizerError
from models.followup.changes import LiveState, brought_up_to_date
from models.kube.harm import harm_to_pod, never_scheduled
from models.kube.kinds import ContainerRef, find_kind, load_kinds
from models.kube.objects import is_ready, node_of, uid_of
from models.kube.pod_resources import container_resources
from models.report import Recommendation, Report
from models.resize.edits import find_container
from models.values import Json
from recommender.settings import Settings
from recommender.sources.connections import open_kube

_LOG = logging.getLogger(__name__)


def with_live_changes(report: Report, settings: Settings) -> Report:
    """Returns the report as of now or, with a warning, as it is where the API server cannot be read."""
    try:
        if (client := open_kube(settings)) is None:
            return report
        view = View(
            LiveReader(client), load_kinds(settings.kinds), load_catalog(settings.gpus), datetime.now(UTC)
        )
        entries = tuple(
            _updated(view, entry, report.generated_at)
            if not settings.namespaces or entry.namespace in settings.namespaces
            else entry
            for entry in report.recommendations
        )
    except RightsizerError as error:
        _LOG.warning("%s So this is as of the report, without what was applied or undone since.", error.cause)
        return report
    return report.model_copy(update={"recommendations": entries})


def with_resizes(report: Report, view: View, steps: Iterable[Step]) -> Report:
    """Gives the report the sizes that these steps have changed since, so that no message advises them."""
    changed = {
        step.subject[1:] for step in steps if step.subject.action == "resize" and not step.was_declined
    }
    entries = tuple(
        _updated(view, entry, report.generated_at) if entry.key[:3] in changed else entry
        for entry in report.recommendations
    )
    return report.model_copy(update={"recommendations": entries})


def _updated(view: View, entry: Recommendation, made_at: datetime | None) -> Recommendation:
    if entry.pool or (kind := find_kind(view.kinds, entry.kind, entry.api_group)) is None:
        return entry
    by_name = view.once(
        (entry.namespace, kind.resource, kind.group),
        lambda: {
            each.name: each for each in list_workloads(view, kind, quote(entry.namespace, safe="")) or ()
        },
    )
    if not (workload := by_name.get(entry.name)) or (
        entry.target and entry.target.uid != uid_of(workload.document)
    ):
        return entry
    if not (container := find_container(kind, workload.document, entry.role, entry.container)):
        return entry
    records = recorded_changes(kind, workload.document, container)
    failed = rolled_back(workload.document, container)
    undone = _was_undone(entry, workload, container)
    if not (records or failed or undone):
        return entry
    live = LiveState(records, failed, undone=undone)
    with suppress(RightsizerError):  # an account that may not list pods still sees the journals
        pods = [pod for pod in workload.pods if _has_size(workload, pod, container)]
        harm = (
            next(filter(None, (harm_to_pod(pod, records[-1].at) for pod in pods)), None) if records else None
        )
        if records and pods and kind.lifecycle != "batch" and not any(map(node_of, pods)):
            harm = never_scheduled(pods[0], view.now)
        waits = (
            kind.lifecycle != "batch" and kind.is_running(workload.document) and not any(map(is_ready, pods))
        )
        live = LiveState(records, failed, harm.cause if harm else None, waits, undone)
    return brought_up_to_date(entry, live, made_at, view.kinds, view.catalog.find(entry.gpu_model))


def _was_undone(entry: Recommendation, workload: WorkloadObject, container: ContainerRef) -> bool:
    """Tells whether the report's last change was made by `apply`, and `undo` has since left nothing of it."""
    with suppress(RightsizerError, ValueError):
        for change in entry.changes[-1:]:
            return change.by == "apply" and not workload.journal.steps and container.size() == change.before
    return False


def _has_size(workload: WorkloadObject, pod: Json, template: ContainerRef) -> bool:
    """Tells whether the pod has all that the template states. Admission may have added more."""
    own = find_container(workload.view.kinds["Pod"], pod, None, template.name)
    sides = zip(container_resources(template.spec), container_resources(own.spec if own else {}), strict=True)
    return own is not None and all(stated.items() <= held.items() for stated, held in sides)
