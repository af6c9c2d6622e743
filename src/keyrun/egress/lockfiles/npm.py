"""The lockfiles of npm, pnpm, Yarn 1 and Bun. Later Yarns hash their own repacking, which pins no download."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from keyrun.egress.checksums import from_hashes, from_integrity
from keyrun.egress.lockfiles.pin import Pin

SCOPE, BASE_NAME = r"(?:@[\w~-][\w.~-]*/)?", r"[\w~-][\w.~!*'()-]*"
NAME = SCOPE + BASE_NAME

_PNPM_KEY = re.compile(rf"/?({NAME})[@/]([^(_]+)")
_PNPM_5_KEY = re.compile(rf"/({NAME})/(\d[^_]*)")
_STRING_OR_EXTRA = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/|,(?=\s*[\]}])', re.DOTALL)


def package_lock(text: str) -> Iterator[Pin]:
    document = json.loads(text)
    if "packages" not in document:
        yield from _nested(document)
    for path, entry in document.get("packages", {}).items():
        name = entry.get("name") or path.rpartition("node_modules/")[2]
        yield Pin(name, entry.get("version", ""), from_integrity(entry.get("integrity", "")), entry.get("resolved", ""))


def _nested(parent: Mapping[str, Any]) -> Iterator[Pin]:
    for name, entry in parent.get("dependencies", {}).items():
        version = entry.get("version", "")
        if version.startswith("npm:"):
            name, version = _split(version.removeprefix("npm:"))
        yield Pin(name, version, from_integrity(entry.get("integrity", "")), entry.get("resolved") or version)
        yield from _nested(entry)


def pnpm_lock(text: str) -> Iterator[Pin]:
    import yaml

    try:
        documents = list(yaml.load_all(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)))
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    for document in filter(None, documents):
        for key, entry in (document.get("packages") or {}).items():
            if match := _PNPM_5_KEY.match(key) or _PNPM_KEY.match(key):
                resolution = entry.get("resolution", {})
                checksum = from_integrity(resolution.get("integrity", ""))
                name, version = entry.get("name", match[1]), entry.get("version", match[2])
                yield Pin(name, version, checksum, resolution.get("tarball", ""))


def yarn_lock(text: str) -> Iterator[Pin]:
    for heading, body in re.findall(r'(?m)^(?=.*:\n )"?([^\s#"][^\n",]*).*:\n((?: .*\n?)+)', text):
        fields = dict(re.findall(r'(?m)^  (version|resolved|integrity) "?([^"\n]*)', body))
        name, wanted = _split(heading)
        if wanted.startswith("npm:"):
            name = _split(wanted.removeprefix("npm:"))[0]
        url, _, sha1 = fields.get("resolved", "").partition("#")
        checksum = from_integrity(fields.get("integrity", "")) or from_hashes({"sha1": sha1})
        yield Pin(name, fields.get("version", ""), checksum, url)


def bun_lock(text: str) -> Iterator[Pin]:
    document = json.loads(_STRING_OR_EXTRA.sub(lambda match: match[1] or "", text))
    for spec, *rest in document.get("packages", {}).values():
        name, version = _split(spec)
        if rest and isinstance(rest[-1], str):
            yield Pin(name, version, from_integrity(rest[-1]), rest[0] if isinstance(rest[0], str) else version)


def package_manager(text: str) -> Iterator[Pin]:
    wanted = json.loads(text).get("packageManager") if '"packageManager"' in text else None
    if match := re.fullmatch(r"(npm|pnpm|yarn)@([^+]+)\+(sha\d+)\.([0-9a-f]+)", str(wanted)):
        name, version, algorithm, value = match.groups()
        # From Yarn 2 on it is the hash of one script.
        if name != "yarn" or version.startswith("1."):
            checksum = f"sha224:{value}" if algorithm == "sha224" else from_hashes({algorithm: value})
            yield Pin(name, version, checksum)


def _split(spec: str) -> tuple[str, str]:
    name, _, version = spec[1:].partition("@")
    return spec[:1] + name, version
