"""Who may read the report, which holds every namespace in scope."""

import hmac
import ipaddress
import logging
import re
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from collectors.text_files import read_text
from models.errors import RightsizerError, UsageError

TOKEN_VARIABLE = "GPU_RIGHTSIZER_REPORT_TOKEN"
HOW_TO_OPEN = f"Pass --report-token-file, or set {TOKEN_VARIABLE}."
_LOG = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class ReportAccess:
    """Admits whoever has the token or, if there is none, only callers on loopback."""

    on_loopback: bool
    token_file: Path | None = None
    token_text: str | None = field(default=None, repr=False)

    def token(self) -> str | None:
        """Reads the token afresh each time, so that a rotated Secret counts at once."""
        text = read_text(self.token_file) if self.token_file else self.token_text
        if text is not None and not re.fullmatch(r"[!-~]{1,4096}", text.strip()):
            raise UsageError(
                f"{self.token_file or TOKEN_VARIABLE} does not hold a token.",
                "Give one word of up to 4096 ASCII characters, such as `openssl rand -hex 32` prints.",
            )
        return text and text.strip()

    def refusal(self, authorization: str, host: str) -> tuple[HTTPStatus, str] | None:
        """Says why a request with these headers may not have the report, or returns None if it may."""
        try:
            token = self.token()
        except RightsizerError as error:
            _LOG.error("%s", error)
            return HTTPStatus.SERVICE_UNAVAILABLE, "The server cannot read its token. See its log."
        if token is None:
            # A web page can point its own name at 127.0.0.1, but cannot choose the Host header.
            if self.on_loopback and _names_loopback(host):
                return None
            return HTTPStatus.FORBIDDEN, f"Beyond localhost the report needs a token. {HOW_TO_OPEN}"
        scheme, _, offered = authorization.strip().partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), token.encode()):
            return None
        return HTTPStatus.UNAUTHORIZED, "Send the token as `Authorization: Bearer TOKEN`."


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "localhost")
    except ValueError:
        return False
