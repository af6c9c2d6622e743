"""Go's module proxies and checksum database."""

import os
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from keyrun.egress.settings.common import Registry, config_home, read_text, registry


class GoProxy(NamedTuple):
    registry: Registry
    passes_on_errors: bool
    """After "|" the next one is tried on any error; after "," only if the module is not found."""


def go_options() -> dict[str, str]:
    path = os.environ.get("GOENV") or config_home("go/env")
    saved = dict(re.findall(r"(?m)^(GO\w+)=(.*)$", "" if path == "off" else read_text(path)))
    return saved | {name: value for name, value in os.environ.items() if name.startswith("GO") and value}


def proxies(setting: str) -> list[GoProxy]:
    found = []
    for url, separator in re.findall(r"\s*([^,|\s]+)\s*([,|]?)", setting):
        if url in ("direct", "off"):
            break
        if not url.startswith("file:"):
            found.append(GoProxy(registry(url if ":/" in url else f"https://{url}", "GOPROXY"), separator == "|"))
    return found


def matches(patterns: str, module: str) -> bool:
    """As GOPRIVATE is matched: each pattern against as many leading names as it has."""
    names = module.split("/")
    listed = (pattern.strip().rstrip("/").split("/") for pattern in patterns.split(","))
    return any(len(names) >= len(pattern) and all(map(fnmatchcase, names, pattern)) for pattern in listed)
