"""Dockerfiles."""

from collections.abc import Iterator

from keyrun.define.analysis.view import View
from keyrun.define.discovery.calls import Call, Note, Scope


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    for path in scope.find(view, "Dockerfile", "Containerfile")[:1]:
        yield Note(path, "no task is discovered for this file. Write one with task().")
