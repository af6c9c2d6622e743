"""Dockerfiles: a task for each that can be built from the repository alone."""

import posixpath
import re
from collections.abc import Iterator

from keyrun.define.analysis.docker import rules as docker
from keyrun.define.analysis.docker.syntax import dockerfile
from keyrun.define.analysis.view import View
from keyrun.define.discovery.calls import Call, Note, Scope, task_name
from keyrun.model.errors import DefinitionError

_NAME = re.compile(r"(?:Dockerfile|Containerfile)(?:[-._](.+))?|(.+)\.Dockerfile")
_NOT_SHIPPED = re.compile(r"\..*|(?:demo|example|sample|template|test)s?|dev|development|e2e|.*\{\{.*", re.IGNORECASE)
_NO_RECIPE = re.compile(
    r"dev(?:el|elopment|container)?|debug|local"
    r"|(?:docker|container)ignore|bak|orig|example|sample|in|j2|jinja2?|erb|te?mpl(?:ate)?|tpl"
    r"|go|java|js|json|md|py|rs|ts|txt|ya?ml"
)
_TEMPLATE = re.compile(r"^[^\S\n]*(?:\{\{|\{%|<%|%%|@\w+@|#include\b)|^FROM\b.*(?:\{\{|<%|%%)", re.MULTILINE)
_OWN_FRONT_END = re.compile(r"(?:.*/)?docker/dockerfile(?:-upstream)?(?:[:@].*)?|")


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    left_out = []
    names = set()
    for path in scope.find(view, "Dockerfile*", "*.Dockerfile", "Containerfile*"):
        folder, file_name = posixpath.split(path)
        match = _NAME.fullmatch(file_name)
        variant = (match and (match[1] or match[2])) or ""
        if not match or not view.is_file(path) or any(map(_NOT_SHIPPED.fullmatch, path.split("/"))):
            continue
        if any(map(_NO_RECIPE.fullmatch, re.split(r"[-._]", variant.lower()))):
            continue
        try:
            obstacle = _obstacle(view, path)
        except DefinitionError as error:
            if error.code == "bad_manifest" and not variant:
                raise
            line = f" (line {error.at.line})" if error.at and error.at.line else ""
            obstacle = f"{error.message.removeprefix(f'{path} cannot be read: ')}{line}"
        if obstacle:
            remedy = f'call dockerfile_image(name = …, file = "{path}") with the deps, context or build_args it needs'
            yield Note(path, f"no task builds this, since {obstacle}. To have one, {remedy}.")
            continue
        name = task_name("image", folder) + (f":{variant}" if variant else "")
        name += f":{file_name}" if name in names else ""
        names.add(name)
        build = docker.build(view, path, None, "", ())
        fields: dict[str, object] = {"name": name}
        fields |= {"file": path} if path != "Dockerfile" else {}
        fields |= {"context": build.context or "."} if build.context != folder else {}
        if build.steps_fetch or not all(base.is_self_hosted for base in build.bases):
            fields["level"] = "open"
            left_out.append((path, name))
        yield Call("oci:v1", "dockerfile_image", fields, path)
    if left_out:
        (path, name), others = left_out[0], len(left_out) - 1
        subject = f'"{name}" and {others} more images fetch' if others else f'"{name}" fetches'
        yield Note(
            path,
            f"{subject} from hosts that no file names, so by default a bare `keyrun run` leaves"
            f" {'them' if others else 'it'} out."
            " Run `keyrun run 'image:*'`, or list the hosts with"
            f' override("{name}", level = "declared", hosts = […]).',
        )


def _obstacle(view: View, path: str) -> str | None:
    if _TEMPLATE.search(view.text(path)):
        return "it is a template"
    if not _OWN_FRONT_END.fullmatch(syntax := view.parsed(path, dockerfile).syntax):
        return f"it is written for {syntax}"
    build = docker.build(view, path, None, "", ())
    if absent := docker.missing(view, path, build.context, "", ()):
        return f'it copies "{absent[0]}", which is not in the repository or is ignored'
    return "it mounts a secret" if build.needs_secrets else build.mistake
