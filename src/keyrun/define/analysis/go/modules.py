"""go.mod and go.work: which modules are built together, and which of them are in the tree."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.inputs import found_upwards
from keyrun.define.analysis.versions import nearest_to, pinned_version
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import join

_WORD = re.compile(r'//.*|"((?:[^"\\]|\\.)*)"|`([^`]*)`|([()]|=>|(?:(?!//|=>)[^\s()])+)')
_LEAST_WORDS = {"module": 1, "go": 1, "toolchain": 1, "godebug": 1, "require": 2, "exclude": 2, "replace": 3}
_LEAST_WORDS |= {"retract": 1, "tool": 1, "ignore": 1, "use": 1}
_FIRST_WITH_TOOLCHAINS = 21
"""Before Go 1.21, the `go` line named the language, and people tested with any later release."""

Directives = Mapping[str, list[list[str]]]


class BuildList(NamedTuple):
    """A workspace, or a module that is in none."""

    root: str
    members: tuple[str, ...]
    local: Mapping[str, str]
    """Folders by module path: the members, and what `replace` points into the tree."""
    manifests: tuple[str, ...]
    is_workspace: bool
    has_downloads: bool
    vendor: str | None
    outside: tuple[str, ...]
    """Local modules that the tree lacks."""


def directives(text: str, path: str) -> Directives:
    found: dict[str, list[list[str]]] = {}
    block: tuple[str, int] | None = None
    for number, line in enumerate(text.split("\n"), 1):
        words = [word for match in _WORD.findall(line) if (word := "".join(match))]
        if block and words == [")"]:
            block = None
        elif words:
            verb, *rest = [block[0], *words] if block else words
            if verb not in _LEAST_WORDS:
                raise formats.broken(path, f'unknown directive "{verb}"', number)
            if rest == ["("]:
                block = verb, number
            elif rest == ["(", ")"]:
                continue
            elif len(rest) < _LEAST_WORDS[verb] or (verb == "replace" and "=>" not in rest[:-1]):
                raise formats.broken(path, f'this "{verb}" is incomplete', number)
            else:
                found.setdefault(verb, []).append(rest)
    if block:
        raise formats.broken(path, "this block is never closed", block[1])
    return found


def read(view: View, folder: str, name: str = "go.mod") -> Directives:
    return view.parsed(join(folder, name), directives)


def first(found: Directives, verb: str) -> str:
    return found[verb][0][0] if verb in found else ""


def module_of(view: View, folder: str) -> str | None:
    manifests = found_upwards(view, folder, "go.mod")
    return manifests[0].rpartition("/")[0] if manifests else None


@query
def _ignored(view: View, module: str) -> tuple[str, ...]:
    return tuple(words[0].rstrip("/") for words in read(view, module).get("ignore", ()))


def is_ignored(view: View, folder: str) -> bool:
    """By an `ignore` line: "./x" names one folder, and "x" any with that name."""
    module = module_of(view, folder)
    if module is None or module == folder:
        return False
    inside = f"./{folder.removeprefix(module).lstrip('/')}"
    return any(inside == path or inside.endswith(f"/{path}") for path in _ignored(view, module))


@query
def build_list(view: View, module: str) -> BuildList:
    root, members = module, [module]
    sources = []
    for work in found_upwards(view, module, "go.work")[:1]:
        folder = work.rpartition("/")[0]
        used = [resolve(folder, words[0]) for words in read(view, folder, "go.work").get("use", ())]
        if module in used:
            root, members = folder, [member for member in used if member is not None]
            sources.append((folder, read(view, folder, "go.work")))
    is_workspace = bool(sources)
    outside = [member for member in members if not view.is_file(join(member, "go.mod"))]
    members = [member for member in members if member not in outside]
    sources = [(member, read(view, member)) for member in members] + sources

    local = {}
    for folder, found in sources:
        for words in found.get("replace", ()):
            target = words[words.index("=>") + 1]
            if target.partition("/")[0] in ("", ".", ".."):
                if (place := resolve(folder, target)) is not None and view.is_file(join(place, "go.mod")):
                    local[words[0]] = place
                else:
                    outside.append(target if place is None else place)
    local |= {first(read(view, member), "module"): member for member in members}
    required = {words[0] for folder in local.values() for words in read(view, folder).get("require", ())}
    manifests = [join(folder, name) for folder in local.values() for name in ("go.mod", "go.sum")]
    manifests += [join(root, name) for name in ("go.work", "go.work.sum") if is_workspace]
    vendor = join(root, "vendor") if view.mode(join(root, "vendor/modules.txt")) else None
    has_downloads = not vendor and bool(required - local.keys())
    return BuildList(
        root, tuple(members), local, (*manifests, *outside), is_workspace, has_downloads, vendor, tuple(outside)
    )


def go_version(view: View, modules: BuildList) -> str:
    found = read(view, modules.root, "go.work" if modules.is_workspace else "go.mod")
    written = pinned_version(view, modules.root, (".go-version",), ("go", "golang")) or first(found, "toolchain")
    if exact := nearest_to(written.removeprefix("go"), 2):
        return exact
    least = re.match(r"1\.(\d{1,9})(?:\.\d+)?", first(found, "go"))
    if least is None or int(least[1]) < _FIRST_WITH_TOOLCHAINS:
        return f">=1.{_FIRST_WITH_TOOLCHAINS}"
    return (
        f">={least[0]},<1.{int(least[1]) + 1}||>={least[0]}" if least[0].count(".") > 1 else f"{least[0]}||>={least[0]}"
    )


def without_requirements(view: View, module: str) -> str:
    """A go.mod for code that imports only its own module and the standard library."""
    found = read(view, module)
    kept = ("module", "go", "godebug", "ignore")
    return "".join(f"{verb} {' '.join(words)}\n" for verb in kept for words in found.get(verb, ()))
