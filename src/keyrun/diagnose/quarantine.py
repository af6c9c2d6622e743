"""The tests that run and are reported, but do not block."""

import re
from collections.abc import Sequence

from keyrun.diagnose.findings import Findings
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.task import Recipe

_RUNNER = re.compile(
    r"\b(?:pytest|unittest|jest|vitest|mvnw?|gradlew?|"
    r"(?:go|cargo|npm|pnpm|yarn|bun|make|bazel|manage\.py)(?: run)? test)\b(?![.=-]\w)"
    r"|^\s*(?:(?:ba)?sh |python3? )?[\w./-]*test[\w./-]*\.(?:sh|py)\b"
)
_STOPS_SILENTLY = re.compile(r"[-.]failfast\b|\bunittest\b.* -v?fv?\b|\bmvnw?\b.* (?:package|verify|install|deploy)\b")
_SET_UP = re.compile(
    r"\s*(?:\w+=\S*\s*$|(?:cd|export|unset|set|source|\.|mkdir|cp|mv|ln|rm|touch|chmod|cat|echo|printf)\s"
    r"|(?:python3? -m |uv )?(?:pip3?|npm|pnpm|yarn|bun) (?:install|ci)\b)"
)


class Quarantine:
    def __init__(self, text: str, path: str) -> None:
        patterns = []
        for number, line in enumerate(text.split("\n"), 1):
            if entry := re.split(r"(?:^|\s)#(?:\s|$)|^#", line.strip())[0].strip():
                if "://" not in entry:
                    hint = "Write one ID on each line, as `keyrun failures` gives it, such as go://api#TestList."
                    raise DefinitionError(
                        "bad_quarantine", f'"{entry[:200]}" is not a test', hint, Location(path, number)
                    )
                patterns.append(entry)
        self._patterns = [pattern.split("*") for pattern in patterns]

    def __contains__(self, test_id: str) -> bool:
        return any(_matches(parts, test_id) for parts in self._patterns)

    def covers(self, findings: Findings) -> bool:
        return bool(findings.failing) and all(name in self for name in findings.failing)


def why_it_still_blocks(findings: Findings, recipe: Recipe) -> str | None:
    """For a task whose failing tests are all quarantined."""
    if not findings.only_tests_failed or findings.is_cut:
        return "its runner stopped early, or something else failed too"
    if _STOPS_SILENTLY.search(" ".join([*recipe.command, *(value for _, value in recipe.env)])):
        return "its command leaves out the rest after a failure"
    if recipe.outputs:
        return "a task that fails leaves no outputs"
    if _goes_on_after_its_tests(recipe.command):
        return "other commands of its script did not run, or may have failed"
    return None


def _goes_on_after_its_tests(command: Sequence[str]) -> bool:
    """Unless its last command is a known runner, any other that does more than set up may be the one that failed."""
    if not re.fullmatch(r"(?:\S*/)?(?:ba|da)?sh(?: .*)? -\w*c", " ".join(command[:-1])):
        return False
    if "/tmp/keyrun-shard" in command[-1]:  # a rule's own script, which runs nothing but its tests
        return False
    script = re.sub(r"(?ms)<<'(\w+)'$.*?^\1$|\\\n|\$\([^()]*\)|(?:^|\s)#[^\n]*", "", command[-1])
    script = re.sub(r"""'[^']*'|"(?:[^"\\]|\\.)*\"""", lambda quoted: re.sub(r"[\n&;]", " ", quoted[0]), script)
    *earlier, last = [each for each in re.split(r"\n|&&|;", script) if each.strip()] or [""]
    earlier = [each for each in earlier if not _SET_UP.match(each)]
    return any(map(_RUNNER.search, earlier)) if _RUNNER.search(last) else bool(earlier)


def _matches(parts: list[str], test_id: str) -> bool:
    """Brackets and question marks are common in tests' names, so only * is a wildcard."""
    if len(parts) == 1:
        return test_id == parts[0] or (
            test_id.startswith(parts[0] + "/") and test_id.startswith("go://") and "#" in parts[0]
        )
    position = len(parts[0])
    for part in parts[1:-1]:
        if (position := test_id.find(part, position)) < 0:
            return False
        position += len(part)
    return test_id.startswith(parts[0]) and test_id[position:].endswith(parts[-1])
