"""Ed25519 signatures over in-toto statements, in DSSE envelopes."""

import json
from base64 import b64decode, b64encode
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from keyrun.model.ids import canonical_json, digest_of

PAYLOAD_TYPE = "application/vnd.in-toto+json"


class Signer:
    def __init__(self, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.public_key = self._key.public_key().public_bytes_raw()
        self.key_id = digest_of(self.public_key)

    def sign(self, statement: object) -> bytes:
        return envelope_of(statement, self.key_id, self.signature(statement))

    def signature(self, statement: object) -> str:
        """All that need be kept of an envelope whose statement can be made again."""
        return b64encode(self._key.sign(_signed_bytes(canonical_json(statement)))).decode()


def envelope_of(statement: object, key_id: str, signature: str) -> bytes:
    payload, signatures = b64encode(canonical_json(statement)).decode(), [{"keyid": key_id, "sig": signature}]
    return canonical_json({"payloadType": PAYLOAD_TYPE, "payload": payload, "signatures": signatures})


def verify(envelope: bytes, public_key: bytes) -> dict[str, Any]:
    """Returns the statement. Raises ValueError unless this key signed it."""
    try:
        document = json.loads(envelope)
        payload = b64decode(document["payload"])
        signature = b64decode(document["signatures"][0]["sig"])
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, _signed_bytes(payload))
    except (InvalidSignature, LookupError, TypeError, RecursionError) as error:
        raise ValueError("the signature does not hold") from error
    return dict(json.loads(payload))


def key_id_of(envelope: bytes) -> str:
    """The key that it claims to be signed with. Empty if it names none."""
    try:
        return str(json.loads(envelope)["signatures"][0]["keyid"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""


def _signed_bytes(payload: bytes) -> bytes:
    kind = PAYLOAD_TYPE.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
