"""How the tests of one vitest or jest configuration at a workspace's root divide among the packages."""

import itertools
import posixpath
import re

from keyrun.define.analysis.js import config as js_config
from keyrun.define.analysis.js import sources
from keyrun.define.analysis.js import tools as js_tools
from keyrun.define.analysis.js.config import Config
from keyrun.define.analysis.js.parts import layout
from keyrun.define.analysis.js.scripts import script
from keyrun.define.analysis.js.workspace import MANIFEST, matches, relative, workspace
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import join

_USUAL_PATTERN = re.compile(
    r"(?:.*/)?__tests?__/.*|(?:[^*]*/\*{1,2}/|\*\*/)?(?:tests?|spec)/.*|.*[.-][{(@+?|,]*(?:test|spec)[\w|,)}]*\\*\.[^/]*"
)
_PLAIN_PATTERN = re.compile(r"(?:.*/)?__tests?__/.*|.*[.-][{(@+?|,]*(?:test|spec|[|,)}])+\\*\.[^/]*")
"""It takes only files that are known for tests wherever they lie."""
_IN_TEST_FOLDER = re.compile(r"(?:^|/)(?:tests?|spec)/")
_THRESHOLD = re.compile(r"--coverage\.(?:thresholds|lines|functions|branches|statements|100)")
_SURELY_A_TEST = re.compile(r".*\.(?:test|spec)\.[cm]?[jt]sx?")
_SELDOM_RUN = re.compile(r"e2e|browser|integration|fixture|example|template|playground|(?:^|/)(?:dist|cypress|\.)")


@query
def configs(view: View, folder: str, name: str) -> tuple[Config, ...]:
    """Of the runner that the script calls."""
    commands = script(view, folder, name).commands
    words = [part for command in commands for word in command for part in word.split("=")]
    tools = js_tools.tools_named({re.sub(r".*/|\.m?js$", "", word) for word in words}) & {"vitest", "vite", "jest"}
    given = [resolve(folder, word) for flag, word in itertools.pairwise(words) if flag in ("-c", "--config")]
    files = [file for file in view.children(folder) if js_tools.configured_tool(file) in tools or file == MANIFEST]
    paths = list(filter(None, given or (resolve(folder, file) for file in files))) if tools else []
    found = []
    for path in paths:
        if view.is_file(path):
            found.append(config := view.parsed(path, js_config.config))
            for specifier in sorted(name for name in config.imports if name.startswith(".")):
                stem = re.sub(r"\.[cm]?js$", "", resolve(posixpath.dirname(path), specifier) or "")
                paths += [stem + end for end in sources.CODE if stem + end not in paths and view.is_file(stem + end)]
    return tuple(found)


@query
def can_divide(view: View, root: str, name: str) -> bool:
    """Not if tests may lie anywhere, or the verdict is on the coverage of all of them together."""
    found, run = configs(view, root, name), script(view, root, name)
    words = js_config.words_in(run.text).union(*(config.words for config in found))
    covers = "coverage" in run.text or not words.isdisjoint(["collectCoverage", "enabled"])
    has_threshold = covers and not words.isdisjoint(["thresholds", "coverageThreshold"])
    if not (workspace(view, root).members and run.runner) or has_threshold or _THRESHOLD.search(run.text):
        return False
    loose = tuple(glob for config in found for glob in config.includes if not _PLAIN_PATTERN.fullmatch(glob))
    return not loose or (all(map(_USUAL_PATTERN.fullmatch, loose)) and not _takes_sources(view, root, loose))


@query
def lists_projects(view: View, root: str, name: str) -> bool:
    return "--projects" in script(view, root, name).text or any(
        each.lists_projects for each in configs(view, root, name)
    )


def needs_browser(view: View, folder: str, name: str) -> bool:
    run = script(view, folder, name)
    return run.needs_browser or (
        "--project" not in run.text and any(each.uses_browser for each in configs(view, folder, name))
    )


@query
def has_tests(view: View, root: str, name: str, folder: str) -> bool:
    words = js_config.words_in(script(view, root, name).text).union(*(each.words for each in configs(view, root, name)))
    idle = (".bench.",) if "typecheck" in words else (".bench.", ".test-d.")
    paths = (path for path in _files(view, root, folder) if not any(mark in path for mark in idle))
    if any(path.endswith(sources.CODE) for path in paths):
        return True
    own = _project_configs(view, folder) if folder != root and lists_projects(view, root, name) else ()
    return any(not _PLAIN_PATTERN.fullmatch(glob) for config in own for glob in config.includes)


@query
def surely_has_tests(view: View, root: str, name: str, folder: str) -> bool:
    """Whether finding none would be a fault, and not the configuration's choice."""
    found = configs(view, root, name) + (_project_configs(view, folder) if folder != root else ())
    includes = [glob for config in found for glob in config.includes]
    excludes = [glob for config in found for glob in config.excludes]
    narrows = any(not config.words.isdisjoint(["root", "roots", "rootDir", "dir"]) for config in found)
    has_config = any(js_tools.RUNNER_CONFIG.fullmatch(file) for file in view.children(folder))
    if narrows or (lists_projects(view, root, name) and (folder == root or not has_config)):
        return False
    paths = (relative(path, root) for path in _files(view, root, folder) if _SURELY_A_TEST.fullmatch(path))
    return any(
        not _SELDOM_RUN.search(path)
        and not matches(path, excludes)
        and not any(glob.strip("/^$") in path for glob in excludes)
        and (not includes or matches(path, includes))
        for path in paths
    )


@query
def filters(view: View, root: str, folder: str) -> tuple[str, ...]:
    """Beginnings of the paths of the package's tests, and of no other package's."""
    members = workspace(view, root).members
    inner = [member for member in members if member.startswith(f"{folder}/" if folder else "")]
    if not inner:
        return (f"{folder}/",)
    found = set()
    for path in layout(view, root, folder)[0]:
        while not any(member.startswith(f"{posixpath.dirname(path)}/".lstrip("/")) for member in inner):
            path = posixpath.dirname(path)
        found.add(f"{path}/" if view.is_folder(path) else path)
    return tuple(sorted(found))


def _project_configs(view: View, folder: str) -> tuple[Config, ...]:
    """A member's own, whether or not it has a script."""
    paths = (join(folder, file) for file in view.children(folder) if js_tools.RUNNER_CONFIG.fullmatch(file))
    found = {path: view.parsed(path, js_config.config) for path in paths if view.is_file(path)}
    return tuple(config for path, config in found.items() if "/vite." not in path or "test" in config.words)


def _takes_sources(view: View, root: str, patterns: tuple[str, ...]) -> bool:
    """Whether the patterns may take a file that is not known for a test, such as src/test/a.js."""
    space = workspace(view, root)
    code = (path for path in view.files(root) if path.endswith(sources.CODE))
    taken = (path for path in code if _IN_TEST_FOLDER.search(path) or matches(relative(path, root), patterns))
    return any(not sources.test_part(relative(path, space.owner(path))) for path in taken)


def _files(view: View, root: str, folder: str) -> list[str]:
    return [path for part in layout(view, root, folder)[0] for path in view.files(part) or [part]]
