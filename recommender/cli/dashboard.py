"""`recommend dashboard`: checks what it was given, then runs the dashboard until it is stopped."""

import argparse
import contextlib
import ipaddress
import logging
import os
import re
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

from collectors.documents import read_document
from models.errors import RightsizerError, UsageError
from recommender.cli.arguments import length
from recommender.settings import Settings

GROUPS = ("store", "kubernetes")
OUTPUTS = ()
USAGE = "%(prog)s (--store DIR | --report R | --demo) [options]"

_LOG = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    unset = argparse.SUPPRESS  # these two are settings, which a variable or the file may also give
    shown = parser.add_argument_group("what to show").add_argument
    shown("--report", type=Path, metavar="R", help="a report saved with -o json; --store adds its charts")
    shown("--plan", type=Path, metavar="P", help="a plan saved with -o json (default: the store's latest)")
    shown("--demo", action="store_true", default=unset, help="a built-in synthetic cluster")
    shown("-n", "--namespace", dest="namespaces", action="append", default=unset, metavar="NS",
          help="only this namespace; repeat for more (default: all)")  # fmt: skip
    shown("--stale-after", type=length, metavar="LENGTH", help="warn of an older report (default: 36h)")

    server = parser.add_argument_group("server").add_argument
    server("--port", type=_port, default=8501, metavar="N", help="default: 8501")
    server("--address", type=_address, default="127.0.0.1", metavar="IP", help="default: 127.0.0.1")
    server("--allowed-host", type=_host, action="append", default=[], metavar="HOST",
           help="a name that browsers use for it, besides localhost; repeat for more")  # fmt: skip

    about = "each viewer sees only the namespaces where Kubernetes lets them list pods"
    login = parser.add_argument_group("behind a login proxy", about).add_argument
    login("--user-header", type=_header, metavar="NAME", help="such as X-Forwarded-User")
    login("--groups-header", type=_header, metavar="NAME", help="such as X-Forwarded-Groups")
    login("--user-prefix", default="", metavar="TEXT", help="the API server's --oidc-username-prefix")
    login("--group-prefix", default="", metavar="TEXT", help="the API server's --oidc-groups-prefix")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from models.plan import Plan
    from models.report import Report
    from recommender.dashboard_process.launch import STALE_AFTER_SECONDS, Launch, Login
    from recommender.dashboard_process.process import run_server, until_stopped
    from recommender.serving.listening import listen

    with until_stopped(), contextlib.ExitStack() as cleanup:
        _check_flags(arguments, settings)
        listen(arguments.address, arguments.port).close()  # so that a port in use is named at once
        report, plan = _checked(arguments.report, Report, cleanup), _checked(arguments.plan, Plan, cleanup)
        store = _store(settings, cleanup)
        _warn_of_exposure(arguments)
        given = vars(arguments)
        launch = Launch(
            address=arguments.address,
            port=arguments.port,
            allowed_hosts=arguments.allowed_host,
            store=store,
            report=report,
            plan=plan,
            namespaces=settings.namespaces,
            stale_after_seconds=arguments.stale_after or STALE_AFTER_SECONDS,
            login=Login.model_validate(given) if arguments.user_header else None,
            flags={name: value for name, value in given.items() if name in Settings.model_fields},
            config=arguments.config,
        )
        run_server(launch)
    return 0


def _check_flags(arguments: argparse.Namespace, settings: Settings) -> None:
    if not (settings.demo or settings.store or arguments.report):
        raise UsageError("There is nothing to show.", "Pass --store DIR, --report R or --demo.")
    if settings.demo and (arguments.report or arguments.plan or "store" in arguments):
        raise UsageError("--demo excludes --store, --report and --plan.", "Drop one.")
    if arguments.user_header:
        from recommender.sources.connections import require_kube

        require_kube(settings)
    elif arguments.groups_header or arguments.user_prefix or arguments.group_prefix:
        raise UsageError(
            "--groups-header and the prefixes have no effect without --user-header.",
            "Name the header in which the login proxy sends the user.",
        )


def _store(settings: Settings, cleanup: contextlib.ExitStack) -> Path | None:
    if settings.demo:
        from recommender import pipeline
        from recommender.dashboard_process.demo_store import fill_demo_store

        pipeline.collect(settings, now := datetime.now(UTC))  # refuses a namespace that the demo lacks
        store = _temporary_folder(cleanup)
        _LOG.info("Building the demo from synthetic data.")
        fill_demo_store(store, now)
        return store
    if settings.store and not os.path.isdir(settings.store):  # noqa: PTH112 (Path.is_dir can raise)
        if os.path.lexists(settings.store):
            raise UsageError(f"{settings.store} is not a folder.", "For a saved report, use --report.")
        _LOG.warning("There is no %s yet; the dashboard is empty until a run fills it.", settings.store)
    return settings.store


def _checked(path: Path | None, shape: type[BaseModel], cleanup: contextlib.ExitStack) -> Path | None:
    """Where the server can read a document that is known to be sound."""
    if path is None:
        return None
    document = read_document(path, shape)
    if path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd")):
        return path
    copy = _temporary_folder(cleanup) / "document.json"  # a pipe can be read only once, and only here
    copy.write_text(document.model_dump_json(), encoding="utf-8")
    return copy


def _temporary_folder(cleanup: contextlib.ExitStack) -> Path:
    try:
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpu-rightsizer-")))
    except OSError as error:
        raise RightsizerError("Cannot make a temporary folder.", "Set TMPDIR to a writable one.") from error


def _warn_of_exposure(arguments: argparse.Namespace) -> None:
    if ipaddress.ip_address(arguments.address).is_loopback:
        return
    if arguments.user_header:
        _LOG.warning("Whoever reaches this port can claim to be anyone. Let only the login proxy reach it.")
    else:
        _LOG.warning("There is no login: whoever reaches this port sees every namespace shown.")
    if not arguments.allowed_host:
        _LOG.warning("Pages stay blank under any name but localhost. Add yours with --allowed-host.")


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError("give a number from 1 to 65535")
    return int(text)


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise argparse.ArgumentTypeError("give an IP address, such as 127.0.0.1 or 0.0.0.0") from None


def _host(text: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[A-Za-z0-9._-]+|[0-9A-Fa-f]*(:[0-9A-Fa-f]*){2,7}", text):
        raise argparse.ArgumentTypeError("give a name without a scheme or port, such as gpus.example.com")
    return text


def _header(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise argparse.ArgumentTypeError("give a header's name, such as X-Forwarded-User")
    return text
