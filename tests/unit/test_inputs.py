"""Pattern selection, against a table and against a plain reading of the rules."""

import fnmatch
import hashlib
import random

import pytest

from keyrun.define.values import patterns
from keyrun.model.files import FILE, FOLDER
from keyrun.plan.inputs import Selector

FILES = [".env", "go.mod", "sub/go.mod", "src/a.c", "src/.b.c", "src/a.h", "src/gen/x.c", "app/[id]/p.ts", "app/i/p.ts"]


class Trees:
    def __init__(self, paths):
        self.trees, self.read = {}, set()
        self.root = self.add([path.split("/") for path in paths])

    def add(self, paths):
        entries = {}
        for name in sorted({path[0] for path in paths}):
            below = [path[1:] for path in paths if path[0] == name and path[1:]]
            entries[name] = (FOLDER, self.add(below)) if below else (FILE, "blob")
        tree = hashlib.sha1(repr(entries).encode()).hexdigest()
        self.trees[tree] = entries
        return tree

    def entries(self, tree):
        self.read.add(tree)
        return self.trees[tree]

    def flatten(self, selection):
        for path, (mode, tree) in selection.items():
            if mode == FOLDER:
                yield from self.flatten({f"{path}/{n}".lstrip("/"): node for n, node in self.trees[tree].items()})
            else:
                yield path


def select(files, written):
    trees = Trees(files)
    selection, _ = Selector(trees, trees.root).select(patterns(written))
    return sorted(trees.flatten(selection)), selection, trees


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("go.mod", "go.mod"),
        ("*.mod", "go.mod"),
        ("**/go.mod", "go.mod sub/go.mod"),
        ("src/*.c", "src/.b.c src/a.c"),
        ("src/**/*.c", "src/.b.c src/a.c src/gen/x.c"),
        ("src/a.{c,h}", "src/a.c src/a.h"),
        ("src/?.[^c]", "src/a.h"),
        ("s*/gen", "src/gen/x.c"),
        ("./src/ !**/*.c", "src/a.h"),
        ("!src/gen src/** src/a.c", "src/.b.c src/a.c src/a.h"),
        (". !s* !app", ".env go.mod"),
        ("go.mod/*", ""),
        ("app/[id]/*.ts", "app/[id]/p.ts app/i/p.ts"),
        ("{./go.mod,.env}", ".env go.mod"),
        ("SRC/*", ""),
    ],
)
def test_patterns(written, expected):
    assert select(FILES, written.split())[0] == expected.split()


def test_a_whole_folder_is_not_listed():
    _, selection, trees = select(FILES, ["src/*"])
    assert (list(selection), trees.read) == (["src"], {trees.root})


def matches(pattern, path):
    """Whether the pattern names the file, or a folder above it."""
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return matches(pattern[1:], path) or matches(pattern, path[1:])
    return fnmatch.fnmatchcase(path[0], pattern[0]) and matches(pattern[1:], path[1:])


def test_random_patterns_select_what_the_rules_say_in_one_spelling():
    dice = random.Random(1)

    def any_of(words, most):
        return [dice.choice(words) for _ in range(dice.randint(1, most))]

    for _ in range(3000):
        files = {"/".join([*any_of(["a", "b", ".c"], 3)[1:], dice.choice(["x.c", "y", ".z"])]) for _ in range(8)}
        words = ["a", "b", "*", "**", "*.c", "y", "?", ".*"]
        wanted, unwanted = ([any_of(words, 3) for _ in range(dice.randint(least, 2))] for least in (1, 0))
        expected = sorted(
            file
            for file in files
            if any(matches(pattern, file.split("/")) for pattern in wanted)
            and not any(matches(pattern, file.split("/")) for pattern in unwanted)
        )
        written = ["/".join(pattern) for pattern in wanted] + ["!" + "/".join(pattern) for pattern in unwanted]
        found, selection, _ = select(files, written)
        assert found == expected, (files, written)
        assert selection == select(files, expected)[1], (files, written)
