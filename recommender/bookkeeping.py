"""Carries the ledger through one run: from the store, to each namespace, and then to the nodes."""

from collections.abc import Sequence
from datetime import UTC, datetime

from collectors.sources import Collection
from models.costs.prices import PriceList
from models.devices.catalog import Catalog
from models.followup.ledger import Bookkeeper
from models.ledger import Account
from models.report import Recommendation
from models.usage.workloads import Snapshot
from recommender.settings import Settings
from recommender.sources.cluster import is_in_shard
from recommender.store.ledger import read_accounts


class RunLedger:
    def __init__(
        self, collection: Collection, settings: Settings, now: datetime, catalog: Catalog, prices: PriceList
    ) -> None:
        self._collection, self._settings = collection, settings
        hourly = {model: price.hour for model, price in prices.by_card(catalog).items()}
        self._keeper = Bookkeeper(collection.window, now, catalog, hourly)
        self._stored = (
            read_accounts(settings.store) if settings.store and collection.source == "cluster" else {}
        )
        self._accounts: dict[str | None, Account] = {}

    def add(self, snapshot: Snapshot, entries: Sequence[Recommendation] | None) -> None:
        """Advances a namespace's account. Where its objects or `entries` are unknown, it stays as it was."""
        account = self._account(snapshot.namespace)
        if entries is not None and "Pod" in snapshot.listed_kinds:
            account = self._keeper.of_namespace(
                account, snapshot.workloads, entries, snapshot.listed_kinds, snapshot.nodes
            )
        if (labels := snapshot.constraints.namespace_labels) is not None:
            account = account.model_copy(update={"labels": labels})
        self._accounts[snapshot.namespace] = account

    def accounts(self) -> tuple[Account, ...]:
        """Returns those with entries, the nodes' first. Under -A, deleted namespaces count too."""
        nodes, settings = self._collection.nodes, self._settings
        for name in self._stored.keys() - self._accounts.keys() if settings.all_namespaces else ():
            if name and is_in_shard(name, settings):
                stored = self._stored[name]
                self._accounts[name] = stored if nodes is None else self._keeper.of_namespace(stored)
        of_nodes = self._account(None)
        if nodes is not None and all(node.occupants is not None for node in nodes):
            of_nodes = self._keeper.of_nodes(of_nodes, nodes)
        own = (self._accounts[name] for name in sorted(filter(None, self._accounts)))
        return tuple(account for account in (of_nodes, *own) if account.entries)

    def _account(self, namespace: str | None) -> Account:
        start = datetime.fromtimestamp(self._collection.window.start, UTC)
        since = self._stored[None].since if None in self._stored else self._keeper.end
        return self._stored.get(namespace) or Account(namespace=namespace, since=since, until=start)
