"""Brings a saved report's changes up to date with the records on the live objects."""

import logging
from functools import cache
from urllib.parse import quote

from collectors.attribution.recorded_changes import recorded_changes
from collectors.kube.client import ApiError, KubeClient
from models.devices.catalog import load_catalog
from models.errors import RightsizerError
from models.followup.changes import brought_up_to_date
from models.kube.kinds import find_kind, load_kinds
from models.report import Recommendation, Report
from models.resize.edits import find_container
from models.values import Json, dig
from recommender.settings import Settings
from recommender.sources.connections import open_kube

_LOG = logging.getLogger(__name__)


def with_live_changes(report: Report, settings: Settings) -> Report:
    """The report as it is, with a warning, where the API server cannot be read."""
    try:
        client = open_kube(settings)
        return _updated(report, settings, client) if client else report
    except RightsizerError as error:
        _LOG.warning("%s So this is as of the report, without what was applied or undone since.", error.cause)
        return report


def _updated(report: Report, settings: Settings, client: KubeClient) -> Report:
    kinds, catalog = load_kinds(settings.kinds), load_catalog(settings.gpus)

    @cache
    def objects(path: str) -> dict[str, Json]:
        try:
            return {document["metadata"]["name"]: document for document in client.list(path)}
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return {}

    def updated(entry: Recommendation) -> Recommendation:
        kind, target = find_kind(kinds, entry.kind, entry.api_group), entry.target
        if not kind or entry.pool or (settings.namespaces and entry.namespace not in settings.namespaces):
            return entry
        served = {kind.api_version(version) for version in kind.versions}
        version = target.api_version if target and target.api_version in served else None
        document = objects(kind.path(quote(entry.namespace, safe=""), "", version)).get(entry.name)
        if not document or (target and target.uid != dig(document, "metadata", "uid")):
            return entry
        if not (container := find_container(kind, document, entry.role, entry.container)):
            return entry
        records = recorded_changes(kind, document, container)
        return brought_up_to_date(entry, records, report.generated_at, catalog.find(entry.gpu_model))

    return report.model_copy(update={"recommendations": tuple(map(updated, report.recommendations))})
