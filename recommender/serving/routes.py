"""The HTTP server: /healthz, /metrics and /report. It only reads what the last run left."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from models.errors import RightsizerError
from recommender.serving import metrics
from recommender.serving.access import ReportAccess
from recommender.serving.runs import State

MAX_CONNECTIONS = 64
_CLIENT_TIMEOUT_SECONDS = 30
_TEXT = "text/plain; charset=utf-8"


class Routes(socketserver.ThreadingTCPServer):
    """Not http.server's own class, which looks the host's name up in DNS before it listens."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, address: str, port: int, access: ReportAccess, state: Callable[[], State]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.access, self.state = access, state
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        try:
            super().__init__((address, port), _Handler)
        except OSError as error:
            raise RightsizerError(
                f"Cannot listen on {address}, port {port}: {error.strerror}.",
                "Choose another --port or --address.",
            ) from error
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self.server_address[1]}"

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """A connection past the limit is closed at once."""
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):  # the client left
                super().finish_request(request, client_address)
        finally:
            self._slots.release()


class _Handler(BaseHTTPRequestHandler):
    server: Routes
    timeout = _CLIENT_TIMEOUT_SECONDS

    def do_GET(self) -> None:
        path, state = self.path.partition("?")[0], self.server.state()
        if path == "/healthz":  # alive, even if runs fail: a restart would not mend Prometheus
            self._say(HTTPStatus.OK, "ok")
        elif path == "/metrics":
            body = metrics.run_metrics(state.runs) + state.report_metrics
            self._send(HTTPStatus.OK, body, metrics.CONTENT_TYPE)
        elif path == "/report":
            self._send_report(state)
        else:
            status = HTTPStatus.OK if path == "/" else HTTPStatus.NOT_FOUND
            self._say(status, "The routes are /healthz, /metrics and /report.")

    do_HEAD = do_GET

    def _send_report(self, state: State) -> None:
        headers = self.headers
        if refusal := self.server.access.refusal(headers.get("Authorization", ""), headers.get("Host", "")):
            self._say(*refusal)
        elif state.report_json is None:
            self._say(HTTPStatus.SERVICE_UNAVAILABLE, "No run has succeeded yet. See the server's log.")
        else:
            self._send(HTTPStatus.OK, state.report_json, "application/json")

    def _say(self, status: HTTPStatus, text: str) -> None:
        self._send(status, f"{text}\n".encode(), _TEXT)

    def _send(self, status: HTTPStatus, body: bytes, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def version_string(self) -> str:
        return "gpu-rightsizer"

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged: a caller may have put the token in the URL."""
