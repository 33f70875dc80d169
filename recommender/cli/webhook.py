"""`recommend webhook`: warns of, or resizes, jobs and notebooks as they are submitted."""

import argparse
import logging
import re
from dataclasses import replace
from pathlib import Path

from models.errors import UsageError
from recommender.cli.arguments import length
from recommender.cli.tls_flags import add_tls_arguments, tls_of
from recommender.serving.access import is_loopback
from recommender.settings import Settings

GROUPS = ("store", "kubernetes")
OUTPUTS = ()
USAGE = "%(prog)s (--report FILE | --store DIR) --tls-cert-file FILE --tls-key-file FILE [options]"
_LOG = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--report", type=Path, metavar="FILE", help="saved with -o json; read again when it changes")
    add("--max-age", type=length, default="24h", metavar="LENGTH", help="of its data (default: 24h)")
    add("--address", default="127.0.0.1", help="to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8443, help="default: 8443")
    add(
        "--state-config-map",
        default="gpu-rightsizer-webhook",
        metavar="[NAMESPACE/]NAME",
        help="keeps which resized runs failed (default: gpu-rightsizer-webhook, in the context's namespace)",
    )
    add_tls_arguments(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from models.devices.catalog import load_catalog
    from models.kube.kinds import load_kinds
    from recommender.sources.connections import open_kube
    from recommender.webhook.cluster import ClusterCache
    from recommender.webhook.decisions import Decider
    from recommender.webhook.reports import Reports
    from recommender.webhook.runs import RunLog
    from recommender.webhook.service import serve

    tls = tls_of(arguments)
    _check(arguments, settings, has_tls=tls is not None)
    kinds, catalog = load_kinds(settings.kinds), load_catalog(settings.gpus)
    reports = Reports(arguments.report, settings.store, kinds, arguments.max_age)
    cluster = runs = None
    if client := open_kube(settings):
        namespace, _, name = arguments.state_config_map.rpartition("/")
        config_map = (namespace or client.namespace or "default", name)
        cluster = ClusterCache(client, catalog)
        runs = RunLog(client, config_map, kinds, lambda: reports.latest.matcher if reports.latest else None)
    else:
        _LOG.warning("No Kubernetes API server is configured, so nothing is resized. Pass --kubeconfig.")
    tls = tls and replace(tls, open_paths=("/healthz", "/metrics"))  # the metrics name nothing
    serve(
        Decider(kinds, catalog, "performance", reports, cluster, runs), arguments.address, arguments.port, tls
    )
    return 0


def _check(arguments: argparse.Namespace, settings: Settings, *, has_tls: bool) -> None:
    if not (arguments.report or settings.store):
        raise UsageError("There is no report to answer from.", "Give --report FILE or --store DIR.")
    if str(arguments.report) == "-":
        raise UsageError("The report is read again when it changes, so it cannot be stdin.", "Give a file.")
    if not has_tls and not is_loopback(arguments.address):
        raise UsageError(
            "The API server calls a webhook only over TLS.", "Give --tls-cert-file and --tls-key-file."
        )
    if not re.fullmatch(r"([a-z0-9][-a-z0-9]{0,62}/)?[a-z0-9][-a-z0-9.]{0,252}", arguments.state_config_map):
        raise UsageError("--state-config-map is not a ConfigMap's name.", "Give NAME or NAMESPACE/NAME.")
