"""How often the excerpt shows the first error of labelled logs, beside a tail of the same size.

The folder holds NAME.log, NAME.files (the repository's paths) and labels.json: a list of objects with `log`, `tool`,
`workdir`, the `line` of the log that states the first error, a piece of its `text`, and its `path` and `source_line`.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from keyrun.diagnose.conclude import conclude
from keyrun.diagnose.excerpt import excerpt
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.sources import Sources


def judge(folder, label):
    path = folder / label["log"]
    data = path.read_bytes()
    scanner = Scanner()
    scanner.feed(data)
    sources = Sources(path.with_suffix(".files").read_text().splitlines(), label["workdir"], lambda _: b"")
    found = conclude(scanner, lambda: [data], {}, sources, passed=False)
    tail = excerpt(lambda: [data], 1, scanner.last_line, [])

    def shows(shown):
        is_there = " ".join(label["text"].split()) in " ".join(shown.text.split())
        return is_there or shown.first <= label["line"] <= shown.last

    marks = {"excerpt": shows(found.excerpt), "tail": shows(tail)}
    if label["path"]:
        marks["place"] = found.first_error[:2] == (label["path"], label["source_line"])
    if label["failing_tests"]:
        marks["test count"] = len(found.failing) == label["failing_tests"]
    return marks, found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--misses", action="store_true", help="List what was missed.")
    options = parser.parse_args()
    right, asked = Counter(), Counter()
    for label in json.loads((options.folder / "labels.json").read_text()):
        marks, found = judge(options.folder, label)
        asked.update(list(marks))
        right.update(name for name, mark in marks.items() if mark)
        if options.misses and (missed := [name for name, mark in marks.items() if not mark and name != "tail"]):
            print(missed, label, found.first_error, found.excerpt[1:], list(found.failing)[:5], sep="\n  ")
    for name, count in asked.items():
        print(f"{name:10} {right[name]} of {count}")
