"""A proxy in front of a real Prometheus that plays the gateways and faults users meet.

    with Proxy(prometheus.url, tls=True, bearer="secret", prefix="/prometheus") as proxy:
        ...  # give the product proxy.url and proxy.ca_file
        assert len(proxy.requests) < 20

    Proxy(prometheus.url, tenancy={"ml0"})                            # OpenShift's port 9092
    Proxy(prometheus.url, faults=[status(503), status(503)])          # twice, then the real answers
    Proxy(prometheus.url, faults=lambda request: LOGIN_PAGE)          # always
    Proxy(prometheus.url, faults=lambda request: HANG if "DCGM" in request.query else None)

`bearer`, `basic`, `headers`, `warnings` and `faults` are attributes that may change while it runs.
"""

import base64
import tempfile
import urllib.parse
from pathlib import Path

import urllib3

from tests.servers import certificates, tenancy
from tests.servers.loopback import LoopbackServer, Reply

LOGIN_PAGE = Reply(200, "<!DOCTYPE html><html><title>Log in</title></html>", {"Content-Type": "text/html"})
HANG = "hang"  # No answer until the proxy stops.
DISCONNECT = "disconnect"  # The connection closes with no answer.


def status(code, body="", headers=None):
    """A fault as a gateway gives it: plain text."""
    return Reply(code, body, headers)


def prometheus_error(code, error_type, message):
    """A fault in Prometheus's own JSON, such as `prometheus_error(422, "execution", "...")`."""
    return Reply(code, {"status": "error", "errorType": error_type, "error": message})


class Proxy(LoopbackServer):
    """Records every `loopback.Request` in `requests`, checks it, and forwards it to `upstream`.

    bearer, basic       the token, or the (user, password), without which the answer is 401
    headers             headers that must be present with these values, such as Mimir's X-Scope-OrgID
    tls                 serves HTTPS under a private CA, whose certificate is `ca_file`
    client_certificate  TLS that also demands the files in `client.certificate` and `client.key`
    prefix              the path under which the API lives; `url` includes it
    max_url_length      longer URLs get 414
    tenancy             the namespaces that the caller may see (True for any); see `tenancy.py`
    warnings            added to each successful reply
    faults              a list with one entry for each request in turn, or a function of the request;
                        each gives a Reply, HANG, DISCONNECT, or None for the real answer
    """

    def __init__(
        self,
        upstream,
        *,
        bearer=None,
        basic=None,
        headers=None,
        tls=False,
        client_certificate=False,
        prefix="",
        max_url_length=None,
        tenancy=None,
        warnings=(),
        faults=(),
    ):
        self.bearer, self.basic, self.headers = bearer, basic, headers or {}
        self.warnings = warnings
        self.faults = faults if callable(faults) else list(faults)
        self.requests = []
        self._upstream, self._prefix = upstream, prefix
        self._connections = urllib3.PoolManager(maxsize=16, retries=False, timeout=300)
        self._max_url_length, self._tenancy = max_url_length, tenancy
        self._folder = tempfile.TemporaryDirectory(prefix="proxy-")
        self.ca_file = self.client = serving = None
        if tls or client_certificate:
            authority = certificates.Authority(Path(self._folder.name))
            self.ca_file, self.client = authority.certificate, authority.issue("client")
            serving = authority.issue("proxy")
        super().__init__(serving, self.ca_file if client_certificate else None)
        self.url += prefix

    def __exit__(self, *details):
        super().__exit__(*details)
        self._connections.clear()
        self._folder.cleanup()

    def answer(self, request):
        self.requests.append(request)
        fault = self._next_fault(request)
        if fault == HANG:
            self.stopping.wait()
        if fault in (HANG, DISCONNECT):
            return None
        return fault or self._refusal(request) or self._forward(request)

    def _next_fault(self, request):
        if callable(self.faults):
            return self.faults(request)
        try:
            return self.faults.pop(0)
        except IndexError:
            return None

    def _refusal(self, request):
        demanded = dict(self.headers)
        if self.bearer:
            demanded["Authorization"] = f"Bearer {self.bearer}"
        if self.basic:
            demanded["Authorization"] = "Basic " + base64.b64encode(":".join(self.basic).encode()).decode()
        if self._max_url_length and len(request.target) > self._max_url_length:
            return Reply(414, "Request-URI Too Large")
        if not request.path.startswith(self._prefix + "/"):
            return Reply(404, "404 page not found")
        if any(request.headers.get(name) != value for name, value in demanded.items()):
            return Reply(401, "Unauthorized")
        return None

    def _forward(self, request):
        path, params = request.path.removeprefix(self._prefix), request.params
        if self._tenancy:
            try:
                params = tenancy.confine(request, path, self._tenancy)
            except tenancy.Refused as refused:
                return Reply(refused.status, str(refused))
        url, form = self._upstream + path, urllib.parse.urlencode(params, doseq=True)
        if request.method == "POST":
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            response = self._connections.request("POST", url, body=form, headers=headers)
        else:
            response = self._connections.request(request.method, f"{url}?{form}")
        content_type = response.headers.get("Content-Type", "text/plain")
        if self.warnings and response.status == 200 and "json" in content_type:
            return Reply(200, response.json() | {"warnings": list(self.warnings)})
        return Reply(response.status, response.data, {"Content-Type": content_type})
