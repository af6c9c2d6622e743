"""Buck2 projects. No toolchain holds Buck2, so each gets a note with the task to write."""

import posixpath
from collections.abc import Iterator

from keyrun.define.analysis import buck2
from keyrun.define.analysis.view import View
from keyrun.define.discovery.bazel import outermost, with_own_tool
from keyrun.define.discovery.calls import Call, Note, Scope


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    for marker in outermost(scope.find(view, ".buckconfig")):
        folder = posixpath.dirname(marker)
        verb = "test" if buck2.has_tests(view, folder) else "build"
        yield Note(marker, f"keyrun cannot supply Buck2, so no task runs it. {with_own_tool('buck2', verb, folder)}")
