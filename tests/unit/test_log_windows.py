"""Finding lines in a log, and showing them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyrun.console.colours import coloured
from keyrun.local.log_windows import Line
from keyrun.store.indexed_log import IndexedLog

BLOCK = 1 << 16


@settings(max_examples=150, deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from([0, 1, 9, 10, 11, BLOCK - 2, BLOCK - 1, BLOCK, 2 * BLOCK]), max_size=8), st.booleans())
def test_any_lines_are_those_that_splitting_the_whole_log_gives(lengths, is_ended):
    data = b"\n".join(bytes([65 + n]) * length for n, length in enumerate(lengths)) + b"\n" * is_ended
    lines, log = data.splitlines(), IndexedLog.of_bytes(data)
    assert (log.lines, log.size) == (len(lines), len(data))
    for first in range(1, len(lines) + 2):
        assert list(log.read(first, 3, 10)) == [(line[:10], len(line) > 10) for line in lines[first - 1 : first + 2]]
        assert b"".join(log.pieces(first)).splitlines() == lines[first - 1 :]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[1;31m<b>\x1b[0m &", '<span class="bold fg1">&lt;b&gt;</span> &amp;'),
        ("\x1b[32ma\nb\x1b[mc", '<span class="fg2">a</span>\n<span class="fg2">b</span>c'),
        ("\x1b[38;5;196ma\x1b[38;2;0;200;0;44mb", '<span class="fg1">a</span><span class="fg2 bg4">b</span>'),
        ("\x1b[8mhidden\x1b[38;5;999m\x1b[38m", "hidden"),
        ("\x1b]8;;javascript:x\x07link\x1b]8;;\x1b\\ \x1b[2J\x1b]0;title\x07\x00", "link "),
        ("10%\r\x1b[32m100%\r", '<span class="fg2">100%</span>'),
        ("a\x1b(Bb\x1b[mc\x1b=d\x1b7\x1bP+q544e\x1b\\", "abcd"),
        ("10%\r100%\r\x1b[0m", "100%"),
        ("a\u202eb", "a\\u202eb"),
    ],
)
def test_colours_become_classes_and_all_else_is_text(text, shown):
    lines = [Line(n, line, False) for n, line in enumerate(text.split("\n"))]
    assert "\n".join(markup for _, markup in coloured(lines)) == shown
