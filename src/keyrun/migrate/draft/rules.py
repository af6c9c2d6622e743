"""Commands that a rule of the library stands for, and so finds narrow inputs for."""

import posixpath
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from keyrun.define.analysis.view import View
from keyrun.migrate import scripts, shell
from keyrun.migrate.draft.work import Script
from keyrun.migrate.shell import Command

Fields = dict[str, object]

_GO_VALUES = re.compile(
    r"--?(?:run|skip|tags|timeout|count|p|parallel|cpu|shuffle|bench\w*|cover(?:mode|pkg|profile)|\w+flags|mod|vet)"
)
_JS_FLAGS = re.compile(
    r"--(?:frozen-lockfile|immutable|ignore-scripts|no-audit|no-fund|prefer-offline|include=dev|non-interactive|no-progress)"
)
_QUIET = re.compile(
    r"-[qUv]+|--(?:upgrade|quiet|no-cache-dir|disable-pip-version-check|system|locked|frozen|dev|no-progress|editable)|-e"
)
_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*(?:\[[\w,.-]+\])?(?:[<>=!~]=?[\w.*,<>=!]+)?")
_PROJECT = re.compile(r"\./?(?:\[([\w, .-]+)\])?")
_CHECKS = re.compile(r"(?i)lint|format|fmt|type|check|prettier|clippy|vet\b|mypy|ruff|pyright|style")
UV_RUN = re.compile(r"(?m)^uv run(?: --(?:frozen|locked|no-sync))* (?!-)")


def kind_of(*texts: str) -> str:
    """By the first text that tells."""
    for text in texts:
        if re.search(r"(?i)test(?![:-](?:lint|format|type))|\b(?:unit|spec|e2e|tox|nox|jest|mocha|coverage)\b", text):
            return "test"
        if _CHECKS.search(text):
            return "lint"
    return "build"


def only_command(script: Script) -> Command | None:
    found = shell.plain_commands(script.text) if script.is_bare else None
    return found[0] if found and len(found) == 1 else None


def is_go_download(script: Script) -> bool:
    found = shell.plain_commands(script.text) if script.is_bare else None
    return bool(found) and all(
        re.fullmatch(r"go (?:mod download|get(?: -[dtv])* \./\.\.\.)", each.line) for each in found or ()
    )


def as_go_rule(command: Command) -> tuple[str, Fields] | None:
    if command.program != "go" or command.arguments[:1] not in (("test",), ("vet",), ("build",)):
        return None
    flags, packages, words = [], [], iter(command.arguments[1:])
    for word in words:
        if word.startswith("."):
            packages.append(word)
        elif not word.startswith("-") or re.match(r"--?(?:[ocC]|args|modfile|overlay)(?:=|$)", word):
            return None
        else:
            flags += [word, next(words, "")] if _GO_VALUES.fullmatch(word) else [word]
    flags = [flag for flag in flags if flag != "-v"]
    return f"go_{command.arguments[0]}", {"packages": packages or ["."], "flags": flags}


def is_js_install(script: Script, manager: str) -> bool:
    if not (command := only_command(script)) or command.program != manager.replace("berry", "yarn") or script.env:
        return False
    operands = [word for word in command.arguments if not _JS_FLAGS.fullmatch(word)]
    return operands in (["ci"], ["i"], ["install"]) or (command.program == "yarn" and not operands)


def as_js_rule(command: Command, view: View, workdir: str, *, is_last: bool) -> tuple[str, Fields] | None:
    name = scripts.script_name(command) if command.program in scripts.MANAGERS else None
    if not name or name not in scripts.package_scripts(view, posixpath.normpath(f"{workdir}/package.json")):
        return None
    if command.arguments not in ((name,), ("run", name)):
        return None
    if re.fullmatch(r"build|compile", name):
        return "js_build", {"script": name}
    # Any other script may write what the next one needs.
    if (kind := kind_of(name)) == "build" and not is_last:
        return None
    return "js_test" if kind == "test" else "js_lint", {"script": name}


def as_python_environment(installs: Sequence[Script], view: View, workdir: str) -> Fields | None:
    """If that is all that they do."""
    wanted: dict[str, list[str]] = {"groups": [], "extras": [], "requirements": [], "packages": []}
    for script in installs:
        listed = (
            shell.plain_commands(script.text)
            if script.is_bare and not script.env and script.workdir == workdir
            else None
        )
        if not listed or not all(_add_install(each, wanted, view, workdir) for each in listed):
            return None
    return {name: sorted(set(values)) for name, values in wanted.items() if values or name == "groups"}


def _add_install(command: Command, wanted: dict[str, list[str]], view: View, workdir: str) -> bool:
    line = (
        ("pip", *command.arguments[1:]) if command.line.startswith("uv pip ") else (command.program, *command.arguments)
    )
    is_sync, project = line[:2] == ("uv", "sync"), _pyproject(view, workdir)
    if not is_sync and line[:2] != ("pip", "install"):
        return False
    groups = [*project.get("dependency-groups", ())]
    wanted["groups"] += ["dev"] * (is_sync and "dev" in groups)
    words = (word for word in line[2:] if not _QUIET.fullmatch(word))
    for word in words:
        if word in ("--group", "--extra"):
            wanted[f"{word[2:]}s"].append(next(words, ""))
        elif word in ("--all-extras", "--all-groups"):
            wanted[word[6:]] += (
                groups if word == "--all-groups" else project.get("project", {}).get("optional-dependencies", ())
            )
        elif word in ("-r", "--requirement"):
            wanted["requirements"].append(path := posixpath.normpath(posixpath.join(workdir, next(words, ""))))
            if not scripts.read(view, path):
                return False
        elif own := _PROJECT.fullmatch(word):
            wanted["extras"] += (own[1] or "").replace(",", " ").split()
        elif _REQUIREMENT.fullmatch(word) and not word.endswith((".whl", ".gz")):
            wanted["packages"] += [word] * (word != "pip")
        else:
            return False
    return True


def _pyproject(view: View, workdir: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(scripts.read(view, posixpath.normpath(f"{workdir}/pyproject.toml")))
    return {}
