"""What a command does that a sealed task cannot: read history, fetch, or publish."""

import re
from typing import Literal
from urllib.parse import urlsplit

from keyrun.migrate.shell import Command
from keyrun.model.task import Stamp

GitUse = Literal["files", "history", "remote", "push"]
Fetch = Literal["packages", "system", "download", "container", "service"]

_GIT = re.compile(r"git(?: -[Cc] \S+| --[\w-]+)* (\S+)(.*)")
_HISTORY = {"log", "rev-list", "merge-base", "describe", "shortlog", "blame", "tag", "branch", "show", "cherry"}
_HISTORY |= {"cherry-pick", "rebase", "merge", "switch", "worktree", "for-each-ref", "symbolic-ref", "name-rev"}
_REVISION = re.compile(r"origin/|HEAD[~^]|\w\.\.|\$")
_STAMPS: dict[Stamp, str] = {
    "commit": r"git rev-parse (?:--verify )?HEAD|git (?:log -1|log -n ?1|show -s) --(?:pretty|format)=(?:format:)?%H",
    "time": r"git (?:log -1|log -n ?1|show -s) --(?:pretty|format)=(?:format:)?%ct(?: HEAD)?",
    "version": r"git describe(?: --tags| --always| --dirty| HEAD)*",
}
_FETCHES: dict[Fetch, str] = {
    "system": r"(?:apt|apt-get|aptitude|apk|dnf|yum|brew|snap|add-apt-repository|dpkg|rustup|nvm|pyenv) ",
    "container": r"(?:docker|docker-compose|podman|buildah|skopeo|kind|minikube|cross) ",
    "service": r"(?:gh|aws|gcloud|gsutil|az|kubectl|ssh|scp|sftp|terraform|codecov|coveralls) ",
    "download": r"(?:curl|wget|aria2c|playwright install|pre-commit|prek|git(?: -\S+)* (?:clone|ls-remote)"
    r"|mvnw?|gradlew?|bundle install|gem install|composer (?:install|update)|dotnet restore)(?: |$)",
    "packages": r"(?:pip (?:install|download|wheel)|pipx|uvx?|tox|nox|hatch|poetry|pdm|pipenv|build|flit|corepack"
    r"|npx(?! --no)|bunx|(?:npm|pnpm|yarn|bun) (?:-\S+ )*(?:i|ci|install|add|update|up|dlx|audit|view|dedupe)"
    r"|yarn(?: --\S+)*$|go (?:get|install|mod (?:download|tidy|vendor)|run \S+@\S+)"
    r"|cargo (?:\+\S+ )?(?:install|binstall|fetch|update|generate-lockfile|vendor|audit|deny|package|publish))(?: |$)",
}
_PUBLISHES = re.compile(
    r"(?:npx |pnpm (?:exec |dlx )?|yarn |uvx |uv run )?"
    r"(?:(?:npm|pnpm|yarn(?: npm)?|bun|cargo|uv|poetry|hatch|flit|pdm|lerna"
    r"|changeset|jsr|vsce|pkg-pr-new)(?: -\S+)* publish"
    r"|(?:npm|pnpm|yarn|bun) (?:run )?(?:release|deploy)(?::\S+)?|twine upload|gem push|dotnet nuget push"
    r"|(?:docker|podman|buildah)(?: image| manifest| compose)? push|docker (?:buildx )?build .*--push"
    r"|helm (?:push|upgrade|install)"
    r"|gh release (?:create|upload|edit|delete)|git(?: -\S+)* push|goreleaser(?! check| build| .*--snapshot)"
    r"|semantic-release"
    r"|kubectl (?:apply|set|rollout|delete|create)|terraform (?:apply|destroy)|pulumi up"
    r"|aws (?:s3 (?:sync|cp)|ecs|lambda)"
    r"|(?:gcloud|az|firebase|fly|flyctl|netlify|wrangler|serverless|cdk|sam|mvnw?|mike)(?: \S+)* deploy"
    r"|vercel|mkdocs gh-deploy"
    r"|gradlew? (?:\S+ )*publish\w*|ansible-playbook|scp|ssh"
    r"|make (?:\S+ )*(?:deploy|publish)[\w-]*|(?:(?:ba)?sh \S*?)?(?:deploy|publish)[\w-]*(?:\.\w+)?)(?: |$)"
)


def git_use(command: Command) -> GitUse | None:
    if not (found := _GIT.fullmatch(command.line.replace("\n", " "))):
        return None
    verb, rest = found.groups()
    if verb == "push":
        return "push"
    if verb in ("clone", "fetch", "pull", "ls-remote", "submodule", "lfs", "remote"):
        return "remote"
    is_revision = verb == "rev-parse" and "--show-" not in rest and "--git-dir" not in rest
    is_compared = verb in ("diff", "checkout", "reset", "archive") and _REVISION.search(rest.partition(" -- ")[0])
    return "history" if verb in _HISTORY or is_revision or is_compared else "files"


def stamp_of(command: Command) -> Stamp | None:
    """If stamp() gives just what it prints."""
    return next((what for what, pattern in _STAMPS.items() if re.fullmatch(pattern, command.line)), None)


def fetch_of(command: Command) -> Fetch | None:
    if command.arguments in (("--version",), ("version",)) or re.fullmatch(r"(?:rustup|uv) -V", command.line):
        return None
    if command.program in ("curl", "wget") and re.search(r"\b(?:localhost|127\.0\.0\.1)\b", command.line):
        return None
    return next((kind for kind, pattern in _FETCHES.items() if re.match(pattern, command.line)), None)


def hosts_of(command: Command) -> list[str]:
    if command.program in ("pre-commit", "prek"):
        return ["github.com"]
    addresses = re.findall(r"https?://(?:[\w.-]+\.)[a-z]+(?::\d{1,5})?(?=[/\s?]|$)", command.line, re.ASCII)
    hosts = [urlsplit(address).netloc for address in addresses if "_" not in address]
    # Releases are served by a redirect.
    return hosts + ["*.githubusercontent.com"] * ("github.com" in hosts)


def publishes(command: Command) -> bool:
    return bool(_PUBLISHES.match(command.line)) and "--dry-run" not in command.line
