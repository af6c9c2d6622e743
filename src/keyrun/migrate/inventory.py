"""`migrate inventory`: all that the workflows lean on and a sealed task lacks."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.migrate import actions, habits, scripts, shell, sources
from keyrun.migrate.draft.services import SERVICES, image_name
from keyrun.migrate.shell import Command
from keyrun.migrate.values import Inventory, Item, Kind, Remark, remark
from keyrun.model.errors import DefinitionError, Location
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.templates import pieces_as_written
from keyrun.workflows.workflow import read_workflows

_MAX_SHOWN = 160
_GIT: dict[habits.GitUse, str] = {
    "files": "git = True makes the inputs a repository of one commit.",
    "history": "Tasks have no history. Take a version from stamp(); what changed is found by inputs and affected().",
    "remote": "keyrun brings the commit and its submodules. For another repository, use a declared task with hosts.",
    "push": "An open task with a secret, in a post_merge check.",
}
_NETWORK: dict[habits.Fetch, str] = {
    "packages": 'A task with level = "declared" whose outputs the others depend on. The rule libraries add one.',
    "system": "toolchain() for each package, or an oci_root() that has them.",
    "download": 'A task with level = "declared" and hosts = {}.',
    "container": "oci_root() to run in an image, service() for a server, dockerfile_image() to build one.",
    "service": 'A task with level = "open", and secrets if it needs them.',
}
_PUBLISHING = "deliver() for an image; else an open task with secrets, in a post_merge check."
_NO_COUNTER = 'Tasks have no ref or counter. Use stamp("version"), or stamp("time") for a number that grows.'
_STAMPS = {
    r"github\.sha\b|\bGITHUB_SHA\b|(?:head\.sha|head_commit\.id)\b": 'env = {"COMMIT": stamp("commit")}',
    r"github\.run_(?:number|id)\b|\bGITHUB_RUN_(?:NUMBER|ID)\b|release\.tag_name\b": _NO_COUNTER,
}
_REF = r"\$\{\{\s*github\.ref(?:_name)?\s*\}\}|\bGITHUB_REF(?:_NAME)?\b"
_SECRET = re.compile(r"(?i)\bsecrets(?:\.([\w-]+)|\[\s*'([\w-]+)'\s*\]|\s*(?=[\[)]))|\bgithub\.token\b")
_IN_PROGRAMS: dict[Kind, tuple[str, str]] = {
    "git": (r"""["'`]git(?:["'`]\s*,| [a-z-]+)""", _GIT["history"]),
    "network": (
        r"\burlopen\(|\burlretrieve\(|\b(?:requests|httpx|https?|axios)\.(?:get|post|put|request)\(|\bfetch\(|Net::HTTP",
        'A task with level = "declared" and hosts, if it only downloads; else an open one.',
    ),
}


def inventory(session: Session) -> Inventory:
    project = Project.open(session, None)
    files = sources.in_tree(project)
    workflows, survey = read_workflows(files), _Survey(project)
    for workflow in workflows.by_path.values():
        survey.document(workflow.node)
        for job in workflow.jobs:
            defaults = (each["defaults"]["run"]["working-directory"].text() for each in (job.node, workflow.node))
            survey.job(job.node, next(filter(None, defaults), "."))
    items = sorted({*survey.items, *survey.in_called_files()})
    counts = Counter(item.kind for item in items)
    problems = [*sources.problems_of(workflows), *survey.problems]
    return Inventory({kind: counts[kind] for kind in get_args(Kind)}, items, sorted(survey.walk.files), problems)


class _Survey:
    def __init__(self, project: Project) -> None:
        self._view = project.files().view
        self.walk = scripts.Walk(self._view)
        self.items: list[Item] = []
        self.problems: list[Remark] = []

    def document(self, root: Node) -> None:
        for node in root.strings():
            for number, expression in self._expressions(node):
                for found in _SECRET.finditer(expression):
                    self.items.append(_secret(Location(node.at.path, number), found[1] or found[2], found[0]))

    def job(self, job: Node, workdir: str) -> None:
        if uses := job["uses"].text():
            self.items += [
                _item(job["uses"].at, "action", uses, "Write its jobs as tasks, or leave this job on Actions.")
            ] * ("@" in uses)
            if job["secrets"].content == "inherit":
                self.items.append(_secret(job["secrets"].at, None, "secrets: inherit"))
        containers = job["services"].content.values() if isinstance(job["services"].content, dict) else ()
        for node in (*containers, job["container"]):
            if image := (node["image"] if isinstance(node.content, dict) else node).text():
                known = SERVICES.get(image_name(image))
                served = (
                    f'service(), with toolchain("{known.toolchain}").'
                    if known
                    else "service(), with a toolchain or a root that has the server."
                )
                is_own = node is job["container"]
                self.items.append(
                    _item(node.at, "service", image, 'root = oci_root("REF@sha256:…")' if is_own else served)
                )
        self._stamps(job["env"])
        self._steps(job["steps"], workdir)

    def in_called_files(self) -> Iterator[Item]:
        for at, text in self.walk.texts:
            yield from _stamps_in(at.path, enumerate(text.split("\n"), at.line or 1))
        for path in (path for path, is_shell in self.walk.files.items() if not is_shell):
            lines = list(enumerate(scripts.read(self._view, path).split("\n"), 1))
            yield from _stamps_in(path, iter(lines))
            for kind, (pattern, replacement) in _IN_PROGRAMS.items():
                yield from (
                    _item(Location(path, n), kind, line, replacement) for n, line in lines if re.search(pattern, line)
                )

    def _steps(self, steps: Node, workdir: str) -> None:
        for step in steps.items():
            for key in ("run", "env", "with"):
                self._stamps(step[key])
            if uses := step["uses"].text():
                self._action(step, uses)
            script = "".join(
                "${EXPRESSION}" + "\n" * p.count("\n") if n % 2 else p
                for n, p in enumerate(pieces_as_written(step["run"].text()))
            )
            for command in shell.commands(script):
                self.items += _of_command(
                    command, Location(step.at.path, self._line(step["run"], command.row, command.words[0]))
                )
            for command, at in self.walk.below(script, step["working-directory"].text() or workdir):
                self.items += _of_command(command, at)

    def _action(self, step: Node, uses: str) -> None:
        at = step["uses"].at
        try:
            own = actions.own_action(self._view, uses)
            if own and own["runs"]["using"].text() == "composite":
                if own.at.path not in self.walk.files:
                    self.walk.files[own.at.path] = True
                    self.document(own["runs"])
                    self._steps(own["runs"]["steps"], ".")
                return
        except DefinitionError as error:
            self.problems.append(remark(error.at or at, error.message))
        self.items.append(_item(at, "action", uses, _in_place_of(actions.name_of(uses), step)))
        if actions.name_of(uses) == actions.CHECKOUT and step["with"]["fetch-depth"].text() not in ("", "1"):
            depth = step["with"]["fetch-depth"]
            self.items.append(_item(depth.at, "git", f"fetch-depth: {depth.text()}", _GIT["history"]))

    def _stamps(self, node: Node) -> None:
        for each in node.strings():
            lines = enumerate(each.text().split("\n"))
            self.items += _stamps_in(
                each.at.path, ((self._line(each, row, line.strip()[:20]), line) for row, line in lines)
            )

    def _expressions(self, node: Node) -> Iterator[tuple[int, str]]:
        row = 0
        for number, piece in enumerate(pieces_as_written(node.text())):
            if number % 2:
                yield self._line(node, row, piece.strip()), piece
            row += piece.count("\n")

    def _line(self, node: Node, row: int, words: str) -> int:
        """Only a literal block keeps its lines. In any other text, the words are looked for."""
        source = scripts.read(self._view, node.at.path)
        lines = source.split("\n")
        first = (node.at.line or 1) - 1
        if re.search(r"(?:^|\s)\|[\d+-]*\s*(?:#.*)?$", lines[first] if first < len(lines) else ""):
            return first + row + 2
        span = lines[first + row : first + 2 + node.span[1] - node.span[0]][:200]
        return next((n for n, line in enumerate(span, first + row + 1) if words in line), first + 1)


def _item(at: Location, kind: Kind, what: str, replacement: str) -> Item:
    what = " ".join(what.split())
    return Item(
        at.path, at.line or 1, kind, what if len(what) <= _MAX_SHOWN else f"{what[: _MAX_SHOWN - 1]}…", replacement
    )


def _secret(at: Location, name: str | None, written: str) -> Item:
    if written.lower() in ("secrets.github_token", "github.token"):
        return _item(
            at,
            "secret",
            written,
            "Tasks get no token from GitHub. keyrun posts the checks; for more, bind a token as a secret.",
        )
    name = name.upper().replace("-", "_") if name else "NAME"
    how = f'`keyrun secret set {name}`, and secrets = ["{name}"] on an open task.'
    return _item(at, "secret", written, how)


def _stamps_in(path: str, lines: Iterator[tuple[int, str]]) -> Iterator[Item]:
    for number, line in lines:
        for pattern, replacement in (*_STAMPS.items(), (_REF, _NO_COUNTER)):
            if not line.lstrip().startswith("#") and (found := re.search(pattern, line)):
                yield _item(Location(path, number), "version_stamp", found[0], replacement)


def _of_command(command: Command, at: Location) -> Iterator[Item]:
    what = habits.stamp_of(command)
    if not what and re.match(r"git (?:describe|rev-parse --short)", command.line):
        what = "version" if "describe" in command.line else "commit"
    if command.program == "date" and any(word.startswith("+") for word in command.arguments):
        what = "time"
    if what:
        yield _item(at, "version_stamp", command.text, f'env = {{"{what.upper()}": stamp("{what}")}}')
    if use := habits.git_use(command):
        yield _item(at, "git", command.text, f'stamp("{what}")' if what else _GIT[use])
    elif habits.publishes(command):
        yield _item(at, "network", command.text, _PUBLISHING)
    elif fetch := habits.fetch_of(command):
        hosts = "[" + ", ".join(f'"{host}"' for host in habits.hosts_of(command) or ["HOST"]) + "]"
        yield _item(at, "network", command.text, _NETWORK[fetch].format(hosts))


def _in_place_of(name: str, step: Node) -> str:
    if name == actions.CHECKOUT:
        return "Nothing: a task is given its inputs."
    if name in (actions.UPLOAD, actions.DOWNLOAD):
        return "The task's outputs." if name == actions.UPLOAD else "deps on the task that has it as an output."
    if name in actions.SET_UPS:
        return f'toolchain("{actions.SET_UPS[name].toolchain}")'
    if name in actions.INSTALLERS:
        return "toolchain() for each tool."
    if tool := actions.TOOLS.get(name):
        return f'A task that runs `{tool.command}`, with toolchain("{tool.toolchain}").'
    if why := actions.needless(name):
        return f"Nothing: {why}."
    return _PUBLISHING if actions.publishes(name, step) else actions.advice(name)
