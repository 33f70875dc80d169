"""Keeps a SizeRecommendation beside each workload."""

from collections.abc import Sequence

from models.actions.steps import Task
from models.actions.view import View
from models.outcomes import Outcome
from models.report import Report
from models.sizes import ModelName


def publish_tasks(view: View, report: Report, model: ModelName, outcomes: Sequence[Outcome]) -> list[Task]:
    """Makes a task for each object that is missing, out of date or stale."""
    return []
