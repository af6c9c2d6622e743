"""Well-known actions, and what takes the place of each."""

import re
from typing import NamedTuple

from keyrun.define.analysis.view import View
from keyrun.migrate.scripts import read
from keyrun.workflows.document import Node, read_document


class SetUp(NamedTuple):
    toolchain: str
    version: str = "version"
    """The input that names it. With "-file" after it, the one that names a file."""


class Tool(NamedTuple):
    toolchain: str
    command: str
    arguments: tuple[tuple[str, str], ...] = (("args", ""),)
    """The inputs that follow the command, with their defaults."""
    version: str = "version"


CHECKOUT, UPLOAD, DOWNLOAD = "actions/checkout", "actions/upload-artifact", "actions/download-artifact"
SET_UPS = {
    "actions/setup-go": SetUp("go", "go-version"),
    "actions/setup-node": SetUp("nodejs", "node-version"),
    "actions/setup-python": SetUp("python", "python-version"),
    "actions/setup-java": SetUp("openjdk", "java-version"),
    "actions/setup-dotnet": SetUp("dotnet", "dotnet-version"),
    "actions-rs/toolchain": SetUp("rust", "toolchain"),
    "actions-rust-lang/setup-rust-toolchain": SetUp("rust", "toolchain"),
    "dtolnay/rust-toolchain": SetUp("rust", "toolchain"),
    "astral-sh/setup-uv": SetUp("uv"),
    "hynek/setup-cached-uv": SetUp("uv"),
    "snok/install-poetry": SetUp("poetry"),
    "pdm-project/setup-pdm": SetUp("pdm"),
    "pnpm/action-setup": SetUp("pnpm"),
    "oven-sh/setup-bun": SetUp("bun", "bun-version"),
    "denoland/setup-deno": SetUp("deno", "deno-version"),
    "ruby/setup-ruby": SetUp("ruby", "ruby-version"),
    "hashicorp/setup-terraform": SetUp("terraform", "terraform_version"),
    "azure/setup-helm": SetUp("kubernetes-helm"),
    "extractions/setup-just": SetUp("just", "just-version"),
    "arduino/setup-task": SetUp("go-task"),
    "bufbuild/buf-setup-action": SetUp("buf"),
    "lukka/get-cmake": SetUp("cmake", "cmakeversion"),
}
TOOLS = {
    "golangci/golangci-lint-action": Tool("golangci-lint", "golangci-lint run"),
    "astral-sh/ruff-action": Tool("ruff", "ruff", (("args", "check"), ("src", "."))),
    "psf/black": Tool("black", "black", (("options", "--check --diff"), ("src", "."))),
    "pre-commit/action": Tool("pre-commit", "pre-commit run --show-diff-on-failure", (("extra_args", "--all-files"),)),
    "zizmorcore/zizmor-action": Tool("zizmor", "zizmor --offline", (("inputs", "."),)),
    "crate-ci/typos": Tool("typos", "typos", (("files", "."),)),
    "actions-rs/cargo": Tool("rust", "cargo", (("command", ""), ("args", ""))),
}
INSTALLERS = ("taiki-e/install-action", "dtolnay/install")
NEEDLESS = {
    "actions/cache(?:/save|/restore)?|swatinem/rust-cache|.*/s?ccache-action": "results are cached by their inputs",
    "re-actors/alls-green": "a check sums its tasks up",
    "dorny/paths-filter|tj-actions/changed-files|fkirc/skip-duplicate-actions": "only tasks whose inputs changed run",
    "styfle/cancel-workflow-action": "a new push cancels the run before it",
    "step-security/harden-runner": "a task has no network unless it is declared",
    ".*problem-matchers?": "keyrun finds errors in the log",
}
_PUBLISHING = re.compile(
    r".*(?:publish|deploy|gh-release|create-release|upload-release|release-please|semantic-release|gh-pages|releaser"
    r"|release-action|changesets/action|wrangler-action|vercel-action|git-auto-commit|add-and-commit).*"
)
_ADVICE = {
    "docker/build-push-action": "Build with dockerfile_image(), and push with deliver().",
    ".*(?:login|configure-aws-credentials|/auth)(?:-action)?": "Bind the credential as a secret of an open task.",
    ".*(?:codecov|coveralls|sonar).*": "It uploads to a service: use an open task, or leave it on Actions.",
    ".*(?:test-report|junit).*": "List the JUnit files in the task's reports.",
    "github/codeql-action/.*|ossf/.*|actions/(?:github-script|labeler|stale|dependency-review-action|attest.*)": (
        "It works through GitHub's API: leave its job on Actions."
    ),
}


def name_of(uses: str) -> str:
    return uses.partition("@")[0].lower()


def needless(name: str) -> str | None:
    return next((why for pattern, why in NEEDLESS.items() if re.fullmatch(pattern, name)), None)


def publishes(name: str, step: Node) -> bool:
    if name == "docker/build-push-action":
        return step["with"]["push"].content not in (None, False, "false")
    return bool(_PUBLISHING.fullmatch(name)) and "test" not in name


def advice(name: str) -> str:
    known = (text for pattern, text in _ADVICE.items() if re.fullmatch(pattern, name))
    return next(known, "Run its program in a task, with a toolchain() or an oci_root(), or leave its job on Actions.")


def own_action(view: View, uses: str) -> Node | None:
    """The definition of one that is in the repository."""
    folder = uses.removeprefix("./").strip("/")
    for path in (f"{folder}/{name}".lstrip("/") for name in ("action.yml", "action.yaml")):
        if uses.startswith("./") and ".." not in folder.split("/") and (text := read(view, path)):
            return read_document(text.encode(), path)
    return None
