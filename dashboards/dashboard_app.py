"""One running dashboard: what it reads, and the only way by which a viewer gets any of it."""

import functools
import os
from collections.abc import Callable, Iterable

from dashboards.access import AccessReviewer, identify
from dashboards.contents import Contents
from dashboards.reading import ContentsReader
from models.devices.catalog import load_catalog
from models.kube.kinds import load_kinds
from recommender.configuration import load_settings
from recommender.dashboard_process.launch import Launch
from recommender.settings import Settings
from recommender.sources.connections import require_kube


class DashboardApp:
    def __init__(self, launch: Launch, settings: Settings) -> None:
        self.launch = launch
        self.catalog, self.kinds = load_catalog(settings.gpus), load_kinds(settings.kinds)
        self.reader = ContentsReader(launch)
        self._reviewer = AccessReviewer(require_kube(settings)) if launch.login else None

    def contents_for(self, header: Callable[[str], Iterable[str]]) -> Contents:
        """What the viewer whose request has these headers may see. Raises if that cannot be told."""
        viewer = identify(self.launch.login, header) if self.launch.login else None
        contents = self.reader.contents()
        names = frozenset(self.launch.namespaces) or None
        if viewer:
            assert self._reviewer
            visible = self._reviewer.visible(viewer, sorted(names or contents.namespaces))
            names = names if visible is None else visible
        return contents if names is None else contents.within(names)


@functools.cache
def open_app(launch_json: str) -> DashboardApp:
    """Streamlit runs the app's script anew for every page; all of those runs share this."""
    launch = Launch.model_validate_json(launch_json)
    return DashboardApp(launch, load_settings(launch.flags, os.environ, launch.config))
