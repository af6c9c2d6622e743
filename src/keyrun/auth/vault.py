"""Encryption at rest, with AES-256-GCM under the master key, which is never in the database."""

import hmac
import os
from base64 import b64decode, b64encode

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from keyrun.model.errors import MachineError
from keyrun.model.ids import canonical_json

_NONCE_SIZE = 12


class Vault:
    def __init__(self, master_key: bytes) -> None:
        self._master_key = master_key
        self._cipher = AESGCM(bytes.fromhex(self.derive("vault")))

    def derive(self, *purpose: str) -> str:
        """A secret that every server with this key arrives at."""
        return hmac.digest(self._master_key, canonical_json(purpose), "sha256").hex()

    def seal(self, text: str, *place: str) -> str:
        """It opens only for the same place, so it cannot be moved to another row."""
        nonce = os.urandom(_NONCE_SIZE)
        return b64encode(nonce + self._cipher.encrypt(nonce, text.encode(), canonical_json(place))).decode()

    def open(self, sealed: str, *place: str) -> str:
        data = b64decode(sealed)
        try:
            return self._cipher.decrypt(data[:_NONCE_SIZE], data[_NONCE_SIZE:], canonical_json(place)).decode()
        except InvalidTag:
            message = f"the stored secret for {' '.join(place)} has been changed or moved"
            raise MachineError("bad_secret", message, "Set it again.") from None
