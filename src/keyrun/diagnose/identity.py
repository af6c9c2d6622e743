"""Tests' IDs: SCHEME://SCOPE#NAME, the same from a runner's log as from its report."""

from keyrun.diagnose.sightings import Scope
from keyrun.diagnose.sources import Sources
from keyrun.model.text import printable


def scope_name(scope: Scope, sources: Sources) -> str:
    if scope.scheme == "go":
        return sources.go_folder(scope.name) or scope.name
    if scope.scheme == "junit":
        return sources.java_class(scope.name)
    return scope.name if scope.scheme == "unittest" else sources.find(scope.name) or scope.name


def test_id(scheme: str, scope: str, name: str) -> str:
    return printable(f"{scheme}://{scope}#{name}" if name else f"{scheme}://{scope}").replace("\n", " ")
