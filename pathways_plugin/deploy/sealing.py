"""Passes a token over a scheduler's own channels, which are not encrypted.

The recipient sends a new public key, and gets the token encrypted to that: X25519, HKDF and
ChaCha20-Poly1305. That defeats whoever only watches the network. Whoever can alter the scheduler's
traffic can already run commands with it.
"""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_NONCE = bytes(12)  # Each key encrypts one message.


class KeyPair:
    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw().hex()

    def unseal(self, sealed: str) -> str:
        sender, _, message = sealed.partition(":")
        return self._cipher(sender).decrypt(_NONCE, bytes.fromhex(message), None).decode()

    def _cipher(self, other: str) -> ChaCha20Poly1305:
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(other)))
        return ChaCha20Poly1305(HKDF(hashes.SHA256(), 32, None, b"pathways token").derive(shared))


def seal(token: str, public_key: str) -> str:
    """One word, which only that key's pair can `unseal`."""
    sender = KeyPair()
    message = sender._cipher(public_key).encrypt(_NONCE, token.encode(), None)
    return f"{sender.public}:{message.hex()}"
