"""One running dashboard: what it reads, and the one gate through which a viewer gets any of it."""

import functools
import os
from collections.abc import Callable, Iterable

from dashboards.access import Reviewer, identify
from dashboards.contents import Contents
from dashboards.reading import Reader
from models.devices.catalog import load_catalog
from models.kube.kinds import load_kinds
from recommender.configuration import load_settings
from recommender.dashboard_process.launch import Launch
from recommender.settings import Settings
from recommender.sources.connections import require_kube

_REMEMBERED_PARTS = 32


class Site:
    def __init__(self, launch: Launch, settings: Settings) -> None:
        self.launch = launch
        self.catalog, self.kinds = load_catalog(settings.gpus), load_kinds(settings.kinds)
        self.reader = Reader(launch, self.catalog)
        self._reviewer = Reviewer(require_kube(settings)) if launch.login else None
        self._parts: tuple[Contents, Callable[[frozenset[str]], Contents]] | None = None

    def contents_for(self, header: Callable[[str], Iterable[str]]) -> Contents:
        """What the viewer whose request has these headers may see. Raises if that cannot be told."""
        viewer = identify(self.launch.login, header) if self.launch.login else None
        contents = self.reader.contents()
        names = frozenset(self.launch.namespaces) or None
        if viewer:
            assert self._reviewer
            visible = self._reviewer.visible(viewer, sorted(names or contents.namespaces))
            names = names if visible is None else visible
        if names is None:
            return contents
        parts = self._parts
        if parts is None or parts[0] is not contents:
            parts = self._parts = contents, functools.lru_cache(_REMEMBERED_PARTS)(contents.within)
        return parts[1](names)


@functools.cache
def open_site(launch_json: str) -> Site:
    """Streamlit runs the app's script anew for every page; all of those runs share this."""

    launch = Launch.model_validate_json(launch_json)
    return Site(launch, load_settings(launch.flags, os.environ, launch.config))
