"""The TLS flags of a command that listens."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from models.errors import UsageError

if TYPE_CHECKING:
    from recommender.serving.http import Tls

_FLAGS = {
    "--tls-cert-file": "serve HTTPS with this certificate",
    "--tls-key-file": "its key",
    "--tls-client-ca-file": "demand a client certificate from this CA, except on /healthz",
}


def add_tls_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TLS", "PEM files, read again when they change")
    for flag, about in _FLAGS.items():
        group.add_argument(flag, type=Path, metavar="FILE", help=about)


def tls_of(arguments: argparse.Namespace) -> "Tls | None":
    from recommender.serving.http import Tls

    cert_file, key_file, client_ca_file = (
        arguments.tls_cert_file,
        arguments.tls_key_file,
        arguments.tls_client_ca_file,
    )
    if cert_file and key_file:
        return Tls(cert_file, key_file, client_ca_file)
    if cert_file or key_file or client_ca_file:
        raise UsageError("TLS needs both --tls-cert-file and --tls-key-file.", "Give both, or no TLS flag.")
    return None
