"""A Buck2 project."""

import posixpath

from keyrun.define.analysis.bazel import Scan, scan
from keyrun.define.analysis.inputs import FileSet, file_set, found_upwards
from keyrun.define.analysis.view import View, query
from keyrun.define.values import Invalid, repository_path

_BUILD_FILES = ("BUCK", "BUCK.v2", "TARGETS", "TARGETS.v2")


@query
def inputs(view: View, written: str) -> FileSet:
    """The whole project, whose root is the outermost folder with a .buckconfig."""
    configs = found_upwards(view, repository_path(written), ".buckconfig")
    if not configs:
        raise Invalid(f'there is no .buckconfig in "{written}" or above it', "Set workdir to the project's folder.")
    return file_set(view, [posixpath.dirname(configs[-1])])


@query
def has_tests(view: View, folder: str) -> bool:
    return any(Scan(*found).has_tests for found in view.scanned_below(folder, _BUILD_FILES, scan).values())
