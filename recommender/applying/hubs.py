"""The hubs in the settings, as one run reads them and stops their servers."""

from collections.abc import Sequence
from datetime import timedelta
from urllib.parse import quote

from collectors.hubs import HubClient, HubRefused
from models.kube.hubs import HubServer, HubServers, ServerStop, hub_of
from models.report import Report
from recommender.settings import Settings
from recommender.store.server_stops import change_server_stops, read_server_stops

_KEPT_FOR = timedelta(days=100)  # by then the ledger has the stop, or no report will show the pod again


class LiveHubs:
    """Without a store, a stop is remembered only until the run ends."""

    def __init__(self, settings: Settings) -> None:
        self._clients = {
            hub.namespace: HubClient(hub, settings.timeout)
            for hub in settings.jupyterhubs
            if hub_of(settings.jupyterhubs, hub.namespace)  # which refuses two in one namespace
        }
        self._store = settings.store
        self._read: dict[str, HubServers] = {}
        self.stops = read_server_stops(self._store) if self._store else {}

    def servers(self, namespace: str, *, afresh: bool = False) -> HubServers | None:
        """Asks once in a run, unless `afresh`. A hub that has failed is not waited for again."""
        known = self._read.get(namespace)
        if namespace in self._clients and (known is None or (afresh and not known.unavailable)):
            self._read[namespace] = self._clients[namespace].servers()
        return self._read.get(namespace)

    def stop(self, server: HubServer, record: ServerStop) -> None:
        """Records the stop first, in case of a kill. The request has no body, so nothing is removed."""
        self.record(record)
        own = f"servers/{quote(server.name, safe='')}" if server.name else "server"
        try:
            self._clients[record.namespace].request("DELETE", f"users/{quote(server.user, safe='')}/{own}")
        except HubRefused:
            self.forget([record])
            raise

    def record(self, stop: ServerStop) -> None:
        if self._store:
            change_server_stops(self._store, [stop], ())
        self.stops[stop.namespace, stop.pod] = stop

    def forget(self, stops: Sequence[ServerStop]) -> None:
        if self._store and stops:
            change_server_stops(self._store, (), stops)
        for stop in stops:
            del self.stops[stop.namespace, stop.pod]

    def forget_outdated(self, report: Report) -> None:
        """Forgets the stops of servers that run again, or the user's own next stop would pass for ours."""
        running = {(e.namespace, e.name) for e in report.recommendations if e.kind == "Pod" and e.target}
        if made_at := report.generated_at:
            done = (stop for stop in self.stops.values() if stop.deadline is None and stop.at < made_at)
            self.forget([s for s in done if (s.namespace, s.pod) in running or s.at < made_at - _KEPT_FOR])
