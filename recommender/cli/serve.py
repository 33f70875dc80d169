"""`recommend serve`: the report or `reconcile` on a schedule, with metrics."""

import logging
import os
from datetime import UTC, datetime
from pathlib import Path

from models.devices.catalog import load_catalog
from models.errors import RightsizerError, UsageError
from recommender import pipeline
from recommender.cli import reconcile
from recommender.cli.flags import flag
from recommender.cli.listening_flags import ListeningFlags
from recommender.configuration import declared
from recommender.serving.access import HOW_TO_OPEN, TOKEN_VARIABLE, ReportAccess
from recommender.serving.http import HttpServer
from recommender.serving.listening import is_loopback
from recommender.serving.passes import LastPass
from recommender.serving.routes import report_routes
from recommender.serving.runs import REPORT_COMMAND, Runner, serve
from recommender.serving.schedules import parse_schedule
from recommender.settings import Duration, Settings
from recommender.sources.connections import named_namespaces, open_sources
from recommender.store.documents import DocumentStore
from recommender.store.latest import report_like_a_run

GROUPS = reconcile.GROUPS
OUTPUTS = ()
USAGE = "%(prog)s --schedule CRON [--reconcile --store DIR [--yes]] [options]"
_LOG = logging.getLogger(__name__)


class Flags(ListeningFlags, reconcile.Flags):
    schedule: str = flag("as in a CronJob; the first run is at start", ..., metavar="CRON")
    reconcile: bool = flag("make each run a pass of `recommend reconcile`; needs --store", False)
    time_zone: str = flag("of the schedule (default: UTC)", "UTC", metavar="ZONE")
    deadline: Duration = flag("stop a run that takes longer (default: 2h)", "2h")
    port: int = flag("default: 8080", 8080, metavar="PORT")
    report_token_file: Path | None = flag(
        f"the bearer token for /report, needed beyond loopback [{TOKEN_VARIABLE}]"
    )
    metrics_token_file: Path | None = flag("a bearer token that opens only the series that name workloads")


def run(flags: Flags, settings: Settings) -> int:
    schedule = parse_schedule(flags.schedule, flags.time_zone)
    schedule.next_after(datetime.now(UTC))  # refuses 30 February
    access, namespaces = _access(flags), _scope(settings)
    command = [*REPORT_COMMAND, *_pass_words(flags, settings), *_report_flags(flags)]
    passes_in = settings.store if flags.reconcile else None
    runner = Runner(command, flags.deadline, load_catalog(settings.gpus), passes_in)
    routes = report_routes(access, lambda: runner.state, LastPass(settings.store, namespaces))
    with HttpServer(routes, flags.address, flags.port, flags.tls()) as server:
        try:
            if settings.store and (
                stored := report_like_a_run(DocumentStore(settings.store), settings, namespaces)
            ):
                runner.restore(stored)
        except RightsizerError as error:
            _LOG.warning("Starting without a stored report. %s", error)
        serve(schedule, runner, server)
    return 0


def _access(flags: Flags) -> ReportAccess:
    token_text = os.environ.get(TOKEN_VARIABLE) or None
    tls = flags.tls()
    access = ReportAccess(
        is_loopback(flags.address),
        flags.report_token_file,
        token_text,
        flags.metrics_token_file,
        demands_certificate=bool(tls and tls.client_ca_file),
    )
    tokens = access.metrics_tokens()
    if access.on_loopback:
        return access
    if not access.report_tokens():
        _LOG.warning("/report is closed, as %s is not loopback. %s", flags.address, HOW_TO_OPEN)
    if not (tokens or access.demands_certificate):
        _LOG.warning("/metrics leaves out every namespace and workload. Pass --metrics-token-file.")
    if tokens and not tls:
        _LOG.warning("No token is taken from another machine. Give --tls-cert-file and --tls-key-file.")
    return access


def _pass_words(flags: Flags, settings: Settings) -> list[str]:
    """Returns the words that make a run a pass, or none without --reconcile."""
    if flags.reconcile:
        if not settings.store:
            raise UsageError("A pass leaves its report in the store.", "Add --store DIR.")
        reconcile.check_usage(flags, settings)
        return ["reconcile", f"--lease-namespace={flags.lease_namespace}", *(["--yes"] if flags.yes else [])]
    for name in ("yes", "lease_namespace", "model", "notify_email_domains", "notify_repeat_after"):
        if flags.given(name):
            option = declared(name, Flags if name in Flags.model_fields else Settings)["flags"][-1]
            raise UsageError(f"{option} is for --reconcile.", "Add that, or leave this out.")
    return []


def _report_flags(flags: Flags) -> list[str]:
    """Returns the flags that were given for the report. Each run reads variables and files for itself."""
    words = ["--output=json", *([f"--config={flags.config}"] if flags.config else [])]
    for name, given in flags.given_settings.items():
        option = declared(name)["flags"][-1]
        values = given if isinstance(given, list) else [given]
        words += (option if value is True else f"{option}={value}" for value in values)
    return words


def _scope(settings: Settings) -> tuple[str, ...]:
    """Returns the namespaces to read, or none for all, and refuses settings that no run could use."""
    pipeline.options_of(settings)
    if settings.demo or settings.files:
        return settings.namespaces
    _, kube = open_sources(settings)
    return named_namespaces(settings, kube)
