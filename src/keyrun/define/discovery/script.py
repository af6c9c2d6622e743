"""All that is discovered, as Starlark. `discover()` evaluates it and `keyrun init` saves it, so the two agree."""

import importlib
import json
import pkgutil
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keyrun.define import discovery, values
from keyrun.define.analysis.view import View, query
from keyrun.define.discovery.calls import Call, Note, Scope, Toolchains

_MARKERS = {
    "go": ("go.mod",),
    "rust": ("Cargo.toml",),
    "js": ("package.json",),
    "python": ("pyproject.toml", "setup.py", "setup.cfg", "*requirements*.txt", "test_*.py", "*_test.py"),
    "bazel": ("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel"),
    "buck2": (".buckconfig",),
    "docker": ("Dockerfile*", "*.Dockerfile", "Containerfile*"),
}
"""The files without which a module is not worth importing. One that is not listed is asked about every tree."""
_MODULES = [
    module.name for module in pkgutil.iter_modules(discovery.__path__) if module.name not in ("calls", "script")
]
ECOSYSTEMS = tuple(dict.fromkeys([*_MARKERS, *_MODULES]))

_WIDTH = 110


class Script(NamedTuple):
    text: str
    sources: dict[int, str]
    """By the line on which a call starts: the file that it follows from."""
    notes: tuple[str, ...]


@query
def script(view: View, only: tuple[str, ...], excludes: tuple[str, ...]) -> Script:
    scope = Scope(tuple(values.repository_path(exclude) or "." for exclude in excludes))
    sections: dict[str, list[Call]] = {}
    notes = []
    for ecosystem in ECOSYSTEMS:
        markers = _MARKERS.get(ecosystem)
        if (ecosystem in only or not only) and (not markers or scope.find(view, *markers)):
            for found in importlib.import_module(f"keyrun.define.discovery.{ecosystem}").discover(view, scope):
                if isinstance(found, Call) and not _can_be_written(found):
                    problem = f"{found.fields['name']!a} cannot name a task. Rename its folder to have it run."
                    found = Note(found.source, problem)
                if isinstance(found, Note):
                    notes.append(f"{found.source}: {found.message}".encode(errors="backslashreplace").decode())
                else:
                    sections.setdefault(ecosystem, []).append(found)
    return _render(list(_with_distinct_names(sections)), tuple(notes))


def _can_be_written(call: Call) -> bool:
    try:
        values.name(str(call.fields["name"]))
        json.dumps(call.fields, ensure_ascii=False).encode()
    except (values.Invalid, UnicodeEncodeError):
        return False
    return True


def _with_distinct_names(sections: dict[str, list[Call]]) -> Iterator[list[Call]]:
    """Where one folder holds projects of two ecosystems, `test:.` becomes `test:.:go` and `test:.:js`."""
    uses = Counter(call.fields["name"] for calls in sections.values() for call in calls)
    for ecosystem, calls in sections.items():
        shared = {name: f"{name}:{ecosystem}" for call in calls if uses[name := str(call.fields["name"])] > 1}
        yield [call._replace(fields=_renamed(call, shared)) for call in calls]


def _renamed(call: Call, names: dict[str, str]) -> dict[str, object]:
    fields = dict(call.fields)
    fields["name"] = names.get(str(fields["name"]), fields["name"])
    if isinstance(deps := fields.get("deps"), list):
        fields["deps"] = [names.get(dep, dep) for dep in deps]
    return fields


def _render(sections: Sequence[Sequence[Call]], notes: tuple[str, ...]) -> Script:
    rules: dict[str, set[str]] = {}
    for call in (call for calls in sections for call in calls if call.library):
        rules.setdefault(call.library, set()).add(call.rule)
    lines = [
        f"load({', '.join(map(_literal, [f'@keyrun//{library}', *sorted(names)]))})"
        for library, names in sorted(rules.items())
    ]
    constants: dict[Toolchains, str] = {}
    sources = {}
    for calls in sections:
        wanted = (value for call in calls for value in call.fields.values() if isinstance(value, Toolchains))
        if new := [toolchains for toolchains in dict.fromkeys(wanted) if toolchains not in constants]:
            lines.append("")
        for toolchains in new:
            earlier = sum(other.constant == toolchains.constant for other in constants)
            constants[toolchains] = toolchains.constant + (f"_{earlier + 1}" if earlier else "")
            specs = [f"toolchain({_literal(spec)})" for spec in toolchains.specs]
            lines += _wrapped(f"{constants[toolchains]} = [", specs, "]")
        lines.append("")
        for call in calls:
            sources[len(lines) + 1] = call.source
            lines += _call_lines(call, constants)
    return Script("\n".join([*lines, ""]), sources, notes)


def _call_lines(call: Call, constants: dict[Toolchains, str]) -> list[str]:
    arguments = [
        f"{field} = {constants[value] if isinstance(value, Toolchains) else _literal(value)}"
        for field, value in call.fields.items()
    ]
    return _wrapped(f"{call.rule}(", arguments, ")")


def _wrapped(start: str, items: list[str], end: str) -> list[str]:
    if len(line := f"{start}{', '.join(items)}{end}") <= _WIDTH:
        return [line]
    return [start, *(f"    {item}," for item in items), end]


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
