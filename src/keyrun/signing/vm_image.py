"""What a builder attests about a microVM image. Each reader raises ValueError."""

import json
import re
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress

from keyrun.model.environment import CONDA_SUBDIRS
from keyrun.model.vm_image import PARTS, About
from keyrun.signing.dsse import verify
from keyrun.signing.in_toto import statement_about

PREDICATE_TYPE = "urn:keyrun:vm-image:v1"


def statement(about: About) -> dict[str, object]:
    return statement_about({part: about.parts[part] for part in PARTS}, PREDICATE_TYPE, about._asdict())


def claimed(envelope: bytes) -> About:
    """Whoever signed it."""
    with suppress(LookupError, TypeError, AttributeError, ValueError, RecursionError):
        said = json.loads(b64decode(json.loads(envelope)["payload"]))
        about = About(**said["predicate"])
        has_digests = all(re.fullmatch("[0-9a-f]{64}", digest) for digest in about.parts.values())
        is_text = all(text.isprintable() for text in (about.suite, *about.packages, *about.packages.values()))
        if said == statement(about) and about.platform in CONDA_SUBDIRS and has_digests and is_text:
            return about
    raise ValueError("its envelope does not describe an image")


def verified(envelope: bytes, keys: Iterable[str]) -> About:
    about = claimed(envelope)
    for key in keys:
        with suppress(ValueError):
            verify(envelope, bytes.fromhex(key))
            return about
    raise ValueError("no trusted key has signed it")
