"""Several steps as one script, in which each fails or passes as it did by itself."""

import re
import shlex
from collections.abc import Sequence

from keyrun.migrate import shell
from keyrun.migrate.draft.variables import Variables
from keyrun.migrate.draft.work import Env, Script
from keyrun.model.contract import WORKSPACE

_ALWAYS_SET = {"CI", "HOME", "LANG", "PATH", "PWD", "TMPDIR", "TZ", "USER"}


def joined(scripts: Sequence[Script], env: Env, workdir: str, start: Sequence[str] = ()) -> str:
    """Adds what it needs to `env`."""
    is_alone = len(scripts) == 1 and scripts[0].is_bare and scripts[0].workdir == workdir
    if is_alone:
        env |= dict(scripts[0].env)
    parts = [_part(each._replace(env=()) if is_alone else each, env, workdir, is_alone) for each in scripts]
    body = "\n".join(filter(None, parts))
    # GitHub's shell takes a variable that is not set for an empty one.
    is_lenient = shell.variables(body) - env.keys() - _ALWAYS_SET - {"to", "path"} or re.search(
        r"(?m)^[^\S\n]*(?:source|\.) ", body
    )
    return "\n".join([*["set +u"] * bool(is_lenient), *start, body])


def _part(script: Script, env: Env, workdir: str, is_alone: bool) -> str:
    before = ["set +o pipefail"] * (not script.checks_pipes and shell.has_pipe(script.text))
    moves = [f"cd {shlex.quote(f'{WORKSPACE}/{script.workdir}'.removesuffix('/.'))}"] * (script.workdir != workdir)
    before += moves + [
        f'export {name}="${Variables(env).holding(f"STEP_{name}", value)}"' for name, value in script.env
    ]
    before += script.setting
    text = "\n".join([*before, script.text])
    if not is_alone and (before or script.may_fail or not shell.stands_alone(script.text)):
        text = f"(\n{text}\n)" + " || true" * script.may_fail
    # What it exports may be worked out from its own folder and variables.
    inner = "; ".join([*before[before.count("set +o pipefail") :], "printf %s "])
    exports = [
        _exported(line, inner) if len(inner) > len("printf %s ") and "$" in line else line for line in script.exports
    ]
    return "\n".join([text] * bool(script.text) + exports)


def _exported(line: str, inner: str) -> str:
    return f'export "$({inner}{line.removeprefix("export ")})"'
