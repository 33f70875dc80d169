"""The address of every view. Links are relative, so they hold behind any proxy."""

from urllib.parse import urlencode

from models.backtest.results import Trial
from models.followup.status import ChangeStatus
from models.kube.owners import WorkloadKey
from models.plan import Move
from models.report import Recommendation
from models.sizes import ModelName

DEFAULT_MODEL: ModelName = "performance"
# Not `namespace`: on leaving the list of workloads, Streamlit drops the parameters that its filters use.
KEY_PARAMETERS = ("ns", "kind", "name", "role", "container")


def page(path: str, model: ModelName, /, **query: str | int | None) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    if model != DEFAULT_MODEL:
        given["model"] = model
    return f"./{path}?{urlencode(given)}" if given else f"./{path}"


def workload(entry: Recommendation | Move | ChangeStatus, model: ModelName) -> str:
    return page("workload", model, **dict(zip(KEY_PARAMETERS, key_of(entry), strict=True)))


def key_of(named: Recommendation | Move | Trial | ChangeStatus) -> WorkloadKey:
    return WorkloadKey(named.namespace, named.kind, named.name, named.role, named.container)
