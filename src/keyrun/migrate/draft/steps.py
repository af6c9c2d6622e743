"""Reading one job's steps, for one set of its matrix's values, into work."""

import copy
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from keyrun.migrate import actions, habits, scripts, shell
from keyrun.migrate.draft import artifacts, commands, shipping
from keyrun.migrate.draft.job_settings import read_settings
from keyrun.migrate.draft.set_ups import read_set_up
from keyrun.migrate.draft.toolchains import OF_PROGRAMS, Toolchains, version_of
from keyrun.migrate.draft.variables import NAME, Variables, known
from keyrun.migrate.draft.work import Artifact, Code, Dry, LeftOut, Script, Unmatched, Work
from keyrun.migrate.values import remark
from keyrun.model.contract import WORKSPACE
from keyrun.model.errors import DefinitionError
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.expressions.values import Partial, Value, causes_of, truth, unknown

_MAX_NESTING = 10
_NEVER_THE_JOBS = re.compile(
    r"GOPATH|GOPROXY|GOMODCACHE|GOCACHE|CARGO_HOME|HOME|PATH|(?i:npm_config_(?:registry|cache))|(?:PIP|UV)_(?:INDEX_URL|CACHE_DIR)"
)
_OF_THE_RUNNER = re.compile(r"(?:GITHUB|RUNNER|ACTIONS)_\w+")
_ON_ANY_OCCASION = ("repository", "repository_owner", "workflow")


class Outcome(NamedTuple):
    state: Literal["converted", "skipped", "unmatched"]
    reason: str = ""


class Reader:
    def __init__(
        self,
        job: Node,
        workflow: Node,
        scope: Scope,
        catalogue: Toolchains,
        offered: Sequence[Artifact],
        *,
        is_alone: bool,
    ) -> None:
        self.work = Work()
        self._job, self._workflow, self._is_alone = job, workflow, is_alone
        self._catalogue, self._offered = catalogue, offered
        self._variables = Variables(self.work.env)
        self._unknown: dict[str, str] = {}
        """Why each of the job's variables has no value."""
        self._checkout, self._lost_since = ".", ""
        """What has happened after which commands would not do what they did."""
        self._env: dict[str, Value] = {}
        self._github = scope.contexts["github"]
        self._scope = replace(scope, status={"success": True, "failure": False, "cancelled": False}).having(
            runner=Partial("runner", {"os": "Linux", "arch": "X64", "temp": "/tmp", "debug": ""}), env=self._env
        )

    def read(self) -> list[Outcome]:
        for node in (self._workflow["env"], self._job["env"]):
            self._job_env(node)
        self._scope = self._scope.having(job=read_settings(self.work, self._job, self._for_values(self._scope)))
        return [self._outcome(step) for step in self._job["steps"].items()]

    def _outcome(self, step: Node) -> Outcome:
        try:
            return self._step(step, self._scope, 0)
        except (Unmatched, DefinitionError) as why:
            self._doubt_variables(step)
            return Outcome("unmatched", why.message if isinstance(why, DefinitionError) else str(why))

    def _doubt_variables(self, step: Node) -> None:
        """A step that is left out may have set any."""
        script = step["run"].text()
        if step["uses"].text() or "GITHUB_ENV" in script:
            named = re.findall(r"\b(\w+)(?:=|<<).*GITHUB_ENV", script)
            self._unknown |= dict.fromkeys(named, f"the step at {step.at} sets it")
            self._env = Partial("env", self._env | {name: unknown(f"env.{name}") for name in named})
            self._scope = self._scope.having(env=self._env)

    def _for_values(self, scope: Scope) -> Scope:
        """One task serves pull requests and merges, so nothing in it may follow from the event."""
        own = scope.contexts["github"]
        assert isinstance(own, dict)
        lasting = {name: own[name] for name in (*_ON_ANY_OCCASION, "action_path") if name in own}
        return scope.having(github=Partial("github", lasting | {"workspace": WORKSPACE}))

    def _job_env(self, node: Node) -> None:
        for name, each in node.content.items() if isinstance(node.content, dict) else ():
            try:
                scope = self._for_values(self._scope)
                if (value := self._variables.value_of(each, scope)) is None and NAME.fullmatch(name):
                    line = f"export {name}={self._variables.as_word(each, scope)}"
                    self.work.scripts.append(Script("", each.at, exports=(line,)))
                    self._variables.set_by_steps[f"env.{name}".lower()] = name
                self._env[name] = value if isinstance(value, str) else unknown(f"env.{name}")
                if _NEVER_THE_JOBS.fullmatch(name):
                    raise Unmatched("keyrun sets it itself")
                self.work.env |= {name: value} if value is not None else {}
            except Unmatched as why:
                self._env.setdefault(name, unknown(f"env.{name}"))
                self._unknown |= {} if _NEVER_THE_JOBS.fullmatch(name) else {name: str(why)}
                self.work.notes.append(remark(each.at, f"the variable {name} is left out: {why}"))
        if isinstance(node.content, str):
            self.work.notes.append(remark(node.at, "variables that an expression gives are left out"))

    def _step(self, step: Node, scope: Scope, depth: int) -> Outcome:
        name, condition = actions.name_of(step["uses"].text()), step["if"].as_condition(scope)
        if why := actions.needless(name):
            return Outcome("converted", why)
        if (share := shipping.ships(step, self._job, scope, self._catalogue.view)) != "no":
            said = step["run"].text() or f"uses: {step['uses'].text()}"
            self.work.dry.append(Dry(step.at, said.strip()))
            if truth(condition) is True:
                self._lost_since = "a step that publishes or deploys"
            if share == "partly":
                raise Unmatched("it does more than publish or deploy, and all of it is drafted dry. Split it")
            return Outcome("converted")
        written = " ".join(step["if"].text().split())
        if truth(condition) is False:
            return Outcome("skipped", f"its condition holds for no job that was drafted: {written}")
        # With nothing restored, a step that waits for a cache to miss always runs.
        if truth(condition) is None and not re.fullmatch(
            r"(?:\$\{\{ ?)?steps\.[\w-]+\.outputs\.cache-hit ?!= ?'true'(?: ?\}\})?", written
        ):
            raise Unmatched(f"its condition needs {min(causes_of(condition))}, which only a run on GitHub has")
        if not name:
            if self._lost_since:
                raise Unmatched(f"it follows {self._lost_since}, and may need what that did")
            self._run(step, step["run"].text(), scope)
        elif own := actions.own_action(self._catalogue.view, step["uses"].text()):
            self._composite(step, own, scope, depth)
        else:
            self._action(step, name, scope)
        return Outcome("converted")

    def _composite(self, step: Node, action: Node, scope: Scope, depth: int) -> None:
        if action["runs"]["using"].text() != "composite" or depth >= _MAX_NESTING:
            raise Unmatched(
                "it is an action of this repository that has no steps of its own. Run its program in a task"
            )
        given = {name.lower(): node for name, node in step["with"].mapping().items()}
        inputs: dict[str, Value] = {}
        for name, definition in action["inputs"].mapping().items():
            node = given.get(name.lower(), definition["default"])
            value = node.value(self._for_values(scope))
            inputs[name] = value if causes_of(value) else known(node, self._for_values(scope))
        if step["env"].content:
            raise Unmatched("the variables that it gives to its action are not carried over")
        assert isinstance(self._github, dict)
        folder = posixpath.join(WORKSPACE, posixpath.dirname(action.at.path))
        inner = scope.having(inputs=inputs, github=Partial("github", self._github | {"action_path": folder}))
        problems = []
        for each in action["runs"]["steps"].items():
            try:
                outcome = self._step(each, inner, depth + 1)
                if outcome.state == "skipped" and re.search(r"github\.|failure\(", each["if"].text()):
                    raise Unmatched(outcome.reason)
            except Unmatched as why:
                problems.append(f"at {each.at}, {why}")
        if problems:
            raise Unmatched("; ".join(problems))

    def _action(self, step: Node, name: str, scope: Scope) -> None:
        def given(key: str) -> str:
            return known(
                next((node for each, node in step["with"].mapping().items() if each.lower() == key), step["with"][key]),
                self._for_values(scope),
            )

        ref = step["uses"].text().partition("@")[2]
        if name == actions.CHECKOUT:
            self._check_out(step, given)
        elif set_up := actions.SET_UPS.get(name):
            channel = ref if name.startswith("dtolnay/") else ""
            read_set_up(self.work, self._catalogue, step, set_up, given, channel, is_alone=self._is_alone)
            if given("run_install") not in ("", "false", "null"):
                self._run(step, "pnpm install", scope)
        elif name in actions.INSTALLERS:
            for tool in re.findall(r"[^\s,]+", given("tool") or ref):
                self._install(step, tool, scope)
        elif tool_action := actions.TOOLS.get(name):
            self._tool(step, tool_action, given, scope)
        elif name == actions.UPLOAD:
            artifact, script = artifacts.upload(given, self._place, self._variables, is_alone=self._is_alone)
            if not self.work.does_something:
                raise Unmatched("no converted step makes what it uploads")
            self.work.artifacts.append(artifact)
            self.work.scripts += [Script(script, step.at)] * bool(script)
        elif name == actions.DOWNLOAD:
            script = artifacts.download(given, self._place, self._variables, self._offered)
            self.work.scripts += [Script(script, step.at)] * bool(script)
        else:
            advice = actions.advice(name)
            raise Unmatched(f"{name} has no counterpart. {advice.removesuffix('.')}")

    def _check_out(self, step: Node, given: artifacts.Inputs) -> None:
        repository, ref = step["with"]["repository"].text(), step["with"]["ref"].text()
        is_own = not repository or re.search(r"github\.(?:repository|event\.pull_request\.head\.repo)", repository)
        if not is_own or (ref and not re.search(r"github\.(?:ref|sha|head_ref|event\.pull_request\.head)\b", ref)):
            self._lost_since = "a checkout of other code"
            raise Unmatched("it checks out another repository or commit. Fetch that in a declared task with hosts")
        self._checkout = "."
        self._checkout = self._place(given("path") or ".")

    def _install(self, step: Node, tool: str, scope: Scope) -> None:
        name, _, version = tool.partition("@")
        if self._catalogue.has(name):
            self.work.toolchains[name] = version_of(name, version)
        elif name.startswith("cargo-"):
            did = self.work.does_something
            self._run(step, f"cargo install --locked {shlex.quote(tool.removesuffix('@latest'))}", scope)
            self.work.does_something = did
        else:
            raise Unmatched(f"conda-forge has no {name}")

    def _tool(self, step: Node, tool: actions.Tool, given: artifacts.Inputs, scope: Scope) -> None:
        written = (step["with"][key].text() or default for key, default in tool.arguments)
        self._run(step, " ".join(" ".join([tool.command, *written]).split()), scope, given("working-directory"))
        try:
            version = version_of(tool.toolchain, given(tool.version))
        except LeftOut:
            version = ""
        self.work.toolchains[tool.toolchain] = version or self.work.toolchains.get(tool.toolchain, "")

    def _run(self, step: Node, source: str, scope: Scope, workdir: str = "") -> None:
        def setting(key: str) -> str:
            own = (step[key], self._job["defaults"]["run"][key], self._workflow["defaults"]["run"][key])
            is_in_job = step.at.path == self._job.at.path and not step["uses"].text()
            return next((known(node, scope) for node in own[: 3 if is_in_job else 1] if node.content), "")

        scope, before = self._for_values(scope), dict(self.work.env)
        if not re.fullmatch(r"(?:(?:ba)?sh(?: -\S+| pipefail)*(?: \{0\})?)?", interpreter := setting("shell")):
            raise Unmatched(f"its shell is {interpreter}. Move it to a file, and run that")
        try:
            env, lines, scope = self._step_env(step["env"], scope)
            text = self._variables.in_script(source.replace("\r\n", "\n").strip(), scope)
            if (installed := commands.as_toolchains(text, self._catalogue)) is not None:
                self.work.toolchains |= {
                    name: version or self.work.toolchains.get(name, "") for name, version in installed.items()
                }
                return
            text, exports, names = commands.with_exports(commands.with_stamps(text, self._variables), step["id"].text())
            workdir = self._place(workdir or setting("working-directory") or self._checkout)
            whole = "\n".join([text, *exports])
            self._give_variables(shell.variables(whole) - {name for name, _ in env})
            spelled = commands.spelled_out(whole, self.work.env | dict(env))
            own, called = shell.commands(spelled), scripts.Walk(self._catalogue.view).below(spelled, workdir)
            commands.refuse_what_is_out_of_reach(own, called)
        except Unmatched:
            self.work.env.clear()
            self.work.env |= before
            raise
        reached = (*own, *(each for each, _ in called))
        self.work.notes += [
            remark(at, "it asks git for history, which tasks lack. Use stamp()")
            for each, at in called
            if habits.git_use(each) == "history"
        ]
        self.work.toolchains = {
            OF_PROGRAMS[each.program]: "" for each in reached if each.program in OF_PROGRAMS
        } | self.work.toolchains
        self._variables.set_by_steps |= names
        self._env |= {name: unknown(expression) for expression, name in names.items() if expression.startswith("env.")}
        is_strict = interpreter == "bash" or "pipefail" in interpreter
        may_fail = truth(step["continue-on-error"].value(scope)) is True
        self.work.scripts.append(
            Script(
                text, step.at, step["name"].text(), workdir, env, lines, tuple(exports), is_strict, may_fail, reached
            )
        )
        self.work.does_something |= bool(text)

    def _step_env(self, node: Node, scope: Scope) -> tuple[tuple[tuple[str, str | Code], ...], tuple[str, ...], Scope]:
        env, lines, seen = [], [], copy.copy(self._env)
        if isinstance(node.content, str) or not all(map(NAME.fullmatch, node.mapping())):
            raise Unmatched("its variables are given by an expression, or have names that a shell cannot set")
        for name, each in node.mapping().items():
            if (value := self._variables.value_of(each, scope)) is None:
                lines.append(f"export {name}={self._variables.as_word(each, scope)}")
            elif not _NEVER_THE_JOBS.fullmatch(name):
                env.append((name, value))
            else:
                self.work.notes.append(remark(each.at, f"the variable {name} is left out: keyrun sets it itself"))
            seen[name] = value if isinstance(value, str) else unknown(f"env.{name}")
        return tuple(env), tuple(lines), scope.having(env=seen)

    def _give_variables(self, read: set[str]) -> None:
        for name in sorted(read - (self.work.env.keys() - self._unknown.keys())):
            if name in self._unknown:
                raise Unmatched(f"it reads ${name}: {self._unknown[name]}")
            if name in commands.FROM_THE_RUNNER:
                self.work.env[name] = commands.FROM_THE_RUNNER[name]
            elif name in ("GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_PATH"):
                raise Unmatched(
                    f"it writes to ${name} other than by a plain echo at its end. Export a variable instead"
                )
            elif _OF_THE_RUNNER.fullmatch(name):
                raise Unmatched(f"it reads ${name}, which only a run on GitHub has")

    def _place(self, written: str) -> str:
        """The folder that the job checks out to is the task's root."""
        path = posixpath.relpath(posixpath.join(WORKSPACE, written), posixpath.join(WORKSPACE, self._checkout))
        if path.partition("/")[0] == ".." or written.startswith(("~", "$")):
            if written in (".", "./"):
                return "."
            raise Unmatched(f"{written} lies outside the repository")
        return path
