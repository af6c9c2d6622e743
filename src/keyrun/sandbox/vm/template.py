"""The template of a microVM image: a TOML file, in which everything has a default."""

import os
import re
import tomllib
from typing import Any, NamedTuple

from keyrun.model.errors import Location, UsageError, did_you_mean

_MAX_SIZE = 1 << 20
_PATTERNS = {
    "suite": (r"[a-z][a-z-]*", 'the name of a Debian release, such as "bookworm"'),
    "mirror": (r"(?:https?|file)://\S+", "the address of a Debian mirror"),
    "packages": (r"[a-z0-9][a-z0-9+.-]+(?:=[\w.+:~-]+)?", 'a list of Debian packages, each "NAME" or "NAME=VERSION"'),
    "files": (r"(?:/(?!\.\.?(?:/|$))[^/\0]+)+", 'a table of "/path/in/the/image" = "path beside the template"'),
    "start": (r"(?s)[^\0]*", "a shell script"),
}

FOR_POOLS = (
    *("docker.io", "iptables", "kmod", "netbase", "sudo", "util-linux", "procps", "git", "git-lfs", "curl", "jq"),
    *("unzip", "xz-utils", "zstd", "libssl-dev", "libstdc++6", "zlib1g", "python3"),
)
"""What runners and common actions need. libssl-dev brings the library, whose own name changes with the release."""


class Template(NamedTuple):
    suite: str = "bookworm"
    mirror: str | None = None
    packages: tuple[str, ...] = ()
    files: tuple[tuple[str, str], ...] = ()
    start: str = ""


def read_template(path: str) -> Template:
    def refusal(problem: str, hint: str = "docs/microvms.md describes a template.") -> UsageError:
        return UsageError("bad_template", problem, hint, Location(path))

    try:
        with open(path, encoding="utf-8-sig") as stream:
            if len(text := stream.read(_MAX_SIZE + 1)) > _MAX_SIZE:
                raise refusal("a template has at most 1 MiB")
        given: dict[str, Any] = tomllib.loads(text)
    except UnicodeDecodeError:
        raise refusal("it is not UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise refusal(str(error)) from None
    for name, value in given.items():
        if name not in _PATTERNS:
            raise refusal(
                f"there is no setting {name!r}", did_you_mean(name, _PATTERNS, f"Use {', '.join(_PATTERNS)}.")
            )
        (pattern, wanted), kind = _PATTERNS[name], {"packages": list, "files": dict}.get(name, str)
        if not isinstance(value, kind):
            raise refusal(f"{name} must be {wanted}")
        for word in [value] if kind is str else value:
            if not (isinstance(word, str) and re.fullmatch(pattern, word, re.ASCII)):
                raise refusal(f"{name} cannot hold {str(word)[:200]!r}", f"It must be {wanted}.")
    files = []
    for target, source in sorted(given.pop("files", {}).items()):
        if not isinstance(source, str) or not os.path.exists(found := os.path.join(os.path.dirname(path), source)):
            raise refusal(f"files: there is no file or folder {source!r}", "Name it from the template's folder.")
        files.append((target, found))
    packages = tuple(sorted(set(given.pop("packages", ()))))
    return Template(packages=packages, files=tuple(files), **given)
