"""Runs JupyterHub for `jupyterhub.py`, with no proxy, and with a spawner that stands in for KubeSpawner."""

import asyncio
import json
import os
import re
from datetime import UTC, datetime

from jupyterhub import apihandlers
from jupyterhub.app import JupyterHub
from jupyterhub.objects import Server
from jupyterhub.proxy import Proxy
from jupyterhub.spawner import Spawner
from traitlets.config import Config

from tests.servers.api_client import ApiClient


class NoProxy(Proxy):
    should_start = False

    async def add_route(self, routespec, target, data):
        """Callers use the hub's own port."""

    async def delete_route(self, routespec):
        """No route was added."""

    async def get_all_routes(self):
        return {}


class PodSpawner(Spawner):
    """Makes the pod in the user's options, and marks and remembers it with KubeSpawner's keys."""

    pod_name = None

    async def start(self):
        pod, names = self.user_options["manifest"], {"username": self.user.name, "servername": self.name}
        metadata, self.pod_name = pod["metadata"], pod["metadata"]["name"]
        for key, name in names.items():
            metadata.setdefault("labels", {})[f"hub.jupyter.org/{key}"] = re.sub(r"[^a-z0-9]", "0", name)
            if name:
                metadata.setdefault("annotations", {})[f"hub.jupyter.org/{key}"] = name
        metadata["labels"]["component"] = "singleuser-server"
        API.create(pod, GIVEN["namespace"])
        return "127.0.0.1", GIVEN["port"]

    async def poll(self):
        return None if self.pod_name and API.find("Pod", self.pod_name, GIVEN["namespace"]) else 1

    async def stop(self, now=False):
        if await self.poll() is None:
            API.delete("Pod", self.pod_name, GIVEN["namespace"])
        while await self.poll() is None:
            await asyncio.sleep(0.1)

    def get_state(self):
        return {"pod_name": self.pod_name, "namespace": GIVEN["namespace"]}


class SetActivity(apihandlers.APIHandler):
    def post(self, user):
        given = self.get_json_body()
        spawner = self.find_user(user).orm_spawners[given["server"]]
        spawner.last_activity = datetime.fromtimestamp(given["at"], UTC).replace(tzinfo=None)
        self.db.commit()


async def _is_up(server, *_, **__):
    """No program runs in a pod here, so the hub must not wait for one to answer."""
    return type("Reply", (), {"headers": {}})


if __name__ == "__main__":
    GIVEN = json.loads(os.environ["HUB"])
    API = ApiClient(*GIVEN["api"])
    Server.wait_up = _is_up
    apihandlers.default_handlers.insert(0, (r"/api/users/([^/]+)/set-activity", SetActivity))
    services = {f"service-{number}": each for number, each in enumerate(GIVEN["services"])}
    settings = {
        "hub_bind_url": f"http://127.0.0.1:{GIVEN['port']}",
        "proxy_class": NoProxy,
        "spawner_class": PodSpawner,
        "authenticator_class": "null",
        "db_url": "sqlite:///:memory:",
        "allow_named_servers": True,
        "last_activity_interval": 0,
        "api_page_default_limit": 2,  # so that a few users take several pages
        "api_page_max_limit": 2,
        "tornado_settings": {"slow_stop_timeout": GIVEN["stop_seconds"]},
        "services": [{"name": name, "api_token": token} for name, (token, _) in services.items()],
        "load_roles": [
            {"name": name, "services": [name], "scopes": scopes} for name, (_, scopes) in services.items()
        ],
    }
    app = JupyterHub.instance(config=Config({"JupyterHub": settings}))
    app.launch_instance([])
