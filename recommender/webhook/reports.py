"""The report that answers come from. A child process reads it, so that a large one never stalls them."""

import gc
import logging
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import cast

from collectors.documents import Document
from collectors.text_files import file_version
from models.errors import RightsizerError
from models.kube.kinds import Kind
from models.report import Report
from models.resize.matching import Matcher
from recommender.applying.trust import require_trusted
from recommender.store import lean_reports
from recommender.store.documents import DocumentStore, Saved
from recommender.store.latest import choose_report

_LOG = logging.getLogger(__name__)
_SMALL_FILE_BYTES = 64 * 1024  # parsed in milliseconds, far less than a process takes to start
_READ_SECONDS = 600


@dataclass(frozen=True)
class IndexedReport:
    report: Report
    matcher: Matcher


class Reports:
    """Follows a file or a store. While a new report cannot be read, the last stays until it is stale."""

    def __init__(
        self, file: Path | None, store: Path | None, kinds: Mapping[str, Kind], max_age_seconds: float
    ) -> None:
        self._file, self._kinds, self._max_age_seconds = file, kinds, max_age_seconds
        self._store = _LeanStore(store, kinds) if store and not file else None
        self._version: object = "not read yet"
        self._problem: str | None = None
        self.latest: IndexedReport | None = None

    def usable(self, now: datetime) -> IndexedReport | None:
        latest = self.latest
        return latest if latest and not self._distrust(latest.report, now) else None

    def refresh(self, now: datetime) -> None:
        """Reads the report if it has changed, and logs once why there is none to use."""
        try:
            version = self._store.saved(Report) if self._store else self._file and file_version(self._file)
            if version != self._version:
                self._version = version
                self._load()
            if self.latest is None:
                return
            problem = self._distrust(self.latest.report, now)
        except RightsizerError as error:
            problem = f"{error.cause} {error.fix}"
        if problem and problem != self._problem:
            _LOG.warning("%s", problem)
        self._problem = problem

    def _load(self) -> None:
        report = None
        if self._store:
            report, _ = choose_report(self._store, (), timedelta(seconds=self._max_age_seconds))
        elif self._file:
            report = read_for_admission(self._file, self._kinds)
        if report is None:
            raise RightsizerError("The store has no report yet.", "Objects pass unchanged until it has one.")
        if self.latest is None or report is not self.latest.report:
            self.latest = IndexedReport(report, Matcher(report, self._kinds, None))
            gc.freeze()  # a search for cycles among the entries would stall the answers
            _LOG.info("Loaded a report with %d entries of jobs and notebooks.", len(report.recommendations))

    def _distrust(self, report: Report, now: datetime) -> str | None:
        if report.generated_at is None:
            return "Refused: the report has no `generated_at`, so its age is unknown. Use it as it was saved."
        if self._file and report.source == "files":  # an admin named it; in a store it may be anyone's trial
            report = report.model_copy(update={"source": "cluster"})
        try:
            require_trusted(report, now, self._max_age_seconds)
        except RightsizerError as error:
            return f"{error.cause} {error.fix}"
        return None


class _LeanStore(DocumentStore):
    def __init__(self, path: Path, kinds: Mapping[str, Kind]) -> None:
        super().__init__(path)
        self._kinds = kinds
        self._last: dict[Saved, Report] = {}

    def load(self, saved: Saved, shape: type[Document]) -> Document | None:
        try:
            self._last = {saved: self._last.get(saved) or read_for_admission(saved.path, self._kinds)}
        except RightsizerError as error:
            _LOG.warning("%s It was skipped.", error.cause)
            return None
        return cast(Document, self._last[saved])


def read_for_admission(path: Path, kinds: Mapping[str, Kind]) -> Report:
    """Returns a report's entries of jobs and notebooks. A child process parses any but a small file."""
    if not path.is_file() or path.stat().st_size <= _SMALL_FILE_BYTES:
        return lean_reports.read_submitted_entries(path, kinds)
    command = [sys.executable, "-P", "-m", lean_reports.__name__]  # -P keeps a user's `models` folder out
    try:
        child = subprocess.run(
            command,
            input=pickle.dumps((path, dict(kinds))),
            capture_output=True,
            timeout=_READ_SECONDS,
            check=True,
        )
    except (subprocess.SubprocessError, OSError) as error:
        fix = "Give the webhook more memory and CPU, or a report on fewer namespaces."
        raise RightsizerError(f"The process that reads {path} failed or ran out of time.", fix) from error
    result: Report | RightsizerError = pickle.loads(child.stdout)
    if isinstance(result, RightsizerError):
        raise result
    return result
