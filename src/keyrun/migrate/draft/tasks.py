"""From a job's work to calls of rules, as narrow as what it does allows.

Steps that rules stand for become a task each. Else they become one sealed task, behind the install of their one
ecosystem. If they fetch on their way, it is one declared task.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from keyrun.migrate import habits, shell
from keyrun.migrate.draft import rules
from keyrun.migrate.draft.commands import says_little
from keyrun.migrate.draft.joining import joined
from keyrun.migrate.draft.rules import Fields
from keyrun.migrate.draft.toolchains import Toolchains
from keyrun.migrate.draft.work import Call, Code, LeftOut, Script, Work

_DEFAULTS: Fields = {"workdir": ".", "kind": "build", "git": False, "env": {}}
_BROUGHT_BY_RULES = ("pnpm", "yarn")
_NPM_GLOBAL = 'export npm_config_prefix="$HOME/npm" PATH="$HOME/npm/bin:$PATH"'
_INSTALLS_GO_TO = {
    r"go install": 'export PATH="$HOME/go/bin:$PATH"',
    r"cargo install": 'export PATH="$HOME/.cargo/bin:$PATH"',
    r"uv tool|pipx install": 'export PATH="$HOME/.local/bin:$PATH"',
    r"npm (?:.* )?(?:-g|--global|link)\b": _NPM_GLOBAL,
}
_ENVIRONMENT = "environment"


class _Host(NamedTuple):
    """The rule that installs an ecosystem's packages, and runs any command with them."""

    rule: str
    rest: list[Script]
    environment: Fields | None = None


def slug(text: str) -> str:
    return re.sub(r"[^\w.+]+", "-", text, flags=re.ASCII).strip("-").lower()[:60]


class Shaper:
    def __init__(self, work: Work, name: str, title: str, deps: Sequence[str], catalogue: Toolchains) -> None:
        self._work, self._name, self._title, self._deps, self._catalogue = work, name, title, list(deps), catalogue
        folders = {each.workdir for each in work.scripts if each.commands}
        self._workdir = (
            folders.pop() if len(folders) == 1 and catalogue.view.is_folder(min(folders).removeprefix(".")) else "."
        )
        self._commands = [command for script in work.scripts for command in script.commands]

    def calls(self, *, may_use_rules: bool, may_have_outputs: bool) -> list[Call]:
        if not self._work.does_something:
            return []
        host = self._host() if may_use_rules else None
        if host is None or any(habits.fetch_of(command) for script in host.rest for command in script.commands):
            return [self._fetching()]
        return self._split(host, may_have_outputs) or self._sealed(host)

    def dry_calls(self, after: Sequence[str]) -> list[Call]:
        said = [f"Dry run. {each.at} would do this:\n{each.text}" for each in self._work.dry]
        fields: Fields = {
            "name": f"dry:{self._name}",
            "run": ["printf", "%s\\n", *said],
            "deps": list(after or self._deps),
        }
        return [Call("task", _given(fields))] * bool(said)

    def _host(self) -> _Host | None:
        """None if packages may be needed that no one rule installs."""
        scripts, wanted, inspect = self._work.scripts, self._work.toolchains, self._catalogue.inspect
        quiet = next(
            (n for n, each in enumerate(scripts) if not (each.commands and all(map(says_little, each.commands)))), 0
        )
        first, later = scripts[:quiet], scripts[quiet:]
        hosts = []
        if "go" in wanted:
            is_here = inspect("go.rules.setup", self._workdir) and not self._goes_elsewhere()
            hosts.append(
                _Host("go_task", [each for each in scripts if not rules.is_go_download(each)]) if is_here else None
            )
        if "rust" in wanted:
            setup = inspect("rust.rules.setup", self._workdir)
            is_here = setup and (setup["root"] or ".") == self._workdir and not self._goes_elsewhere()
            hosts.append(_Host("cargo_task", scripts) if is_here else None)
        setup = (
            inspect("js.rules.setup", self._workdir) if wanted.keys() & {"nodejs", "bun", *_BROUGHT_BY_RULES} else None
        )
        if setup and later[0].workdir == self._workdir and rules.is_js_install(later[0], setup["manager"]["name"]):
            hosts.append(_Host("js_run", first + later[1:]))
        for count in range(len(later), 0, -1) if wanted.keys() & {"python", "uv"} else ():
            if environment := rules.as_python_environment(later[:count], self._catalogue.view, self._workdir):
                rest = [_without_uv_run(each) for each in first + later[count:]]
                uses_pip = any(command.program == "pip" for each in rest for command in each.commands)
                hosts.append(None if uses_pip else _Host("python_run", rest, environment))
                break
        if not hosts:
            return _Host("task", scripts)
        return hosts[0] if len(hosts) == 1 and hosts[0] and hosts[0].rest else None

    def _goes_elsewhere(self) -> bool:
        """To what may be another module or workspace, with packages of its own."""
        is_moved = any(each.commands and each.workdir != self._workdir for each in self._work.scripts)
        return is_moved or any(
            re.search(r"^(?:cd|pushd) |--manifest-path|^go (?:\S+ )?-C\b", each.line) for each in self._commands
        )

    def _split(self, host: _Host, may_have_outputs: bool) -> list[Call] | None:
        if self._work.artifacts or self._work.services:
            return None
        calls: list[Call] = []
        for script in host.rest:
            command, found = rules.only_command(script), None
            if command and script.workdir == self._workdir and host.rule == "go_task":
                found = rules.as_go_rule(command)
            elif command and script.workdir == self._workdir and host.rule == "js_run":
                found = rules.as_js_rule(command, self._catalogue.view, self._workdir, is_last=script is host.rest[-1])
            elif (
                command
                and script.workdir == self._workdir
                and host.environment
                and len(host.rest) == 1
                and command.program == "pytest"
            ):
                found = "python_test", {"runner": "pytest", "args": list(command.arguments)}
            if not found or (found[0] == "js_build" and not may_have_outputs):
                return None
            rule, own = found
            name = f"{self._name}:{slug(str(own.get('script') or rule[3:]))}" if len(host.rest) > 1 else self._name
            name += f"-{len(calls) + 1}" * any(call.name == name for call in calls)
            builds = [call.name for call in calls if call.rule == "js_build"]
            fields = self._fields(host, name, own, self._work.env | dict(script.env))
            calls.append(
                Call(rule, _given(fields | {"deps": self._deps + builds, "git": rule == "go_test" and fields["git"]}))
            )
        return [*self._environment(host), *calls]

    def _sealed(self, host: _Host) -> list[Call]:
        env = dict(self._work.env)
        own: Fields = {"kind": self._kind(), "run": joined(host.rest, env, self._workdir)}
        fields = self._fields(host, self._name, own, env)
        is_only_cargo = host.rule == "cargo_task" and all(
            each.program == "cargo" or says_little(each) for each in self._commands
        )
        is_whole = self._workdir == "." and host.rule in ("go_task", "js_run")
        if not (is_only_cargo or is_whole):
            fields["sources" if host.environment else "inputs"] = ["."]
        if host.rule == "cargo_task":
            fields |= {"workdir": ".", "workspace": self._workdir} if self._workdir != "." else {}
        return [*self._environment(host), Call(host.rule, _given(fields))]

    def _fetching(self) -> Call:
        env, wanted = dict(self._work.env), self._work.toolchains
        start = [
            line
            for pattern, line in _INSTALLS_GO_TO.items()
            if any(re.match(pattern, each.line) for each in self._commands)
        ]
        if "uv" in wanted:
            wanted.setdefault("python", "")
            env |= {"UV_PYTHON_DOWNLOADS": "never"}
        if any(each.program == "pip" or each.line.startswith("uv pip") for each in self._commands):
            start.append('python3 -m venv "$HOME/venv" && source "$HOME/venv/bin/activate"')
        if managers := [self._from_npm(name, wanted.pop(name)) for name in _BROUGHT_BY_RULES if name in wanted]:
            wanted.setdefault("nodejs", "")
            env["PACKAGE_MANAGERS"] = " ".join(managers)
            start = [*dict.fromkeys([*start, _NPM_GLOBAL]), "npm install --global $PACKAGE_MANAGERS"]
        own: Fields = {
            "kind": self._kind(),
            "level": "declared",
            "run": joined(self._work.scripts, env, self._workdir, start),
        }
        hosts = sorted({host for each in self._commands if habits.fetch_of(each) for host in habits.hosts_of(each)})
        return Call(
            "task", _given(self._fields(_Host("task", []), self._name, own, env) | {"inputs": ["."], "hosts": hosts})
        )

    def _from_npm(self, name: str, version: str) -> str:
        """conda-forge's builds each want one version of Node.js."""
        own = (self._catalogue.inspect("js.rules.setup", self._workdir) or {}).get("manager", {})
        if version in ("", "*") and own.get("name", "").replace("berry", "yarn") == name:
            return str(own["package"])
        return f"{name}@{version.partition('||')[0].replace('*', '') or 'latest'}"

    def _environment(self, host: _Host) -> list[Call]:
        if not host.environment:
            return []
        fields: Fields = {
            "name": f"install:{self._name}",
            "workdir": self._workdir,
            "toolchains": self._toolchains(host),
        }
        return [Call("python_environment", _given(fields) | host.environment, _ENVIRONMENT)]

    def _fields(self, host: _Host, name: str, own: Fields, env: object) -> Fields:
        work = self._work
        place: Fields = (
            {_ENVIRONMENT: Code(_ENVIRONMENT)} if host.environment else {"toolchains": self._toolchains(host)}
        )
        return {
            "name": name,
            **own,
            "workdir": self._workdir,
            **place,
            "env": env,
            "git": "git" in work.toolchains or any(each.program in ("pre-commit", "prek") for each in self._commands),
            "services": work.services,
            "outputs": sorted({each.path for each in work.artifacts}),
            "deps": self._deps,
            **work.settings,
        }

    def _toolchains(self, host: _Host) -> list[Code]:
        wanted = {
            name: version
            for name, version in self._work.toolchains.items()
            if host.rule != "js_run" or name not in _BROUGHT_BY_RULES
        }
        extra = {"js_run": ["nodejs"], "python_run": ["python", "uv"]}.get(host.rule, [])
        extra += ["gcc"] * ("go" in wanted and any("-race" in text for text in self._texts()))
        extra += ["git"] * any(each.program in ("pre-commit", "prek") for each in self._commands)
        specs = self._catalogue.specs(dict.fromkeys(extra, "") | wanted, self._workdir)
        if problem := self._catalogue.problem_with(specs):
            raise LeftOut(problem)
        return [Code("toolchain", spec) for spec in specs]

    def _texts(self) -> list[str]:
        values = [*self._work.env.values(), *(value for each in self._work.scripts for _, value in each.env)]
        return [*(each.line for each in self._commands), *map(str, values)]

    def _kind(self) -> str:
        ran = "\n".join(" ".join(each.line.split()[:3]) for each in self._commands if not says_little(each))
        return rules.kind_of(self._title, ran)


def _without_uv_run(script: Script) -> Script:
    """The environment is already there, and first on the PATH."""
    text, before = rules.UV_RUN.sub("", script.text), shell.commands(script.text)
    return script._replace(text=text, commands=(*shell.commands(text), *script.commands[len(before) :]))


def _given(fields: Fields) -> Fields:
    return {
        name: value for name, value in fields.items() if name == "args" or value not in ([], _DEFAULTS.get(name, []))
    }
