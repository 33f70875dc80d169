"""`recommend webhook`: warns of, or resizes, jobs and notebooks as they are submitted."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from models.devices.catalog import load_catalog
from models.errors import UsageError
from models.kube.kinds import load_kinds
from recommender.cli.flags import flag
from recommender.cli.listening_flags import ListeningFlags
from recommender.serving.access import WebhookAccess
from recommender.serving.listening import is_loopback
from recommender.settings import Duration, Settings
from recommender.sources.connections import open_kube
from recommender.webhook.cluster import ClusterCache
from recommender.webhook.decisions import Decider
from recommender.webhook.reports import Reports
from recommender.webhook.routes import serve
from recommender.webhook.runs import RunLog

GROUPS = ("store", "kubernetes")
OUTPUTS = ()
USAGE = "%(prog)s (--report FILE | --store DIR) --tls-cert-file FILE --tls-key-file FILE [options]"
_LOG = logging.getLogger(__name__)


class Flags(ListeningFlags):
    report: Path | None = flag("saved with -o json; read again when it changes")
    max_age: Duration = flag("the oldest data to accept (default: 24h)", "24h")
    port: int = flag("default: 8443", 8443, metavar="PORT")
    path_token_file: Path | None = flag(
        "answer only at /mutate/TOKEN; beyond loopback, this or --tls-client-ca-file is needed"
    )
    state_config_map: str = flag(
        "keeps which resized runs failed (default: gpu-rightsizer-webhook, in the context's namespace)",
        "gpu-rightsizer-webhook",
        metavar="[NAMESPACE/]NAME",
    )


def run(flags: Flags, settings: Settings) -> int:
    tls = flags.tls()
    _check(flags, settings, has_tls=tls is not None)
    access = WebhookAccess(flags.path_token_file)
    access.token()  # refuses a file that holds none
    kinds, catalog = load_kinds(settings.kinds), load_catalog(settings.gpus)
    reports = Reports(flags.report, settings.store, kinds, flags.max_age)
    cluster = runs = None
    if client := open_kube(settings):
        namespace, _, name = flags.state_config_map.rpartition("/")
        config_map = (namespace or client.namespace or "default", name)
        cluster = ClusterCache(client, catalog)
        runs = RunLog(client, config_map, kinds, lambda: reports.latest.matcher if reports.latest else None)
    else:
        _LOG.warning("No Kubernetes API server is configured, so nothing is resized. Pass --kubeconfig.")
    tls = tls and replace(tls, open_paths=("/healthz", "/metrics"))  # the metrics name nothing
    decider = Decider(kinds, catalog, "performance", reports, cluster, runs)
    serve(decider, flags.address, flags.port, tls, access)
    return 0


def _check(flags: Flags, settings: Settings, *, has_tls: bool) -> None:
    if not (flags.report or settings.store):
        raise UsageError("There is no report to answer from.", "Give --report FILE or --store DIR.")
    if str(flags.report) == "-":
        raise UsageError("The report is read again when it changes, so it cannot be stdin.", "Give a file.")
    if not has_tls and not is_loopback(flags.address):
        raise UsageError(
            "The API server calls a webhook only over TLS.", "Give --tls-cert-file and --tls-key-file."
        )
    if not (is_loopback(flags.address) or flags.path_token_file or flags.tls_client_ca_file):
        raise UsageError(
            f"On {flags.address}, anyone could ask what another namespace's jobs use.",
            "Write `openssl rand -hex 32` to a file, give it as --path-token-file, and register the path "
            "/mutate/TOKEN. Or give --tls-client-ca-file.",
        )
    if not re.fullmatch(r"([a-z0-9][-a-z0-9]{0,62}/)?[a-z0-9][-a-z0-9.]{0,252}", flags.state_config_map):
        raise UsageError("--state-config-map is not a ConfigMap's name.", "Give NAME or NAMESPACE/NAME.")
