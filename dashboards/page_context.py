"""What a page is drawn from. A view gets nothing else, so it cannot show what its viewer may not see."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import streamlit as st
from jinja2 import PackageLoader

from dashboards.contents import Contents
from models.backtest.results import Trial
from models.devices.catalog import Catalog
from models.followup.status import ChangeStatus
from models.kube.kinds import Kind, find_kind
from models.kube.owners import WorkloadKey
from models.plan import Move
from models.report import Recommendation, Report
from models.sizes import ModelName
from recommender.dashboard_process.launch import Launch
from recommender.formats.html_pages import environment
from recommender.formats.remedies import snooze_of
from recommender.formats.terminal import printable

T = TypeVar("T")
DEFAULT_MODEL: ModelName = "performance"
# Not `namespace`: on leaving the list of workloads, Streamlit drops the parameters that its filters use.
KEY_PARAMETERS = ("ns", "kind", "name", "role", "container")


def page_url(path: str, model: ModelName, /, **query: str | int | None) -> str:
    """Gives the address of a page. It is relative, so it holds behind any proxy."""
    given = {name: value for name, value in query.items() if value is not None}
    if model != DEFAULT_MODEL:
        given["model"] = model
    return f"./{path}?{urlencode(given)}" if given else f"./{path}"


def workload_url(entry: Recommendation | Move | ChangeStatus, model: ModelName) -> str:
    return page_url("workload", model, **dict(zip(KEY_PARAMETERS, key_of(entry), strict=True)))


def key_of(named: Recommendation | Move | Trial | ChangeStatus) -> WorkloadKey:
    return WorkloadKey(named.namespace, named.kind, named.name, named.role, named.container)


_TEMPLATES = environment(PackageLoader("dashboards"), svg=False, page_url=page_url, address_of=workload_url)


@dataclass(frozen=True)
class ResultPage(Generic[T]):
    """One page of a long list."""

    items: Sequence[T]
    parameter: str
    number: int
    last: int
    first_item: int
    total: int


@dataclass(frozen=True)
class PageContext:
    contents: Contents
    launch: Launch
    catalog: Catalog
    kinds: Mapping[str, Kind]
    path: str
    now: datetime

    @property
    def model(self) -> ModelName:
        return "cost" if st.query_params.get("model") == "cost" else DEFAULT_MODEL

    @property
    def report(self) -> Report:
        """Returns the report, for the pages that are shown only if there is one."""
        assert self.contents.report
        return self.contents.report

    def age_seconds(self, moment: datetime) -> float:
        return max((self.now - moment).total_seconds(), 0)

    def snooze_of(self, entry: Recommendation) -> str | None:
        if self.report.source == "files":  # they name no object
            return None
        return snooze_of(entry, find_kind(self.kinds, entry.kind, entry.api_group), self.now.date())

    def url(self, model: ModelName | None = None, **changes: str | int | None) -> str:
        """Gives this page's address, with some of its parameters changed."""
        query = {**st.query_params.to_dict(), **changes, "model": None}
        return page_url(self.path, model or self.model, **query)

    def paginate(self, items: Sequence[T], size: int, parameter: str = "page") -> ResultPage[T]:
        asked, last = st.query_params.get(parameter, ""), max(math.ceil(len(items) / size), 1)
        number = min(max(int(asked[:9]), 1), last) if asked.isdecimal() else 1
        start = (number - 1) * size
        return ResultPage(items[start : start + size], parameter, number, last, start + 1, len(items))

    def set_title(self, title: str) -> None:
        """Names the browser's tab."""
        st.set_page_config(page_title=f"{printable(title)} · GPU right-sizer")

    def show(self, template: str, part: str = "", **values: Any) -> None:
        """Draws a template, or one part of it. Text reaches the page escaped, and never as Markdown."""
        page = _TEMPLATES.get_template(f"{template}.jinja")
        text = page.render(context=self, report=self.contents.report, model=self.model, part=part, **values)
        if text.strip():
            st.html(f'<div class="rs stack">{text}</div>')
