"""Decides which servers and namespaces a run reads."""

import zlib
from datetime import datetime

from collectors.cluster import Cluster, Fetch, Keeper, list_namespaces
from collectors.kube.groups import Groups
from collectors.sources import Collection
from models.devices.catalog import load_catalog
from models.errors import UsageError
from models.kube.kinds import load_kinds
from models.usage.buckets import Window
from models.usage.history import History
from recommender.settings import Settings
from recommender.sources.connections import named_namespaces, open_sources


def collect_cluster(settings: Settings, window: Window, now: datetime) -> Collection:
    prometheus, kube = open_sources(settings)
    if window.start >= now.timestamp():
        raise UsageError("The window lies in the future.", "Check --end.")
    named = named_namespaces(settings, kube)
    api = Groups(kube) if kube else None
    keeper: Keeper | None = None
    stored: list[str] = []
    if settings.store:
        from recommender.store.persistence import open_history

        identity = prometheus.identity if prometheus else {"cluster_label": settings.cluster_label or ""}
        identity |= {"api_server": kube.server} if kube else {}
        store = open_history(settings, identity)
        stored = [] if named else list(store.namespaces(window))

        def keeper(namespace: str, part: Window, fetch: Fetch | None) -> History:
            return store.history(namespace, part, now, fetch)

    kinds, catalog = load_kinds(settings.kinds), load_catalog(settings.gpus)
    cluster = Cluster(prometheus, api, keeper, kinds, catalog, settings.group_by_label)
    scope = sorted(named or list_namespaces(prometheus, api, window).union(stored))
    index, count = settings.shard or (0, 1)
    mine = [name for name in scope if zlib.crc32(name.encode()) % count == index]
    return cluster.collect(scope, mine, window, named=bool(named))
