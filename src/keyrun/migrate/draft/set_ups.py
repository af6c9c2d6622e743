"""The toolchains that an action such as setup-python asks for."""

import re

from keyrun.migrate import actions
from keyrun.migrate.draft import artifacts
from keyrun.migrate.draft.toolchains import Toolchains, of_targets, version_of
from keyrun.migrate.draft.work import Unmatched, Work
from keyrun.migrate.values import remark
from keyrun.workflows.document import Node


def read_set_up(
    work: Work,
    catalogue: Toolchains,
    step: Node,
    set_up: actions.SetUp,
    given: artifacts.Inputs,
    ref: str,
    *,
    is_alone: bool,
) -> None:
    name = set_up.toolchain
    work.toolchains.setdefault(name, "")
    named = given(set_up.version).split() or [ref] * bool(re.fullmatch(r"stable|beta|nightly.*|1\.[\d.]+", ref))
    if len(named) > 1 and name == "python" and not named[0].startswith((">", "<")):
        raise Unmatched("it sets up several versions, and a task has one. Make them a loop")
    if name == "rust":
        # A matrix asks for nightly to try that compiler. A job by itself does for the unstable flags.
        if named == ["nightly"] and is_alone and "miri" not in given("components") + ref:
            named, work.env["RUSTC_BOOTSTRAP"] = ["stable"], "1"
            why = "conda-forge has no nightly, so this is the newest release with unstable features let in"
            work.notes.append(remark(step.at, why))
        targets = re.findall(r"[^\s,]+", f"{given('target')} {given('targets')}")
        work.toolchains |= of_targets(targets, catalogue)
    file = given(f"{set_up.version}-file")
    work.toolchains[name] = version_of(name, " ".join(named)) or (catalogue.in_file(name, file) if file else "")
    if name == "uv" and given("python-version"):
        work.toolchains["python"] = version_of("python", given("python-version"))
