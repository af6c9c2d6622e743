"""The ways in which programs commonly print a secret."""

import base64
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

_SHORTEST = 4
"""Shorter pieces would turn up in ordinary output."""
_STRUCTURE = " \t{}[](),;:-"
"""A line with nothing else gives nothing away."""
_COLUMNS = (76, 64)
"""Where `base64` and OpenSSL break their lines."""
_WRAPPED_ANYWHERE = 1024
"""Each place of the breaks needs a copy of the secret, so a longer one is expected at the start of the encoded text."""

_XML_QUOTES: tuple[tuple[str, str], ...] = (
    ('"', "'"),
    ("&quot;", "'"),
    ("&quot;", "&apos;"),
    ("&quot;", "&#39;"),
    ("&quot;", "&#x27;"),
)
_XML_QUOTES += (("&#34;", "&#39;"),)
_SHELL_CONTROLS = dict(zip("\a\b\x1b\f\n\r\t\v\\'", "abEfnrtv\\'", strict=True))


def spellings(secret: str) -> set[bytes]:
    wholes = {secret, secret.strip()}
    lines = {line.strip() for line in re.split(r"[\r\n]", secret) if line.strip(_STRUCTURE)}
    found: set[bytes] = set()
    for text in wholes | lines:
        if len(_bytes(text)) >= _SHORTEST:
            found.update(map(_bytes, (text, *_url(text), *_json(text), *_xml(text), *_shell(text))))
    for text in filter(None, wholes):
        found.update(_base64(_bytes(text)))
    return {spelling for spelling in found if len(spelling) >= _SHORTEST} | ({_bytes(secret)} - {b""})


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _base64(data: bytes) -> Iterator[bytes]:
    for offset in range(3):
        for encoded in _encodings(data, offset):
            yield encoded
            yield encoded.translate(bytes.maketrans(b"+/", b"-_"))
    for columns in _COLUMNS:
        for offset in range(columns * 3 // 4 if len(data) <= _WRAPPED_ANYWHERE else 1):
            first = columns - _digits_before(offset)
            for encoded in _encodings(data, offset):
                lines = [encoded[at : at + columns] for at in range(first, len(encoded), columns)]
                # To wait for what follows one or two digits and a line break would delay many ordinary lines.
                yield b"\n".join([encoded[:first], *lines] if first > 2 else lines)


def _encodings(data: bytes, offset: int) -> Iterator[bytes]:
    """After `offset` other bytes: the digits that only the secret decides, and those with the usual endings."""
    start, padded = _digits_before(offset), bytes(offset) + data
    yield base64.b64encode(padded)[start : len(padded) * 8 // 6]
    yield base64.b64encode(padded)[start:]
    yield base64.b64encode(padded + b"\n")[start:]


def _digits_before(offset: int) -> int:
    return -(-offset * 8 // 6)


def _url(text: str) -> Iterator[str]:
    data = _bytes(text)
    java = quote_plus(data, safe="*").replace("~", "%7E")
    for quoted in (quote(data), quote(data, safe=""), quote(data, safe="!*'()"), quote_plus(data), java):
        yield quoted
        yield re.sub("%..", lambda escape: escape[0].lower(), quoted)


def _json(text: str) -> Iterator[str]:
    for only_ascii in (True, False):
        escaped = json.dumps(text, ensure_ascii=only_ascii)[1:-1]
        yield escaped
        yield escaped.replace("/", "\\/")  # PHP
        yield re.sub("[<>&\u2028\u2029]", lambda char: f"\\u{ord(char[0]):04x}", escaped)  # Go


def _xml(text: str) -> Iterator[str]:
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    for double, single in _XML_QUOTES:
        yield escaped.replace('"', double).replace("'", single)


def _shell(text: str) -> Iterator[str]:
    yield text.replace("'", "'\\''")  # set -x
    yield text.replace("'", "'\"'\"'")  # shlex
    yield re.sub(r'["$`\\]', r"\\\g<0>", text)  # export -p
    yield re.sub(r"""[] !"$&'()*,;<>?[\\^`{|}]|^[#~]|(?<=[:=])~""", r"\\\g<0>", text)  # printf %q
    yield re.sub(r"[\0-\x1f\x7f\\']", lambda char: "\\" + _SHELL_CONTROLS.get(char[0], f"{ord(char[0]):03o}"), text)
