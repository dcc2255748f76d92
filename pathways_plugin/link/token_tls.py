"""TLS that needs no file: a certificate authority whose key is derived from a token.

A client that has the token makes the same authority, and so trusts only a server that has it too.
"""

import hashlib
import pathlib
import ssl
import tempfile
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pathways_plugin.link import certificates

_NAME = "pathways token"
_CAN_SIGN_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, False, False, False)


class Authority:
    def __init__(self, token: str) -> None:
        # scrypt, as anyone who connects can test guesses of the token against the signature.
        seed = hashlib.scrypt(token.encode(), salt=_NAME.encode(), n=2**14, r=8, p=1, dklen=31)
        self._key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
        builder = certificates.builder(_NAME, _NAME, self._key.public_key())
        builder = builder.add_extension(x509.BasicConstraints(True, path_length=0), critical=True)
        builder = builder.add_extension(_CAN_SIGN_CERTIFICATES, critical=True)
        signed = builder.sign(self._key, hashes.SHA256())
        self.certificate = signed.public_bytes(serialization.Encoding.PEM).decode()

    def server_context(self, names: Sequence[str], *protocols: str) -> ssl.SSLContext:
        """`names` are for clients that have another token, and a copy of `certificate`."""
        with tempfile.TemporaryDirectory() as folder:  # ssl reads a key only from a file.
            files = certificates.Certificate(
                pathlib.Path(folder, "pem"), pathlib.Path(folder, "key")
            )
            certificates.make(files, certificates.with_own_names(names), (_NAME, self._key))
            return files.context(*protocols)
