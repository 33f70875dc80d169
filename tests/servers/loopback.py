"""A small threaded HTTP or HTTPS server on loopback, for the stand-ins and proxies."""

import http.server
import json
import ssl
import threading
import urllib.parse
from email.message import Message
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    target: str  # The path and query string, as sent.
    headers: Message
    body: bytes

    @property
    def path(self):
        return urllib.parse.urlsplit(self.target).path

    @property
    def url_params(self):
        """The parameters in the URL, each a list."""
        return urllib.parse.parse_qs(urllib.parse.urlsplit(self.target).query)

    @property
    def params(self):
        """The parameters in the URL and in a form body, each a list."""
        is_form = "x-www-form-urlencoded" in self.headers.get("Content-Type", "")
        return self.url_params | (urllib.parse.parse_qs(self.body.decode()) if is_form else {})

    @property
    def query(self):
        """The PromQL of a query, or the selectors of a series call; else empty."""
        return " ".join(self.params.get("query", []) + self.params.get("match[]", []))


class Reply(NamedTuple):
    """A dictionary as `body` is sent as JSON."""

    status: int
    body: bytes | str | dict = ""
    headers: dict | None = None


class LoopbackServer:
    """Subclasses define `answer(request)`, which gives a Reply, or None to close the connection.

    Each request has a connection of its own, unless `keep_alive` is set to spare the TLS handshakes.
    """

    def __init__(self, key_pair=None, client_ca=None, keep_alive=False):
        self.stopping = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _KeepAliveHandler if keep_alive else _Handler)
        self._server.answer, self._server.stopping = self.answer, self.stopping
        if key_pair:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*key_pair)
            if client_ca:
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_verify_locations(client_ca)
            self._server.socket = context.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.port = self._server.server_address[1]
        self.url = f"{'https' if key_pair else 'http'}://127.0.0.1:{self.port}"

    def answer(self, request):
        raise NotImplementedError

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(http.server.BaseHTTPRequestHandler):
    CONNECTION = "close"
    disable_nagle_algorithm = True  # or a reply's body would wait for the headers to be acknowledged

    def handle(self):
        try:
            super().handle()
        except (ssl.SSLError, ConnectionError):
            # A client that distrusts us or gives up is what some tests are about.
            return

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        reply = None if self.server.stopping.is_set() else self.server.answer(request)
        if reply is None:
            self.close_connection = True
            return
        is_json = isinstance(reply.body, dict)
        content = json.dumps(reply.body) if is_json else reply.body
        content = content.encode() if isinstance(content, str) else content
        defaults = {
            "Content-Type": "application/json" if is_json else "text/plain",
            "Content-Length": len(content),
            "Connection": self.CONNECTION,
        }
        self.send_response(reply.status)
        for name, value in (defaults | (reply.headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        """Requests are recorded by those who need them, not printed."""


class _KeepAliveHandler(_Handler):
    CONNECTION = "keep-alive"
    protocol_version = "HTTP/1.1"
