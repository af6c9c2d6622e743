"""What tools load by convention, with nothing that names it."""

import re
from collections.abc import Iterable, Sequence, Set

_LINTERS = (
    *("eslint", "prettier", "stylelint", "oxlint", "oxfmt", "biome", "dprint", "markdownlint", "cspell", "knip"),
    *("commitlint", "lint-staged", "lintstaged", "husky", "simple-git-hooks", "lefthook", "publint", "typedoc"),
    *("renovate", "release-it", "semantic-release", "changesets", "netlify", "vercel", "size-limit", "codecov"),
)
"""Nothing loads these but a script or source that names them."""
_OTHERS = ("vitest", "vite", "jest", "mocha", "rollup", "webpack", "tsup", "tsdown", "playwright", "cypress", "karma")
TOOLS = frozenset(_LINTERS + _OTHERS)
ALIASING = frozenset(("alias", "moduleNameMapper", "tsconfigPaths", "vite-tsconfig-paths", "conditions"))
READS_TESTS = frozenset(("tsc", "tsgo", "vue-tsc", "typescript", "babel", "swc", "next", "test", "jest", "vitest"))
"""A build that names one of these may compile, check or run its package's tests."""
READS_FOLDERS = frozenset(
    (
        *("biome", "cspell", "dprint", "eslint", "knip", "markdownlint", "markdownlint-cli2", "oxfmt", "oxlint"),
        *("prettier", "publint", "remark", "stylelint", "textlint", "semistandard", "standard", "ts-standard", "xo"),
        *("jshint", "tslint", "markdown-doctest"),
    )
)
"""Programs that check whatever files they find, so that one which is absent would pass."""
CHECKS_TYPES = frozenset(("tsc", "tsgo", "vue-tsc"))
SIGNS = ALIASING | {"typecheck"}
"""Words in a configuration that change what a run needs."""

RUNNER_CONFIG = re.compile(r"(?:vitest|vite|jest)\..*")
_CONFIG_OF = re.compile(rf"\.?({'|'.join(sorted(TOOLS, key=len, reverse=True))})(?:rc|ignore|-cli2)?(?:\..*)?")
_IS_CONFIG = re.compile(r"\..*|.*\.(?:config|conf|workspace|projects)\..*|.*\.(?:jsonc?|toml|ya?ml)")
_LOADS = re.compile(r"\.(?!npm|nvm|yarn)\w+rc(?:\..*)?|.*\.(?:config|conf|workspace|projects)\..*")
_LINTER = re.compile(rf"(?:^|[@/-])({'|'.join(_LINTERS)})(?:js)?(?:$|[/-])")
_BY_CONVENTION = re.compile(
    r"babel|^core-js|^tslib$|regenerator|postcss|autoprefixer|tailwind|browserslist|^(?:sass|less|stylus)|^@swc/helpers"
    r"|^(?:ts-node|tsx|jiti|react|react-dom|preact|vue|svelte|solid-js|canvas|jsdom|happy-dom|patch-package)$"
    r"|register$|source-map-support|^@vue/compiler"
)
_FOR_TYPES = re.compile(r"^typescript$|^@types/|^@tsconfig/|^@swc/|^esbuild$|types$")

PACKAGES_BY_COMMAND = {
    "tsc": ("typescript",),
    "babel": ("@babel/cli",),
    "swc": ("@swc/cli",),
    "biome": ("@biomejs/biome",),
    "run-s": ("npm-run-all", "npm-run-all2"),
    "run-p": ("npm-run-all", "npm-run-all2"),
    "npm-run-all": ("npm-run-all2",),
    "_mocha": ("mocha",),
}
BUILT_IN = frozenset(("node", "bun", "cd", "cp", "mv", "rm", "mkdir", "echo", "exit", "true", "cat", "chmod", "touch"))


def tools_named(names: Set[str]) -> frozenset[str]:
    found = TOOLS & names
    return found | {"vite"} if "vitest" in found else found


def configured_tool(file: str) -> str | None:
    """The tool that alone reads a file of that name."""
    match = _CONFIG_OF.fullmatch(file)
    return match[1] if match and _IS_CONFIG.fullmatch(file) else None


def names_other_files(file: str) -> bool:
    """Whether it is a configuration that may have its tool load files or packages."""
    return bool(_LOADS.fullmatch(file))


def programs_among(commands: Iterable[Sequence[str]]) -> frozenset[str]:
    """Toolchains for the common programs that the base root lacks."""
    return frozenset(command[0] for command in commands if command[0] in ("git", "jq", "make", "perl", "zip"))


def is_idle_linter(dependency: str, tools: Set[str]) -> bool:
    match = _LINTER.search(dependency)
    return match is not None and tools.isdisjoint(_LINTER.findall(dependency)) and match[1] not in tools


def loads_by_convention(dependency: str, tools: Set[str], commands: Set[str], reads_types: bool) -> bool:
    """Plugins, presets and environments carry the name of their tool."""
    if is_idle_linter(dependency, tools):
        return False
    is_plugin = not (tools | commands).isdisjoint(re.split(r"[@/-]", dependency))
    return is_plugin or bool(_BY_CONVENTION.search(dependency) or (reads_types and _FOR_TYPES.search(dependency)))
