"""uv.lock, poetry.lock, pylock.toml and requirements with hashes."""

import re
import tomllib
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name, canonicalize_version

from keyrun.egress.checksums import from_hashes, from_labelled
from keyrun.egress.lockfiles.pin import Pin

_REQUIREMENT = re.compile(r"\s*([\w.-]+)\s*+(?:\[[^\]]*\])?\s*(?:===?\s*([\w.!+-]+)|@\s*(\S+))")


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def toml_lock(text: str) -> Iterator[Pin]:
    document = tomllib.loads(text)
    listed_apart = document.get("metadata", {}).get("files", {})  # by Poetry before 1.3
    for package in document.get("package") or document.get("packages", ()):
        files = [*package.get("wheels", ()), *package.get("files", ()), *listed_apart.get(package["name"], ())]
        source = package.get("source", {})
        direct = source.get("url", "") if source.get("type", "url") == "url" else ""
        for file in files + [package[field] for field in ("sdist", "archive") if field in package]:
            url = file.get("url", direct)
            checksum = from_hashes(file.get("hashes", {})) or from_labelled(file.get("hash", ""))
            name = file.get("file") or file.get("name") or file_name(url)
            yield Pin(canonicalize_name(package["name"]), name, checksum, url)


def requirements(text: str) -> Iterator[Pin]:
    """A version's hashes are not tied to file names, so its files may have any of them."""
    for line in re.sub(r"(?m)(^|[ \t])#.*", "", text).replace("\\\n", " ").splitlines():
        if match := _REQUIREMENT.match(line):
            package, version, url = canonicalize_name(match[1]), match[2], match[3] or ""
            for labelled in [*re.findall(r"--hash[=\s]+(\S+)", line), *urlsplit(url).fragment.split("&")]:
                item = canonicalize_version(version) if version else file_name(url)
                yield Pin(package, item, from_labelled(labelled), url)
