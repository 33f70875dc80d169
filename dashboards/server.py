"""The dashboard's process: Streamlit with safe options, reading ahead so that pages are quick.

`recommend dashboard` runs this file with one argument, a Launch as JSON.
"""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

from dashboards.reading import ContentsReader, open_app
from models.errors import RightsizerError
from recommender.dashboard_process.launch import Launch

_READ_AHEAD_SECONDS = 10
_STOP_SECONDS = 5

# Flags, since they win over a .streamlit/config.toml in the user's folder or home.
_OPTIONS = {
    "global.developmentMode": "false",
    "browser.gatherUsageStats": "false",
    "logger.hideWelcomeMessage": "true",
    "logger.level": "warning",
    "client.showErrorDetails": "none",
    "client.showErrorLinks": "false",
    "client.toolbarMode": "minimal",
    "client.disableDataExport": "true",  # the built-in CSV export would not defuse formulas
    "runner.postScriptGC": "false",  # it would walk the whole report after every page
    "runner.magicEnabled": "false",
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "server.baseUrlPath": "",
    "server.enableCORS": "true",
    "server.enableXsrfProtection": "true",
    "server.enableStaticServing": "false",
    "server.enableAgentApi": "false",
    "server.maxUploadSize": "1",
    "theme.font": "sans-serif",
    "theme.baseRadius": "8px",
    "theme.paddingTop": "1rem",
    "theme.paddingBottom": "3rem",
    "theme.light.primaryColor": "#2563eb",
    "theme.light.backgroundColor": "#ffffff",
    "theme.light.secondaryBackgroundColor": "#f3f5f8",
    "theme.light.borderColor": "#e2e7ee",
    "theme.light.textColor": "#17202c",
    "theme.dark.primaryColor": "#6ea3ff",
    "theme.dark.backgroundColor": "#0f141b",
    "theme.dark.secondaryBackgroundColor": "#1b232e",
    "theme.dark.borderColor": "#283342",
    "theme.dark.textColor": "#e6ebf2",
}


def streamlit_arguments(launch: Launch) -> list[str]:
    options = _OPTIONS | {"server.address": launch.address, "server.port": str(launch.port)}
    hosts = dict.fromkeys(("localhost", "127.0.0.1", "::1", launch.address, *launch.allowed_hosts))
    return [
        "run",
        str(Path(__file__).with_name("app.py")),
        *(f"--{name}={value}" for name, value in options.items()),
        *(f"--server.allowedHosts={name}" for name in hosts),
    ]


def disable_address_lookups() -> None:
    """Keeps Streamlit from asking an outside service for this machine's address.

    It does that for any request from an unknown origin, and has no option against it. If a release renames
    the two functions, or stops calling them through their module, this refuses to go on.
    That is why pyproject.toml pins Streamlit's minor version.
    """
    from streamlit import __version__, net_util
    from streamlit.web.server import server_util

    for name in ("get_external_ip", "get_internal_ip"):
        if not hasattr(net_util, name) or getattr(server_util, "net_util", None) is not net_util:
            raise RightsizerError(
                f"Streamlit {__version__} does not use net_util.{name}, so we cannot keep it offline.",
                "Reinstall gpu-rightsizer, which asks for a version of Streamlit that it knows.",
            )
        setattr(net_util, name, lambda: None)


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the command that started us is gone
    signal.raise_signal(signal.SIGTERM)
    time.sleep(_STOP_SECONDS)
    os._exit(1)


def _read_ahead(reader: ContentsReader) -> None:
    known = None
    while True:
        with contextlib.suppress(Exception):  # the next page meets it too, and reports it
            if (contents := reader.contents()) is not known:
                known = contents
                gc.collect()  # the report before may be large
        time.sleep(_READ_AHEAD_SECONDS)


def main(launch_json: str) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger().handlers = [logging.NullHandler()]
    for package in ("dashboards", "recommender", "collectors"):
        logging.getLogger(package).addHandler(handler)

    # What the first page would otherwise wait for.
    from streamlit.web import cli

    import dashboards.frame  # noqa: F401

    try:
        disable_address_lookups()
    except RightsizerError as error:
        sys.exit(f"error: {error}")
    # A report is millions of objects without cycles; by default, collecting slows its reading.
    gc.set_threshold(100_000)
    reader = open_app(launch_json).reader
    reader.contents()
    threading.Thread(target=_read_ahead, args=(reader,), daemon=True).start()
    cli.main([*streamlit_arguments(Launch.model_validate_json(launch_json)), "--", launch_json])


if __name__ == "__main__":
    main(sys.argv[1])
