"""What surrounds every page: the routes, the check on the viewer, the header, and the failures."""

import json
import logging
import os
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from importlib import resources

import streamlit as st

from dashboards import pages, plan_page, workload_page
from dashboards.contents import Contents
from dashboards.page_context import PageContext
from dashboards.reading import DashboardApp
from models.errors import RightsizerError
from recommender.formats.html_pages import STYLESHEET
from recommender.formats.terminal import printable

_LOG = logging.getLogger(__name__)

_REFRESH_SECONDS = 60
# Streamlit offers its choice of theme only in a menu that has something else in it.
_ABOUT = "GPU right-sizer shows saved reports. It changes nothing in a cluster."
_FILES = resources.files("dashboards").joinpath("templates")
_STYLE = f"<style>{STYLESHEET}{_FILES.joinpath('frame.css').read_text('utf-8')}</style>"
_ICON = _FILES.joinpath("icon.svg").read_text("utf-8")

# By path: the title, the view, and whether it needs a report.
_VIEWS: dict[str, tuple[str, Callable[[PageContext], None], bool]] = {
    "": ("Overview", pages.overview, True),
    "overview": ("Overview", pages.overview, True),
    "workloads": ("Workloads", pages.workloads, True),
    "workload": ("Workload", workload_page.show, True),
    "idle": ("Idle GPUs", pages.idle, True),
    "capacity": ("Capacity", pages.capacity, True),
    "changes": ("Changes", pages.changes, True),
    "plan": ("MIG plan", plan_page.show, False),
    "health": ("Health", pages.health, False),
}
_SCRIPT = f"<script>({_FILES.joinpath('frame.js').read_text('utf-8')})({json.dumps(list(_VIEWS))})</script>"


def show_app(app: DashboardApp) -> None:
    routes = [
        st.Page(partial(_show_page, app, path), title=title, url_path=path or "home", default=not path)
        for path, (title, _, _) in _VIEWS.items()
    ]
    st.navigation(routes, position="hidden").run()


def _show_page(app: DashboardApp, path: str) -> None:
    title, view, needs_report = _VIEWS[path]
    st.set_page_config(page_icon=_ICON, layout="wide", menu_items={"About": _ABOUT})
    st.html(_STYLE)
    with st.container(key="script"):
        st.html(_SCRIPT, unsafe_allow_javascript=True)
    contents, refusal = Contents(), None
    try:
        contents = app.contents_for(st.context.headers.get_all)
    except Exception as error:
        refusal = _for_viewer(error)
    context = _context(app, path, contents)
    context.set_title(title)
    _show_header(app, context)
    with st.container(key=f"page-{path}"):
        try:
            if refusal:
                raise refusal
            if contents.only == frozenset():
                context.show("frame", "no-namespace")
            elif needs_report and contents.report is None:
                context.show("frame", "no-report")
            else:
                view(context)
        except Exception as error:
            context.show("frame", "failure", failure=_for_viewer(error))
    with st.container(key="drawn"):
        context.show("frame", "drawn", search=st.query_params.get("search", ""))


def _for_viewer(error: Exception) -> RightsizerError:
    """Hides an unexpected error from the viewer and logs it, since it could quote any namespace's data."""
    if isinstance(error, RightsizerError):
        return error
    if os.environ.get("GPU_RIGHTSIZER_DEBUG"):
        raise error
    _LOG.error("%s", printable(f"A page failed: {type(error).__name__}: {str(error)[:300]}"))
    return RightsizerError(
        "This page could not be drawn.", "The dashboard's log has the cause. Please report it."
    )


def _context(app: DashboardApp, path: str, contents: Contents) -> PageContext:
    return PageContext(contents, app.launch, app.catalog, app.kinds, path, datetime.now(UTC))


@st.fragment(run_every=_REFRESH_SECONDS)
def _show_header(app: DashboardApp, drawn: PageContext) -> None:
    """Keeps an open page true: the report's age moves on, and a new report or a lost right redraws it."""
    context = _context(app, drawn.path, drawn.contents)
    if context.age_seconds(drawn.now) > _REFRESH_SECONDS / 2 and _outdated(app, drawn.contents):
        st.rerun()
    context.show("frame", "header")


def _outdated(app: DashboardApp, contents: Contents) -> bool:
    try:
        return app.contents_for(st.context.headers.get_all) is not contents
    except RightsizerError:
        return True
