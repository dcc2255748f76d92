"""The server's certificate: the user's own, or one that it makes and keeps."""

import dataclasses
import datetime
import hashlib
import ipaddress
import os
import pathlib
import socket
import ssl
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError

_LIFETIME = datetime.timedelta(days=825)  # The most that macOS accepts.
_RENEWAL_MARGIN = datetime.timedelta(days=30)
_CLOCK_SKEW = datetime.timedelta(days=1)


@dataclasses.dataclass(frozen=True)
class Certificate:
    file: pathlib.Path
    key_file: pathlib.Path

    def context(self, *protocols: str) -> ssl.SSLContext:
        def no_password() -> str:
            raise OSError("the key is encrypted")

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.set_alpn_protocols(protocols)
        try:
            context.load_cert_chain(self.file, self.key_file, no_password)
        except OSError as error:
            raise SetupError(
                f"Cannot use the certificate {str(self.file)!r} with the key "
                f"{str(self.key_file)!r}: {error}. Give PEM files that belong together."
            ) from None
        return context

    def fingerprint(self) -> str:
        return self._parsed().fingerprint(hashes.SHA256()).hex(":").upper()

    def is_fresh(self) -> bool:
        try:
            self.context()
            end = self._parsed().not_valid_after_utc
        except (SetupError, ValueError):
            return False
        return end - datetime.datetime.now(datetime.UTC) > _RENEWAL_MARGIN

    def _parsed(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.file.read_bytes())


def self_signed(names: Sequence[str]) -> Certificate:
    """Reuses the certificate for these names, so that clients' copies survive a restart."""
    names = with_own_names(names)
    folder = config.state_folder() / "certificates"
    stem = hashlib.sha256(" ".join(names).encode()).hexdigest()[:12]
    certificate = Certificate(folder / f"{stem}.pem", folder / f"{stem}.key")
    if not certificate.is_fresh():
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            make(certificate, names)
        except (OSError, ValueError) as error:
            raise SetupError(
                f"Cannot make a certificate for {names} in {folder}: {error}"
            ) from None
    return certificate


def with_own_names(names: Sequence[str]) -> list[str]:
    return sorted({*names, socket.gethostname().lower(), "localhost", "127.0.0.1", "::1"})


def builder(issuer: str, subject: str, key: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
    start = datetime.datetime.now(datetime.UTC) - _CLOCK_SKEW
    by, to = (
        x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, n)]) for n in (issuer, subject)
    )
    serial = x509.random_serial_number()
    return (
        x509.CertificateBuilder(by, to, key, serial)
        .not_valid_before(start)
        .not_valid_after(start + _LIFETIME)
    )


def make(
    into: Certificate,
    names: Sequence[str],
    issuer: tuple[str, ec.EllipticCurvePrivateKey] | None = None,
) -> None:
    """With no issuer's name and key, it is self-signed."""
    # A unique subject, or a client that trusts several of ours could check against the wrong one.
    key, subject = ec.generate_private_key(ec.SECP256R1()), f"pathways {into.file.stem}"
    issuer_name, issuer_key = issuer or (subject, key)
    draft = builder(issuer_name, subject, key.public_key())
    for extension in (
        x509.SubjectAlternativeName(map(_general_name, names)),
        x509.BasicConstraints(ca=False, path_length=None),  # It cannot sign other certificates.
        x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]),
    ):
        draft = draft.add_extension(extension, critical=False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with open(into.key_file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(secret)
    into.file.write_bytes(draft.sign(issuer_key, hashes.SHA256()).public_bytes(pem))


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
