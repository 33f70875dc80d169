"""Confines a failure to the namespace that it happened in, so that the others still get their report."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

from models.errors import RightsizerError, UsageError
from models.findings import Finding, FindingCode

DEBUG_VARIABLE = "GPU_RIGHTSIZER_DEBUG"
DEBUG_FIX = f"Rerun with {DEBUG_VARIABLE}=1 to see where, and report it."

_LOG = logging.getLogger(__name__)


class NamespaceError(RightsizerError):
    """One namespace could not be read or sized."""

    def __init__(self, namespace: str, cause: str, fix: str) -> None:
        named = f"namespace {namespace} " in cause.lower()
        super().__init__(cause if named else f"Namespace {namespace} could not be read. {cause}", fix)
        self.namespace = namespace

    def logged_finding(self) -> Finding:
        """Warns of the failure, and returns it as a finding for the report."""
        _LOG.warning("%s", self)
        return Finding(code=FindingCode.NAMESPACE_FAILED, message=str(self), namespace=self.namespace)


@contextlib.contextmanager
def confined_to(namespace: str, find_object: Callable[[], str | None] = lambda: None) -> Iterator[None]:
    """Turns a failure into a NamespaceError. `find_object` names the object behind an unforeseen one."""
    try:
        yield
    except (NamespaceError, UsageError):
        raise
    except RightsizerError as error:
        raise NamespaceError(namespace, error.cause, error.fix) from error
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        # Only its type is given: its text may quote a container's arguments or variables.
        what, culprit = type(error).__name__, find_object()
        if culprit:
            cause = f"{culprit} has a field of an unusual type or form ({what})."
            raise NamespaceError(
                namespace, cause, f"Correct its manifest. If it is valid: {DEBUG_FIX}"
            ) from error
        raise NamespaceError(namespace, f"There was an unexpected {what}.", DEBUG_FIX) from error
