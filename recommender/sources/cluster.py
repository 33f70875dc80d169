"""Decides which servers and namespaces a run reads."""

import zlib
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from collectors.attribution.cluster_view import StopFacts
from collectors.cluster import ClusterReader, list_namespaces, namespace_list_warning
from collectors.hubs import HubClient
from collectors.kube.groups import Groups
from collectors.sources import Collection
from models.devices.catalog import load_catalog
from models.errors import UsageError
from models.kube.hubs import hub_of
from models.kube.kinds import load_kinds
from models.kube.opt_outs import max_snooze_in
from models.usage.buckets import Window
from recommender.settings import Settings
from recommender.sources.connections import named_namespaces, open_sources


def is_in_shard(namespace: str, settings: Settings) -> bool:
    index, count = settings.shard or (0, 1)
    return zlib.crc32(namespace.encode()) % count == index


def _stop_facts(settings: Settings, now: datetime, namespace: str, *, asks_hub: bool) -> StopFacts:
    """Asks the namespace's hub, if it has one. Without the API server, it could not be matched to pods."""
    facts = StopFacts(now.astimezone(UTC).date(), max_snooze_in(settings.automation, namespace))
    hub = hub_of(settings.jupyterhubs, namespace)
    if not (hub and asks_hub):
        return facts
    from recommender.store.server_stops import read_server_stops

    stops = read_server_stops(settings.store).values() if settings.store else ()
    return replace(
        facts,
        hub=HubClient(hub, settings.timeout).servers(),
        server_stops={stop.pod: stop for stop in stops if stop.namespace == namespace},
    )


def collect_cluster(settings: Settings, window: Window, now: datetime) -> Collection:
    prometheus, kube = open_sources(settings)
    if window.start >= now.timestamp():
        raise UsageError("The window lies in the future.", "Check --end.")
    named = named_namespaces(settings, kube)
    api = Groups(kube) if kube else None
    store = None
    if settings.store:
        from recommender.store.histories import HistoryStore
        from recommender.store.persistence import asked_retention

        identity = prometheus.identity if prometheus else {"cluster_label": settings.cluster_label or ""}
        identity |= {"api_server": kube.server} if kube else {}
        store = HistoryStore(
            settings.store, identity, asked_retention(settings), same_cluster=settings.same_cluster
        )

    kinds, catalog = load_kinds(settings.kinds), load_catalog(settings.gpus)
    cluster = ClusterReader(
        prometheus,
        api,
        store,
        now,
        kinds,
        catalog,
        settings.group_by_label,
        settings.owner_keys,
        settings.latency_limits,
        stop_facts=partial(_stop_facts, settings, now, asks_hub=api is not None),
    )
    stored = store.namespaces(window) if store and not named else ()
    scope = sorted(named or list_namespaces(prometheus, api, window).union(stored))
    in_shard = [name for name in scope if is_in_shard(name, settings)]
    warning = None if named else namespace_list_warning(prometheus)
    collection = cluster.collect(scope, in_shard, window, named=bool(named))
    return replace(collection, findings=(warning, *collection.findings)) if warning else collection
