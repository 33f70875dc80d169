"""What the dashboard has to show, and the part of it that one viewer may see."""

from dataclasses import dataclass, field
from functools import cached_property

from dashboards.choosing import Omissions
from dashboards.progress import Freed
from models.backtest.results import Trial
from models.errors import RightsizerError
from models.plan import Move, Plan
from models.report import Report
from models.reporting.diagnosis import Diagnosis
from models.reporting.merging import restrict


@dataclass(frozen=True, eq=False)
class Contents:
    report: Report | None = None
    omissions: Omissions = field(default_factory=Omissions)
    past: tuple[Report, ...] = ()  # totals only, oldest first, the report's own last
    freed: Freed | None = None
    plan: Plan | None = None  # its cards and totals tell of every namespace
    moves: tuple[Move, ...] | None = None  # the plan's
    trials: tuple[Trial, ...] | None = None  # the back-test's
    diagnosis: Diagnosis | None = None
    problems: tuple[RightsizerError, ...] = ()
    only: frozenset[str] | None = None  # set on a part

    @cached_property
    def namespaces(self) -> frozenset[str]:
        """Every one that a page could name."""
        checks = self.diagnosis.checks if self.diagnosis else ()
        names = {each.namespace for each in checks} | {each.namespace for each in self.moves or ()}
        return frozenset(filter(None, names)) | namespaces_of(self.report) | self.omissions.missing

    def within(self, names: frozenset[str]) -> "Contents":
        """Built field by field, so that a new one stays out until someone has thought about it."""
        diagnosis = self.diagnosis and Diagnosis(
            generated_at=self.diagnosis.generated_at,
            checks=tuple(each for each in self.diagnosis.checks if each.namespace in names),
        )
        return Contents(
            report=self.report and restrict(self.report, names),
            omissions=self.omissions.within(names),
            past=trend_of(self.past, names),
            freed=self.freed and self.freed.within(names),
            moves=self.moves and tuple(each for each in self.moves if each.namespace in names),
            trials=self.trials and tuple(each for each in self.trials if each.namespace in names),
            diagnosis=diagnosis,
            problems=self.problems,
            only=names,
        )


def namespaces_of(report: Report | None) -> frozenset[str]:
    if report is None:
        return frozenset()
    listed = {each.namespace for each in report.namespaces} | {each.namespace for each in report.findings}
    return frozenset(filter(None, listed)) | {each.namespace for each in report.recommendations}


def trend_of(past: tuple[Report, ...], names: frozenset[str]) -> tuple[Report, ...]:
    """A report that covered none of the namespaces says nothing of them, which is not a zero."""
    return tuple(part for part in (restrict(each, names) for each in past) if part.namespaces)
