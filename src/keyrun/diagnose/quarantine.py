"""The tests that run and are reported, but do not block."""

import re
from collections.abc import Sequence

from keyrun.diagnose.findings import Findings
from keyrun.model import contract
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.task import Recipe

_RUNNER = re.compile(
    r"\b(?:pytest|unittest|jest|vitest|mvnw?|gradlew?|(?:go|cargo|npm|pnpm|yarn|bun|make)(?: run)? test)\b"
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
    if recipe.outputs:
        return "a task that fails leaves no outputs"
    if _goes_on_after_its_tests(recipe.command):
        return "the commands after its tests did not run"
    return None


def _goes_on_after_its_tests(command: Sequence[str]) -> bool:
    if tuple(command[:-1]) != contract.SHELL:
        return False
    script = re.sub(r"(?ms)<<'(\w+)'$.*?^\1$|\\\n|\$\([^()]*\)", "", command[-1])
    *earlier, _ = re.split(r"\n|&&|;", script.strip().rstrip(";"))
    return any(_RUNNER.search(each) and not re.search(r"\|\||\binstall\b|^\s*#", each) for each in earlier)


def _matches(parts: list[str], test_id: str) -> bool:
    """Brackets and question marks are common in tests' names, so only * is a wildcard."""
    if len(parts) == 1:
        return test_id == parts[0] or (test_id.startswith(parts[0] + "/") and "#" in parts[0])
    position = len(parts[0])
    for part in parts[1:-1]:
        if (position := test_id.find(part, position)) < 0:
            return False
        position += len(part)
    return test_id.startswith(parts[0]) and test_id[position:].endswith(parts[-1])
