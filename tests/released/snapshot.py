"""The text of surface.txt, and what one surface lacks of another.

A surface maps each entry to its members, and each member to the set of what it may be.
"""

import textwrap

HEADER = """\
# What keyrun has promised to keep. Written by `python -m tests.released.record`, which only adds.
# NAME! is required. NAME=A|B may be either: 'x' is that value, @T an object of type T, A[] a list and A{} a table of A.
# The names of types are not promised, but their fields are.
"""


def render(surface):
    def member(name, kinds):
        return f"{name}={'|'.join(sorted(kinds))}" if kinds else name

    options = {"subsequent_indent": "    ", "break_long_words": False, "break_on_hyphens": False}
    entries = (
        textwrap.fill(" ".join([f"{entry} ::", *(member(*each) for each in sorted(members.items()))]), 120, **options)
        for entry, members in sorted(surface.items())
    )
    return HEADER + "\n".join(entries) + "\n"


def parse(text):
    surface = {}
    for line in text.replace("\n    ", " ").splitlines():
        if not line.startswith("#"):
            entry, _, members = line.partition(" ::")
            parts = (member.partition("=") for member in members.split())
            surface[entry] = {name: set(kinds.split("|")) - {""} for name, _, kinds in parts}
    return surface


def breaks(old, new):
    """Each thing that worked with the old surface and would not with the new."""

    def of_members(where, before, now):
        kept = {name.rstrip("!"): kinds for name, kinds in now.items()}
        for name, kinds in before.items():
            if (name := name.rstrip("!")) in kept:
                yield from of_kinds(f"{where}: {name}", kinds, kept[name])
            else:
                yield f"{where}: {name} is gone"
        yield from (f"{where}: {name[:-1]} is now required" for name in now if name[-1] == "!" and name not in before)

    def of_kinds(where, before, now):
        for kind in sorted(before):
            name, nesting = _split(kind)
            if not name.startswith("@"):
                yield from [f"{where} can no longer be {kind}"] * (kind not in now)
                continue
            # A type may have been renamed, so any other in its place will do if it has the same fields.
            others = [kind] if kind in now else [each for each in now if each[0] == "@" and _split(each)[1] == nesting]
            lacks = (list(of_members(where, old[_entry(kind)], new[_entry(other)])) for other in sorted(others))
            yield from min(lacks, key=len, default=[f"{where} can no longer be {kind}"])

    found = []
    for entry, members in old.items():
        if not entry.startswith("type "):
            found += of_members(entry, members, new[entry]) if entry in new else [f"{entry} is gone"]
    return found


def _split(kind):
    name = kind.rstrip("[]{}")
    return name, kind[len(name) :]


def _entry(kind):
    return f"type {_split(kind)[0][1:]}"
