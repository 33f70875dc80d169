"""What a tenant may read of the automation's outcomes: their own, with no node and no other namespace."""

import re
from collections.abc import Container, Iterable

from models.outcomes import Outcome, Pass, Phase
from models.refusals import Code
from models.report import Report

_NAME = re.compile(r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?", re.IGNORECASE)
_WITHHELD = "It did not go through. An admin can see why."


def node_names(report: Report | None, outcomes: Iterable[Outcome]) -> frozenset[str]:
    """Collects each node that a message about this report, or about these outcomes, could name."""
    names: set[str | None] = {each.name for each in outcomes if each.kind == "Node"}
    if report:
        names.update(node.name for node in report.nodes or ())
        names.update(run.node for entry in report.recommendations for run in entry.runs)
    return frozenset(filter(None, names))


def without_nodes(text: str, nodes: Container[str]) -> str:
    return _NAME.sub(lambda word: "(hidden)" if word[0] in nodes else word[0], text)


def outcome_for_tenant(outcome: Outcome, nodes: Container[str]) -> Outcome:
    """Copies the outcome field by field, so that a new field stays hidden until it is added here.

    An error quotes a server, a webhook or an address, which may name anything, so only its code is kept.
    """
    denied = outcome.phase == Phase.FAILED and outcome.code == Code.NOT_ADMITTED
    quotes = denied or outcome.code in (Code.FORBIDDEN, Code.ERROR, Code.HUB_UNAVAILABLE)
    return Outcome(
        action=outcome.action,
        namespace=outcome.namespace,
        kind=outcome.kind,
        name=outcome.name,
        phase=outcome.phase,
        code=outcome.code,
        message=_WITHHELD if quotes else without_nodes(outcome.message, nodes),
        fix="" if quotes else without_nodes(outcome.fix, nodes),
        waits_for=outcome.waits_for and without_nodes(outcome.waits_for, nodes),
        retry_at=outcome.retry_at,
        diff=tuple(without_nodes(line, nodes) for line in outcome.diff),
        patch=outcome.patch,
        since=outcome.since,
    )


def pass_for_tenant(record: Pass, namespaces: Container[str], nodes: Container[str]) -> Pass:
    """Returns the part of a pass in those namespaces. It says only that there were errors, not which."""
    own = (each for each in record.outcomes if each.namespace and each.namespace in namespaces)
    return Pass(
        dry_run=record.dry_run,
        started_at=record.started_at,
        actions=record.actions,
        errors=("An admin can see why.",) if record.errors else (),
        outcomes=tuple(outcome_for_tenant(each, nodes) for each in own),
    )
