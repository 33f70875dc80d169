"""The real JupyterHub on loopback, whose servers are pods on a real API server.

    with JupyterHub(control_plane, "jhub", tmp_path / "hub") as hub:
        pod = hub.start("ada", manifests.pod("jhub", "jupyter-ada", limits=ONE_GPU), active_at=yesterday)
        hub.start("ada", manifests.pod("jhub", "jupyter-ada--big"), server="big")
        hub.set_activity("ada", now)
        settings_file.write_text(hub.settings)    # or hub.url and hub.token_file

A stop deletes the pod, and ends when that has gone. Until then the hub answers 202, after `stop_seconds`.
"""

import json
import secrets
import sys
from pathlib import Path
from urllib.parse import quote

from tests.servers import processes

SCOPES = ("list:users", "read:servers", "admin:server_state", "delete:servers")


class JupyterHub:
    """`token_file` has the scopes that the docs ask for, and `token_without(scope)` all but one."""

    def __init__(self, api, namespace, folder, stop_seconds=1):
        folder.mkdir(parents=True, exist_ok=True)
        self.namespace, self._api, self._folder = namespace, api, folder
        port = processes.free_port()
        self.url, self.token_file = f"http://127.0.0.1:{port}", folder / "token"
        tokens = {name: secrets.token_hex(16) for name in ("admin", "all", *SCOPES)}
        self.token_file.write_text(tokens["all"] + "\n")
        self._session, self._tokens = processes.direct_session(), tokens
        self._session.headers["Authorization"] = f"token {tokens['admin']}"
        self._given = {
            "port": port,
            "namespace": namespace,
            "api": [api.url, api.token, str(api.ca_file)],
            "stop_seconds": stop_seconds,
            "services": [
                (tokens["admin"], ["admin:users", "admin:servers"]),
                *((tokens[name], [each for each in SCOPES if each != name]) for name in ("all", *SCOPES)),
            ],
        }

    def __enter__(self):
        variables = {"HUB": json.dumps(self._given), "PYTHONPATH": str(Path(__file__).parents[2])}
        self._process = processes.Process(
            self._folder, Path(sys.executable), "-m", "tests.servers.jupyterhub_process", env=variables
        )
        try:
            self._process.wait_until_serving(self._session, f"{self.url}/hub/api/users")
        except BaseException:
            self._process.stop()
            raise
        return self

    def __exit__(self, *_):
        self._process.stop()

    @property
    def settings(self):
        """Its table in a settings file."""
        values = {"namespace": self.namespace, "url": self.url, "token_file": self.token_file}
        return "[[jupyterhubs]]\n" + "".join(f'{key} = "{value}"\n' for key, value in values.items())

    def token_without(self, scope):
        return self._tokens[scope]

    def start(self, user, manifest, server="", active_at=None):
        """Presses Start, and returns the pod. That counts as activity, unless `active_at` is given."""
        self._call("POST", user, accept=(409,))
        self._call("POST", user, f"/servers/{quote(server)}", {"manifest": manifest})
        processes.wait_for(lambda: self.servers(user)[server]["ready"], f"the server of {user}")
        if active_at:
            self.set_activity(user, active_at, server)
        return self._api.get("Pod", manifest["metadata"]["name"], self.namespace)

    def stop(self, user, server=""):
        """Presses Stop."""
        self._call("DELETE", user, f"/servers/{quote(server)}")

    def set_activity(self, user, at, server=""):
        """Sets any time, where the hub's own API takes only a later one that is not far ahead."""
        self._call("POST", user, "/set-activity", {"server": server, "at": at.timestamp()})

    def servers(self, user):
        """The user's servers by name, the stopped ones too, as the hub describes them."""
        return self._call("GET", user, "?include_stopped_servers").json()["servers"]

    def _call(self, method, user, rest="", body=None, accept=()):
        url = f"{self.url}/hub/api/users/{quote(user, safe='')}{rest}"
        reply = self._session.request(method, url, json=body, timeout=90)
        assert reply.ok or reply.status_code in accept, reply.text
        return reply
