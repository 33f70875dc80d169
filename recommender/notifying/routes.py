"""Where a message goes. Only the operator's settings name a server; an owner supplies at most an address."""

import logging
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import apprise
from apprise.plugins import url_to_dict
from apprise.plugins.email import NotifyEmail

from models.errors import UsageError
from recommender.settings import NotifyRoute, Settings

_ADDRESS = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}@([A-Za-z0-9.-]{1,253})")

# Apprise logs URLs and replies, which can hold tokens.
logging.getLogger("apprise").disabled = True


@dataclass(frozen=True)
class Destination:
    route: str
    name: str  # safe to show
    service: apprise.NotifyBase = field(repr=False)

    def send(self, title: str, body: str, seconds: float) -> bool:
        """Tells whether the server itself accepted every part of the message within the time.

        Apprise's own deadline leaves behind a thread that keeps the process from ending, so it is not used.
        """
        sender, results = apprise.Apprise(self.service), []
        thread = threading.Thread(
            target=lambda: results.append(sender.notify(body, title, body_format=apprise.NotifyFormat.TEXT)),
            daemon=True,
        )
        thread.start()
        thread.join(seconds)
        return any(results)


class Routes:
    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        """Checks every URL, so that a bad one is found before anything is sent."""
        named = [(f"route {number}", route) for number, route in enumerate(settings.notify_routes, 1)]
        if settings.notify_url:
            named.append(("GPU_RIGHTSIZER_NOTIFY_URL", NotifyRoute(url=settings.notify_url)))
        self._routes = [(name, route, _url(name, route, environment)) for name, route in named]
        self._domains = {domain.lower().removeprefix("@") for domain in settings.notify_email_domains}
        for name, _, url in self._routes:
            _service(name, url)

    def __bool__(self) -> bool:
        return bool(self._routes)

    def destination(self, namespace: str, owner: str | None) -> Destination | None:
        """Picks the first route that matches. E-mail goes to the owner, if that is an allowed address."""
        for name, route, url in self._routes:
            if _matches(namespace, route.namespaces) and _matches(owner or "", route.owners):
                service, address = _service(name, url), _ADDRESS.fullmatch(owner or "")
                if isinstance(service, NotifyEmail) and address and address[1].lower() in self._domains:
                    service.targets = [(False, address[0])]
                    return Destination(name, f"{address[0]} by {name}", service)
                return Destination(name, f"{name} ({service.service_name})", service)
        return None


def _matches(text: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns)


def _url(name: str, route: NotifyRoute, environment: Mapping[str, str]) -> str:
    url = route.url.get_secret_value() if route.url else environment.get(route.url_variable or "", "")
    if not url.strip():
        raise UsageError(
            f"Notification {name} has no URL.", "Give it `url`, or a `url_variable` that is set."
        )
    return url.strip()


def _service(name: str, url: str) -> apprise.NotifyBase:
    """Makes the URL's service, so that it reports success only for a whole message that was accepted."""
    # After a redirect, the status is that of another page, such as a login form that never saw the message.
    asset = apprise.AppriseAsset(http_redirects=False, service_timeout=0)
    options = url_to_dict(url)  # type: ignore[no-untyped-call]
    service = apprise.Apprise.instantiate({"overflow": "split"} | options, asset) if options else None
    if service is None:
        raise UsageError(
            f"The URL of {name} is not one that Apprise knows.", "See docs/following-up.md for examples."
        )
    for is_set, option, effect in (
        (not service.verify_certificate, "verify=no", "turns off TLS verification"),
        (service.redirects, "redirect=yes", "would take a redirect to a login page for a delivery"),
        (service.optional, "optional=yes", "would take a failure for a delivery"),
        (service.overflow_mode == "truncate", "overflow=truncate", "could cut off the warning of a stop"),
    ):
        if is_set:
            raise UsageError(f"The URL of {name} {effect}.", f"Remove {option} from it.")
    if service.body_max_line_count:
        raise UsageError(
            f"The service of {name} shows only the first {service.body_max_line_count} lines of a message.",
            "Use e-mail, a chat service or a receiver of JSON. See docs/following-up.md for examples.",
        )
    return service
