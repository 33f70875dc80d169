"""Visits the dashboard. From cheap to costly: in this process, over a server's WebSocket, or in a browser."""

import contextlib
import html
import json
import re
import shutil
import subprocess
import sys
from importlib import resources
from unittest import mock
from urllib.parse import parse_qsl

import pytest
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

from recommender.dashboard_process.launch import Launch
from tests.servers.processes import START_TIMEOUT_S, WAIT_TIMEOUT_S, direct_session, free_port, wait_for

PAGES = ("", "workloads", "idle", "capacity", "plan", "changes", "health")
_QUIET_BROWSER = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)


class Shown:
    """One page: `text` is what it reads, and `wire` every byte that the server sent for it."""

    def __init__(self, messages):
        elements = [each.delta.new_element for each in messages if each.delta.HasField("new_element")]
        self.kinds = [each.WhichOneof("type") for each in elements]
        self.html = "".join(each.html.body for each in elements if each.html.body.startswith("<div"))
        self.text = " ".join(html.unescape(re.sub("<[^>]*>", " ", self.html)).split())
        self.to_copy = [html.unescape(text) for text in re.findall("</button><pre>([^<]*)", self.html)]
        self.charts = [
            json.loads(element.vega_lite_chart.spec)
            for element in elements
            if element.HasField("vega_lite_chart")
        ]
        self.title = [
            message.page_config_changed.title for message in messages if message.page_config_changed.title
        ][-1]
        self.wire = b"".join(each.SerializeToString() for each in messages).decode(errors="replace")
        sessions = (each.new_session.config for each in messages if each.HasField("new_session"))
        self.config = next(sessions, None)
        assert "exception" not in self.kinds


class InProcess:
    """Runs the dashboard's own script under Streamlit's test harness, which saves starting a server.

    `InProcess(store=path).visit("idle")`. It has no request headers, so it cannot test a login.
    """

    def __init__(self, **launch):
        self._arguments = ["app.py", Launch(**launch).model_dump_json()]

    def visit(self, address=""):
        from streamlit.components.v2.component_manager import BidiComponentManager
        from streamlit.testing.v1 import AppTest
        from streamlit.util import calc_hash

        path, _, query = address.partition("?")
        app = AppTest.from_file(resources.files("dashboards") / "app.py", default_timeout=WAIT_TIMEOUT_S)
        # The harness can only switch to a page that is a file, and keeps its messages to itself.
        app._page_hash, app.query_params = calc_hash(path or "home"), dict(parse_qsl(query))
        app._bidi_component_manager = BidiComponentManager()  # or each run searches every package for some
        main = sys.modules["__main__"]  # which Streamlit replaces with the script
        try:
            with mock.patch.object(sys, "argv", self._arguments):
                return Shown(app.run()._last_run_msgs)
        finally:
            sys.modules["__main__"] = main


class Dashboard:
    """`with Dashboard(command, "--demo") as dashboard:`; afterwards it has `code` and `stderr`."""

    def __init__(self, command, *arguments, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = command.start("dashboard", *arguments, "--port", self.port, env=env)

    def __enter__(self):
        try:
            wait_for(self._started, "the dashboard", START_TIMEOUT_S)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.wait()

    def wait(self):
        if not self.process.stderr.closed:
            try:
                self.stderr = self.process.communicate(timeout=WAIT_TIMEOUT_S)[1]
            except subprocess.TimeoutExpired:
                self.process.kill()
                raise
        self.code = self.process.returncode

    def _started(self):
        assert self.process.poll() is None, self.process.stderr.read()
        return self.answers()

    def answers(self):
        with contextlib.suppress(OSError), direct_session() as session:
            return session.get(f"{self.url}/_stcore/health", timeout=30).ok
        return False

    def visit(self, address="", headers=(), **options):
        request = BackMsg()
        request.rerun_script.page_name, _, request.rerun_script.query_string = address.partition("?")
        options = {"proxy": None, "max_size": None, "open_timeout": WAIT_TIMEOUT_S} | options
        url = options.pop("url", f"ws://127.0.0.1:{self.port}") + "/_stcore/stream"
        with connect(url, additional_headers=headers, **options) as socket:
            socket.send(request.SerializeToString())
            messages = [ForwardMsg.FromString(socket.recv(WAIT_TIMEOUT_S))]
            while not messages[-1].HasField("script_finished"):
                messages.append(ForwardMsg.FromString(socket.recv(WAIT_TIMEOUT_S)))
        return Shown(messages)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=WAIT_TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET_BROWSER)


def open_tab(context):
    """A page that notes each address it fetches in `fetched`, and each script error in `errors`."""
    tab = context.new_page()
    tab.set_viewport_size({"width": 1440, "height": 1000})
    tab.set_default_timeout(WAIT_TIMEOUT_S * 1000)
    tab.fetched, tab.errors = [], []
    tab.on("request", lambda request: tab.fetched.append(request.url))
    tab.on("pageerror", lambda error: tab.errors.append(str(error)))
    return tab
