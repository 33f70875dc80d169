"""Follows the last pass of `reconcile` in a store, whichever process made it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from models.errors import RightsizerError
from models.outcomes import Pass
from recommender.store.documents import DocumentStore, Saved
from recommender.store.passes import last_pass

_LOG = logging.getLogger(__name__)


class LastPass:
    """Gives that pass as far as it concerns `namespaces` (empty: all), and reads each file only once."""

    def __init__(self, store: Path | None, namespaces: Sequence[str] = ()) -> None:
        self._store, self._namespaces = store, namespaces
        self._read: tuple[list[Saved], Pass | None] = [], None

    def __call__(self) -> Pass | None:
        if not self._store:
            return None
        try:
            newest = DocumentStore(self._store).saved(Pass)[-1:]
            if newest != self._read[0]:
                last = last_pass(self._store)
                self._read = newest, last and self._in_scope(last)
        except (RightsizerError, OSError) as error:
            _LOG.warning("/metrics leaves out the last pass. %s", error)
            return None
        return self._read[1]

    def _in_scope(self, last: Pass) -> Pass:
        shown = (each for each in last.outcomes if each.namespace in (None, *self._namespaces))
        return last.model_copy(update={"outcomes": tuple(shown)}) if self._namespaces else last
