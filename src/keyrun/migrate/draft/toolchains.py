"""Which conda-forge packages stand for set-up actions, system packages and the programs of GitHub's image."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from keyrun.define.analysis.js.versions import node_version
from keyrun.define.analysis.questions import reply
from keyrun.define.analysis.versions import nearest_to
from keyrun.local.project import Project
from keyrun.migrate import scripts
from keyrun.migrate.draft.work import LeftOut
from keyrun.model.errors import DefinitionError
from keyrun.toolchains.host import host_platform
from keyrun.toolchains.lock import request_for
from keyrun.toolchains.resolve import first_resolution

_SAME_NAME = (
    "autoconf automake bc bison bun clang cmake curl file flex gcc git go gradle jq m4 make ninja openssl patch perl "
    "pkg-config pnpm python rsync ruby shellcheck tree unzip uv wget xz yamllint yarn zip zsh zstd"
)
OF_PROGRAMS = {name: name for name in _SAME_NAME.split()} | {
    **dict.fromkeys(("node", "npm", "npx"), "nodejs"),
    **dict.fromkeys(("pip", "pytest", "venv", "unittest", "build", "tox", "nox", "pipx"), "python"),
    **dict.fromkeys(("cargo", "rustc", "rustfmt"), "rust"),
    **dict.fromkeys(("java", "javac", "mvnw", "gradlew"), "openjdk"),
    "gofmt": "go",
    "uvx": "uv",
    "cc": "gcc",
    "g++": "gxx",
    "c++": "gxx",
    "mvn": "maven",
    "psql": "postgresql",
}
_OF_PACKAGES = {
    "build-essential": "gcc gxx make",
    "g++": "gxx",
    "libcurl4-openssl-dev": "libcurl",
    "liblzma-dev": "xz",
    "libpq-dev": "libpq",
    "libsqlite3-dev": "sqlite",
    "libssl-dev": "openssl",
    "ninja-build": "ninja",
    "postgresql-client": "postgresql",
    "protobuf-compiler": "libprotobuf",
    "redis-tools": "redis-server",
    "sqlite3": "sqlite",
    "xz-utils": "xz",
    "zlib1g-dev": "zlib",
}
_NEWEST = ("", "latest", "stable", "current", "node", "*", "x")
_PARTS_KEPT = {"go": 2, "python": 2, "rust": 2}
_PACKAGE = re.compile(r"[a-z0-9][a-z0-9_.+-]*")
_DISCOVERY = {"go": "go.rules.setup", "rust": "rust.rules.setup", "nodejs": "js.rules.setup"}


def version_of(toolchain: str, written: str) -> str:
    if (written := written.strip().lower()) in _NEWEST:
        return "*" if written else ""
    if toolchain == "nodejs" and re.match(r"lts/(?:\*|[a-z]+)$|[\^~<>=]", written):
        return node_version(written)
    if least := re.fullmatch(r"(\^|>= ?)(\d{1,9})((?:\.\d+)*)(?:\.x)?", written):
        return f">={least[2]}{least[3]}" + f",<{int(least[2]) + 1}" * (least[1] == "^")
    if not (version := nearest_to(written.removeprefix("~"), _PARTS_KEPT.get(toolchain, 1))):
        raise LeftOut(f'conda-forge has no {toolchain} "{written}"')
    return version


def of_package(name: str) -> list[str]:
    return _OF_PACKAGES.get(name, name.removesuffix("-dev")).split()


class Toolchains:
    def __init__(self, project: Project) -> None:
        self._session, self.view = project.session, project.files().view
        self._platform = project.lock.platform if project.lock else host_platform()
        self._problems: dict[str, str | None] = {}

    def problem_with(self, specs: Iterable[str]) -> str | None:
        """The store keeps each answer, so the first plan does not ask again."""
        if (request := request_for(specs)) and request not in self._problems:
            self._problems[request] = None
            try:
                first_resolution(self._session.store.results, self._session.solve, request, self._platform)
            except DefinitionError:
                self._problems[request] = f"conda-forge cannot provide {request.replace(' ', ' with ')}"
        return self._problems.get(request)

    def has(self, name: str) -> bool:
        return bool(_PACKAGE.fullmatch(name)) and not self.problem_with([name])

    def in_file(self, toolchain: str, path: str) -> str:
        """Empty for a manifest, which discovery reads."""
        words = scripts.read(self.view, path.removeprefix("./")).split()
        return version_of(toolchain, words[0]) if len(words) == 1 else ""

    def inspect(self, question: str, *arguments: object) -> Any:
        """What a rule would be told, or None if it does not apply here."""
        with suppress(DefinitionError):
            return reply(self.view, json.dumps([question, *arguments])).plain
        return None

    def specs(self, wanted: dict[str, str], workdir: str) -> list[str]:
        """With the versions and the compilers that discovery finds."""
        found: list[str] = []
        for name in wanted.keys() & _DISCOVERY.keys():
            found += (self.inspect(_DISCOVERY[name], workdir) or {}).get("toolchains", ())
        if "python" in wanted and (folder := self.inspect("python.rules.project_of", workdir)) is not None:
            found += [
                s
                for s in self.inspect("python.rules.toolchains", [folder, None, [], False]) or ()
                if not s.startswith("uv")
            ]
        versions = {name: version for name, _, version in (spec.partition("@") for spec in found)}
        versions |= {name: version or versions.get(name, "") for name, version in wanted.items()}
        return sorted(f"{name}@{version}" if version not in ("", "*") else name for name, version in versions.items())


def of_targets(targets: Iterable[str], catalogue: Toolchains) -> dict[str, str]:
    names = [f"rust-std-{target}" for target in targets]
    if missing := [name for name in names if not catalogue.has(name)]:
        raise LeftOut(f"conda-forge has no {missing[0]}")
    return dict.fromkeys(names, "")
