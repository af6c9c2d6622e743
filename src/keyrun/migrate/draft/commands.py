"""What a `run` step's own commands need from GitHub's machine, and what takes its place."""

import re
from collections.abc import Sequence

from keyrun.migrate import habits, shell
from keyrun.migrate.draft import toolchains
from keyrun.migrate.draft.variables import NAME, Variables
from keyrun.migrate.draft.work import Code, Env, LeftOut, Unmatched
from keyrun.migrate.scripts import Reached
from keyrun.migrate.shell import Command

FROM_THE_RUNNER: dict[str, str | Code] = {
    "GITHUB_WORKSPACE": "/workspace",
    "GITHUB_SHA": Code("stamp", "commit"),
    "GITHUB_STEP_SUMMARY": "/dev/null",
    "RUNNER_OS": "Linux",
    "RUNNER_TEMP": "/tmp",
}

_OUT_OF_REACH: dict[str, str] = {
    "system": "changes the machine. Use toolchain() or oci_root()",
    "container": "needs a container engine. Use oci_root(), service() or dockerfile_image()",
    "service": "talks to a service. Use an open task",
    "history": "needs history, which tasks lack. Use stamp(), inputs or affected()",
    "remote": "needs the remote, which tasks lack",
    "push": "pushes. Use an open task with a secret",
}
_SAYS_LITTLE = re.compile(
    r"(?:echo|printf|pwd|uname|env|nproc)(?: .*)?|\S+ --version|(?:node|npm|pnpm|yarn) -v|go (?:version|env)"
    r"|npm config set (?:loglevel|fund|audit) \S+",
    re.DOTALL,
)


def says_little(command: Command) -> bool:
    return bool(_SAYS_LITTLE.fullmatch(command.line))


def as_toolchains(script: str, catalogue: toolchains.Toolchains) -> dict[str, str] | None:
    """If all that it does is to install programs."""
    found: dict[str, str] = {}
    for command in shell.plain_commands(script.replace("&&", "\n")) or [Command(("",), 0, "")]:
        operands = [word for word in command.arguments if not word.startswith("-")]
        if command.program in ("apt", "apt-get") and operands[:1] in (["update"], ["install"]):
            for package in operands[1:]:
                if not all(map(catalogue.has, names := toolchains.of_package(package))):
                    raise Unmatched(f"conda-forge has nothing by the name of the package {package}")
                found |= dict.fromkeys(names, "")
        elif channel := re.match(
            r"rustup (?:update|default|install|toolchain install|override set)(?: ([^-\s]\S*))?", command.line
        ):
            found["rust"] = toolchains.version_of("rust", channel[1] or "")
        elif command.line.startswith("rustup target add "):
            found |= toolchains.of_targets(operands[2:], catalogue)
        elif not re.match(r"corepack enable|rustup (?:component add|show|set profile)", command.line):
            return None
    return found


def spelled_out(script: str, env: Env) -> str:
    """Only to tell what it does, as with `$CARGO publish`. This text is never run."""

    def filled(found: re.Match[str]) -> str:
        value = env.get(found[1] or found[2])
        return value if isinstance(value, str) and re.fullmatch(r"[\w./ -]+", value) else found[0]

    return re.sub(r"\$(?:(\w+)|\{(\w+)\})", filled, script)


def with_stamps(script: str, variables: Variables) -> str:
    for command in shell.commands(script):
        if (what := habits.stamp_of(command)) and f"$({command.text})" in script:
            name = variables.holding(f"STAMP_{what}", Code("stamp", what))
            script = script.replace(f"$({command.text})", f"${{{name}}}")
    return script


def with_exports(script: str, step_id: str) -> tuple[str, list[str], dict[str, str]]:
    """What it hands to later steps through the runner's files: the lines that do so, and the variable for each
    expression. They run outside the step's subshell, so they may not read what it has set."""
    rest, appended = shell.split_appends(script)
    own = set(re.findall(r"\b(\w+)=", rest))
    if any(each.program in ("exit", "return") for each in shell.commands(rest)):
        return script, [], {}
    lines, names = [], {}
    for text, file in appended:
        name = re.match(r"""["']?([\w-]+)=""", text)
        if own & shell.variables(f"echo {text}") or (rest and "$(" in text and re.search(r"\bcd\b", rest)):
            return script, [], {}
        if file == "GITHUB_PATH":
            lines.append(f'export PATH={text}:"$PATH"')
        elif file == "GITHUB_ENV" and name and NAME.fullmatch(name[1]):
            names[f"env.{name[1]}".lower()] = name[1]
            lines.append(f"export {text}")
            own.add(name[1])  # on GitHub, only later steps see it
        elif file == "GITHUB_OUTPUT" and name:
            variable = re.sub(r"\W", "_", f"STEPS_{step_id}_{name[1]}", flags=re.ASCII).upper()
            names[f"steps.{step_id}.outputs.{name[1]}".lower()] = variable
            lines.append(f"export {text.replace(name[1], variable, 1)}")
        else:
            return script, [], {}
    return rest, lines, names


def refuse_what_is_out_of_reach(own: Sequence[Command], called: Sequence[Reached]) -> None:
    for command, where in (*((each, "") for each in own), *((each, f" at {at}") for each, at in called)):
        if (
            command.program == "cargo"
            and (channel := re.match(r"\+(nightly|beta)", " ".join(command.arguments)))
            and not where
        ):
            raise LeftOut(f'conda-forge has no rust "{channel[1]}"')
        use = habits.git_use(command)
        kind = "service" if habits.publishes(command) else habits.fetch_of(command) or use
        # A script that others run too often asks git and does without an answer.
        if kind in _OUT_OF_REACH and not (where and kind == "history"):
            raise Unmatched(f"`{' '.join(command.line.split()[:2])}`{where} {_OUT_OF_REACH[kind]}")
        if re.match(r"(?:\w+=\S* )*sudo ", command.text) and not where:
            raise Unmatched("it uses sudo, and a task is never root")
