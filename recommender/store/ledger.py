"""The ledger's files: one for each namespace that has entries, and one for the nodes. They never expire."""

import logging
from pathlib import Path
from typing import Literal

from collectors.documents import load_document
from collectors.text_files import DamagedFile, decode_text
from models.ledger import Account
from models.report import Report
from recommender.store import layout
from recommender.store.folders import Folder, ReadOnlyStore, names_in, read_file

_LOG = logging.getLogger(__name__)
_OF_NODES = "_nodes.json"
_LIMIT_MIB = 256


class _File(Account):
    schema_version: Literal[1] = 1


def read_accounts(store: Path) -> dict[str | None, Account]:
    """Returns every account, by namespace."""
    folder = store / layout.LEDGER_FOLDER
    found = (_read(folder / name) for name in names_in(folder) if name.endswith(".json"))
    return {account.namespace: account for account in found if account}


def with_stored_ledger(report: Report, store: Path) -> Report:
    """Gives a cluster's report the store's whole ledger, which other runs may have added to since."""
    accounts = read_accounts(store) if report.source == "cluster" else {}
    return report.model_copy(update={"ledger": tuple(accounts.values())}) if accounts else report


def save_ledger(store: Path, report: Report) -> None:
    """Stores the report's accounts, unless another run has meanwhile stored later ones.

    The first run also writes an empty account of the nodes, which dates the ledger.
    """
    folder, accounts = Folder(store), list(report.ledger)
    if report.window and not _path(store, None).exists():
        accounts.insert(
            0,
            Account(
                namespace=None,
                since=min(report.window.end, report.generated_at or report.window.end),
                until=report.window.start,
            ),
        )
    try:
        with folder.locked(store / layout.LEDGER_FOLDER):
            for account in accounts:
                path = _path(store, account.namespace)
                if (known := _read(path)) is None and path.exists():
                    _LOG.warning(
                        "It was moved to %s, and its account begins afresh.", folder.quarantine(path)
                    )
                if known is None or (known.until <= account.until and known != account):
                    folder.write(path, _File(**dict(account)).model_dump_json().encode())
    except ReadOnlyStore:
        _LOG.warning("The store is read-only, so the ledger was not brought up to date.")


def _path(store: Path, namespace: str | None) -> Path:
    name = f"{layout.namespace_folder(store, namespace).name}.json" if namespace else _OF_NODES
    return store / layout.LEDGER_FOLDER / name


def _read(path: Path) -> Account | None:
    try:
        data = read_file(path, _LIMIT_MIB)
        stored = None if data is None else load_document(decode_text(data), _File, path)
    except DamagedFile as damage:
        _LOG.warning(
            "%s is damaged: %s. The ledger lacks what it held; restore it from a backup.", path, damage
        )
        return None
    return stored and Account(**{name: getattr(stored, name) for name in Account.model_fields})
