"""Lists a kind in whichever version the API server has it, and asks for no kind that is not installed."""

import re
from collections.abc import Sequence
from functools import cache, cached_property

from collectors.kube.client import ApiError, KubeClient
from models.refusals import Code, Refusal
from models.values import Json

_GROUP_AND_VERSION = re.compile(r"/apis/([^/]+)/([^/]+)/")


class Groups:
    def __init__(self, client: KubeClient) -> None:
        self.client = client
        self.unavailable: dict[tuple[str | None, str], str] = {}  # the group, by namespace and plural
        self.cluster_items = cache(self.items)  # for what is the same in every namespace
        self._absent: set[tuple[str, str, str]] = set()
        self._served: dict[str, set[str]] | None = None
        try:
            listed = client.get("/apis").get("groups") or ()
        except ApiError as error:
            if error.status not in (403, 404):  # discovery is open to all, unless an admin closed it
                raise
        else:
            self._served = {api["name"]: {item["version"] for item in api["versions"]} for api in listed}

    def versions(self, group: str, wanted: Sequence[str]) -> list[str]:
        if not group or self._served is None:
            return list(wanted)
        return [version for version in wanted if version in self._served.get(group, ())]

    def items(
        self, group: str, versions: Sequence[str], plural: str, namespace: str | None = None
    ) -> tuple[Json, ...] | None:
        """Returns the items: none for a kind that is not installed, and None if they cannot be read."""
        scope = f"/namespaces/{namespace}" if namespace else ""
        for version in self.versions(group, versions):
            if (group, version, plural) in self._absent:
                continue
            root = f"/apis/{group}/{version}" if group else f"/api/{version}"
            try:
                return tuple(self.client.list(f"{root}{scope}/{plural}"))
            except ApiError as error:
                if error.status == 404:
                    self._absent.add((group, version, plural))
                # An add-on's server or conversion webhook may be down while the rest is well.
                elif error.status >= 500 and "." in group:
                    self.unavailable[namespace, plural] = group
                    return None
                elif error.status == 403:
                    return None
                else:
                    raise
        return ()


class LiveReader:
    """Reads for a View. It asks for no group that is not installed, whose 403 would pass for "unchecked"."""

    def __init__(self, client: KubeClient) -> None:
        self._client = client

    @cached_property
    def _groups(self) -> Groups:
        return Groups(self._client)

    def _is_served(self, path: str) -> bool:
        found = _GROUP_AND_VERSION.match(path)
        return found is None or bool(self._groups.versions(found[1], [found[2]]))

    def find(self, path: str) -> Json | None:
        try:
            return self._client.find(path) if self._is_served(path) else None
        except ApiError as error:
            if error.status != 403:
                raise
            raise Refusal(Code.FORBIDDEN, error.cause, error.fix) from error

    def try_list(self, path: str, **query: str) -> tuple[Json, ...] | None:
        return self._client.try_list(path, **query) if self._is_served(path) else ()
