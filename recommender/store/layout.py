"""The names of a store's files. Text from outside never becomes a path."""

import contextlib
import hashlib
import re
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from recommender.store.folders import names_in

HISTORY_FOLDER = "history"
LEDGER_FOLDER = "ledger"
SHARDS_FOLDER = "shards"
MERGED_NAME = "merged"
DOCUMENT_FOLDERS = {
    "Report": "reports",
    "Plan": "plans",
    "Backtest": "backtests",
    "Diagnosis": "diagnoses",
    "Pass": "passes",
}

DOCUMENT_NAME = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-(cluster|files|demo)-[0-9a-f]{12}(\.totals)?\.json\.gz")
SHARD_RUN_NAME = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-[0-9a-f]{12}")
PART_NAME = re.compile(r"\d+-of-\d+\.json\.gz")

_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_DIGEST = re.compile(r"_[0-9a-f]{32}")
_DAY_NAME = re.compile(r"(\d{4}-\d\d-\d\d)\.parquet")
_EPOCH = date(1970, 1, 1)
_STAMP = "%Y%m%dT%H%M%S.%fZ"


def namespace_folder(root: Path, namespace: str) -> Path:
    """Names the folder after the namespace if Kubernetes would allow that name, or else after its digest."""
    plain = _DNS_LABEL.fullmatch(namespace)
    name = namespace if plain else "_" + digest(namespace.encode(errors="surrogatepass"), 32)
    return root / HISTORY_FOLDER / name


def namespace_folders(root: Path) -> list[Path]:
    parent = root / HISTORY_FOLDER
    names = [name for name in names_in(parent) if _DNS_LABEL.fullmatch(name) or _DIGEST.fullmatch(name)]
    return [parent / name for name in names if (parent / name).is_dir()]


def day_path(folder: Path, number: int) -> Path:
    return folder / f"{_EPOCH + timedelta(days=number)}.parquet"


def days_in(folder: Path) -> list[int]:
    """Returns the days since the epoch that have a file, oldest first."""
    numbers = []
    for match in filter(None, map(_DAY_NAME.fullmatch, names_in(folder))):
        with contextlib.suppress(ValueError):
            numbers.append((date.fromisoformat(match[1]) - _EPOCH).days)
    return numbers


def stamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime(_STAMP)


def stamped(pattern: re.Pattern[str], name: str) -> datetime | None:
    """Returns the time in a name that matches one of the patterns above, or None for any other name."""
    match = pattern.fullmatch(name)
    try:
        return datetime.fromisoformat(match[1]) if match else None
    except ValueError:
        return None


def digest(data: bytes, length: int = 12) -> str:
    return hashlib.sha256(data).hexdigest()[:length]
