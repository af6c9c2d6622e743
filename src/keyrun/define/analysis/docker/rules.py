"""What building a Dockerfile needs: for `dockerfile_image`, and for discovery to tell whether it can be built."""

import posixpath
import re
from typing import NamedTuple

from keyrun.define.analysis import oci
from keyrun.define.analysis.docker.context import has_wildcard, ignore_file, taken
from keyrun.define.analysis.docker.stages import Stage, may_fetch, needed_stages
from keyrun.define.analysis.docker.syntax import UNKNOWN, dockerfile
from keyrun.define.analysis.inputs import FileSet, file_set, upwards
from keyrun.define.analysis.view import View, query
from keyrun.define.values import repository_path

_PROCESSORS = ("amd64", "arm64")
_OWN = ".keyrun/dockerfile"
_PACKAGING = re.compile(r"(?:^|/)(?:docker|dockerfiles?|containers?|build|ci|deploy|packaging)(?:/|$)", re.IGNORECASE)

Arguments = tuple[tuple[str, str], ...]


class Build(NamedTuple):
    inputs: FileSet
    own_folder: str
    """Holds the generated Dockerfile and ignore file."""
    context: str
    bases: tuple[oci.Base, ...]
    spellings: Arguments
    parents: tuple[str, ...]
    """The bases that a stage starts from, unless the whole context is an input: their ONBUILD may copy from it."""
    steps_fetch: bool
    needs_secrets: bool
    sets_owners: bool
    mistake: str | None
    """Why no task can build it as it is called."""


@query
def build(view: View, file: str, context: str | None, target: str, arguments: Arguments) -> Build:
    file = repository_path(file)
    context = likely_context(view, file, target, arguments) if context is None else repository_path(context)
    stages = [stage for processor in _PROCESSORS for stage in _stages(view, file, target, arguments, processor)]
    ignore = ignore_file(view, file, context)
    sources = {"." if UNKNOWN in source else source for stage in stages for group in stage.sources for source in group}
    found = [taken(view, context, ignore, source) for source in sorted(sources)]
    generated = {path: "" for item in found for path in item.stand_ins}
    generated[f"{_OWN}/Dockerfile"] = _with_placeholders(view, file)
    generated[f"{_OWN}/ignore"] = view.text(ignore) if ignore else ""
    used = sorted({image for stage in stages for image in stage.images})
    images = dict(used)
    scripts = (script for stage in stages for script in stage.scripts)
    mistake = None
    if not stages:
        mistake = f'it has no stage "{target}"'
    elif not all(map(oci.is_reference, images)):
        mistake = "the name of a base image is not valid, or needs an argument that has no default"
    elif twice := [name for name, platform in used if platform != images[name]]:
        mistake = f'it takes "{twice[0]}" with more than one --platform'
    return Build(
        file_set(view, (path for item in found for path in item.paths), generated),
        _OWN,
        context,
        () if mistake else tuple(oci.base(view, name, platform) for name, platform in sorted(images.items())),
        tuple(sorted({stage.origin for stage in stages if "@" in stage.origin[1]})),
        () if "." in map(posixpath.normpath, sources) else tuple(sorted({s.origin[1] for s in stages} & images.keys())),
        any(stage.adds_remote for stage in stages) or any(may_fetch(s, has_base=bool(images)) for s in scripts),
        any(stage.needs_secrets for stage in stages),
        bool(stages) and stages[0].sets_owners,
        mistake,
    )


@query
def likely_context(view: View, file: str, target: str, arguments: Arguments) -> str:
    """The nearest folder, from the file's own upwards, that has the most of its sources."""
    folders = upwards(posixpath.dirname(file))
    groups = [group for stage in _stages(view, file, target, arguments, _PROCESSORS[0]) for group in stage.sources]
    if groups and all(not source.strip("./") for group in groups for source in group):
        # `COPY . .` fits any folder, but in docker/Dockerfile it means the project around.
        return next(folder for folder in folders if not _PACKAGING.search(folder))
    return min(folders, key=lambda folder: len(missing(view, file, folder, target, arguments)))


@query
def missing(view: View, file: str, context: str, target: str, arguments: Arguments) -> tuple[str, ...]:
    """Sources that the context lacks, such as a program that is compiled beforehand."""
    ignore = ignore_file(view, file, context)

    def lacking(group: tuple[str, ...]) -> list[str]:
        absent = [source for source in group if UNKNOWN in source or not any(taken(view, context, ignore, source))]
        return absent if len(absent) == len(group) else [source for source in absent if not has_wildcard(source)]

    by_processor = (_stages(view, file, target, arguments, processor) for processor in _PROCESSORS)
    absent = ([s for stage in stages for group in stage.sources for s in lacking(group)] for stages in by_processor)
    return tuple(source.replace(UNKNOWN, "$…") for source in min(absent, key=len))


def _stages(view: View, file: str, target: str, arguments: Arguments, processor: str) -> list[Stage]:
    return needed_stages(view.parsed(file, dockerfile), dict(arguments), target, processor)


def _with_placeholders(view: View, file: str) -> str:
    """Marks where each stage gets the variables for its RUN steps."""
    starts = {step.last_line for step in view.parsed(file, dockerfile).instructions if step.keyword == "FROM"}
    lines = enumerate(view.text(file).split("\n"), 1)
    return "".join(f"{line}\n" + "ARG KEYRUN_VARIABLES\n" * (number in starts) for number, line in lines)
