"""A private certificate authority, made at run time so that no key is ever committed."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class KeyPair(NamedTuple):
    certificate: Path
    key: Path


def write_key(path):
    """Writes a new private key as PEM, and returns it."""
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.PrivateFormat.TraditionalOpenSSL
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()))
    return key


class Authority:
    """`Authority(folder).issue("server")` gives files that verify against `.certificate`."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._key = write_key(folder / "ca.key")
        self.certificate = folder / "ca.crt"
        signing = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self._sign(self.certificate, "test-ca", self._key, [x509.BasicConstraints(True, None), signing])

    def issue(self, name, hosts=()):
        """A certificate for a client called `name`, or a server on 127.0.0.1, localhost and `hosts`."""
        pair = KeyPair(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        names = [x509.DNSName(host) for host in ("localhost", *hosts)]
        names.append(x509.IPAddress(ipaddress.ip_address("127.0.0.1")))
        self._sign(pair.certificate, name, write_key(pair.key), [x509.SubjectAlternativeName(names)])
        return pair

    def _sign(self, path, name, key, extensions):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=test-ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=7),
        )
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
