"""What `load("@…")` names: keyrun's own rule libraries, and files of other git repositories."""

import os
import posixpath
import re
from collections.abc import Callable

from keyrun.define.values import Invalid, decode, repository_path
from keyrun.model.errors import did_you_mean
from keyrun.model.ids import GitId

BUILT_IN = "@keyrun//"
RULES = os.path.join(os.path.dirname(__file__), "rules")

Pinner = Callable[[str, str], GitId]
"""From a repository and a tag or branch."""

_EXTERNAL = re.compile(r"@(.+)//([^:]+):([^:]+)")


class Labels:
    def __init__(self, cache: str, pin: Pinner, prefixes: tuple[str, ...]) -> None:
        self._prefixes = prefixes
        self._cache = cache
        self._pin = pin

    def resolve(self, loading: str, label: str) -> str:
        """To the one name of that file, which holds a commit in place of any tag."""
        if label.startswith(BUILT_IN):
            known = [BUILT_IN + name.removesuffix(".star").replace(".", ":") for name in sorted(os.listdir(RULES))]
            public = [name for name in known if ":" in name]
            if label not in (known if loading.startswith(BUILT_IN) else public):
                hint = did_you_mean(label, public, f"It has: {', '.join(public)}.")
                raise Invalid(f'load("{label}"): keyrun has no such rule library', hint, "missing_file")
            return label
        if not label.startswith("@"):
            url, beside, commit = _split(loading)
            folder = "" if label.startswith("//") else posixpath.dirname(beside)
            path = posixpath.normpath(posixpath.join(folder, label.replace(":", "/").lstrip("/")))
            return f"@{url}//{repository_path(path)}:{commit}"
        from keyrun.define.libraries import check_address

        url, path, revision = _split(label)
        check_address(url, revision)
        if not url.startswith(self._prefixes) or ("" not in self._prefixes and "/../" in f"{url}/"):
            hint = "Ask its operator to add the address to `rule_libraries` in keyrun.toml."
            raise Invalid(f"this server loads no rule library from {url}", hint, "missing_file")
        commit = revision if re.fullmatch(r"[0-9a-f]{40}", revision) else self._pin(url, revision)
        return f"@{url}//{repository_path(path)}:{commit}"

    def read_text(self, name: str) -> str:
        if name.startswith(BUILT_IN):
            with open(f"{RULES}/{name.removeprefix(BUILT_IN).replace(':', '.')}.star", encoding="utf-8") as stream:
                return stream.read()
        from keyrun.define.libraries import Libraries

        url, path, commit = _split(name)
        return decode(Libraries(self._cache).read(url, GitId(commit), path), name)


def _split(label: str) -> tuple[str, str, str]:
    if match := _EXTERNAL.fullmatch(label):
        return match[1], match[2], match[3]
    hint = 'Write "@keyrun//go:v1", or "@https://HOST/OWNER/REPO.git//FILE.star:TAG_OR_COMMIT".'
    raise Invalid(f'load("{label}") names no rule library', hint, "missing_file")
