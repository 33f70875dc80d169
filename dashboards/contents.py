"""What the dashboard has to show, and the part of it that one viewer may see."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import pandas as pd

from dashboards.selection import workload_table
from models.backtest.results import Trial
from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.followup.status import Status, status_of
from models.kube.nodes import Node
from models.outcomes import Pass
from models.plan import Move, Plan
from models.planning.planner import outlook
from models.report import Report
from models.reporting.diagnosis import Diagnosis
from models.reporting.for_tenants import node_names, pass_for_tenant
from models.reporting.merging import restrict
from models.sizes import MODEL_NAMES, ModelName
from recommender.store.latest import Omissions, names_of

_CACHED_PARTS = 32


@dataclass(frozen=True, eq=False)
class Contents:
    report: Report | None = None
    omissions: Omissions = field(default_factory=Omissions)
    past: tuple[Report, ...] = ()  # totals only, oldest first, the report's own last
    status: Status | None = None
    passes: tuple[Pass, ...] = ()  # the newest first
    patch_nodes: tuple[Node, ...] | None = None  # never drawn: they give a patch its selector and toleration
    plan: Plan | None = None  # its cards and totals tell of every namespace
    plan_omissions: Omissions = field(default_factory=Omissions)
    moves: tuple[Move, ...] | None = None  # the plan's
    trials: tuple[Trial, ...] | None = None  # the back-test's
    diagnosis: Diagnosis | None = None
    check_omissions: Omissions = field(default_factory=Omissions)
    problems: tuple[RightsizerError, ...] = ()
    only: frozenset[str] | None = None  # set on a part

    @cached_property
    def namespaces(self) -> frozenset[str]:
        """Lists every namespace that a page could name."""
        checks = self.diagnosis.checks if self.diagnosis else ()
        names = {check.namespace for check in checks} | {move.namespace for move in self.moves or ()}
        return frozenset(filter(None, names)) | namespaces_of(self.report) | self.omissions.missing

    @cached_property
    def workload_tables(self) -> dict[ModelName, pd.DataFrame]:
        return {model: workload_table(self.report, model) for model in MODEL_NAMES} if self.report else {}

    @cached_property
    def outlook(self) -> Callable[[ModelName, Catalog], Plan | None]:
        """Gives the plan behind the count of cards, which is made once for each model."""
        plans: dict[ModelName, Plan | None] = {}

        def planned(model: ModelName, catalog: Catalog) -> Plan | None:
            if model not in plans:
                plans[model] = outlook(self.report, model, catalog) if self.report else None
            return plans[model]

        return planned

    @cached_property
    def within(self) -> Callable[[frozenset[str]], "Contents"]:
        """Gives the part in some namespaces. While that is cached, it is the same object each time."""
        return lru_cache(_CACHED_PARTS)(self._within)

    def _within(self, names: frozenset[str]) -> "Contents":
        """Copies the part field by field, so that a new field stays hidden until it is added here."""
        diagnosis = self.diagnosis and Diagnosis(
            generated_at=self.diagnosis.generated_at,
            checks=tuple(check for check in self.diagnosis.checks if check.namespace in names),
        )
        nodes = node_names(self.report, (each for record in self.passes for each in record.outcomes))
        return Contents(
            report=self.report and restrict(self.report, names),
            omissions=self.omissions.within(names),
            past=trend_of(self.past, names),
            # From the whole report: a card that was left to another namespace's pods is not freed.
            status=status_of(self.report, names) if self.report and names else None,
            passes=tuple(pass_for_tenant(record, names, nodes) for record in self.passes),
            patch_nodes=self.patch_nodes,
            plan_omissions=self.plan_omissions.within(names),
            moves=self.moves and tuple(move for move in self.moves if move.namespace in names),
            trials=self.trials and tuple(trial for trial in self.trials if trial.namespace in names),
            diagnosis=diagnosis,
            check_omissions=self.check_omissions.within(names),
            problems=self.problems,
            only=names,
        )


def namespaces_of(report: Report | None) -> frozenset[str]:
    if report is None:
        return frozenset()
    listed = {finding.namespace for finding in report.findings} | {
        entry.namespace for entry in report.recommendations
    }
    return names_of(report).union(filter(None, listed))


def trend_of(past: tuple[Report, ...], names: frozenset[str]) -> tuple[Report, ...]:
    """Restricts past reports to some namespaces. One that covered none of them is left out, not zero."""
    return tuple(part for part in (restrict(report, names) for report in past) if part.namespaces)
