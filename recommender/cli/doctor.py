"""`recommend doctor`: what a first run depends on, and the fix for whatever is missing."""

import sys
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby

from collectors.checks.permissions import check_cluster_rights, check_dra_rights, check_namespace_rights
from collectors.checks.telemetry import TelemetryChecks
from collectors.cluster import list_namespaces, namespace_list_warning, read_view
from collectors.kube.groups import Groups
from collectors.kube.inventory import read_cluster_wide
from collectors.prometheus.client import Prometheus
from collectors.prometheus.transport import RefusedError
from models.errors import RightsizerError, UsageError
from models.kube.admission import Constraints
from models.kube.kinds import load_kinds
from models.reporting.diagnosis import Check, Diagnosis
from models.usage.buckets import Window
from recommender.cli.flags import CommandFlags
from recommender.formats.render import render_value
from recommender.formats.terminal import Page
from recommender.pipeline import window_of
from recommender.settings import Settings
from recommender.sources.connections import named_namespaces, open_kube, open_prometheus
from recommender.store.persistence import save_result

GROUPS = ("scope", "window", "prometheus", "kubernetes", "store")
OUTPUTS = ("table", "json", "yaml")


def diagnose(settings: Settings, window: Window, now: datetime) -> Diagnosis:
    return Diagnosis(generated_at=now.replace(microsecond=0), checks=tuple(_checks(settings, window)))


def _checks(settings: Settings, window: Window) -> Iterator[Check]:
    api, cluster_wide, api_checks = _reach_api(settings)
    client = api.client if api else None
    has_default = settings.namespaces or (client and client.namespace)
    named = named_namespaces(settings, client) if has_default else ()
    prometheus, access = _reach_prometheus(settings, window, next(iter(named), None))
    yield access
    yield from api_checks
    try:
        namespaces = named or sorted(list_namespaces(prometheus, api, window))
    except RightsizerError as error:
        yield _failed("namespaces", error)
        return
    if warning := None if named else namespace_list_warning(prometheus):
        yield Check(
            name="namespaces", status="warning", detail=warning.message, fix="Check the store that it names."
        )
    kinds, found = load_kinds(settings.kinds), bool(named)
    for namespace in namespaces:
        try:
            view = read_view(api, namespace, kinds, cluster_wide)
            telemetry = TelemetryChecks(prometheus, namespace, window) if prometheus else None
            if not named and not view.inventory.objects and (telemetry is None or telemetry.is_empty):
                continue
            found = True
            if api:
                yield from check_namespace_rights(api, namespace, view.inventory)
                yield from check_dra_rights(api, namespace, view.inventory)
            if telemetry:
                yield from telemetry.run(view)
        except RightsizerError as error:
            yield _failed("reading", error, namespace)
    if prometheus and not found:
        fix = "Scrape the kubelet's /metrics/cadvisor and dcgm-exporter. Check --end and --cluster-label."
        yield Check(name="container metrics", status="failed", detail="No namespace has metrics.", fix=fix)


def _reach_prometheus(
    settings: Settings, window: Window, namespace: str | None
) -> tuple[Prometheus | None, Check]:
    name = "Prometheus access"
    try:
        prometheus = open_prometheus(settings)
        if prometheus is None:
            raise RightsizerError("No address is set.", "Give --prometheus-url, or set PROMETHEUS_URL.")
        prometheus.instant("vector(1)", window.end, namespace)  # a login page would pass a mere ping
    except UsageError:
        raise
    except RightsizerError as error:
        return None, _failed(name, error)
    return prometheus, Check(name=name, status="ok", detail=f"{prometheus.url} answers queries.")


def _reach_api(settings: Settings) -> tuple[Groups | None, Constraints, list[Check]]:
    name = "API server access"
    try:
        if client := open_kube(settings):
            api = Groups(client)
            cluster_wide = read_cluster_wide(api)
            reached = Check(name=name, status="ok", detail=f"{client.server} answers.")
            return api, cluster_wide, [reached, *check_cluster_rights(api, cluster_wide)]
    except UsageError:
        raise
    except RightsizerError as error:
        return None, Constraints(), [_failed(name, error)]
    unread = Check(
        name=name,
        status="skipped" if settings.prometheus_only else "warning",
        detail="Not read, so opt-outs, autoscalers, nodes and quota go unchecked.",
        fix="Give --kubeconfig, or set KUBE_SERVER, KUBE_TOKEN and KUBE_CA_DATA.",
    )
    return None, Constraints(), [unread]


def _failed(name: str, error: RightsizerError, namespace: str | None = None) -> Check:
    fix = error.fix or "The server's own log, or that of a gateway before it, says why it refused."
    # The other refusals have a fix of their own. For these, a report can only point here.
    if type(error) is RefusedError and 400 <= error.status < 429 and error.status not in (401, 403, 404):
        fix = (
            "Check that --prometheus-url is the query API's own address, and what a gateway before it asks "
            "for: OpenShift's tenancy port needs --namespace, and Mimir --prometheus-header X-Scope-OrgID."
        )
    return Check(name=name, status="failed", detail=error.cause, fix=fix, namespace=namespace)


def run(_: CommandFlags, settings: Settings) -> int:
    if settings.demo or settings.files:
        raise UsageError("doctor checks a cluster, not the demo or files.", "Unset `demo` and `from`.")
    now = datetime.now(UTC)
    diagnosis = diagnose(settings, window_of(settings, now), now)
    sys.stdout.write(
        _table(diagnosis) if settings.output == "table" else render_value(diagnosis, settings.output)
    )
    if settings.store:
        save_result(diagnosis, settings, now)
    return int(any(check.status == "failed" for check in diagnosis.checks))


def _table(diagnosis: Diagnosis) -> str:
    page, lines = Page(sys.stdout.encoding), []
    for namespace, checks in groupby(diagnosis.checks, lambda check: check.namespace):
        lines.append(page.safe(f"Namespace {namespace}" if namespace else "Cluster"))
        for check in checks:
            head = f"  {check.status.replace('failed', 'FAILED'):<9}{check.name:<21}"
            lines += page.wrap(check.detail, head)
            if check.fix and check.status != "ok":
                lines += page.wrap(f"Fix: {check.fix}", " " * len(head))
        lines.append("")
    counts = Counter(check.status for check in diagnosis.checks)
    lines.append(f"{counts['ok']} passed, {counts['warning']} with a warning, {counts['failed']} failed.")
    return "\n".join(lines) + "\n"
