"""Which files a failed task needed and was not given, found by trying it with more of the repository."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from keyrun.diagnose.findings import Findings
from keyrun.model import contract
from keyrun.model.files import parents

_LACKS = re.compile(
    r"(?i)no such file|not ?found|no module named|enoent|(?:can ?not|can't|could ?n[o']t|unable to|failed to) "
    r"(?:find|open|read|load|resolve|import|stat|access|locate)|does(?: not|n't) exist|missing|undefined|unresolved"
    r"|no required module|is not in std|no matching files|no rule to make|unknown location"
)
_WORD = re.compile(r"""["'`‘]([\w./@+ -]+)["'`’]|([\w@+-]*[./][\w./@+-]*\w)""")
_CONFIRMATIONS = 3
"""A task that fails by chance one time in five then passes for one that lacks a file once in 2,000 times."""


class Trial(NamedTuple):
    findings: Findings
    read: frozenset[str]
    """Of the added files. One that it only looked for is not among them."""

    @property
    def passed(self) -> bool:
        return self.findings.passed


Try = Callable[[Sequence[str]], Trial | None]
"""Runs the task with these files added. None once no more may be spent."""


def speaks_of_lack(findings: Findings) -> bool:
    return _LACKS.search(_said(findings)) is not None


def named_in(findings: Findings, spare: Iterable[str]) -> list[str]:
    """The files that its errors may mean, as paths, modules or folders."""
    words = set()
    for quoted, bare in _WORD.findall(_said(findings)):
        word = re.sub(r"^(?:\.\.?/)+", "", posixpath.normpath(quoted or bare).removeprefix(contract.WORKSPACE + "/"))
        words.update([word, word.replace(".", "/")])

    def is_named(path: str) -> bool:
        spellings = (path, posixpath.splitext(path)[0], posixpath.dirname(path))
        return any(
            each.split("/", skipped)[-1] in words for each in spellings for skipped in range(each.count("/") + 1)
        )

    return [path for path in spare if is_named(path)]


def find(failure: Findings, spare: Sequence[str], named: Sequence[str], attempt: Try) -> list[str]:
    whole = attempt(spare)
    if whole is None or _fails_alike(whole, failure):
        return []
    if not whole.passed:
        return _behind_another_failure(failure, named, attempt)

    def is_enough(paths: Sequence[str]) -> bool:
        return len(paths) == len(spare) or bool((trial := attempt(paths)) and trial.passed)

    read = [path for path in spare if path in whole.read]
    evident = [path for path in named if path in whole.read]
    control = attempt(())
    if control.passed if control else not evident:
        return []
    if evident and evident != read and is_enough(evident):
        return evident
    if read and ((trial := attempt(read)) is None or trial.passed):
        # All that it read in a folder stays together: a test that lists files may pass with one of them.
        folders: dict[str, list[str]] = {}
        for path in read:
            folders.setdefault(posixpath.dirname(path), []).append(path)
        needed = _fewest(list(folders.values()), [], is_enough)
    else:
        needed = _fewest([[path] for path in (named if named and is_enough(named) else spare)], [], is_enough)
    for _ in range(0 if set(needed) & set(named) else _CONFIRMATIONS):
        if not _fails(attempt(())) or not ((trial := attempt(needed)) and trial.passed):
            return []
    return sorted(needed)


def as_patterns(needed: Sequence[str], spare: Iterable[str]) -> list[str]:
    """A folder in place of its files, where it needs several and no other is left there."""
    mixed = {folder for path in set(spare) - set(needed) for folder in parents(path)}
    groups: dict[str, list[str]] = {}
    for path in needed:
        folder = posixpath.dirname(path)
        groups.setdefault(folder if folder and folder not in mixed else path, []).append(path)
    return sorted(folder if len(paths) > 1 else paths[0] for folder, paths in groups.items())


def _behind_another_failure(failure: Findings, named: Sequence[str], attempt: Try) -> list[str]:
    """The code may be broken too, or slow. Then a file counts only if it asked for it by name, and read it."""
    trial = attempt(named) if named and speaks_of_lack(failure) else None
    if trial is None or _fails_alike(trial, failure):
        return []
    return sorted(trial.read or (named if trial.passed else ()))


def _fewest(groups: list[list[str]], kept: list[str], is_enough: Callable[[Sequence[str]], bool]) -> list[str]:
    """All of `groups` are enough beside `kept`, and none of them is not."""
    if len(groups) < 2:
        return _joined(groups)
    one, other = groups[: len(groups) // 2], groups[len(groups) // 2 :]
    for half in (one, other):
        if is_enough(kept + _joined(half)):
            return _fewest(half, kept, is_enough)
    first = _fewest(one, kept + _joined(other), is_enough)
    return first + _fewest(other, kept + first, is_enough)


def _joined(groups: list[list[str]]) -> list[str]:
    return [path for group in groups for path in group]


def _fails_alike(trial: Trial, failure: Findings) -> bool:
    """A trial's reports are not read, so its first error may be worded otherwise."""
    found = trial.findings
    if found.failing and found.failing.keys() < failure.failing.keys():
        return False
    return not found.passed and (found.first_error == failure.first_error or found.excerpt == failure.excerpt)


def _fails(trial: Trial | None) -> bool:
    return trial is not None and not trial.passed


def _said(findings: Findings) -> str:
    messages = [test.problem.message for test in findings.failing.values() if test.problem]
    return "\n".join([findings.excerpt.text if findings.excerpt else "", *messages[:100]])
