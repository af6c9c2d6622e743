"""Uploads become outputs. A download becomes a copy from where the other task's outputs appear."""

import fnmatch
import posixpath
import re
from collections.abc import Callable, Sequence

from keyrun.migrate.draft.variables import Variables
from keyrun.migrate.draft.work import Artifact, Unmatched

_STAGE = ".keyrun/out/artifacts"
_WILD = re.compile(r"[*?\[]")

Inputs = Callable[[str], str]
Place = Callable[[str], str]
"""From a path as a step writes it to one from the repository's root."""


def upload(given: Inputs, place: Place, variables: Variables, *, is_alone: bool) -> tuple[Artifact, str]:
    """With the script that gathers it, if it cannot stay where it is. Jobs of one matrix would write the same path."""
    name, written = given("name") or "artifact", [line.strip() for line in given("path").split("\n") if line.strip()]
    if not written:
        raise Unmatched("it names no path")
    if any(path.startswith("!") for path in written):
        raise Unmatched("outputs cannot leave files out, so gather them in one folder first")
    paths = [place(path) for path in written]
    if (
        is_alone
        and len(paths) == 1
        and paths[0] != "."
        and not _WILD.search(paths[0])
        and given("if-no-files-found") != "ignore"
    ):
        return Artifact(name, paths[0]), ""
    if any(re.search(r"\s", path) for path in paths):
        raise Unmatched("a path with a space must be its only one, and the job must have no matrix")
    artifact = Artifact(name, posixpath.join(_STAGE, re.sub(r"[^\w.-]+", "-", name).strip(".") or "artifact"))
    # GitHub keeps what lies below the folder that all the paths share.
    fixed = [posixpath.dirname(_WILD.split(path)[0]) if _WILD.search(path) else path for path in paths]
    root = posixpath.commonpath(fixed) or "."
    to, start = variables.holding("ARTIFACT", artifact.path), variables.holding("ARTIFACT_ROOT", root)
    patterns = variables.holding("ARTIFACT_PATHS", " ".join(posixpath.relpath(path, root) for path in paths))
    script = f"""to="$PWD/${to}" && mkdir -p "$to" && shopt -s globstar
if [ -f "${start}" ]; then cp "${start}" "$to"; elif cd "${start}"; then
  for path in ${patterns}; do if [ -e "$path" ]; then cp -r --parents "$path" "$to"; fi; done
fi"""
    if given("if-no-files-found") == "error":
        script += (
            """\nif [ -z "$(find "$to" -type f)" ]; then echo "No file matches the artifact's paths."; exit 1; fi"""
        )
    return artifact, script


def download(given: Inputs, place: Place, variables: Variables, offered: Sequence[Artifact]) -> str:
    if given("run-id") or given("repository"):
        raise Unmatched("it takes an artifact from another run, and a task has only its dependencies' outputs")
    name, folder = given("name"), place(given("path") or ".")
    wanted = [
        each
        for each in offered
        if (each.name == name if name else fnmatch.fnmatchcase(each.name, given("pattern") or "*"))
    ]
    if not wanted:
        raise Unmatched("no converted step of the jobs that it needs uploads that artifact")
    is_merged, lines = bool(name) or given("merge-multiple") == "true", []
    for each in wanted:
        if (to := folder if is_merged else f"{folder}/{each.name}") != each.path:
            source, target = variables.holding("DOWNLOAD", each.path), variables.holding("DOWNLOAD_TO", to)
            lines += [
                f'mkdir -p "${target}"',
                f'if [ -d "${source}" ]; then cp -rT "${source}" "${target}"',
                f'elif [ ! "${source}" -ef "${target}/${{{source}##*/}}" ]; then cp "${source}" "${target}"; fi',
            ]
    return "\n".join(lines)
