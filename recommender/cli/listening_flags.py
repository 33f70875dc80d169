"""The flags that `serve` and `webhook` share."""

from functools import partial
from pathlib import Path

from models.errors import UsageError
from recommender.cli.flags import CommandFlags, flag
from recommender.serving.http import Tls

_tls = partial(flag, group="TLS", group_about="PEM files, read again when they change")


class ListeningFlags(CommandFlags):
    address: str = flag("to listen on (default: 127.0.0.1)", "127.0.0.1", metavar="ADDRESS")
    tls_cert_file: Path | None = _tls("serve HTTPS with this certificate")
    tls_key_file: Path | None = _tls("its key")
    tls_client_ca_file: Path | None = _tls(
        "demand a client certificate from this CA, except on /healthz and the webhook's /metrics"
    )

    def tls(self) -> Tls | None:
        if self.tls_cert_file and self.tls_key_file:
            return Tls(self.tls_cert_file, self.tls_key_file, self.tls_client_ca_file)
        if self.tls_cert_file or self.tls_key_file or self.tls_client_ca_file:
            raise UsageError(
                "TLS needs both --tls-cert-file and --tls-key-file.", "Give both, or no TLS flag."
            )
        return None
