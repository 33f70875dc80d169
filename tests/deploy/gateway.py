"""Sits in front of the real API server and notes which right each request used."""

import re
from typing import NamedTuple

import urllib3

from tests.servers.loopback import LoopbackServer, Reply

_RESOURCE = re.compile(r"/(?:api|apis/(?P<group>[^/]+))/[^/]+/(?P<rest>.+)")
_WRITES = {"POST": "create", "PATCH": "patch", "PUT": "update", "DELETE": "delete"}


class Right(NamedTuple):
    verb: str
    group: str
    resource: str


def rights_in(rules):
    return {
        Right(verb, group, resource)
        for rule in rules
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    }


class Gateway(LoopbackServer):
    """Passes each request on with the caller's own token. `used` and `refused` are sets of Right."""

    def __init__(self, control_plane):
        super().__init__(control_plane.authority.issue("gateway"), keep_alive=True)
        self._upstream = urllib3.connection_from_url(
            control_plane.url, ca_certs=str(control_plane.ca_file), maxsize=16, retries=False, timeout=90
        )
        self.used, self.refused = set(), set()

    @property
    def lacked(self):
        """The rights that were refused wherever they were tried. A pass asks across the cluster first."""
        return self.refused - self.used

    def __exit__(self, *details):
        super().__exit__(*details)
        self._upstream.close()

    def answer(self, request):
        passed = ("Authorization", "Accept", "Content-Type", "User-Agent")
        headers = {name: request.headers[name] for name in passed if name in request.headers}
        response = self._upstream.request(request.method, request.target, request.body, headers=headers)
        if right := _right(request):
            (self.refused if response.status in (401, 403) else self.used).add(right)
        return Reply(response.status, response.data, {"Content-Type": response.headers["Content-Type"]})


def _right(request):
    """None for discovery, which is open to every account."""
    match = _RESOURCE.fullmatch(request.path)
    if not match:
        return None
    parts = match["rest"].split("/")
    if parts[0] == "namespaces" and len(parts) > 2:
        parts = parts[2:]
    verb = _WRITES.get(request.method) or ("get" if len(parts) > 1 else "list")
    return Right(verb, match["group"] or "", "/".join(parts[:1] + parts[2:]))
